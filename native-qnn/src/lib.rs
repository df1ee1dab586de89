//! Runs hexquant artifacts on the Hexagon NPU (HTP), through ONNX Runtime and Qualcomm's QNN provider.
//!
//! Both are loaded at run time, from where [`install`] puts them or from [`Settings::libraries`]. On x86-64 Linux
//! the same code drives Qualcomm's emulator. Once the HTP is chosen, nothing ever falls back to the CPU.
//!
//! Start with [`Model`], which opens a `.hexq` file or a folder that [`compile`] made:
//!
//! ```no_run
#![doc = include_str!("../examples/reply.rs")]
//! ```

mod audit;
mod buffer;
mod cache;
mod chat;
mod codec;
mod compile;
mod compiled;
pub mod doctor;
mod estimate;
pub mod files;
mod install;
mod language;
mod layout;
mod libraries;
mod model;
pub mod output;
mod ring;
mod session;
mod shard;
mod skel_path;
mod soc;
mod state;
mod timing;
mod verify;

pub use audit::GraphAudit;
pub use chat::Chat;
pub use codec::HtpCodec;
pub use compile::compile;
pub use compiled::Compiled;
pub use estimate::{Estimate, Estimator, RoughEstimate};
pub use hexquant_core::runtime::{
    CodecStep, Decoder, Encoder, GenerationOptions, Logprob, Piece, Reply, Request, StopReason,
    TokenLogprobs, ToolChoice,
};
pub use hexquant_core::text::Message;
pub use hexquant_core::text::tools::{Tool, ToolCall};
pub use hexquant_core::{Error, ErrorKind, Result};
pub use install::install;
pub use language::Htp;
pub use layout::CompileOptions;
pub use libraries::{Libraries, Platform, is_newer};
pub use model::{Device, Model, Settings};
pub use session::{Runtime, provider_options};
pub use skel_path::set_skel_path;
pub use soc::{SOCS, Soc};
pub use verify::{Comparison, verify};

/// Whether the HTP here is Qualcomm's emulator.
pub const EMULATED: bool = cfg!(all(target_arch = "x86_64", target_os = "linux"));
