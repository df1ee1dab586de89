//! Quantizing and planning, from the files that a user dropped.

use std::collections::BTreeMap;
use std::rc::Rc;

use hexquant_core::backend::{self, DeviceChoice};
use hexquant_core::calibrate::{self, Effort, Options};
use hexquant_core::checkpoint::Checkpoint;
use hexquant_core::error;
use hexquant_core::io::{FileList, Source};
use hexquant_core::quant::KvFormat;
use hexquant_core::recipe::{Budget, Recipe};
use hexquant_core::text::{Corpus, Windows};
use js_sys::{Function, Reflect};
use serde::Deserialize;
use serde_json::{Value, json};
use wasm_bindgen::prelude::*;
use web_sys::File;

use crate::blob::BlobFile;
use crate::convert::{Result, from_js, to_js};

/// The plain-data part of the package's `QuantizeOptions`.
#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase", deny_unknown_fields)]
struct Settings {
    recipe: Value,
    budget: Value,
    kv: Option<KvFormat>,
    effort: Option<Effort>,
    device: Option<DeviceChoice>,
    windows: Option<usize>,
    window_length: Option<usize>,
    seed: Option<u64>,
    report: Option<bool>,
}

impl Settings {
    fn options(&self) -> hexquant_core::Result<Options> {
        let recipe = match &self.recipe {
            Value::Null => Recipe::preset("auto")?,
            // No preset's name has an equals sign, and no recipe file lacks one.
            Value::String(text) if text.contains('=') => Recipe::from_toml(text, "recipe")?,
            Value::String(name) => Recipe::preset(name)?,
            object => Recipe::from_json(object.clone())?,
        };
        let budget: Option<Budget> = match &self.budget {
            Value::Null => None,
            Value::String(size) => Some(size.parse()?),
            bytes => Some(bytes.to_string().parse()?),
        };
        Ok(Options {
            effort: self.effort.unwrap_or_default(),
            windows: Windows { count: self.windows, len: self.window_length },
            seed: self.seed.unwrap_or_default(),
            report: self.report.unwrap_or(true),
            ..Options::new(recipe.overridden(budget, self.kv))
        })
    }
}

async fn open_checkpoint(dropped: Vec<File>) -> hexquant_core::Result<Checkpoint> {
    let mut files = BTreeMap::<String, Rc<dyn Source>>::new();
    for file in dropped {
        let name = file.name();
        if files.insert(name.clone(), BlobFile::new(name.clone(), file.into())).is_some() {
            return Err(error!(Input, "two files are called {name}. Choose the files of one model."));
        }
    }
    Checkpoint::open(Rc::new(FileList { name: "the chosen files".into(), files })).await
}

#[wasm_bindgen]
pub async fn plan(files: Vec<File>, settings: JsValue) -> Result<JsValue> {
    let options = from_js::<Settings>(settings, "options")?.options()?;
    Ok(to_js(&calibrate::forecast(&open_checkpoint(files).await?, &options).await?))
}

/// Resolves to the artifact's `blob`, and a `run` that says where the work was done.
#[wasm_bindgen]
pub async fn quantize(
    files: Vec<File>,
    settings: JsValue,
    calibration: Option<File>,
    on_progress: Function,
) -> Result<JsValue> {
    let settings: Settings = from_js(settings, "options")?;
    let (mut options, checkpoint) = (settings.options()?, open_checkpoint(files).await?);
    if let Some(file) = calibration {
        options.calibration = Some(Corpus::read(&*BlobFile::new(file.name(), file.into())).await?);
    }
    let (backend, store) = (backend::open(settings.device.unwrap_or_default()).await?, BlobFile::empty("the artifact"));

    let on_progress = |calibrate::Progress { stage, fraction }| {
        _ = on_progress
            .call1(&JsValue::NULL, &to_js(&json!({ "stage": stage, "fraction": fraction, "device": backend.info() })));
    };
    let report_failure =
        calibrate::quantize(backend.clone(), &checkpoint, &options, store.clone(), &on_progress).await?;
    let report_failure = report_failure.map(|failure| failure.message);
    let run = json!({ "device": backend.info(), "dispatches": backend.dispatches(), "report_failure": report_failure });
    let result = to_js(&json!({ "run": run }));
    Reflect::set(&result, &"blob".into(), &store.blob()).expect("it is a plain object");
    Ok(result)
}
