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

    /// Reads the settings through `variable`, which looks up an environment variable by its name.
    pub fn read(user_folder: &str, variable: impl Fn(&str) -> Option<String>) -> Self {
        // Several settings have an older name too, and a blank value counts as none.
        let first = |names: &[&str]| {
            names
                .iter()
                .filter_map(|name| variable(name))
                .find(|value| !value.trim().is_empty())
        };
        let path = |names: &[&str], default: String| match first(names) {
            Some(path) => expand_tilde(path, user_folder),
            None => default,
        };
        let caches = path(&["XDG_CACHE_HOME"], format!("{user_folder}/.cache"));
        let home = path(&["HF_HOME"], format!("{caches}/huggingface"));
        let timeout = first(&["HF_HUB_DOWNLOAD_TIMEOUT"]);
        let stall_seconds = timeout.and_then(|seconds| seconds.parse().ok());
        let offline = first(&["HF_HUB_OFFLINE", "TRANSFORMERS_OFFLINE"]);
        Self {
            endpoint: first(&["HF_ENDPOINT"]),
            token: first(&["HF_TOKEN", "HUGGING_FACE_HUB_TOKEN"]),
            token_path: path(&["HF_TOKEN_PATH"], format!("{home}/token")),
            cache: path(
                &["HF_HUB_CACHE", "HUGGINGFACE_HUB_CACHE"],
                format!("{home}/hub"),
            ),
            offline: offline.is_some_and(|value| is_true(&value)),
            stall_seconds: stall_seconds.unwrap_or(Self::DEFAULT_STALL_SECONDS),
        }
    }
}

fn expand_tilde(path: String, user_folder: &str) -> String {
    match path.strip_prefix("~/") {
        Some(rest) => format!("{user_folder}/{rest}"),
        None => path,
    }
}

fn is_true(value: &str) -> bool {
    ["1", "ON", "YES", "TRUE"].contains(&value.to_uppercase().as_str())
}

pub struct Cache {
    pub folder: Rc<dyn Folder>,
    /// Whether the Hub is never to be asked.
    pub offline: bool,
}

pub(super) fn is_commit(text: &str) -> bool {
    const COMMIT_DIGITS: usize = 40;
    text.len() == COMMIT_DIGITS && text.bytes().all(|byte| byte.is_ascii_hexdigit())
}

impl Cache {
    /// Returns the commit that the revision stood for when it was last downloaded.
    pub(super) async fn commit(&self, id: &ModelId) -> Result<Option<String>> {
        if is_commit(&id.revision) {
            return Ok(Some(id.revision.clone()));
        }
        let Some(file) = self.open(id, &format!("refs/{}", id.revision)).await? else {
            return Ok(None);
        };
        let text = read_text(&*file).await?;
        let commit = text.trim();
        Ok(is_commit(commit).then(|| commit.into()))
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
        let model = id.repository.replace('/', "--");
        self.folder.open(&format!("models--{model}/{path}")).await
    }
}
