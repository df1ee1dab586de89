//! A model on the Hugging Face Hub, read by range requests. The platform supplies [`Http`], and a [`Cache`] if it can.

mod cache;
mod client;
mod file;
mod id;

use std::cell::{Cell, OnceCell, RefCell};
use std::collections::BTreeMap;
use std::rc::Rc;

use async_trait::async_trait;

pub use cache::{Cache, Environment};
pub use client::{Http, Response};
pub use id::ModelId;

use self::client::{Client, Failure};
use self::file::RemoteFile;
use crate::io::{Folder, Source, Workspace};
use crate::{Result, ensure, error};

pub const DEFAULT_ENDPOINT: &str = "https://huggingface.co";
/// This much is fetched to learn that a file exists. It holds most headers and settings whole.
const HEAD_BYTES: u64 = 1 << 17;

pub struct Hub {
    client: Rc<Client>,
    cache: Option<Cache>,
    /// Whether only the cache is read, because the user says so or because the Hub can't be reached.
    is_offline: Cell<bool>,
    /// Every file asked for so far, with `None` for those that are not there.
    files: RefCell<BTreeMap<String, Option<Rc<dyn Source>>>>,
    /// The files that were asked for and that the cache lacks.
    remote: RefCell<Vec<Rc<RemoteFile>>>,
}

impl Hub {
    pub fn new(
        http: Box<dyn Http>,
        endpoint: Option<&str>,
        id: &str,
        token: Option<&str>,
        cache: Option<Cache>,
    ) -> Result<Self> {
        let id = ModelId::parse(id).ok_or_else(|| {
            error!(
                Input,
                "{:?} is not a Hugging Face id. Write it as owner/name.",
                id.trim()
            )
        })?;
        let token = token.map(str::trim).filter(|token| !token.is_empty());
        ensure!(
            token.is_none_or(|token| token.bytes().all(|byte| byte.is_ascii_graphic())),
            Input,
            "the Hugging Face token has characters that no token has. Copy it again."
        );
        let endpoint = endpoint.unwrap_or(DEFAULT_ENDPOINT).trim_end_matches('/');
        let client = Client {
            http,
            endpoint: endpoint.into(),
            id,
            token: token.map(Into::into),
            commit: OnceCell::new(),
        };
        let is_offline = cache.as_ref().is_some_and(|cache| cache.offline);
        Ok(Self {
            client: Rc::new(client),
            cache,
            is_offline: Cell::new(is_offline),
            files: RefCell::default(),
            remote: RefCell::default(),
        })
    }

    fn unfetched(&self) -> Vec<Rc<RemoteFile>> {
        self.remote
            .borrow()
            .iter()
            .filter(|file| !file.is_fetched())
            .cloned()
            .collect()
    }

    async fn find(&self, path: &str) -> Result<Option<Rc<dyn Source>>> {
        if !self.is_offline.get() {
            match self.client.get(path, 0..HEAD_BYTES).await {
                Ok(None) => return Ok(None),
                Ok(Some(response)) => return self.keep(path, response).await.map(Some),
                Err(Failure::Unreachable(_)) if self.can_go_offline().await? => {
                    self.is_offline.set(true);
                }
                Err(failure) => return Err(failure.into()),
            }
        }
        let cache = self.cache.as_ref().expect("only a cache can be offline");
        let id = &self.client.id;
        let Some(commit) = cache.commit(id).await? else {
            let model = &id.repository;
            let folder = cache.folder.name();
            return Err(error!(
                Io,
                "HF_HUB_OFFLINE is set, and {model} is not in the cache, {folder}. Unset it, or download the model."
            ));
        };
        cache.file(id, &commit, path).await
    }

    /// Tells whether the cache can stand in for a Hub that can't be reached.
    async fn can_go_offline(&self) -> Result<bool> {
        // Once the Hub has answered, a file that the cache lacks can't be taken for one that the model lacks.
        if !self.files.borrow().is_empty() {
            return Ok(false);
        }
        let Some(cache) = &self.cache else {
            return Ok(false);
        };
        Ok(cache.commit(&self.client.id).await?.is_some())
    }

    /// Returns the cache's copy if it has the same file from the same commit, and otherwise the file on the Hub.
    async fn keep(&self, path: &str, response: Response) -> Result<Rc<dyn Source>> {
        let remote = Rc::new(RemoteFile::new(self.client.clone(), path, response));
        if let Some(cache) = &self.cache
            && let Some(commit) = self.client.commit.get()
            && let Some(copy) = cache.file(&self.client.id, commit, path).await?
            && copy.size() == remote.size()
            && copy.read(0, remote.head.len()).await? == remote.head
        {
            return Ok(copy);
        }
        self.remote.borrow_mut().push(remote.clone());
        Ok(remote)
    }
}

#[async_trait(?Send)]
impl Folder for Hub {
    fn name(&self) -> &str {
        &self.client.id.repository
    }

    async fn open(&self, file: &str) -> Result<Option<Rc<dyn Source>>> {
        if !self.files.borrow().contains_key(file) {
            let found = self.find(file).await?;
            self.files.borrow_mut().insert(file.into(), found);
        }
        Ok(self.files.borrow()[file].clone())
    }

    fn remote_bytes(&self) -> u64 {
        self.unfetched()
            .iter()
            .fold(0, |total, file| file.size().saturating_add(total))
    }

    async fn download(&self, workspace: &dyn Workspace, on_progress: &dyn Fn(f32)) -> Result<()> {
        let total = self.remote_bytes();
        let mut done = 0;
        for file in self.unfetched() {
            let on_bytes = |bytes| on_progress((done + bytes) as f32 / total as f32);
            file.download(workspace, &on_bytes).await?;
            done += file.size();
        }
        Ok(())
    }
}
