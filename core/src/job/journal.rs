//! What a run has finished, kept beside the draft so that the run can go on after any kind of stop.
//!
//! Two files take turns, so that one is always whole. Each holds the windows, then the entry as JSON, and then
//! the entry's length and checksum. Nothing is trusted unless its checksum holds, so no write needs a sync.

use std::cmp::Reverse;
use std::collections::BTreeMap;
use std::rc::Rc;

use serde::{Deserialize, Serialize};

use crate::Result;
use crate::calibrate::{Parked, WindowSet};
use crate::checksum::{CHECKSUM_LEN, checksum};
use crate::io::{MAX_TEXT_BYTES, Store, Workspace};
use crate::quant::StoredEncodings;

const FOOTER_BYTES: usize = size_of::<u64>() + CHECKSUM_LEN;

#[derive(Default, Serialize, Deserialize)]
pub struct Entry {
    /// The journal fills in this hash of everything that decides the artifact's bytes.
    pub fingerprint: String,
    pub milestones_passed: usize,
    /// The recipe is as it was after any budget was spent.
    pub recipe: serde_json::Value,
    /// The checksum of each tensor in the draft.
    pub checksums: BTreeMap<String, String>,
    pub encodings: StoredEncodings,
    /// The journal fills in where it has put the windows.
    pub windows: Vec<Parked>,
}

pub struct Journal {
    fingerprint: String,
    files: [Rc<dyn Store>; 2],
}

impl Journal {
    pub async fn open(workspace: &dyn Workspace, fingerprint: String) -> Result<Self> {
        let even = workspace.open("progress-0").await?;
        let odd = workspace.open("progress-1").await?;
        Ok(Self {
            fingerprint,
            files: [even, odd],
        })
    }

    /// The file that holds, or will hold, the entry after this many milestones.
    pub fn file(&self, milestones_passed: usize) -> &Rc<dyn Store> {
        &self.files[milestones_passed % 2]
    }

    /// This job's whole entries, the furthest first.
    pub async fn entries(&self) -> Vec<Entry> {
        let mut entries = Vec::new();
        for file in &self.files {
            entries.extend(self.read(&**file).await);
        }
        entries.sort_by_key(|entry| Reverse(entry.milestones_passed));
        entries
    }

    pub async fn clear(&self) -> Result<()> {
        for file in &self.files {
            file.truncate(0).await?;
        }
        Ok(())
    }

    pub async fn record(&self, mut entry: Entry, windows: Option<&WindowSet<'_>>) -> Result<()> {
        let file = &**self.file(entry.milestones_passed);
        file.truncate(0).await?;
        entry.fingerprint.clone_from(&self.fingerprint);
        if let Some(windows) = windows {
            entry.windows = windows.save(file).await?;
        }
        let json = serde_json::to_vec(&entry).expect("an entry is plain data");
        let len = (json.len() as u64).to_le_bytes();
        file.append(&[&json[..], &len, checksum(&json).as_bytes()].concat())
            .await
    }

    /// A file's entry, if it is this job's, and it and all of its windows are whole.
    async fn read(&self, file: &dyn Store) -> Option<Entry> {
        let end = file.size().checked_sub(FOOTER_BYTES as u64)?;
        let footer = file.read(end, FOOTER_BYTES).await.ok()?;
        let (len, expected) = footer.split_first_chunk()?;
        let len = u64::from_le_bytes(*len);
        if len > MAX_TEXT_BYTES {
            return None;
        }
        let json = file.read(end.checked_sub(len)?, len as usize).await.ok()?;
        if checksum(&json).as_bytes() != expected {
            return None;
        }
        let entry: Entry = serde_json::from_slice(&json).ok()?;
        if entry.fingerprint != self.fingerprint {
            return None;
        }
        for window in &entry.windows {
            window.read(file).await.ok()?;
        }
        Some(entry)
    }
}
