//! Chooses a backend, and says which one was chosen.

use std::sync::Arc;

use serde::{Deserialize, Serialize};

use super::Backend;
use super::cpu::Cpu;
#[cfg(feature = "gpu")]
use super::gpu::Gpu;
use crate::Result;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Deserialize)]
#[serde(rename_all = "lowercase")]
#[cfg_attr(test, derive(ts_rs::TS), ts(rename = "Device"))]
pub enum DeviceChoice {
    /// A hardware GPU if there is one. A software adapter is far slower than the CPU backend.
    #[default]
    Auto,
    Cpu,
    Gpu,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[cfg_attr(test, derive(ts_rs::TS))]
pub struct DeviceInfo {
    /// `cpu` or `gpu`.
    #[cfg_attr(test, ts(type = r#""cpu" | "gpu""#))]
    pub backend: String,
    pub name: String,
    /// Whether a GPU is emulated on the CPU.
    pub software: bool,
}

impl std::fmt::Display for DeviceInfo {
    fn fmt(&self, formatter: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        if self.backend != "gpu" {
            formatter.write_str("the CPU")
        } else if self.software {
            write!(formatter, "a software GPU ({})", self.name)
        } else {
            write!(formatter, "the GPU ({})", self.name)
        }
    }
}

pub async fn open(choice: DeviceChoice) -> Result<Arc<dyn Backend>> {
    #[cfg(feature = "gpu")]
    if choice != DeviceChoice::Cpu {
        let opened = Gpu::open(None).await;
        let is_hardware = opened.as_ref().is_ok_and(|gpu| !gpu.info().software);
        if is_hardware || choice == DeviceChoice::Gpu {
            return Ok(Arc::new(opened?));
        }
    }
    crate::ensure!(
        choice != DeviceChoice::Gpu,
        Device,
        "this build has no GPU backend. Choose the CPU."
    );
    Ok(Arc::new(Cpu))
}
