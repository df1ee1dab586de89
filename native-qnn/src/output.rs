//! Outputs appear whole or not at all, and replace nothing of the user's.
//!
//! Work in progress lies in a folder whose name says what it is, so even a killed process leaves nothing hidden.

use std::fs::{self, File};
use std::io;
use std::path::{Path, PathBuf};
use std::sync::{Mutex, MutexGuard, PoisonError};

use hexquant_core::run_folder::output_is_busy;
use hexquant_core::{Result, ensure};

use crate::files::{self, names_in, unwritable};

/// This file is locked for as long as a run lives. It also marks the folder as ours to delete.
const LOCK: &str = "hexquant.lock";
/// An output folder that exists already, and is empty, is filled from this folder inside it.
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
    /// Removing a folder fails if another thread makes a file there meanwhile.
    const TRIES: usize = 10;
    let folders = unfinished();
    for folder in folders.iter() {
        for _ in 0..TRIES {
            if fs::remove_dir_all(folder).is_ok() {
                break;
            }
        }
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

/// A folder that is removed when this is dropped, or at an interrupt.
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
    /// What error messages call the output.
    purpose: String,
    /// The locked file, once this process has the folder.
    lock: Option<File>,
}

impl Staging {
    /// Names a folder, without making or locking it.
    fn at(folder: PathBuf, purpose: &str) -> Self {
        Self {
            folder,
            purpose: purpose.into(),
            lock: None,
        }
    }

    /// Takes a folder, or fails if another process has it. `purpose` is what an error calls the output.
    pub fn open(folder: PathBuf, purpose: &str) -> Result<Self> {
        Self::at(folder, purpose).locked()
    }

    fn locked(mut self) -> Result<Self> {
        if !self.try_lock()? {
            return Err(output_is_busy(&self.purpose));
        }
        Ok(self)
    }

    /// Takes the folder as an earlier run left it, or makes it. The result is false if another process has it.
    pub fn try_lock(&mut self) -> Result<bool> {
        let failed = |cause| unwritable(&self.purpose, cause);
        if !self.folder.exists() {
            fs::create_dir(&self.folder).map_err(failed)?;
        }
        let lock_path = self.folder.join(LOCK);
        let is_empty = self.folder.is_dir() && names_in(&self.folder).is_empty();
        ensure!(
            is_empty || lock_path.exists(),
            Io,
            "{} is in the way, and is not hexquant's. Move it, or choose another name.",
            self.folder.display()
        );
        let lock = File::create(lock_path).map_err(failed)?;
        let is_locked = files::try_lock(&lock).map_err(failed)?;
        if is_locked {
            self.lock = Some(lock);
        }
        Ok(is_locked)
    }

    /// Deletes the folder, if this process has it.
    pub fn remove(self) {
        let Some(lock) = self.lock else {
            return;
        };
        // Windows won't delete a file that is open.
        if cfg!(windows) {
            drop(lock);
        }
        _ = fs::remove_dir_all(self.folder);
    }

    /// Lends `fill` a path in the folder at which nothing lies yet, and then removes the folder.
    async fn once<T>(self, fill: impl AsyncFnOnce(&Path) -> Result<T>) -> Result<T> {
        let _at_interrupt = Scratch::adopt(self.folder.clone());
        let draft = self.folder.join("output");
        // A killed process may have left a file or a folder there.
        if fs::remove_file(&draft).is_err() {
            _ = fs::remove_dir_all(&draft);
        }
        let result = fill(&draft).await;
        self.remove();
        result
    }
}

/// Where a link leads. Any other path, and a link that leads nowhere, is returned as it is.
fn follow_link(path: &Path) -> PathBuf {
    if path.is_symlink()
        && let Ok(target) = path.canonicalize()
    {
        return target;
    }
    path.into()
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
        let output = Self {
            name: path.display().to_string(),
            path: follow_link(path),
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

    /// The folder beside it, such as `A.hexq.partial`, which has yet to be locked.
    pub fn staging(&self) -> Staging {
        Staging::at(self.path.with_added_extension("partial"), &self.name)
    }

    /// Gives a finished draft this name, in one step.
    pub async fn publish(&self, draft: &Path) -> Result<()> {
        // Another program may have taken the name while the draft was being written.
        self.require_replaceable().await?;
        let failed = |cause| unwritable(&self.name, cause);
        let file = File::options().write(true).open(draft).map_err(failed)?;
        file.sync_all().map_err(failed)?;
        drop(file);
        fs::rename(draft, &self.path).map_err(failed)
    }

    /// Lets `write` fill a file, which gets this name if it succeeds.
    pub async fn write<T>(&self, write: impl AsyncFnOnce(&mut File) -> Result<T>) -> Result<T> {
        let failed = |cause| unwritable(&self.name, cause);
        let fill = async |draft: &Path| {
            let mut file = File::create_new(draft).map_err(failed)?;
            let result = write(&mut file).await?;
            drop(file);
            self.publish(draft).await?;
            Ok(result)
        };
        self.staging().locked()?.once(fill).await
    }
}

/// Lets `write` fill a folder, whose files are in `destination` if it succeeds.
pub async fn write_folder(
    destination: &Path,
    write: impl AsyncFnOnce(&Path) -> Result<()>,
) -> Result<()> {
    let name = destination.display().to_string();
    let failed = |cause: io::Error| unwritable(&name, cause);
    require_vacant(destination)?;
    // An existing folder is kept, since it may be a link, a mount point, or where the user's shell is.
    let staging = if destination.exists() {
        destination.join(INNER_STAGING)
    } else {
        destination.with_added_extension("partial")
    };
    let parent = staging.with_file_name("");
    fs::create_dir_all(parent).map_err(failed)?;
    let fill = async |draft: &Path| {
        fs::create_dir(draft).map_err(failed)?;
        write(draft).await?;
        require_vacant(destination)?;
        publish_folder(draft, destination).map_err(failed)
    };
    Staging::open(staging, &name)?.once(fill).await
}

fn require_vacant(destination: &Path) -> Result<()> {
    let names = names_in(destination);
    let is_empty = destination.is_dir() && names.iter().all(|name| name == INNER_STAGING);
    ensure!(
        is_empty || !destination.exists(),
        Io,
        "{} already holds something. Choose a new or empty folder.",
        destination.display()
    );
    Ok(())
}

fn publish_folder(draft: &Path, destination: &Path) -> io::Result<()> {
    let _no_interrupt = unfinished();
    if !destination.exists() {
        return fs::rename(draft, destination);
    }
    for name in names_in(draft) {
        fs::rename(draft.join(&name), destination.join(&name))?;
    }
    Ok(())
}
