//! The files and folders that the worker lends us, behind the core's traits. `ts/files.ts` declares them.

use std::cell::Cell;
use std::rc::Rc;

use async_trait::async_trait;
use hexquant_core::audio::has_audio_extension;
use hexquant_core::io::{Folder, Sink, Source, Store, Workspace};
use hexquant_core::models::ModelConfig;
use hexquant_core::text::has_text_extension;
use hexquant_core::{Error, Result, ensure, error};
use wasm_bindgen::prelude::*;

use crate::convert::describe;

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
    async fn prepare(
        this: &JsFile,
        offset: f64,
        len: usize,
    ) -> std::result::Result<JsValue, JsValue>;
    #[wasm_bindgen(method, catch)]
    fn read(this: &JsFile, offset: f64, bytes: &mut [u8]) -> std::result::Result<(), JsValue>;
    #[wasm_bindgen(method, catch)]
    fn write(this: &JsFile, offset: f64, bytes: &[u8]) -> std::result::Result<(), JsValue>;
    #[wasm_bindgen(method, catch)]
    fn truncate(this: &JsFile, len: f64) -> std::result::Result<(), JsValue>;

    #[wasm_bindgen(typescript_type = "object")]
    pub type JsFolder;
    #[wasm_bindgen(method, getter)]
    fn name(this: &JsFolder) -> String;
    #[wasm_bindgen(method, catch, js_name = open)]
    async fn open_file(this: &JsFolder, name: &str) -> std::result::Result<JsValue, JsValue>;
    #[wasm_bindgen(method, js_name = hasRoom)]
    async fn fits(this: &JsFolder, bytes: f64) -> JsValue;
}

pub struct LentFile {
    name: String,
    file: JsFile,
    size: Cell<u64>,
}

/// A run's folder, the built-in data's, or the Hub's cache.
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
        let (name, cause) = (&self.name, describe(cause));
        error!(
            Io,
            "{name} failed: {cause}. Free some disk space, or leave private browsing; the same model and options then go on from the last finished block."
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
    if sources.len() > 1 {
        let is_codec = model.codec().is_ok();
        let is_wanted = if is_codec {
            has_audio_extension
        } else {
            has_text_extension
        };
        sources.retain(|file| file.size() > 0 && is_wanted(file.name()));
        let kind = if is_codec { "audio" } else { "text" };
        ensure!(
            !sources.is_empty(),
            Io,
            "the data holds no {kind} file. Check it."
        );
    }
    Ok(sources)
}

impl LentFolder {
    pub fn new(folder: JsFolder) -> Self {
        Self {
            name: folder.name(),
            folder,
        }
    }

    async fn file(&self, name: &str) -> Result<Option<Rc<LentFile>>> {
        let file = self.folder.open_file(name).await;
        let file =
            file.map_err(|cause| error!(Io, "{} failed: {}", self.name, describe(&cause)))?;
        Ok((!file.is_undefined()).then(|| LentFile::new(file.unchecked_into())))
    }
}

#[async_trait(?Send)]
impl Workspace for LentFolder {
    fn name(&self) -> &str {
        &self.name
    }

    async fn open(&self, file: &str) -> Result<Rc<dyn Store>> {
        Ok(self
            .file(file)
            .await?
            .expect("a run's folder makes what it lacks"))
    }

    async fn has_room(&self, bytes: u64) -> bool {
        self.folder.fits(bytes as f64).await.is_truthy()
    }
}

#[async_trait(?Send)]
impl Folder for LentFolder {
    fn name(&self) -> &str {
        &self.name
    }

    async fn open(&self, file: &str) -> Result<Option<Rc<dyn Source>>> {
        Ok(self.file(file).await?.map(|file| file as Rc<dyn Source>))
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
        let (name, mut bytes) = (&self.name, vec![0; len]);
        let unreadable = |cause| {
            error!(
                Io,
                "{name} can't be read: {}. Check that it is unchanged.",
                describe(&cause)
            )
        };
        if self.file.preparer().is_function() {
            self.file
                .prepare(offset as f64, len)
                .await
                .map_err(unreadable)?;
        }
        self.file
            .read(offset as f64, &mut bytes)
            .map(|()| bytes)
            .map_err(unreadable)
    }
}

#[async_trait(?Send)]
impl Sink for LentFile {
    async fn append(&self, bytes: &[u8]) -> Result<()> {
        self.file
            .write(self.size() as f64, bytes)
            .map_err(|cause| self.unwritable(&cause))?;
        self.size.update(|size| size + bytes.len() as u64);
        Ok(())
    }
}

#[async_trait(?Send)]
impl Store for LentFile {
    async fn truncate(&self, len: u64) -> Result<()> {
        self.file
            .truncate(len as f64)
            .map(|()| self.size.set(len))
            .map_err(|cause| self.unwritable(&cause))
    }
}
