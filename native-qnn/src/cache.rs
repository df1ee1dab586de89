//! What the runner keeps between runs: compiled binaries, and notes of which have passed the probe on this machine.

use std::cmp::Reverse;
use std::fs::{self, File};
use std::path::{Path, PathBuf};
use std::time::SystemTime;

use hexquant_core::{Result, error};

use crate::files::{self, names_in};

/// Beyond either limit, the binaries that were used longest ago go. The newest always stay.
const MAX_ENTRIES: usize = 8;
const MAX_BYTES: u64 = 4_000_000_000;
const MAX_NOTES: usize = 64;

/// The folders inside the cache, for the binaries and for the notes.
const BINARIES: &str = "compiled";
const NOTES: &str = "checked";

pub(crate) struct Cache {
    pub folder: PathBuf,
}

/// One set of binaries' folder, which no other process uses while this lives.
pub(crate) struct Entry {
    pub folder: PathBuf,
    _lock: File,
}

fn lock_of(entry: &Path) -> PathBuf {
    entry.with_added_extension("lock")
}

fn last_changed(path: &Path) -> Option<SystemTime> {
    path.metadata().and_then(|file| file.modified()).ok()
}

fn remove_unless_in_use(entry: &Path) {
    let Ok(lock) = File::open(lock_of(entry)) else {
        return;
    };
    if files::try_lock(&lock).unwrap_or(false) {
        _ = fs::remove_dir_all(entry);
        _ = fs::remove_file(lock_of(entry));
    }
}

impl Cache {
    /// The cache is in `given`, or else in `HEXQUANT_CACHE`, or else in the user's cache.
    pub fn locate(given: Option<&Path>) -> Result<Self> {
        let named = given
            .map(PathBuf::from)
            .or_else(|| std::env::var_os("HEXQUANT_CACHE").map(PathBuf::from));
        let folder = named.or_else(|| Some(dirs::cache_dir()?.join("hexquant")));
        let Some(Ok(folder)) = folder.map(std::path::absolute) else {
            return Err(error!(
                Io,
                "this account has no cache folder. Set HEXQUANT_CACHE to one."
            ));
        };
        Ok(Self { folder })
    }

    /// A second process waits here, and then finds the binaries made. The lock's time says when they were last used.
    pub fn entry(&self, name: &str) -> Result<Entry> {
        let all = self.folder.join(BINARIES);
        files::make_folder(&all)?;
        let folder = all.join(name);
        let failed = |cause| files::unwritable(all.display(), cause);
        let lock = File::create(lock_of(&folder)).map_err(failed)?;
        files::lock(&lock).map_err(failed)?;
        _ = lock.set_modified(SystemTime::now());
        Ok(Entry {
            folder,
            _lock: lock,
        })
    }

    /// Brings the binaries within the limits, but leaves any that are being made or checked.
    pub fn trim(&self) {
        let all = self.folder.join(BINARIES);
        let mut entries = Vec::new();
        for name in names_in(&all) {
            if let Some(entry) = name.strip_suffix(".lock") {
                entries.push(all.join(entry));
            }
        }
        entries.sort_by_cached_key(|entry| Reverse(last_changed(&lock_of(entry))));
        let mut bytes = 0;
        for (index, entry) in entries.iter().enumerate() {
            bytes += files::bytes_under(entry);
            let is_newest = index == 0;
            let is_within_limits = index < MAX_ENTRIES && bytes <= MAX_BYTES;
            if !is_newest && !is_within_limits {
                remove_unless_in_use(entry);
            }
        }
    }

    pub fn has_passed(&self, fingerprint: &str) -> bool {
        self.folder.join(NOTES).join(fingerprint).exists()
    }

    /// Where nothing can be written, the probe just runs each time.
    pub fn note_passed(&self, fingerprint: &str) {
        let all = self.folder.join(NOTES);
        _ = fs::create_dir_all(&all).and_then(|()| File::create(all.join(fingerprint)));
        let mut notes = Vec::from_iter(names_in(&all).iter().map(|name| all.join(name)));
        notes.sort_by_cached_key(|note| Reverse(last_changed(note)));
        for note in notes.iter().skip(MAX_NOTES) {
            _ = fs::remove_file(note);
        }
    }
}
