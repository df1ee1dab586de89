//! A model as the user gave it: files, or an id on the Hub.

use std::collections::BTreeMap;
use std::rc::Rc;

use hexquant_core::checkpoint::{self, LearnedRotations};
use hexquant_core::error;
use hexquant_core::io::{FileList, Folder, MemoryWorkspace};
use wasm_bindgen::prelude::*;

use crate::convert::Result;
use crate::files::{JsFile, LentFile, sources};
use crate::hub::{self, JsAccount};

#[wasm_bindgen]
pub struct Checkpoint(pub(crate) Rc<checkpoint::Checkpoint>);

impl Checkpoint {
    /// Copies a model on the Hub into memory, since its weights are read several times.
    pub(crate) async fn fetch(&self) -> hexquant_core::Result<()> {
        const MAX_BYTES: u64 = 1_500_000_000;
        match self.0.folder.remote_bytes() {
            ..MAX_BYTES => {
                self.0
                    .folder
                    .download(&MemoryWorkspace::default(), &|_| ())
                    .await
            }
            _ => Ok(()),
        }
    }
}

#[wasm_bindgen]
impl Checkpoint {
    /// `model` is a Hugging Face id if there are no files, and otherwise only a name.
    pub async fn open(
        model: String,
        given: Vec<JsFile>,
        rotation: Option<JsFile>,
        endpoint: Option<String>,
        token: Option<String>,
        account: Option<JsAccount>,
    ) -> Result<Checkpoint> {
        let mut files = BTreeMap::new();
        for file in sources(given) {
            let name = file.name().to_owned();
            if files.insert(name.clone(), file).is_some() {
                return Err(error!(
                    Input,
                    "two files are called {name}. Choose the files of one model."
                )
                .into());
            }
        }
        let folder: Rc<dyn Folder> = match files.is_empty() {
            true => Rc::new(hub::open(&model, endpoint, token, account).await?),
            false => Rc::new(FileList { name: model, files }),
        };
        let mut opened = checkpoint::Checkpoint::open(folder).await?;
        if let Some(file) = rotation {
            opened.rotations =
                Some(LearnedRotations::read(LentFile::new(file), &opened.config).await?);
        }
        Ok(Self(Rc::new(opened)))
    }
}
