//! Chooses the next token.

use rand::RngExt;
use rand::rngs::ChaCha8Rng;

use crate::backend::cpu::simd::{exp, largest, sum, vectorized};

/// Draws from the softmax of `logits / temperature`, or takes the largest at temperature zero.
pub fn sample(logits: &mut [f32], temperature: f32, random: &mut ChaCha8Rng) -> u32 {
    vectorized!({
        let top = largest(logits);
        let best = logits.iter().position(|&logit| logit == top).unwrap_or(0);
        if temperature == 0.0 {
            return best as u32;
        }
        logits.iter_mut().for_each(|logit| *logit = exp((*logit - top) / temperature));
        let mut remaining = f64::from(sum(logits)) * random.random::<f64>();
        let drawn = logits.iter().position(|&weight| {
            remaining -= f64::from(weight);
            remaining < 0.0
        });
        drawn.unwrap_or(best) as u32
    })
}
