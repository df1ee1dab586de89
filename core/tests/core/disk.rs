//! A workspace in memory that counts its writes, and can be made to fill up.

use std::cell::Cell;
use std::rc::Rc;

use async_trait::async_trait;
use hexquant_core::io::{MemoryFile, MemoryWorkspace, Sink, Source, Store, Workspace};
use hexquant_core::{Result, error};

#[derive(Default)]
pub struct Disk {
    pub files: MemoryWorkspace,
    /// It says that it has room for this many bytes, or for any number.
    room: Option<u64>,
    writes: Rc<Writes>,
}

/// All of a disk's files share one count.
#[derive(Default)]
struct Writes {
    made: Cell<usize>,
    limit: Cell<Option<usize>>,
}

struct DiskFile {
    file: Rc<MemoryFile>,
    writes: Rc<Writes>,
}

impl Disk {
    pub fn with_room(bytes: u64) -> Self {
        Self {
            room: Some(bytes),
            ..Self::default()
        }
    }

    /// Lets this many more writes succeed, or all of them.
    pub fn allow_writes(&self, count: Option<usize>) {
        let limit = count.map(|count| self.writes_made() + count);
        self.writes.limit.set(limit);
    }

    pub fn writes_made(&self) -> usize {
        self.writes.made.get()
    }
}

#[async_trait(?Send)]
impl Workspace for Disk {
    fn name(&self) -> &str {
        "the disk"
    }

    async fn open(&self, file: &str) -> Result<Rc<dyn Store>> {
        Ok(Rc::new(DiskFile {
            file: self.files.file(file),
            writes: self.writes.clone(),
        }))
    }

    async fn has_room(&self, bytes: u64) -> bool {
        self.room.is_none_or(|room| bytes <= room)
    }
}

#[async_trait(?Send)]
impl Source for DiskFile {
    fn name(&self) -> &str {
        self.file.name()
    }

    fn size(&self) -> u64 {
        self.file.size()
    }

    async fn read(&self, offset: u64, len: usize) -> Result<Vec<u8>> {
        self.file.read(offset, len).await
    }
}

#[async_trait(?Send)]
impl Sink for DiskFile {
    async fn append(&self, bytes: &[u8]) -> Result<()> {
        let made = self.writes.made.get();
        if self.writes.limit.get() == Some(made) {
            // The write that fails leaves half of its bytes, as a killed process may.
            self.file.append(&bytes[..bytes.len() / 2]).await?;
            return Err(error!(Io, "the disk is full"));
        }
        self.writes.made.set(made + 1);
        self.file.append(bytes).await
    }
}

#[async_trait(?Send)]
impl Store for DiskFile {
    async fn truncate(&self, len: u64) -> Result<()> {
        self.file.truncate(len).await
    }
}
