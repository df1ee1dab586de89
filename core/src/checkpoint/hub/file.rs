//! One file on the Hub, read in ranges until it has been downloaded.

use std::cell::RefCell;
use std::rc::Rc;

use async_trait::async_trait;

use super::client::{Client, Response};
use crate::artifact::checksum;
use crate::io::{Source, Store, Workspace};
use crate::{Result, error};

/// Small enough that a retry loses little, and large enough that the wait for a reply is no part of the time.
const CHUNK_BYTES: u64 = 32 << 20;
/// Each request counts against the rate limit, so scattered rows are read in runs of up to this much.
const WORTHWHILE_BYTES: usize = 8 << 20;

pub(super) struct RemoteFile {
    client: Rc<Client>,
    path: String,
    name: String,
    size: u64,
    etag: Option<String>,
    pub head: Vec<u8>,
    downloaded: RefCell<Option<Rc<dyn Store>>>,
}

impl RemoteFile {
    /// From the reply to a request for its first bytes.
    pub fn new(client: Rc<Client>, path: &str, response: Response) -> Self {
        let (start, size) = response.extent().expect("the client checked it");
        let etag = response.header("etag").map(Into::into);
        let head = if start == 0 {
            response.body
        } else {
            Vec::new()
        };
        Self {
            name: client.name(path),
            client,
            path: path.into(),
            size,
            etag,
            head,
            downloaded: RefCell::default(),
        }
    }

    pub fn is_fetched(&self) -> bool {
        self.head.len() as u64 >= self.size || self.downloaded.borrow().is_some()
    }

    /// Goes on from the chunks that an earlier run left, as far as their checksums hold.
    /// `on_progress` is told how many bytes are there.
    pub async fn download(
        &self,
        workspace: &dyn Workspace,
        on_progress: &dyn Fn(u64),
    ) -> Result<()> {
        let version = checksum(
            format!(
                "{} {} {} {:?}",
                self.client.endpoint, self.name, self.size, self.etag
            )
            .as_bytes(),
        );
        let copy = workspace.open(&format!("download-{version}")).await?;
        let sums = workspace.open(&format!("checksums-{version}")).await?;
        // With no tag, what an earlier run fetched may be of another revision.
        let earlier_len = if self.etag.is_some() { sums.size() } else { 0 };
        let earlier = sums.read(0, earlier_len as usize).await?;
        let mut sound_sums = Vec::new();
        let mut done = 0;
        let next_len = |done: u64| CHUNK_BYTES.min(self.size - done);
        while done < self.size && done + next_len(done) <= copy.size() {
            let sum = checksum(&copy.read(done, next_len(done) as usize).await?);
            if !earlier[sound_sums.len()..].starts_with(sum.as_bytes()) {
                break;
            }
            sound_sums.extend(sum.into_bytes());
            done += next_len(done);
        }
        copy.truncate(done).await?;
        sums.truncate(sound_sums.len() as u64).await?;
        while done < self.size {
            on_progress(done);
            let chunk = self.read(done, next_len(done) as usize).await?;
            copy.append(&chunk).await?;
            sums.append(checksum(&chunk).as_bytes()).await?;
            done += chunk.len() as u64;
        }
        self.downloaded.replace(Some(copy));
        Ok(())
    }
}

#[async_trait(?Send)]
impl Source for RemoteFile {
    fn name(&self) -> &str {
        &self.name
    }

    fn size(&self) -> u64 {
        self.size
    }

    fn worthwhile_bytes(&self) -> usize {
        if self.is_fetched() {
            0
        } else {
            WORTHWHILE_BYTES
        }
    }

    async fn read(&self, offset: u64, len: usize) -> Result<Vec<u8>> {
        let end = offset + len as u64;
        let downloaded = self.downloaded.borrow().clone();
        if let Some(copy) = downloaded {
            return copy.read(offset, len).await;
        }
        if end <= self.head.len() as u64 {
            return Ok(self.head[offset as usize..end as usize].to_vec());
        }
        if len == 0 {
            return Ok(Vec::new());
        }
        let response = self.client.get(&self.path, offset..end).await?;
        let is_same = |response: &Response| {
            response.extent() == Some((offset, self.size))
                && response.header("etag") == self.etag.as_deref()
                && response.body.len() == len
        };
        let changed = || {
            error!(
                Io,
                "{} changed on the Hub while it was being read. Try again.", self.name
            )
        };
        Ok(response.filter(is_same).ok_or_else(changed)?.body)
    }
}
