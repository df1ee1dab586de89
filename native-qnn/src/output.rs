//! Outputs appear whole or not at all, and replace nothing of the user's.
//!
//! Work in progress lies in a folder whose name says what it is, so even a killed process leaves nothing hidden.

use std::fs::{self, File};
use std::path::{Path, PathBuf};
use std::sync::{Mutex, MutexGuard, PoisonError};

use hexquant_core::{Result, ensure};

use crate::files::{self, names_in, unwritable};

/// Held for as long as a run lives. It also marks the folder as ours to delete.
const LOCK: &str = "hexquant.lock";
/// Where an existing, empty folder is filled from.
const INNER_STAGING: &str = "hexquant.partial";
/// How much of each end of a file tells who made it.
const END_BYTES: u64 = 256;

/// The folders that an interrupt should remove. While it is held, no output is being put in place.
static UNFINISHED: Mutex<Vec<PathBuf>> = Mutex::new(Vec::new());

pub(crate) fn unfinished() -> MutexGuard<'static, Vec<PathBuf>> {
    UNFINISHED.lock().unwrap_or_else(PoisonError::into_inner)
}

/// Removes all unfinished work that no later run could use, and ends the process.
pub fn discard_and_exit(status: i32) -> ! {
    /// Another thread may still be making files there.
    const TRIES: usize = 10;
    let folders = unfinished();
    for folder in folders.iter() {
        _ = (0..TRIES).any(|_| fs::remove_dir_all(folder).is_ok());
    }
    // Exit handlers would tear QNN down under the threads that are still using it.
    #[cfg(unix)]
    #[expect(unsafe_code, reason = "it only ends the process")]
    unsafe {
        libc::_exit(status)
    }
    #[cfg(not(unix))]
    std::process::exit(status)
}

/// A folder that goes when this is dropped, or at an interrupt.
pub struct Scratch(PathBuf);

impl Scratch {
    pub fn new() -> Result<Self> {
        Self::inside(&std::env::temp_dir())
    }

    pub fn inside(parent: &Path) -> Result<Self> {
        // It is made under the lock, so that no interrupt comes between making it and listing it.
        let mut folders = unfinished();
        let made = tempfile::Builder::new()
            .prefix("hexquant-scratch-")
            .tempdir_in(parent);
        let folder = made
            .map_err(|cause| unwritable(parent.display(), cause))?
            .keep();
        folders.push(folder.clone());
        Ok(Self(folder))
    }

    fn adopt(folder: PathBuf) -> Self {
        unfinished().push(folder.clone());
        Self(folder)
    }

    pub fn path(&self) -> &Path {
        &self.0
    }
}

impl Drop for Scratch {
    fn drop(&mut self) {
        let mut folders = unfinished();
        _ = fs::remove_dir_all(&self.0);
        folders.retain(|folder| *folder != self.0);
    }
}

/// A folder of work in progress, which one process has at a time. It stays unless it is removed.
pub struct Staging {
    pub folder: PathBuf,
    lock: File,
}

impl Staging {
    /// Takes the folder as an earlier run left it, or makes it. `purpose` is what an error calls the output.
    pub fn open(folder: PathBuf, purpose: &str) -> Result<Self> {
        let failed = |cause| unwritable(purpose, cause);
        if !folder.exists() {
            fs::create_dir(&folder).map_err(failed)?;
        }
        let is_ours =
            folder.is_dir() && (names_in(&folder).is_empty() || folder.join(LOCK).exists());
        let name = folder.display();
        ensure!(
            is_ours,
            Io,
            "{name} is in the way, and is not hexquant's. Move it, or choose another name."
        );
        let lock = File::create(folder.join(LOCK)).map_err(failed)?;
        ensure!(
            files::try_lock(&lock).map_err(failed)?,
            Busy,
            "another hexquant is writing {purpose}. Wait for it, stop it, or choose another name."
        );
        Ok(Self { folder, lock })
    }

    pub fn remove(self) {
        // Windows won't delete a file that is open.
        if cfg!(windows) {
            drop(self.lock);
        }
        _ = fs::remove_dir_all(self.folder);
    }

    /// Lends `fill` a path in the folder at which nothing lies yet, and then removes the folder.
    async fn once<T>(self, fill: impl AsyncFnOnce(&Path) -> Result<T>) -> Result<T> {
        let _at_interrupt = Scratch::adopt(self.folder.clone());
        let draft = self.folder.join("output");
        _ = fs::remove_file(&draft).or_else(|_| fs::remove_dir_all(&draft));
        let result = fill(&draft).await;
        self.remove();
        result
    }
}

/// Says from a file's first and last bytes whether hexquant wrote it.
pub type Recognizer = fn(start: &[u8], end: &[u8]) -> bool;

/// A file that is to be written.
pub struct OutputFile {
    pub name: String,
    /// A link is followed, so that it still leads to the result.
    path: PathBuf,
    is_ours: Recognizer,
    /// Whether the user lets it replace any file.
    force: bool,
}

impl OutputFile {
    /// Fails now, before any work, if the file could not be put there.
    pub async fn new(path: &Path, is_ours: Recognizer, force: bool) -> Result<Self> {
        let target = path
            .is_symlink()
            .then(|| path.canonicalize().ok())
            .flatten();
        let output = Self {
            name: path.display().to_string(),
            path: target.unwrap_or(path.into()),
            is_ours,
            force,
        };
        output.require_replaceable().await?;
        Ok(output)
    }

    /// Whether there is something here that the result would replace.
    pub fn is_taken(&self) -> bool {
        self.path.metadata().is_ok_and(|file| file.len() > 0)
    }

    async fn require_replaceable(&self) -> Result<()> {
        let name = &self.name;
        ensure!(
            self.path.is_file() || !self.path.exists(),
            Io,
            "{name} exists, and is not a file. Choose another name."
        );
        if self.force || !self.is_taken() {
            return Ok(());
        }
        let old = files::open(&self.path)?;
        let len = old.size().min(END_BYTES);
        let start = old.read(0, len as usize).await?;
        let end = old.read(old.size() - len, len as usize).await?;
        ensure!(
            (self.is_ours)(&start, &end),
            Io,
            "{name} exists, and hexquant did not make it for this. Choose another name, or replace it with --force."
        );
        Ok(())
    }

    /// The folder beside it, such as `A.hexq.partial`.
    pub fn staging(&self) -> Result<Staging> {
        Staging::open(self.path.with_added_extension("partial"), &self.name)
    }

    /// Gives a finished draft this name, in one step. Another program may have taken the name meanwhile.
    pub async fn publish(&self, draft: &Path) -> Result<()> {
        self.require_replaceable().await?;
        let synced = File::options()
            .write(true)
            .open(draft)
            .and_then(|file| file.sync_all());
        synced
            .and_then(|()| fs::rename(draft, &self.path))
            .map_err(|cause| unwritable(&self.name, cause))
    }

    /// Lets `write` fill a file, which gets this name if it succeeds.
    pub async fn write<T>(&self, write: impl AsyncFnOnce(&mut File) -> Result<T>) -> Result<T> {
        let fill = async |draft: &Path| {
            let mut file =
                File::create_new(draft).map_err(|cause| unwritable(&self.name, cause))?;
            let result = write(&mut file).await?;
            drop(file);
            self.publish(draft).await.map(|()| result)
        };
        self.staging()?.once(fill).await
    }
}

/// Lets `write` fill a folder, whose files are in `destination` if it succeeds.
pub async fn write_folder(
    destination: &Path,
    write: impl AsyncFnOnce(&Path) -> Result<()>,
) -> Result<()> {
    let name = destination.display().to_string();
    let failed = |cause: std::io::Error| unwritable(&name, cause);
    let require_vacant = || {
        let is_empty = destination.is_dir()
            && names_in(destination)
                .iter()
                .all(|name| name == INNER_STAGING);
        ensure!(
            is_empty || !destination.exists(),
            Io,
            "{name} already holds something. Choose a new or empty folder."
        );
        Ok(())
    };
    require_vacant()?;
    // An existing folder is kept, since it may be a link, a mount point, or where the user's shell is.
    let staging = match destination.exists() {
        true => destination.join(INNER_STAGING),
        false => destination.with_added_extension("partial"),
    };
    fs::create_dir_all(staging.with_file_name("")).map_err(failed)?;
    let fill = async |filled: &Path| {
        fs::create_dir(filled).map_err(failed)?;
        write(filled).await?;
        require_vacant()?;
        let _no_interrupt = unfinished();
        let move_up = |entry: &String| fs::rename(filled.join(entry), destination.join(entry));
        match destination.exists() {
            true => names_in(filled)
                .iter()
                .try_for_each(move_up)
                .map_err(failed),
            false => fs::rename(filled, destination).map_err(failed),
        }
    };
    Staging::open(staging, &name)?.once(fill).await
}
