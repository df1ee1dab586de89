//! Planning, quantizing, and checking the device that will do it.

use std::rc::Rc;

use hexquant_core::backend::gpu::Gpu;
use hexquant_core::backend::{self, Backend, DeviceChoice};
use hexquant_core::calibrate::{self, BuiltIn, Effort, Options};
use hexquant_core::quant::KvFormat;
use hexquant_core::recipe::{Budget, Recipe};
use hexquant_core::text::Windows;
use js_sys::Function;
use serde::Deserialize;
use serde_json::{Value, json};
use wasm_bindgen::prelude::*;

use crate::checkpoint::Checkpoint;
use crate::convert::{Result, from_js, to_js};
use crate::files::{JsFile, JsFolder, LentFolder, data};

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
    fn options(&self) -> hexquant_core::Result<Options> {
        let recipe = match &self.recipe {
            Value::Null => Recipe::preset("auto")?,
            // No preset's name has an equals sign or a line end.
            Value::String(text) if text.contains(['=', '\n']) => Recipe::from_toml(text, "recipe")?,
            Value::String(name) => Recipe::preset(name)?,
            object => Recipe::from_json(object.clone())?,
        };
        let budget: Option<Budget> = match &self.budget {
            Value::Null => None,
            Value::String(size) => Some(size.parse()?),
            bytes => Some(bytes.to_string().parse()?),
        };
        let defaults = Options::new(recipe.overridden(budget, self.kv));
        Ok(Options {
            activation_memory: self.activation_memory.unwrap_or(defaults.activation_memory),
            effort: self.effort.unwrap_or_default(),
            windows: Windows {
                count: self.windows,
                len: self.window_length,
            },
            calibration_only: self.calibration_only,
            seed: self.seed.unwrap_or_default(),
            report: self.report.unwrap_or(true),
            ..defaults
        })
    }
}

#[wasm_bindgen]
pub async fn plan(checkpoint: &Checkpoint, settings: JsValue) -> Result<JsValue> {
    let options = from_js::<Settings>(settings, "options")?.options()?;
    Ok(to_js(&calibrate::forecast(&checkpoint.0, &options).await?))
}

/// Leaves the artifact in `folder`, and resolves to a `Run`.
#[wasm_bindgen]
pub async fn quantize(
    checkpoint: &Checkpoint,
    settings: JsValue,
    calibration: Vec<JsFile>,
    built_in: JsFolder,
    folder: JsFolder,
    on_progress: Function,
) -> Result<JsValue> {
    let settings: Settings = from_js(settings, "options")?;
    let (calibration, built_in) = (
        data(calibration, &checkpoint.0.config)?,
        BuiltIn(Rc::new(LentFolder::new(built_in))),
    );
    let (options, backend) = (
        Options {
            calibration,
            built_in,
            ..settings.options()?
        },
        backend::open(settings.device.unwrap_or_default()).await?,
    );
    let on_progress = |progress: calibrate::Progress| {
        let mut progress = json!(progress);
        progress["device"] = json!(backend.info());
        _ = on_progress.call1(&JsValue::NULL, &to_js(&progress));
    };
    let failure = calibrate::quantize(
        backend.clone(),
        &checkpoint.0,
        &options,
        &LentFolder::new(folder),
        &on_progress,
    )
    .await?;
    let failure = failure.map(|failure| failure.message);
    Ok(to_js(
        &json!({ "device": backend.info(), "dispatches": backend.dispatches(), "report_failure": failure }),
    ))
}

/// Resolves to a `DeviceCheck`: of the device that would be used, with the adapter that there is.
#[wasm_bindgen(js_name = checkDevice)]
pub async fn check_device(choice: JsValue) -> Result<JsValue> {
    let backend = backend::open(from_js(choice, "device")?).await?;
    let mut check = json!(calibrate::check_device(&*backend).await?);
    check["adapter"] = json!(Gpu::open(None).await.ok().map(|gpu| gpu.info()));
    Ok(to_js(&check))
}
