//! How bytes reach the core. These traits are async and not `Send`, because a browser can't block
//! on a read, or share a file between threads.

use std::borrow::Cow;
use std::cell::RefCell;
use std::collections::BTreeMap;
use std::rc::Rc;

use async_trait::async_trait;
use serde::de::DeserializeOwned;

use crate::{Result, ensure, error};

/// The largest text or JSON file that is read whole. The biggest tokenizers are about 35 MB.
pub const MAX_TEXT_BYTES: u64 = 256_000_000;

/// Random access to a file, a `Blob` or a URL.
#[async_trait(?Send)]
pub trait Source {
    /// What error messages call it.
    fn name(&self) -> &str;
    fn size(&self) -> u64;
    /// Reads exactly `len` bytes, which the caller has checked against [`Source::size`].
    async fn read(&self, offset: u64, len: usize) -> Result<Vec<u8>>;
    /// Where it lies on the local disk, if it does. A decoder that can't wait for a read may then stream it.
    fn path(&self) -> Option<&std::path::Path> {
        None
    }
    /// About the fewest bytes that repay a read's fixed cost. Only a server makes that cost matter.
    fn worthwhile_bytes(&self) -> usize {
        0
    }
}

/// A file being written front to back.
#[async_trait(?Send)]
pub trait Sink {
    async fn append(&self, bytes: &[u8]) -> Result<()>;
}

/// A sink whose bytes can be read back, so that the report scores what is really in the file.
#[async_trait(?Send)]
pub trait Store: Source + Sink {
    async fn truncate(&self, len: u64) -> Result<()>;
}

/// A run's own files, which outlive it so that it can be resumed.
///
/// Platforms implement [`Storage`](crate::run_folder::Storage), which gives them this trait too.
#[async_trait(?Send)]
pub trait Workspace {
    fn name(&self) -> &str;
    /// Opens a file as an earlier run left it, or else a new and empty one.
    async fn open(&self, file: &str) -> Result<Rc<dyn Store>>;
    /// Whether it could hold this much, counting what it holds already.
    async fn has_room(&self, bytes: u64) -> bool;
}

/// A model's files, by name.
#[async_trait(?Send)]
pub trait Folder {
    fn name(&self) -> &str;
    async fn open(&self, file: &str) -> Result<Option<Rc<dyn Source>>>;
    /// The files' names, where they are known. They only make error messages better.
    fn list(&self) -> Vec<String> {
        Vec::new()
    }
    /// The bytes of the files opened so far that lie on a server.
    fn remote_bytes(&self) -> u64 {
        0
    }
    /// Copies those files into the workspace, since a run reads each weight several times.
    async fn download(&self, _workspace: &dyn Workspace, _on_progress: &dyn Fn(f32)) -> Result<()> {
        Ok(())
    }
}

/// Decodes text as editors save it: UTF-8, or UTF-16 with a byte-order mark, and any line ends.
pub async fn read_text(source: &dyn Source) -> Result<String> {
    let name = source.name();
    let size = source.size();
    ensure!(
        size <= MAX_TEXT_BYTES,
        Input,
        "{name}: {size} bytes is over the limit of {MAX_TEXT_BYTES} for text"
    );
    read_text_start(source, size).await
}

/// Decodes the whole characters among a file's first `len` bytes, as [`read_text`] does.
pub async fn read_text_start(source: &dyn Source, len: u64) -> Result<String> {
    let bytes = source.read(0, len.min(source.size()) as usize).await?;
    let text = if len < source.size() {
        decode_cut(&bytes)
    } else {
        decode(&bytes)
    };
    match text {
        // A null character means a binary file, or UTF-16 without its byte-order mark.
        Some(text) if !text.contains('\0') => Ok(text.replace("\r\n", "\n").replace('\r', "\n")),
        _ => Err(error!(
            Input,
            "{}: this is not UTF-8 text. Save it as UTF-8.",
            source.name()
        )),
    }
}

/// Decodes text that may have been cut in the middle of its last character.
fn decode_cut(bytes: &[u8]) -> Option<Cow<'_, str>> {
    const MAX_CHARACTER_BYTES: usize = 4;
    (0..MAX_CHARACTER_BYTES).find_map(|left_out| {
        let end = bytes.len().saturating_sub(left_out);
        decode(&bytes[..end])
    })
}

/// This is our own, because a library of encodings would add all its tables to the page's download.
fn decode(bytes: &[u8]) -> Option<Cow<'_, str>> {
    match bytes {
        [0xff, 0xfe, rest @ ..] => decode_utf16(rest, u16::from_le_bytes).map(Cow::Owned),
        [0xfe, 0xff, rest @ ..] => decode_utf16(rest, u16::from_be_bytes).map(Cow::Owned),
        [0xef, 0xbb, 0xbf, rest @ ..] | rest => str::from_utf8(rest).ok().map(Cow::Borrowed),
    }
}

fn decode_utf16(bytes: &[u8], read_unit: fn([u8; 2]) -> u16) -> Option<String> {
    let (pairs, odd_byte) = bytes.as_chunks();
    if !odd_byte.is_empty() {
        return None;
    }
    let units: Vec<u16> = pairs.iter().copied().map(read_unit).collect();
    String::from_utf16(&units).ok()
}

pub async fn read_json<T: DeserializeOwned>(source: &dyn Source) -> Result<T> {
    let name = source.name();
    let text = read_text(source).await?;
    serde_json::from_str(&text)
        .map_err(|cause| error!(Input, "{name}: {cause}. Download the file again."))
}

/// A file held in memory.
pub struct MemoryFile {
    name: String,
    pub bytes: RefCell<Vec<u8>>,
}

impl MemoryFile {
    pub fn new(name: &str, bytes: impl Into<Vec<u8>>) -> Rc<Self> {
        Rc::new(Self {
            name: name.into(),
            bytes: RefCell::new(bytes.into()),
        })
    }
}

#[async_trait(?Send)]
impl Source for MemoryFile {
    fn name(&self) -> &str {
        &self.name
    }

    fn size(&self) -> u64 {
        self.bytes.borrow().len() as u64
    }

    async fn read(&self, offset: u64, len: usize) -> Result<Vec<u8>> {
        Ok(self.bytes.borrow()[offset as usize..][..len].to_vec())
    }
}

#[async_trait(?Send)]
impl Sink for MemoryFile {
    async fn append(&self, bytes: &[u8]) -> Result<()> {
        self.bytes.borrow_mut().extend_from_slice(bytes);
        Ok(())
    }
}

#[async_trait(?Send)]
impl Store for MemoryFile {
    async fn truncate(&self, len: u64) -> Result<()> {
        self.bytes.borrow_mut().truncate(len as usize);
        Ok(())
    }
}

/// A workspace that is held in memory, for where there is no disk.
#[derive(Default)]
pub struct MemoryWorkspace(RefCell<BTreeMap<String, Rc<MemoryFile>>>);

impl MemoryWorkspace {
    pub fn file(&self, name: &str) -> Rc<MemoryFile> {
        self.0
            .borrow_mut()
            .entry(name.into())
            .or_insert_with(|| MemoryFile::new(name, []))
            .clone()
    }
}

#[async_trait(?Send)]
impl Workspace for MemoryWorkspace {
    fn name(&self) -> &str {
        "memory"
    }

    async fn open(&self, file: &str) -> Result<Rc<dyn Store>> {
        Ok(self.file(file))
    }

    async fn has_room(&self, _: u64) -> bool {
        true
    }
}

/// Files that are already open, such as those dropped on the page.
pub struct FileList {
    pub name: String,
    pub files: BTreeMap<String, Rc<dyn Source>>,
}

#[async_trait(?Send)]
impl Folder for FileList {
    fn name(&self) -> &str {
        &self.name
    }

    async fn open(&self, file: &str) -> Result<Option<Rc<dyn Source>>> {
        Ok(self.files.get(file).cloned())
    }

    fn list(&self) -> Vec<String> {
        self.files.keys().cloned().collect()
    }
}
