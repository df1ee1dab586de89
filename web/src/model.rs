//! An open artifact, or an original in float, and replies from it.

use std::cell::RefCell;
use std::rc::Rc;

use hexquant_core::artifact::Artifact;
use hexquant_core::backend::{self, DeviceChoice};
use hexquant_core::checkpoint;
use hexquant_core::error;
use hexquant_core::export::{hugging_face, onnx};
use hexquant_core::io::Sink;
use hexquant_core::models::ModelConfig;
use hexquant_core::runtime::{
    CodecSimulator, Generation, GenerationOptions, Original, Simulator, Step,
};
use hexquant_core::text::{MAX_WINDOW_LEN, Message, Tokenizer};
use js_sys::Function;
use serde::Deserialize;
use serde_json::json;
use wasm_bindgen::prelude::*;

use crate::checkpoint::Checkpoint;
use crate::convert::{Result, from_js, to_js};
use crate::files::{JsFile, LentFile};

enum Weights {
    Quantized(Box<Artifact>),
    Float(Rc<checkpoint::Checkpoint>),
}

/// A loaded model that no reply is using, so that the next need not load it again.
type Idle = Rc<RefCell<Option<(DeviceChoice, Box<dyn Step>)>>>;

#[wasm_bindgen]
pub struct Model {
    weights: Weights,
    tokenizer: RefCell<Option<Rc<Tokenizer>>>,
    idle: Idle,
}

/// Each reply has its own cache, so several may be under way at once.
#[wasm_bindgen]
pub struct Reply {
    generation: Generation,
    model: Option<(DeviceChoice, Box<dyn Step>)>,
    idle: Idle,
}

#[derive(Deserialize)]
struct Request {
    /// Either these, or `raw` text to continue.
    messages: Option<Vec<Message>>,
    #[serde(default)]
    raw: String,
    device: Option<DeviceChoice>,
    #[serde(flatten)]
    options: GenerationOptions,
}

#[derive(Deserialize)]
#[serde(tag = "format", rename_all = "lowercase", deny_unknown_fields)]
enum Export {
    Hf {},
    Onnx {
        context: Option<usize>,
        codebooks: Option<usize>,
    },
}

impl Model {
    fn new(weights: Weights) -> Self {
        Self {
            weights,
            tokenizer: RefCell::default(),
            idle: Idle::default(),
        }
    }

    pub(crate) fn config(&self) -> &ModelConfig {
        match &self.weights {
            Weights::Quantized(artifact) => &artifact.plan.config,
            Weights::Float(checkpoint) => &checkpoint.config,
        }
    }

    pub(crate) fn artifact(&self) -> hexquant_core::Result<&Artifact> {
        let Weights::Quantized(artifact) = &self.weights else {
            return Err(error!(Input, "this is the original, not an artifact"));
        };
        Ok(artifact)
    }

    pub(crate) async fn codec(
        &self,
        device: DeviceChoice,
        codebooks: Option<usize>,
    ) -> hexquant_core::Result<CodecSimulator> {
        match &self.weights {
            Weights::Quantized(artifact) => {
                CodecSimulator::new(backend::open(device).await?, artifact, codebooks)
            }
            Weights::Float(checkpoint) => {
                CodecSimulator::original(backend::open(device).await?, checkpoint, codebooks).await
            }
        }
    }

    async fn tokenizer(&self) -> hexquant_core::Result<Rc<Tokenizer>> {
        self.config().language()?;
        let known = self.tokenizer.borrow().clone();
        let tokenizer = match (known, &self.weights) {
            (Some(tokenizer), _) => tokenizer,
            (None, Weights::Quantized(artifact)) => Rc::new(artifact.tokenizer().await?),
            (None, Weights::Float(checkpoint)) => Rc::new(Tokenizer::read(checkpoint).await?),
        };
        self.tokenizer.replace(Some(tokenizer.clone()));
        Ok(tokenizer)
    }
}

#[wasm_bindgen]
impl Model {
    pub async fn open(file: JsFile) -> Result<Model> {
        let artifact = Artifact::open(LentFile::new(file)).await?;
        // Otherwise a damaged file would show a good report, and could be saved over a sound one.
        artifact.verify().await?;
        Ok(Self::new(Weights::Quantized(Box::new(artifact))))
    }

    /// A model on the Hub is fetched whole, into memory.
    pub async fn original(checkpoint: &Checkpoint) -> Result<Model> {
        Original::check_size(&checkpoint.0)?;
        checkpoint.fetch().await?;
        Ok(Self::new(Weights::Float(Rc::new(
            checkpoint.0.confirmed().await?,
        ))))
    }

    pub fn describe(&self) -> JsValue {
        let Weights::Quantized(artifact) = &self.weights else {
            return to_js(&json!({ "model": self.config() }));
        };
        let (summary, recipe) = (artifact.summary(), artifact.plan.recipe.to_toml());
        to_js(
            &json!({ "model": self.config(), "summary": summary, "report": artifact.report, "recipe": recipe }),
        )
    }

    pub async fn reply(&self, request: JsValue) -> Result<Reply> {
        let (request, tokenizer) = (
            from_js::<Request>(request, "generate")?,
            self.tokenizer().await?,
        );
        let prompt = match &request.messages {
            Some(messages) => tokenizer.encode_chat(messages, &request.options.chat())?,
            None => tokenizer.encode_document(&request.raw)?,
        };
        let generation = Generation::new(
            &tokenizer,
            prompt,
            GenerationOptions {
                speculate: None,
                ..request.options
            },
        )?;
        let (limit, device) = (
            self.config().max_positions(),
            request.device.unwrap_or_default(),
        );
        let needed = generation.context_needed(limit)?;
        let context = needed
            .max(1024)
            .next_power_of_two()
            .min(limit)
            .min(MAX_WINDOW_LEN);
        let idle = self
            .idle
            .take()
            .filter(|(own, model)| *own == device && model.context() >= needed);
        let model: Box<dyn Step> = match (idle, &self.weights) {
            (Some((_, model)), _) => model,
            (None, Weights::Quantized(artifact)) => {
                Box::new(Simulator::new(backend::open(device).await?, artifact, context).await?)
            }
            (None, Weights::Float(checkpoint)) => {
                Box::new(Original::new(backend::open(device).await?, checkpoint.clone()).await?)
            }
        };
        Ok(Reply {
            generation,
            model: Some((device, model)),
            idle: self.idle.clone(),
        })
    }

    /// `create` takes a name, and returns a file to write.
    pub async fn export(&self, request: JsValue, create: Function) -> Result<()> {
        let create = &|name: &str| {
            let file = create
                .call1(&JsValue::NULL, &name.into())
                .map_err(|_| error!(Io, "{name} could not be made"))?;
            Ok(LentFile::new(file.unchecked_into()) as Rc<dyn Sink>)
        };
        match from_js(request, "export")? {
            Export::Hf {} => hugging_face::export(self.artifact()?, create).await?,
            Export::Onnx { context, codebooks } => {
                onnx::export(self.artifact()?, context.unwrap_or(1024), codebooks, create).await?;
            }
        }
        Ok(())
    }
}

#[wasm_bindgen]
impl Reply {
    /// An iterator result: the next piece of text or, when done, the stop reason.
    pub async fn next(&mut self) -> Result<JsValue> {
        // It is put back only after a step that worked, so that a lost device is not used again.
        let (device, mut model) = self
            .model
            .take()
            .ok_or_else(|| error!(Device, "this reply has failed"))?;
        let piece = self.generation.next(&mut *model).await?;
        self.model = Some((device, model));
        Ok(to_js(&match piece {
            Some(text) => json!({ "done": false, "value": text }),
            None => json!({ "done": true, "value": self.generation.stop_reason }),
        }))
    }
}

impl Drop for Reply {
    fn drop(&mut self) {
        self.idle.replace(self.model.take());
    }
}
