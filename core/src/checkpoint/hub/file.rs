//! One file on the Hub, read in ranges until it has been downloaded.

use std::cell::RefCell;
use std::rc::Rc;

use async_trait::async_trait;

use super::client::{Client, Extent, Response};
use crate::checksum::checksum;
use crate::io::{Source, Store, Workspace};
use crate::{Result, error};

/// A chunk is small enough that a retry loses little, and large enough that the wait for a reply hardly counts.
const CHUNK_BYTES: u64 = 32 << 20;
/// Each request counts against the rate limit, so scattered rows are read in runs of up to this much.
const WORTHWHILE_BYTES: usize = 8 << 20;

pub(super) struct RemoteFile {
    client: Rc<Client>,
    path: String,
    name: String,
    size: u64,
    etag: Option<String>,
    /// The first bytes of the file, which came with the reply that showed it to exist.
    pub head: Vec<u8>,
    downloaded: RefCell<Option<Rc<dyn Store>>>,
}

impl RemoteFile {
    /// Describes a file from the reply to a request for its first bytes.
    pub fn new(client: Rc<Client>, path: &str, response: Response) -> Self {
        let extent = response.extent().expect("the client checked it");
        let etag = response.header("etag").map(Into::into);
        let head = if extent.start == 0 {
            response.body
        } else {
            Vec::new()
        };
        Self {
            name: client.name(path),
            client,
            path: path.into(),
            size: extent.file_size,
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
        let endpoint = &self.client.endpoint;
        let identity = format!("{endpoint} {} {} {:?}", self.name, self.size, self.etag);
        let version = checksum(identity.as_bytes());
        let copy = workspace.open(&format!("download-{version}")).await?;
        let sums = workspace.open(&format!("checksums-{version}")).await?;

        let mut done = self.keep_sound_chunks(&*copy, &*sums).await?;
        while done < self.size {
            on_progress(done);
            let chunk = self.read(done, self.chunk_len(done) as usize).await?;
            copy.append(&chunk).await?;
            sums.append(checksum(&chunk).as_bytes()).await?;
            done += chunk.len() as u64;
        }
        self.downloaded.replace(Some(copy));
        Ok(())
    }

    /// Cuts an earlier run's copy, and its checksums, at the first chunk that is missing or spoilt. Returns the length
    /// that is left.
    async fn keep_sound_chunks(&self, copy: &dyn Store, sums: &dyn Store) -> Result<u64> {
        // With no tag, what an earlier run fetched may be of another revision.
        let recorded_len = if self.etag.is_some() { sums.size() } else { 0 };
        let recorded = sums.read(0, recorded_len as usize).await?;
        let mut sound_bytes = 0;
        let mut sound_sum_bytes = 0;
        while sound_bytes < self.size {
            let len = self.chunk_len(sound_bytes);
            if sound_bytes + len > copy.size() {
                break;
            }
            let sum = checksum(&copy.read(sound_bytes, len as usize).await?);
            if !recorded[sound_sum_bytes..].starts_with(sum.as_bytes()) {
                break;
            }
            sound_bytes += len;
            sound_sum_bytes += sum.len();
        }
        copy.truncate(sound_bytes).await?;
        sums.truncate(sound_sum_bytes as u64).await?;
        Ok(sound_bytes)
    }

    fn chunk_len(&self, start: u64) -> u64 {
        CHUNK_BYTES.min(self.size - start)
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
        let expected = Extent {
            start: offset,
            file_size: self.size,
        };
        if let Some(response) = self.client.get(&self.path, offset..end).await?
            && response.extent() == Some(expected)
            && response.header("etag") == self.etag.as_deref()
            && response.body.len() == len
        {
            return Ok(response.body);
        }
        Err(error!(
            Io,
            "{} changed on the Hub while it was being read. Try again.", self.name
        ))
    }
}
