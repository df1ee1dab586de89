//! How many positions a model's cache should have room for.

use crate::text::MAX_WINDOW_LEN;
use crate::{Result, ensure};

/// The longest context that a model of `max_positions` can be opened with.
pub fn longest_context(max_positions: usize) -> usize {
    max_positions.min(MAX_WINDOW_LEN)
}

/// Rounds a context up to a power of two, so that a model that is loaded or compiled once serves later prompts too.
/// The result never exceeds `longest`, even if `shortest` does.
pub fn reusable_context(needed: usize, shortest: usize, longest: usize) -> usize {
    needed.max(shortest).next_power_of_two().min(longest)
}

pub(super) fn check_prompt_fits(prompt_len: usize, context: usize) -> Result<()> {
    ensure!(
        prompt_len <= context,
        Input,
        "the prompt has {prompt_len} tokens, and the context holds {context}. Shorten it, or use a longer context."
    );
    Ok(())
}
