//! A run's folder on disk, such as `A.hexq.partial`. The core's `RunFolder` decides what becomes of it.

use std::path::PathBuf;
use std::rc::Rc;

use async_trait::async_trait;
use hexquant_core::Result;
use hexquant_core::io::Store;
use hexquant_core::job::DRAFT;
use hexquant_core::run_folder::{Caller, RunFolder, Storage};
use hexquant_qnn::files::{DiskFile, bytes_under};
use hexquant_qnn::output::{OutputFile, Staging};

pub struct DiskWorkspace {
    name: String,
    staging: Staging,
}

impl DiskWorkspace {
    pub fn new(staging: Staging) -> Self {
        Self {
            name: staging.folder.display().to_string(),
            staging,
        }
    }

    /// Takes the folder beside an output for a run.
    pub async fn claim(output: &OutputFile) -> Result<RunFolder<Self>> {
        let workspace = Self::new(output.staging());
        let caller = Caller::Command {
            output: output.name.clone(),
            draft: workspace.draft().display().to_string(),
        };
        RunFolder::claim(workspace, caller).await
    }

    pub fn draft(&self) -> PathBuf {
        self.staging.folder.join(DRAFT)
    }
}

#[async_trait(?Send)]
impl Storage for DiskWorkspace {
    fn name(&self) -> &str {
        &self.name
    }

    async fn try_lock(&mut self) -> Result<bool> {
        self.staging.try_lock()
    }

    async fn open(&self, file: &str) -> Result<Rc<dyn Store>> {
        let path = self.staging.folder.join(file);
        Ok(DiskFile::open_or_create(&path)?)
    }

    async fn bytes_held(&self) -> Result<u64> {
        Ok(bytes_under(&self.staging.folder))
    }

    async fn can_grow_by(&self, bytes: u64) -> bool {
        match fs4::available_space(&self.staging.folder) {
            Ok(free) => bytes <= free,
            // A file system that can't report its free space may still have enough.
            Err(_) => true,
        }
    }

    async fn unlock(self) {
        drop(self.staging);
    }

    async fn remove(self) {
        self.staging.remove();
    }
}
