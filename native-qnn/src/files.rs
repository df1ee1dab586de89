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
    // Checked before opening, which would block on a pipe.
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
    open(from)?;
    fs::copy(from, to)
        .map(drop)
        .map_err(|cause| unwritable(to.display(), cause))
}

/// The names in a folder, in order. One that can't be read has none.
pub fn names_in(folder: &Path) -> Vec<String> {
    let entries = folder.read_dir().into_iter().flatten();
    let mut names: Vec<_> = entries
        .filter_map(|entry| entry.ok()?.file_name().into_string().ok())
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
        let (mut file, mut bytes) = (&self.file, vec![0; len]);
        let read = file
            .seek(SeekFrom::Start(offset))
            .and_then(|_| file.read_exact(&mut bytes));
        read.map(|()| bytes)
            .map_err(|cause| unreadable(&self.name, &cause))
    }
}

#[async_trait(?Send)]
impl Sink for DiskFile {
    async fn append(&self, bytes: &[u8]) -> Result<()> {
        let mut file = &self.file;
        file.seek(SeekFrom::Start(self.size()))
            .and_then(|_| file.write_all(bytes))
            .map_err(|cause| unwritable(&self.name, &cause))?;
        self.size.set(self.size.get() + bytes.len() as u64);
        Ok(())
    }
}

#[async_trait(?Send)]
impl Store for DiskFile {
    async fn truncate(&self, len: u64) -> Result<()> {
        self.file
            .set_len(len)
            .map(|()| self.size.set(len))
            .map_err(|cause| unwritable(&self.name, &cause))
    }
}

#[async_trait(?Send)]
impl Folder for DiskFolder {
    fn name(&self) -> &str {
        &self.name
    }

    async fn open(&self, file: &str) -> Result<Option<Rc<dyn Source>>> {
        let path = self.path.join(file);
        path.exists().then(|| open(&path)).transpose()
    }

    fn list(&self) -> Vec<String> {
        names_in(&self.path)
    }
}

impl DiskFile {
    pub fn open_or_create(path: &Path) -> Result<Rc<Self>> {
        let name = path.display().to_string();
        let file = File::options()
            .read(true)
            .write(true)
            .create(true)
            .truncate(false)
            .open(path);
        let opened = file.and_then(|file| Ok((file.metadata()?.len(), file)));
        let (size, file) = opened.map_err(|cause| unwritable(&name, &cause))?;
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
        .filter_map(|file| Some(file.metadata().ok()?.len()))
        .sum()
}
