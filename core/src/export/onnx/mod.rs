//! Lowers an artifact to ONNX with static shapes, in the forms that QNN's HTP backend computes correctly.
//!
//! The graphs are in QDQ form: each operator is written in float, between operators that quantize and dequantize.
//! QNN fuses each such group into one integer operator.

mod attention;
mod builder;
mod codec;
mod folder;
mod lowering;
mod operators;
mod past;
mod port;
mod proto;
mod source;

use serde::{Deserialize, Serialize};

pub use self::folder::export;
pub use self::lowering::{Lowered, lower};
pub use self::port::{Port, Role};
pub use self::source::{Quantized, StandIn};
use crate::graph::{Mask, Network};

/// The tokens that the prefill graph takes at once. A longer step would be no faster for each token.
pub const PREFILL_TOKENS: usize = 128;
/// A step of a reply waits on memory, so this many tokens cost what one does. The spare rows check guesses.
pub const DECODE_TOKENS: usize = 4;
/// The head runs apart, on only the rows whose logits are read. It too waits on memory, up to about this many rows.
pub const HEAD_TOKENS: usize = 32;
/// The HTP works best on a cache whose length is a multiple of this.
const CACHE_ALIGNMENT: usize = 32;

/// The sizes of one step. Prefill and decode differ only in `tokens`, so they read the same cache buffers.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Shape {
    /// The positions of a step: tokens, or frames.
    pub tokens: usize,
    /// The rows that the cache inputs hold, unless their attention sees fewer.
    pub past: usize,
    /// How many codebooks are in use.
    pub codebooks: usize,
}

impl Shape {
    /// A step of `tokens` positions, in a context of `past`.
    pub fn in_context(tokens: usize, past: usize) -> Self {
        Self {
            tokens,
            past,
            codebooks: 0,
        }
    }

    /// How many rows the cache has of an attention with this mask.
    pub fn cache_len(self, mask: Mask) -> usize {
        match mask.window() {
            Some(window) => window.next_multiple_of(CACHE_ALIGNMENT).min(self.past),
            None => self.past,
        }
    }

    /// A step of one position in an endless stream, with a cache that holds the attention window.
    pub fn endless(network: &Network, codebooks: Option<usize>) -> Self {
        let window = network
            .attention_window()
            .expect("endless attention has a window");
        Self {
            tokens: 1,
            past: window.next_multiple_of(CACHE_ALIGNMENT),
            codebooks: codebooks.unwrap_or_default(),
        }
    }
}
