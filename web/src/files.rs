//! The files and folders that the worker lends us, behind the core's traits. `ts/files.ts` declares them.

use std::cell::Cell;
use std::rc::Rc;

use async_trait::async_trait;
use hexquant_core::io::{Folder, Sink, Source, Store};
use hexquant_core::models::ModelConfig;
use hexquant_core::tasks::{self, DataKind};
use hexquant_core::{Error, Result, ensure, error};
use wasm_bindgen::prelude::*;

use crate::convert::{Thrown, describe};

// Offsets are `f64`, which is exact far beyond any file's size.
#[wasm_bindgen]
extern "C" {
    #[wasm_bindgen(typescript_type = "object")]
    pub type JsFile;
    #[wasm_bindgen(method, getter)]
    fn name(this: &JsFile) -> String;
    #[wasm_bindgen(method)]
    fn size(this: &JsFile) -> f64;
    #[wasm_bindgen(method, getter, js_name = prepare)]
    fn preparer(this: &JsFile) -> JsValue;
    #[wasm_bindgen(method, catch)]
    async fn prepare(this: &JsFile, offset: f64, len: usize) -> Thrown<JsValue>;
    #[wasm_bindgen(method, catch)]
    fn read(this: &JsFile, offset: f64, bytes: &mut [u8]) -> Thrown<()>;
    #[wasm_bindgen(method, catch)]
    fn write(this: &JsFile, offset: f64, bytes: &[u8]) -> Thrown<()>;
    #[wasm_bindgen(method, catch)]
    fn truncate(this: &JsFile, len: f64) -> Thrown<()>;

    #[wasm_bindgen(typescript_type = "object")]
    pub type JsFolder;
    #[wasm_bindgen(method, getter)]
    fn name(this: &JsFolder) -> String;
    #[wasm_bindgen(method, catch, js_name = open)]
    async fn open_file(this: &JsFolder, name: &str) -> Thrown<JsValue>;
}

pub struct LentFile {
    name: String,
    file: JsFile,
    size: Cell<u64>,
}

/// The folder of the built-in data, or the Hub's cache.
pub struct LentFolder {
    name: String,
    folder: JsFolder,
}

impl LentFile {
    pub fn new(file: JsFile) -> Rc<Self> {
        Rc::new(Self {
            name: file.name(),
            size: Cell::new(file.size() as u64),
            file,
        })
    }

    fn unwritable(&self, cause: &JsValue) -> Error {
        let name = &self.name;
        let cause = describe(cause);
        error!(
            Io,
            "{name} failed: {cause}. Free some disk space, or leave private browsing."
        )
    }

    fn unreadable(&self, cause: &JsValue) -> Error {
        let name = &self.name;
        let cause = describe(cause);
        error!(
            Io,
            "{name} can't be read: {cause}. Check that it is unchanged."
        )
    }
}

pub fn sources(files: Vec<JsFile>) -> Vec<Rc<dyn Source>> {
    files
        .into_iter()
        .map(|file| LentFile::new(file) as Rc<dyn Source>)
        .collect()
}

/// The user's data. Of several files, only those of the model's kind count, as in a folder of speech with transcripts.
pub fn data(files: Vec<JsFile>, model: &ModelConfig) -> Result<Vec<Rc<dyn Source>>> {
    let mut sources = sources(files);
    if sources.len() <= 1 {
        return Ok(sources);
    }
    let DataKind {
        name: kind,
        has_extension,
        ..
    } = tasks::of(model).data_kind();
    sources.retain(|file| file.size() > 0 && has_extension(file.name()));
    ensure!(
        !sources.is_empty(),
        Io,
        "the data holds no {kind} file. Check it."
    );
    Ok(sources)
}

impl LentFolder {
    pub fn new(folder: JsFolder) -> Self {
        Self {
            name: folder.name(),
            folder,
        }
    }
}

#[async_trait(?Send)]
impl Folder for LentFolder {
    fn name(&self) -> &str {
        &self.name
    }

    async fn open(&self, file: &str) -> Result<Option<Rc<dyn Source>>> {
        let failed = |cause| error!(Io, "{} failed: {}", self.name, describe(&cause));
        let file = self.folder.open_file(file).await.map_err(failed)?;
        if file.is_undefined() {
            return Ok(None);
        }
        Ok(Some(LentFile::new(file.unchecked_into())))
    }
}

#[async_trait(?Send)]
impl Source for LentFile {
    fn name(&self) -> &str {
        &self.name
    }

    fn size(&self) -> u64 {
        self.size.get()
    }

    async fn read(&self, offset: u64, len: usize) -> Result<Vec<u8>> {
        let failed = |cause| self.unreadable(&cause);
        let offset = offset as f64;
        let mut bytes = vec![0; len];
        if self.file.preparer().is_function() {
            self.file.prepare(offset, len).await.map_err(failed)?;
        }
        self.file.read(offset, &mut bytes).map_err(failed)?;
        Ok(bytes)
    }
}

#[async_trait(?Send)]
impl Sink for LentFile {
    async fn append(&self, bytes: &[u8]) -> Result<()> {
        let failed = |cause| self.unwritable(&cause);
        let end = self.size();
        self.file.write(end as f64, bytes).map_err(failed)?;
        self.size.set(end + bytes.len() as u64);
        Ok(())
    }
}

#[async_trait(?Send)]
impl Store for LentFile {
    async fn truncate(&self, len: u64) -> Result<()> {
        let failed = |cause| self.unwritable(&cause);
        self.file.truncate(len as f64).map_err(failed)?;
        self.size.set(len);
        Ok(())
    }
}
