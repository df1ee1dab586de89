//! The file system, behind the core's traits. Outputs appear whole or not at all.

use std::cell::Cell;
use std::fs::{self, File};
use std::io::{self, Read, Seek, SeekFrom, Write};
use std::path::{Path, PathBuf};
use std::rc::Rc;

use async_trait::async_trait;
use hexquant_core::artifact::Artifact;
use hexquant_core::checkpoint::Checkpoint;
use hexquant_core::io::{Folder, Sink, Source};
use hexquant_core::{Error, Result, ensure, error};

pub struct DiskFile {
    name: String,
    file: File,
    size: Cell<u64>,
}

struct DiskFolder {
    name: String,
    path: PathBuf,
}

fn unreadable(path: &str, cause: &io::Error) -> Error {
    error!(Io, "{path} can't be read: {cause}. Check the path.")
}

fn unwritable(path: &str, cause: &io::Error) -> Error {
    error!(Io, "{path} can't be written: {cause}. Check that its folder exists and has room.")
}

pub fn open(path: &Path) -> Result<Rc<dyn Source>> {
    let name = path.display().to_string();
    // Checked before opening, which would block on a pipe.
    let metadata = fs::metadata(path).map_err(|cause| unreadable(&name, &cause))?;
    ensure!(metadata.is_file(), Io, "{name} is not a file. Give the path of one.");
    let file = File::open(path).map_err(|cause| unreadable(&name, &cause))?;
    Ok(Rc::new(DiskFile { name, file, size: Cell::new(metadata.len()) }))
}

pub async fn open_artifact(path: &Path) -> Result<Artifact> {
    Artifact::open(open(path)?).await
}

pub async fn open_checkpoint(path: &Path) -> Result<Checkpoint> {
    let name = path.display().to_string();
    ensure!(
        path.is_dir(),
        Io,
        "{name} is not a folder. Give the one that holds config.json; `hf download ID --local-dir DIR` fetches a model."
    );
    Checkpoint::open(Rc::new(DiskFolder { name, path: path.into() })).await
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
        let read = file.seek(SeekFrom::Start(offset)).and_then(|_| file.read_exact(&mut bytes));
        read.map(|()| bytes).map_err(|cause| unreadable(&self.name, &cause))
    }
}

#[async_trait(?Send)]
impl Sink for DiskFile {
    async fn append(&self, bytes: &[u8]) -> Result<()> {
        let mut file = &self.file;
        file.seek(SeekFrom::End(0))
            .and_then(|_| file.write_all(bytes))
            .map_err(|cause| unwritable(&self.name, &cause))?;
        self.size.set(self.size.get() + bytes.len() as u64);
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
        path.exists().then(|| open(&path)).transpose()
    }
}

fn parent(path: &Path) -> &Path {
    path.parent().filter(|parent| !parent.as_os_str().is_empty()).unwrap_or(Path::new("."))
}

#[cfg(feature = "host")]
impl DiskFile {
    /// A file with no name yet, beside `destination`: the system removes it however this process ends.
    pub fn draft(destination: &Path) -> Result<Rc<Self>> {
        let name = destination.display().to_string();
        let replaceable =
            destination.is_file() && destination.extension().is_some_and(|end| end.eq_ignore_ascii_case("hexq"));
        ensure!(
            replaceable || !destination.exists(),
            Io,
            "{name} exists and is not a .hexq file. Choose another name."
        );
        let file = tempfile::tempfile_in(parent(destination)).map_err(|cause| unwritable(&name, &cause))?;
        Ok(Rc::new(Self { name, file, size: Cell::new(0) }))
    }

    pub fn publish(&self, destination: &Path) -> Result<()> {
        let publish = || -> io::Result<()> {
            // Made with `File::create_new`, so that it has ordinary permissions rather than a temporary file's.
            let mut named = tempfile::Builder::new().make_in(parent(destination), |path| File::create_new(path))?;
            (&self.file).rewind()?;
            io::copy(&mut &self.file, named.as_file_mut())?;
            named.as_file().sync_all()?;
            named.persist(destination).map(drop).map_err(Into::into)
        };
        publish().map_err(|cause| unwritable(&self.name, &cause))
    }
}

/// Lets `write` create files, and moves them to the folder `destination` if it succeeds.
pub async fn write_folder(
    destination: &Path,
    write: impl AsyncFnOnce(&dyn Fn(&str) -> Result<Rc<dyn Sink>>) -> Result<()>,
) -> Result<()> {
    let name = destination.display().to_string();
    let vacant = !destination.exists() || destination.read_dir().is_ok_and(|mut entries| entries.next().is_none());
    ensure!(vacant, Io, "{name} already holds something. Choose a new or empty folder.");
    let failed = |cause| unwritable(&name, &cause);
    fs::create_dir_all(parent(destination)).map_err(failed)?;
    let staging = tempfile::tempdir_in(parent(destination)).map_err(failed)?;
    write(&|file| {
        let file = File::create_new(staging.path().join(file)).map_err(failed)?;
        Ok(Rc::new(DiskFile { name: name.clone(), file, size: Cell::new(0) }))
    })
    .await?;
    // Windows won't rename onto a folder, even an empty one.
    _ = fs::remove_dir(destination);
    fs::rename(staging.path(), destination).map_err(failed)
}
