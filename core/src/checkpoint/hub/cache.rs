//! The cache in which Hugging Face's own tools keep what they download. We only read it.

use std::rc::Rc;

use super::ModelId;
use crate::Result;
use crate::io::{Folder, Source, read_text};

/// The user's environment, as `huggingface_hub` reads it.
#[derive(Debug, PartialEq, serde::Serialize)]
pub struct Environment {
    pub endpoint: Option<String>,
    pub token: Option<String>,
    /// Where `hf auth login` saves a token, which serves if there is no other.
    pub token_path: String,
    pub cache: String,
    pub offline: bool,
    /// How long a server may send nothing.
    pub stall_seconds: u32,
}

impl Environment {
    pub const DEFAULT_STALL_SECONDS: u32 = 10;

    /// `variable` looks one up by its name.
    pub fn read(user_folder: &str, variable: impl Fn(&str) -> Option<String>) -> Self {
        let first = |names: &[&str]| {
            names
                .iter()
                .filter_map(|name| variable(name))
                .find(|value| !value.trim().is_empty())
        };
        let path = |names: &[&str]| {
            first(names).map(|path| {
                path.strip_prefix("~/")
                    .map_or(path.clone(), |rest| format!("{user_folder}/{rest}"))
            })
        };
        let caches = path(&["XDG_CACHE_HOME"]).unwrap_or(format!("{user_folder}/.cache"));
        let home = path(&["HF_HOME"]).unwrap_or(format!("{caches}/huggingface"));
        let is_true =
            |value: String| ["1", "ON", "YES", "TRUE"].contains(&value.to_uppercase().as_str());
        let stall_seconds =
            first(&["HF_HUB_DOWNLOAD_TIMEOUT"]).and_then(|seconds| seconds.parse().ok());
        Self {
            endpoint: first(&["HF_ENDPOINT"]),
            token: first(&["HF_TOKEN", "HUGGING_FACE_HUB_TOKEN"]),
            token_path: path(&["HF_TOKEN_PATH"]).unwrap_or(format!("{home}/token")),
            cache: path(&["HF_HUB_CACHE", "HUGGINGFACE_HUB_CACHE"])
                .unwrap_or(format!("{home}/hub")),
            offline: first(&["HF_HUB_OFFLINE", "TRANSFORMERS_OFFLINE"]).is_some_and(is_true),
            stall_seconds: stall_seconds.unwrap_or(Self::DEFAULT_STALL_SECONDS),
        }
    }
}

pub struct Cache {
    pub folder: Rc<dyn Folder>,
    /// Whether the Hub is never to be asked.
    pub offline: bool,
}

pub(super) fn is_commit(text: &str) -> bool {
    text.len() == 40 && text.bytes().all(|byte| byte.is_ascii_hexdigit())
}

impl Cache {
    /// The commit that the revision stood for when it was last downloaded.
    pub(super) async fn commit(&self, id: &ModelId) -> Result<Option<String>> {
        if is_commit(&id.revision) {
            return Ok(Some(id.revision.clone()));
        }
        let Some(file) = self.open(id, &format!("refs/{}", id.revision)).await? else {
            return Ok(None);
        };
        Ok(Some(read_text(&*file).await?.trim().to_owned()).filter(|commit| is_commit(commit)))
    }

    pub(super) async fn file(
        &self,
        id: &ModelId,
        commit: &str,
        file: &str,
    ) -> Result<Option<Rc<dyn Source>>> {
        self.open(id, &format!("snapshots/{commit}/{file}")).await
    }

    async fn open(&self, id: &ModelId, path: &str) -> Result<Option<Rc<dyn Source>>> {
        self.folder
            .open(&format!(
                "models--{}/{path}",
                id.repository.replace('/', "--")
            ))
            .await
    }
}
