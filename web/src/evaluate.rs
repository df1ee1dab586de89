//! Scores an artifact against its original, on the user's own data.

use hexquant_core::backend::{self, DeviceChoice};
use hexquant_core::tasks::{self, Scoring, ScoringOptions, confirm_reference};
use hexquant_core::text::Windows;
use js_sys::Function;
use serde::Deserialize;
use wasm_bindgen::prelude::*;

use crate::checkpoint::Checkpoint;
use crate::convert::{Result, from_js, to_js};
use crate::files::{self, JsFile};
use crate::model::Model;

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase", deny_unknown_fields)]
struct Settings {
    device: Option<DeviceChoice>,
    windows: Option<usize>,
    window_length: Option<usize>,
    codebooks: Option<usize>,
}

#[wasm_bindgen]
pub async fn evaluate(
    model: &Model,
    checkpoint: &Checkpoint,
    data: Vec<JsFile>,
    settings: JsValue,
    listener: Function,
) -> Result<JsValue> {
    let settings = from_js::<Settings>(settings, "options")?;
    let artifact = model.artifact()?;
    let data = files::data(data, model.config())?;
    let options = ScoringOptions {
        windows: Windows {
            count: settings.windows,
            len: settings.window_length,
        },
        codebooks: settings.codebooks,
    };
    let scorer = tasks::of(model.config())
        .scorer(artifact, data, options)
        .await?;
    let backend = backend::open(settings.device.unwrap_or_default()).await?;
    checkpoint.fetch().await?;
    let scoring = Scoring {
        backend: &backend,
        artifact,
        reference: &confirm_reference(artifact, &checkpoint.0).await?,
        runner: None,
        diagnoses: false,
        on_progress: &|share| _ = listener.call1(&JsValue::NULL, &share.into()),
    };
    Ok(to_js(&scorer.score(scoring).await?))
}
