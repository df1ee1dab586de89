//! The file system, behind the core's traits.

use std::cell::Cell;
use std::fs::{self, File};
use std::io::{self, Read, Seek, SeekFrom, Write};
use std::path::{Path, PathBuf};
use std::rc::Rc;

use async_trait::async_trait;
use hexquant_core::artifact::Artifact;
use hexquant_core::io::{Folder, Sink, Source, Store};
use hexquant_core::{Error, Result, ensure, error};

pub struct DiskFile {
    name: String,
    file: File,
    size: Cell<u64>,
}

pub struct DiskFolder {
    name: String,
    path: PathBuf,
}

fn unreadable(path: &str, cause: &io::Error) -> Error {
    error!(Io, "{path} can't be read: {cause}. Check the path.")
}

pub fn unwritable(path: impl std::fmt::Display, cause: impl std::fmt::Display) -> Error {
    error!(
        Io,
        "{path} can't be written: {cause}. Check that its folder exists and has room."
    )
}

pub fn open(path: &Path) -> Result<Rc<dyn Source>> {
    let name = path.display().to_string();
    // The kind of file is checked first, because opening a pipe would block.
    let metadata = fs::metadata(path).map_err(|cause| unreadable(&name, &cause))?;
    ensure!(
        metadata.is_file(),
        Io,
        "{name} is not a file. Give the path of one."
    );
    let file = File::open(path).map_err(|cause| unreadable(&name, &cause))?;
    Ok(Rc::new(DiskFile {
        name,
        file,
        size: Cell::new(metadata.len()),
    }))
}

pub async fn open_artifact(path: &Path) -> Result<Artifact> {
    Artifact::open(open(path)?).await
}

pub fn write(path: &Path, contents: impl AsRef<[u8]>) -> Result<()> {
    fs::write(path, contents).map_err(|cause| unwritable(path.display(), cause))
}

pub fn make_folder(path: &Path) -> Result<()> {
    // This could otherwise bring back a folder that an interrupt has just removed.
    let _no_interrupt = crate::output::unfinished();
    fs::create_dir_all(path).map_err(|cause| unwritable(path.display(), cause))
}

pub fn copy(from: &Path, to: &Path) -> Result<()> {
    // Opening it first tells a failure to read from a failure to write.
    open(from)?;
    fs::copy(from, to).map_err(|cause| unwritable(to.display(), cause))?;
    Ok(())
}

/// The names in a folder, in order. A folder that can't be read has none.
pub fn names_in(folder: &Path) -> Vec<String> {
    let Ok(entries) = folder.read_dir() else {
        return Vec::new();
    };
    let mut names: Vec<_> = entries
        .flatten()
        .filter_map(|entry| entry.file_name().into_string().ok())
        .collect();
    names.sort();
    names
}

impl DiskFolder {
    pub fn new(path: &Path) -> Rc<Self> {
        Rc::new(Self {
            name: path.display().to_string(),
            path: path.into(),
        })
    }
}

#[async_trait(?Send)]
impl Source for DiskFile {
    fn name(&self) -> &str {
        &self.name
    }

    fn size(&self) -> u64 {
        self.size.get()
    }

    async fn read(&self, offset: u64, len: usize) -> Result<Vec<u8>> {
        let failed = |cause| unreadable(&self.name, &cause);
        let mut file = &self.file;
        let mut bytes = vec![0; len];
        file.seek(SeekFrom::Start(offset)).map_err(failed)?;
        file.read_exact(&mut bytes).map_err(failed)?;
        Ok(bytes)
    }
}

#[async_trait(?Send)]
impl Sink for DiskFile {
    async fn append(&self, bytes: &[u8]) -> Result<()> {
        let failed = |cause| unwritable(&self.name, cause);
        let mut file = &self.file;
        file.seek(SeekFrom::Start(self.size())).map_err(failed)?;
        file.write_all(bytes).map_err(failed)?;
        self.size.set(self.size.get() + bytes.len() as u64);
        Ok(())
    }
}

#[async_trait(?Send)]
impl Store for DiskFile {
    async fn truncate(&self, len: u64) -> Result<()> {
        let failed = |cause| unwritable(&self.name, cause);
        self.file.set_len(len).map_err(failed)?;
        self.size.set(len);
        Ok(())
    }
}

#[async_trait(?Send)]
impl Folder for DiskFolder {
    fn name(&self) -> &str {
        &self.name
    }

    async fn open(&self, file: &str) -> Result<Option<Rc<dyn Source>>> {
        let path = self.path.join(file);
        if !path.exists() {
            return Ok(None);
        }
        open(&path).map(Some)
    }

    fn list(&self) -> Vec<String> {
        names_in(&self.path)
    }
}

impl DiskFile {
    pub fn open_or_create(path: &Path) -> Result<Rc<Self>> {
        let name = path.display().to_string();
        let failed = |cause| unwritable(&name, cause);
        let file = File::options()
            .read(true)
            .write(true)
            .create(true)
            .truncate(false)
            .open(path)
            .map_err(failed)?;
        let size = file.metadata().map_err(failed)?.len();
        Ok(Rc::new(Self {
            name,
            file,
            size: Cell::new(size),
        }))
    }
}

/// Waits until no other process holds the file. `File::lock` always fails on Android.
pub fn lock(file: &File) -> io::Result<()> {
    fs4::FileExt::lock(file)
}

/// Whether the file could be locked at once.
pub fn try_lock(file: &File) -> io::Result<bool> {
    match fs4::FileExt::try_lock(file) {
        Ok(()) => Ok(true),
        Err(fs4::TryLockError::WouldBlock) => Ok(false),
        Err(fs4::TryLockError::Error(cause)) => Err(cause),
    }
}

/// Every file in a folder and in those below it, as far as they can be read.
pub fn files_under(folder: &Path) -> impl Iterator<Item = walkdir::DirEntry> + use<> {
    walkdir::WalkDir::new(folder)
        .into_iter()
        .flatten()
        .filter(|entry| !entry.file_type().is_dir())
}

pub fn bytes_under(folder: &Path) -> u64 {
    files_under(folder)
        .filter_map(|file| file.metadata().ok())
        .map(|metadata| metadata.len())
        .sum()
}
