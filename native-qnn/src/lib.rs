//! Runs artifacts on the Hexagon NPU (HTP), through ONNX Runtime and Qualcomm's QNN provider.
//!
//! Both are loaded at run time from where [`install`] puts them. On x86-64 Linux the same code drives
//! Qualcomm's emulator. Nothing ever falls back to the CPU.

mod audit;
mod buffer;
mod htp;
mod install;
mod session;
mod soc;

pub use audit::GraphAudit;
pub use htp::Htp;
pub use install::{Platform, install};
pub use session::{Runtime, provider_options};
pub use soc::{SOCS, Soc};

/// Whether the HTP here is Qualcomm's emulator.
pub const EMULATED: bool = cfg!(target_arch = "x86_64");
