//! What a run has finished, kept beside the draft so that the run can go on after any kind of stop.
//!
//! Two files take turns, so that one is always whole. Each holds the windows, then the entry as JSON, then
//! the entry's length and checksum. Nothing is trusted unless its checksum holds, so no write needs a sync.

use std::collections::BTreeMap;
use std::rc::Rc;

use serde::{Deserialize, Serialize};

use super::windows::{Parked, WindowSet};
use crate::Result;
use crate::artifact::checksum;
use crate::io::{MAX_TEXT_BYTES, Store, Workspace};
use crate::quant::StoredEncodings;

const FILES: [&str; 2] = ["progress-0", "progress-1"];
const FOOTER_BYTES: u64 = 24;

#[derive(Serialize, Deserialize)]
pub struct Entry {
    /// Of everything that decides the artifact's bytes.
    fingerprint: String,
    /// The blocks that are in the draft. The head counts as one more.
    pub blocks: usize,
    /// After any budget was spent.
    pub recipe: serde_json::Value,
    /// Of the draft's tensors.
    pub checksums: BTreeMap<String, String>,
    pub encodings: StoredEncodings,
    pub windows: Vec<Parked>,
}

pub struct Journal {
    fingerprint: String,
    files: [Rc<dyn Store>; 2],
}

/// What an entry is made from.
pub struct Milestone<'a> {
    pub blocks: usize,
    pub recipe: serde_json::Value,
    pub checksums: &'a BTreeMap<String, String>,
    pub encodings: &'a StoredEncodings,
    pub windows: Option<&'a WindowSet<'a>>,
}

impl Journal {
    pub async fn open(workspace: &dyn Workspace, fingerprint: String) -> Result<Self> {
        Ok(Self {
            fingerprint,
            files: [
                workspace.open(FILES[0]).await?,
                workspace.open(FILES[1]).await?,
            ],
        })
    }

    /// The file that holds, or will hold, the entry after this many blocks.
    pub fn file(&self, blocks: usize) -> &Rc<dyn Store> {
        &self.files[blocks % 2]
    }

    /// This run's whole entries, the furthest first.
    pub async fn entries(&self) -> Vec<Entry> {
        let mut entries = Vec::new();
        for file in &self.files {
            entries.extend(self.read(&**file).await);
        }
        entries.sort_by_key(|entry| std::cmp::Reverse(entry.blocks));
        entries
    }

    pub async fn clear(&self) -> Result<()> {
        self.files[0].truncate(0).await?;
        self.files[1].truncate(0).await
    }

    pub async fn record(
        &self,
        Milestone {
            blocks,
            recipe,
            checksums,
            encodings,
            windows,
        }: Milestone<'_>,
    ) -> Result<()> {
        let file = &**self.file(blocks);
        file.truncate(0).await?;
        let windows = if let Some(windows) = windows {
            windows.save(file).await?
        } else {
            Vec::new()
        };
        let (fingerprint, checksums, encodings) = (
            self.fingerprint.clone(),
            checksums.clone(),
            encodings.clone(),
        );
        let json = serde_json::to_vec(&Entry {
            fingerprint,
            blocks,
            recipe,
            checksums,
            encodings,
            windows,
        });
        let json = json.expect("an entry is plain data");
        file.append(
            &[
                &json[..],
                &(json.len() as u64).to_le_bytes(),
                checksum(&json).as_bytes(),
            ]
            .concat(),
        )
        .await
    }

    async fn read(&self, file: &dyn Store) -> Option<Entry> {
        let end = file.size().checked_sub(FOOTER_BYTES)?;
        let footer = file.read(end, FOOTER_BYTES as usize).await.ok()?;
        let (len, expected) = footer.split_first_chunk()?;
        let len = Some(u64::from_le_bytes(*len)).filter(|&len| len <= MAX_TEXT_BYTES)?;
        let json = file.read(end.checked_sub(len)?, len as usize).await.ok()?;
        let entry: Entry = serde_json::from_slice(&json)
            .ok()
            .filter(|_| checksum(&json).as_bytes() == expected)?;
        for window in entry
            .windows
            .iter()
            .filter(|_| entry.fingerprint == self.fingerprint)
        {
            window.read(file).await.ok()?;
        }
        (entry.fingerprint == self.fingerprint).then_some(entry)
    }
}
