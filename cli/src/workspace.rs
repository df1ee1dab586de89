//! The folder beside an output, `A.hexq.partial`, that holds a run's draft and progress until it is finished.

use std::path::PathBuf;
use std::rc::Rc;

use async_trait::async_trait;
use hexquant_core::calibrate::DRAFT;
use hexquant_core::io::{Store, Workspace};
use hexquant_core::{Error, ErrorKind, Result};
use hexquant_qnn::files::{DiskFile, bytes_under};
use hexquant_qnn::output::{OutputFile, Staging};

pub struct DiskWorkspace {
    name: String,
    staging: Staging,
    /// Whether an earlier run had left something here.
    inherited: bool,
}

impl DiskWorkspace {
    pub fn new(staging: Staging) -> Self {
        Self {
            name: staging.folder.display().to_string(),
            inherited: bytes_under(&staging.folder) > 0,
            staging,
        }
    }

    pub fn draft(&self) -> PathBuf {
        self.staging.folder.join(DRAFT)
    }

    /// Gives the finished draft its name. If that fails, the draft is kept.
    pub async fn publish(self, output: &OutputFile) -> Result<()> {
        output
            .publish(&self.draft())
            .await
            .map_err(|failure| self.kept(&failure))?;
        self.staging.remove();
        Ok(())
    }

    /// Adds to a failure where the finished draft is.
    pub fn kept(&self, failure: &Error) -> Error {
        let message = format!(
            "{failure} The finished file is safe as {}; move it yourself.",
            self.draft().display()
        );
        Error {
            message,
            kind: failure.kind,
        }
    }

    /// Keeps the progress if another try could use it, and says so.
    pub fn abandon(self, failure: Error) -> Error {
        if matches!(failure.kind, ErrorKind::Io | ErrorKind::Device)
            && bytes_under(&self.staging.folder) > 0
        {
            let message = format!(
                "{failure} The same command goes on from what is kept in {}.",
                self.name
            );
            return Error { message, ..failure };
        }
        if !self.inherited {
            self.staging.remove();
        }
        failure
    }
}

#[async_trait(?Send)]
impl Workspace for DiskWorkspace {
    fn name(&self) -> &str {
        &self.name
    }

    async fn open(&self, file: &str) -> Result<Rc<dyn Store>> {
        Ok(DiskFile::open_or_create(&self.staging.folder.join(file))?)
    }

    async fn has_room(&self, bytes: u64) -> bool {
        let folder = &self.staging.folder;
        fs4::available_space(folder)
            .ok()
            .is_none_or(|free| bytes <= free + bytes_under(folder))
    }
}
