//! hexquant's core: everything that is not tied to a platform.
//!
//! ```text
//! model's config + recipe -> plan (network + formats) -> calibrate, block by block -> artifact
//! artifact -> network + encodings -> CPU | WebGPU | ONNX -> HTP
//! ```
//!
//! A model is described once, as a [`graph::Network`] that [`models`] builds and a [`recipe`] annotates.
//! The [`interpreter`] runs that network on a [`backend`], for calibration and for simulation alike, and
//! [`export::onnx`] lowers it for the HTP, which is the Hexagon NPU. Start reading at [`job::quantize`].
//!
//! The modules are listed from the bottom up. Each imports only those before it, which a test checks.

// These know nothing of models.
pub mod checksum;

mod error;

mod order;

mod parallel;

mod simd;

pub mod io;

pub mod run_folder;

pub mod safetensors;

// These describe a model, and compute with matrices.
pub mod graph;

pub mod quant;

pub mod backend;

pub mod models;

pub mod recipe;

// These read a user's files.
pub mod checkpoint;

pub mod audio;

pub mod text;

// These run a model, and keep it in a file.
pub mod interpreter;

pub mod report;

pub mod artifact;

pub mod runtime;

pub mod export;

// These quantize a model, and judge the result.
#[cfg(feature = "quantizer")]
pub mod data;

#[cfg(feature = "quantizer")]
pub mod calibrate;

pub mod tasks;

#[cfg(feature = "quantizer")]
pub mod job;

#[cfg(all(test, feature = "quantizer"))]
mod typescript;

pub use error::{Error, ErrorKind, Result};

/// A hash of the sources that this was built from.
pub const BUILD: &str = env!("HEXQUANT_BUILD");
