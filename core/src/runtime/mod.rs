//! Running an artifact: generation and evaluation, written once over [`Step`].

mod evaluate;
mod generate;
mod sampler;
mod simulator;
mod tally;

use async_trait::async_trait;

pub use evaluate::Evaluation;
pub use generate::{Generation, GenerationOptions, StopReason};
pub use simulator::Simulator;
pub use tally::Tally;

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
    /// Runs `tokens` at `position`, attending to what earlier steps left in the cache before it.
    async fn step(&mut self, position: usize, tokens: &[u32], logits: Logits) -> Result<Vec<f32>>;
}
