//! An open artifact, and replies from it.

use hexquant_core::artifact::Artifact;
use hexquant_core::backend::{self, DeviceChoice};
use hexquant_core::runtime::{Generation, GenerationOptions, Simulator};
use hexquant_core::text::Message;
use serde::Deserialize;
use serde_json::json;
use wasm_bindgen::prelude::*;

use crate::blob::BlobFile;
use crate::convert::{Result, from_js, to_js};

#[wasm_bindgen]
pub struct Model(Artifact);

/// Each reply has its own cache, so several may be under way at once.
#[wasm_bindgen]
pub struct Reply {
    generation: Generation,
    simulator: Simulator,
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

#[wasm_bindgen]
impl Model {
    pub async fn open(blob: web_sys::Blob, name: String) -> Result<Model> {
        Ok(Self(Artifact::open(BlobFile::new(name, blob)).await?))
    }

    pub fn describe(&self) -> JsValue {
        to_js(&json!({ "summary": self.0.summary(), "report": self.0.report, "recipe": self.0.plan.recipe.to_toml() }))
    }

    pub async fn reply(&self, request: JsValue) -> Result<Reply> {
        let (request, tokenizer) = (from_js::<Request>(request, "generate")?, self.0.tokenizer().await?);
        let prompt = match &request.messages {
            Some(messages) => tokenizer.encode_chat(messages, true)?,
            None => tokenizer.encode_document(&request.raw)?,
        };
        let generation = Generation::new(&tokenizer, prompt, request.options)?;
        let context = generation.context_needed(self.0.plan.config.max_positions())?;
        let backend = backend::open(request.device.unwrap_or_default()).await?;
        Ok(Reply { generation, simulator: Simulator::new(backend, &self.0, context).await? })
    }
}

#[wasm_bindgen]
impl Reply {
    /// An iterator result: the next piece of text or, when done, the stop reason.
    pub async fn next(&mut self) -> Result<JsValue> {
        Ok(to_js(&match self.generation.next(&mut self.simulator).await? {
            Some(text) => json!({ "done": false, "value": text }),
            None => json!({ "done": true, "value": self.generation.stop_reason }),
        }))
    }
}
