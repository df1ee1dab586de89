//! Scores an artifact against its original, on the user's own data.

use hexquant_core::audio::AudioReader;
use hexquant_core::backend::{self, DeviceChoice};
use hexquant_core::runtime::{CodecEvaluation, CodecSimulator, Evaluation, confirm_reference};
use hexquant_core::text::{Corpus, Windows};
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
    let backend = backend::open(settings.device.unwrap_or_default()).await?;
    let on_progress = &|share: f32| _ = listener.call1(&JsValue::NULL, &share.into());
    checkpoint.fetch().await?;
    let reference = &confirm_reference(artifact, &checkpoint.0).await?;
    if let Ok(config) = artifact.codec() {
        let mut codec = CodecSimulator::new(backend.clone(), artifact, settings.codebooks)?;
        let mut evaluation = CodecEvaluation::new(backend, reference, settings.codebooks).await?;
        for (index, file) in data.iter().enumerate() {
            let clip = AudioReader::from_source(&**file, config.sampling_rate).await?;
            evaluation
                .add(&mut codec, clip, &|share| {
                    on_progress((index as f32 + share) / data.len() as f32);
                })
                .await?;
        }
        return Ok(to_js(&evaluation.quality()));
    }
    let (wanted, limit) = (
        Windows {
            count: settings.windows,
            len: settings.window_length,
        },
        model.config().max_positions(),
    );
    let tokenizer = artifact.tokenizer().await?;
    let windows = &Corpus::new(&data)
        .passages(&tokenizer, wanted, Evaluation::DEFAULT_WINDOWS, limit)
        .await?;
    Ok(to_js(
        &Evaluation {
            backend,
            artifact,
            reference,
            windows,
            on_progress,
        }
        .simulate(None)
        .await?,
    ))
}
