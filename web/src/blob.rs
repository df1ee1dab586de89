//! `File`s and `Blob`s behind the core's traits. The browser keeps their bytes, on disk if they are large.

use std::cell::RefCell;
use std::rc::Rc;

use async_trait::async_trait;
use gloo_file::Blob;
use hexquant_core::io::{Sink, Source};
use hexquant_core::{Result, error};
use js_sys::{Array, Uint8Array};

pub struct BlobFile {
    name: String,
    blob: RefCell<Blob>,
}

impl BlobFile {
    pub fn new(name: String, blob: web_sys::Blob) -> Rc<Self> {
        Rc::new(Self { name, blob: RefCell::new(blob.into()) })
    }

    pub fn empty(name: &str) -> Rc<Self> {
        Self::new(name.into(), Blob::new("").into())
    }

    pub fn blob(&self) -> web_sys::Blob {
        self.blob.borrow().clone().into()
    }
}

#[async_trait(?Send)]
impl Source for BlobFile {
    fn name(&self) -> &str {
        &self.name
    }

    fn size(&self) -> u64 {
        self.blob.borrow().size()
    }

    async fn read(&self, offset: u64, len: usize) -> Result<Vec<u8>> {
        let part = self.blob.borrow().slice(offset, offset + len as u64);
        let bytes = gloo_file::futures::read_as_bytes(&part).await.map_err(|cause| cause.to_string());
        let whole = bytes.and_then(|bytes| if bytes.len() == len { Ok(bytes) } else { Err("it ended early".into()) });
        whole.map_err(|cause| {
            error!(Io, "{} can't be read: {cause}. Check that it is unchanged and the disk has room.", self.name)
        })
    }
}

#[async_trait(?Send)]
impl Sink for BlobFile {
    async fn append(&self, bytes: &[u8]) -> Result<()> {
        // A blob made of blobs refers to them, so nothing already written is copied.
        let longer = web_sys::Blob::new_with_blob_sequence(&Array::of2(&self.blob(), &Uint8Array::from(bytes)));
        self.blob.replace(
            longer.map_err(|_| error!(Io, "the browser has no room for {}. Free some disk space.", self.name))?.into(),
        );
        // A browser that is out of room says so only when the blob is read.
        self.read(self.size().saturating_sub(1), bytes.len().min(1)).await.map(drop)
    }
}
