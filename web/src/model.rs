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
    CodecSimulator, Generation, GenerationOptions, Original, Prompt, Simulator, Step,
    longest_context, reusable_context,
};
use hexquant_core::text::{Message, Tokenizer};
use js_sys::Function;
use serde::Deserialize;
use serde_json::json;
use wasm_bindgen::prelude::*;

use crate::checkpoint::Checkpoint;
use crate::convert::{Result, from_js, to_js};
use crate::files::{JsFile, LentFile};

/// A short prompt gets a cache this long all the same, so that later replies can use the loaded model.
const SHORTEST_CONTEXT: usize = 1024;
const DEFAULT_EXPORT_CONTEXT: usize = 1024;

enum Weights {
    Quantized(Box<Artifact>),
    Float(Rc<checkpoint::Checkpoint>),
}

/// A language model with its weights on a device, and its cache.
struct Loaded {
    device: DeviceChoice,
    model: Box<dyn Step>,
}

/// A loaded model that no reply is using waits here, so that the next reply need not load it again.
type Idle = Rc<RefCell<Option<Loaded>>>;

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
    /// This is `None` once a step has failed.
    loaded: Option<Loaded>,
    idle: Idle,
}

#[derive(Deserialize)]
struct Request {
    /// A request has either these messages, or `raw` text to continue.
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
        let backend = backend::open(device).await?;
        match &self.weights {
            Weights::Quantized(artifact) => CodecSimulator::new(backend, artifact, codebooks),
            Weights::Float(checkpoint) => {
                CodecSimulator::original(backend, checkpoint, codebooks).await
            }
        }
    }

    /// The tokenizer is built at the first reply, and kept.
    async fn tokenizer(&self) -> hexquant_core::Result<Rc<Tokenizer>> {
        self.config().language()?;
        if let Some(known) = self.tokenizer.borrow().clone() {
            return Ok(known);
        }
        let tokenizer = match &self.weights {
            Weights::Quantized(artifact) => artifact.tokenizer().await?,
            Weights::Float(checkpoint) => Tokenizer::read(checkpoint).await?,
        };
        let tokenizer = Rc::new(tokenizer);
        self.tokenizer.replace(Some(tokenizer.clone()));
        Ok(tokenizer)
    }

    /// The idle model if it suits the reply, or else one that is newly loaded.
    async fn load_for(
        &self,
        generation: &Generation,
        device: DeviceChoice,
    ) -> hexquant_core::Result<Loaded> {
        let max_positions = self.config().language()?.max_position_embeddings;
        let needed = generation.context_needed(max_positions)?;
        // An idle model that does not suit is dropped here, so that two are never in memory.
        if let Some(idle) = self.idle.take()
            && idle.device == device
            && idle.model.context() >= needed
        {
            return Ok(idle);
        }
        let context = reusable_context(needed, SHORTEST_CONTEXT, longest_context(max_positions));
        let backend = backend::open(device).await?;
        let model: Box<dyn Step> = match &self.weights {
            Weights::Quantized(artifact) => {
                Box::new(Simulator::new(backend, artifact, context).await?)
            }
            Weights::Float(checkpoint) => Box::new(Original::new(backend, checkpoint).await?),
        };
        Ok(Loaded { device, model })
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
        let confirmed = checkpoint.0.confirmed().await?;
        Ok(Self::new(Weights::Float(Rc::new(confirmed))))
    }

    pub fn describe(&self) -> JsValue {
        let Weights::Quantized(artifact) = &self.weights else {
            return to_js(&json!({ "model": self.config() }));
        };
        to_js(&json!({
            "model": self.config(),
            "summary": artifact.summary(),
            "report": artifact.report,
            "recipe": artifact.plan.recipe.to_toml(),
        }))
    }

    pub async fn reply(&self, request: JsValue) -> Result<Reply> {
        let request: Request = from_js(request, "generate")?;
        let prompt = match request.messages {
            Some(messages) => Prompt::Messages(messages),
            None => Prompt::Raw(request.raw),
        };
        let options = GenerationOptions {
            speculate: None,
            ..request.options
        };
        let tokenizer = self.tokenizer().await?;
        let generation = Generation::from_prompt(&tokenizer, &prompt, options)?;
        let device = request.device.unwrap_or_default();
        let loaded = self.load_for(&generation, device).await?;
        Ok(Reply {
            generation,
            loaded: Some(loaded),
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
                let context = context.unwrap_or(DEFAULT_EXPORT_CONTEXT);
                onnx::export(self.artifact()?, context, codebooks, create).await?;
            }
        }
        Ok(())
    }
}

#[wasm_bindgen]
impl Reply {
    /// An iterator result: the next piece of text or, when done, the stop reason.
    pub async fn next(&mut self) -> Result<JsValue> {
        // The model is put back only after a step that worked, so that a lost device is not used again.
        let Some(mut loaded) = self.loaded.take() else {
            return Err(error!(Device, "this reply has failed").into());
        };
        let piece = self.generation.next(&mut *loaded.model).await?;
        self.loaded = Some(loaded);
        let result = match piece {
            Some(text) => json!({ "done": false, "value": text }),
            None => json!({ "done": true, "value": self.generation.stop_reason }),
        };
        Ok(to_js(&result))
    }
}

impl Drop for Reply {
    fn drop(&mut self) {
        self.idle.replace(self.loaded.take());
    }
}
