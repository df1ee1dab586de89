//! Running an artifact: generation and audio streams, written once over [`Step`] and [`CodecStep`].

mod codec;
mod codec_simulator;
mod context;
mod conversation;
mod generate;
mod original;
mod prompt;
#[cfg(not(target_arch = "wasm32"))]
mod reply;
mod sampler;
mod simulator;
mod speculation;

use async_trait::async_trait;

pub use codec::{CodecStep, Decoder, Encoder};
pub use codec_simulator::CodecSimulator;
pub use context::{longest_context, reusable_context};
pub use conversation::Conversation;
pub use generate::{Generation, GenerationOptions, StopReason};
pub use original::Original;
pub use prompt::Prompt;
#[cfg(not(target_arch = "wasm32"))]
pub use reply::Reply;
pub use simulator::Simulator;
pub use speculation::Guesses;

use crate::Result;

/// Which positions' logits a step returns.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Logits {
    Last,
    All,
}

/// A model with a KV cache, on whatever device.
#[async_trait(?Send)]
pub trait Step {
    /// The positions that the cache has room for.
    fn context(&self) -> usize;
    fn guesses(&self) -> Guesses {
        Guesses::default()
    }
    /// Says that no step will follow soon, so that the device may slow down and stay cool.
    fn rest(&mut self) {}
    /// Runs `tokens` at `position`, attending to what earlier steps left in the cache before it.
    async fn step(&mut self, position: usize, tokens: &[u32], logits: Logits) -> Result<Vec<f32>>;
}
