//! The text and speech that calibration and the report use. A browser fetches them; elsewhere they are in the program.

use std::rc::Rc;

use crate::io::{FileList, Folder, MemoryFile, Source};
use crate::{Result, error};

macro_rules! embedded {
    ($($name:literal),*) => {
        #[cfg(not(target_arch = "wasm32"))]
        const FILES: &[(&str, &[u8])] = &[$(($name, include_bytes!(concat!("../../data/", $name)))),*];
        #[cfg(target_arch = "wasm32")]
        const FILES: &[(&str, &[u8])] = &[];
    };
}

embedded!(
    "calibration.jsonl",
    "held-out.jsonl",
    "calibration.ogg",
    "held-out.ogg"
);

/// Model-written chat, prose, code, arithmetic and several languages, and synthesized speech.
#[derive(Clone)]
pub struct BuiltIn(pub Rc<dyn Folder>);

impl Default for BuiltIn {
    fn default() -> Self {
        let file = |&(name, bytes): &(&str, &[u8])| {
            (name.into(), MemoryFile::new(name, bytes) as Rc<dyn Source>)
        };
        Self(Rc::new(FileList {
            name: "the built-in data".into(),
            files: FILES.iter().map(file).collect(),
        }))
    }
}

impl BuiltIn {
    /// Opens `calibration` or `held-out`, with the extension `jsonl` for text or `ogg` for speech. The held-out data is
    /// more of the same on other subjects, which calibration never sees.
    pub async fn open(&self, name: &str) -> Result<Rc<dyn Source>> {
        self.0.open(name).await?.ok_or_else(|| {
            error!(
                Io,
                "{} lacks {name}. Install hexquant again.",
                self.0.name()
            )
        })
    }
}
