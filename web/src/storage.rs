//! The folder that the worker lends to a run. `ts/storage.ts` declares its methods.

use std::rc::Rc;

use async_trait::async_trait;
use hexquant_core::io::Store;
use hexquant_core::run_folder::Storage;
use hexquant_core::{Error, Result, error};
use wasm_bindgen::prelude::*;

use crate::convert::{Thrown, describe};
use crate::files::LentFile;

#[wasm_bindgen]
extern "C" {
    #[wasm_bindgen(typescript_type = "object")]
    pub type JsStorage;
    #[wasm_bindgen(method, getter)]
    fn name(this: &JsStorage) -> String;
    #[wasm_bindgen(method, catch, js_name = tryLock)]
    async fn try_lock(this: &JsStorage) -> Thrown<JsValue>;
    #[wasm_bindgen(method, catch)]
    async fn open(this: &JsStorage, name: &str) -> Thrown<JsValue>;
    #[wasm_bindgen(method, catch, js_name = bytesHeld)]
    async fn bytes_held(this: &JsStorage) -> Thrown<JsValue>;
    #[wasm_bindgen(method, catch, js_name = canGrowBy)]
    async fn can_grow_by(this: &JsStorage, bytes: f64) -> Thrown<JsValue>;
    #[wasm_bindgen(method, catch)]
    async fn publish(this: &JsStorage) -> Thrown<JsValue>;
    #[wasm_bindgen(method, catch)]
    async fn unlock(this: &JsStorage) -> Thrown<JsValue>;
    #[wasm_bindgen(method, catch)]
    async fn remove(this: &JsStorage) -> Thrown<JsValue>;
}

pub struct LentStorage {
    name: String,
    storage: JsStorage,
}

impl LentStorage {
    pub fn new(storage: JsStorage) -> Self {
        Self {
            name: storage.name(),
            storage,
        }
    }

    /// Makes the finished draft the artifact, which removing the folder then spares.
    pub async fn publish(&self) -> Result<()> {
        let published = self.storage.publish().await;
        published.map_err(|cause| self.failed(&cause))?;
        Ok(())
    }

    fn failed(&self, cause: &JsValue) -> Error {
        let cause = describe(cause);
        // A browser ends its messages with a full stop, and Node does not.
        let cause = cause.strip_suffix('.').unwrap_or(&cause);
        error!(Io, "{} failed: {cause}. Free some disk space.", self.name)
    }
}

#[async_trait(?Send)]
impl Storage for LentStorage {
    fn name(&self) -> &str {
        &self.name
    }

    async fn try_lock(&mut self) -> Result<bool> {
        let answer = self.storage.try_lock().await;
        let is_locked = answer.map_err(|cause| self.failed(&cause))?;
        Ok(is_locked.is_truthy())
    }

    async fn open(&self, file: &str) -> Result<Rc<dyn Store>> {
        let opened = self.storage.open(file).await;
        let file = opened.map_err(|cause| self.failed(&cause))?;
        Ok(LentFile::new(file.unchecked_into()))
    }

    async fn bytes_held(&self) -> Result<u64> {
        let answer = self.storage.bytes_held().await;
        let bytes = answer.map_err(|cause| self.failed(&cause))?;
        Ok(bytes.as_f64().unwrap_or_default() as u64)
    }

    async fn can_grow_by(&self, bytes: u64) -> bool {
        let answer = self.storage.can_grow_by(bytes as f64).await;
        answer.is_ok_and(|fits| fits.is_truthy())
    }

    // The run's outcome is settled by now, so a failure to tidy up is not reported.
    async fn unlock(self) {
        _ = self.storage.unlock().await;
    }

    async fn remove(self) {
        _ = self.storage.remove().await;
    }
}
