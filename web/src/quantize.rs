//! Planning, quantizing, and checking the device that will do it.

use std::rc::Rc;

use hexquant_core::backend::gpu::Gpu;
use hexquant_core::backend::{self, Backend, DeviceChoice};
use hexquant_core::calibrate::Effort;
use hexquant_core::data::BuiltIn;
use hexquant_core::job::{self, Options};
use hexquant_core::quant::KvFormat;
use hexquant_core::recipe::{Budget, Recipe};
use hexquant_core::run_folder::{Caller, RunFolder};
use hexquant_core::text::Windows;
use js_sys::Function;
use serde::Deserialize;
use serde_json::{Value, json};
use wasm_bindgen::prelude::*;

use crate::checkpoint::Checkpoint;
use crate::convert::{Result, from_js, to_js};
use crate::files::{JsFile, JsFolder, LentFolder, data};
use crate::storage::{JsStorage, LentStorage};

/// The plain-data part of the package's `QuantizeOptions`.
#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase", deny_unknown_fields)]
struct Settings {
    recipe: Value,
    budget: Value,
    kv: Option<KvFormat>,
    effort: Option<Effort>,
    calibration_only: bool,
    device: Option<DeviceChoice>,
    windows: Option<usize>,
    window_length: Option<usize>,
    seed: Option<u64>,
    report: Option<bool>,
    activation_memory: Option<u64>,
}

impl Settings {
    fn recipe(&self) -> hexquant_core::Result<Recipe> {
        match &self.recipe {
            Value::Null => Recipe::preset("auto"),
            // No preset's name has an equals sign or a line end.
            Value::String(text) if text.contains(['=', '\n']) => Recipe::from_toml(text, "recipe"),
            Value::String(name) => Recipe::preset(name),
            object => Recipe::from_json(object.clone()),
        }
    }

    fn budget(&self) -> hexquant_core::Result<Option<Budget>> {
        Ok(match &self.budget {
            Value::Null => None,
            Value::String(size) => Some(size.parse()?),
            bytes => Some(bytes.to_string().parse()?),
        })
    }

    fn options(&self) -> hexquant_core::Result<Options> {
        let recipe = self.recipe()?;
        let budget = self.budget()?;
        let mut options = Options::new(recipe.overridden(budget, self.kv));
        options.effort = self.effort.unwrap_or_default();
        options.windows = Windows {
            count: self.windows,
            len: self.window_length,
        };
        options.calibration_only = self.calibration_only;
        options.seed = self.seed.unwrap_or_default();
        options.report = self.report.unwrap_or(true);
        if let Some(bytes) = self.activation_memory {
            options.activation_memory = bytes;
        }
        Ok(options)
    }
}

/// Resolves to a `Plan`.
#[wasm_bindgen]
pub async fn plan(checkpoint: &Checkpoint, settings: JsValue) -> Result<JsValue> {
    let settings: Settings = from_js(settings, "options")?;
    let options = settings.options()?;
    let forecast = job::forecast(&checkpoint.0, &options).await?;
    Ok(to_js(&forecast))
}

/// Has `storage` publish the artifact, and resolves to a `Run`.
#[wasm_bindgen]
pub async fn quantize(
    checkpoint: &Checkpoint,
    settings: JsValue,
    calibration: Vec<JsFile>,
    built_in: JsFolder,
    storage: JsStorage,
    on_progress: Function,
) -> Result<JsValue> {
    let checkpoint = &checkpoint.0;
    let settings: Settings = from_js(settings, "options")?;
    let mut options = settings.options()?;
    options.calibration = data(calibration, &checkpoint.config)?;
    options.built_in = BuiltIn(Rc::new(LentFolder::new(built_in)));
    let backend = backend::open(settings.device.unwrap_or_default()).await?;
    let folder = RunFolder::claim(LentStorage::new(storage), Caller::Package).await?;

    let on_progress = |progress: job::Progress| {
        let mut progress = json!(progress);
        progress["device"] = json!(backend.info());
        _ = on_progress.call1(&JsValue::NULL, &to_js(&progress));
    };
    let storage = folder.storage();
    let outcome = job::quantize(backend.clone(), checkpoint, &options, storage, &on_progress).await;
    let report_failure = match outcome {
        Ok(outcome) => outcome.report_failure,
        Err(failure) => return Err(folder.abandon(failure).await.into()),
    };
    let published = storage.publish().await;
    folder.finish(published).await?;

    Ok(to_js(&json!({
        "device": backend.info(),
        "dispatches": backend.dispatches(),
        "report_failure": report_failure.map(|failure| failure.message),
    })))
}

/// Resolves to a `DeviceCheck` of the device that would be used. It also names any adapter.
#[wasm_bindgen(js_name = checkDevice)]
pub async fn check_device(choice: JsValue) -> Result<JsValue> {
    let backend = backend::open(from_js(choice, "device")?).await?;
    let check = job::check_device(&*backend).await?;
    let adapter = Gpu::open(None).await.ok().map(|gpu| gpu.info());
    let mut check = json!(check);
    check["adapter"] = json!(adapter);
    Ok(to_js(&check))
}
