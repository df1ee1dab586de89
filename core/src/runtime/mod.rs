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
mod tree;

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
pub use tree::Tree;

use crate::Result;
use crate::text::successors::Successors;

/// Is given a row's logits, and names the row of the guess that they prove right, if there is one.
pub type Choose<'a> = dyn FnMut(Vec<f32>) -> Option<usize> + 'a;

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
    fn successors(&self) -> &Successors {
        Successors::EMPTY
    }
    /// Says that no step will follow soon, so that the device may slow down and stay cool.
    fn rest(&mut self) {}
    /// Runs `tokens` at `position`, attending to what earlier steps left in the cache before it.
    async fn step(&mut self, position: usize, tokens: &[u32], logits: Logits) -> Result<Vec<f32>>;

    /// Runs a tree with its root at `position`, and follows it from there for as long as `choose` names a row.
    /// The cache is left with the rows that were followed. A logit need not be exact if it can't matter at the temperature.
    ///
    /// An NPU runs the whole tree at once. Elsewhere each row costs time, so a branch runs only when it is reached.
    async fn check(
        &mut self,
        position: usize,
        tree: &Tree,
        _temperature: f32,
        choose: &mut Choose<'_>,
    ) -> Result<()> {
        let mut next = Some(Tree::ROOT);
        while let Some(first) = next {
            let likeliest_child = |&row: &usize| tree.children(row).next();
            let branch = Vec::from_iter(std::iter::successors(Some(first), likeliest_child));
            let start = position + tree.depth(first);
            let all = self
                .step(start, &tree.tokens_of(&branch), Logits::All)
                .await?;
            for (&row, logits) in branch.iter().zip(all.chunks(all.len() / branch.len())) {
                if next == Some(row) {
                    next = choose(logits.into());
                }
            }
        }
        Ok(())
    }
}
