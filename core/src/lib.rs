//! hexquant's core: everything that is not tied to a platform.
//!
//! ```text
//! checkpoint -> model graph -> recipe -> plan -> rotate -> calibrate and solve, block by block -> artifact
//! artifact -> model graph + encodings -> CPU | WebGPU | ONNX -> HTP
//! ```
//!
//! A model is described once, as a [`graph::Graph`] that [`models`] builds and a [`recipe`] annotates.
//! The [`interpreter`] runs that graph on a [`backend`], for calibration and for simulation alike, and
//! [`export::onnx`] lowers the same graph for the HTP. Start reading at [`calibrate::quantize`].

pub mod artifact;
pub mod audio;
pub mod backend;
#[cfg(feature = "quantizer")]
pub mod calibrate;
pub mod checkpoint;
mod error;
pub mod export;
pub mod graph;
pub mod interpreter;
pub mod io;
pub mod models;
pub mod quant;
pub mod recipe;
pub mod report;
pub mod run_folder;
pub mod runtime;
pub mod safetensors;
mod simd;
pub mod text;
#[cfg(all(test, feature = "quantizer"))]
mod typescript;

pub use error::{Error, ErrorKind, Result};

/// A hash of the sources that this was built from.
pub const BUILD: &str = env!("HEXQUANT_BUILD");
