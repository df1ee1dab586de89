//! Compares two models' logits a slice of the vocabulary at a time, so that neither's are ever held whole.

use std::ops::Range;

use rayon::prelude::*;

use crate::backend::cpu::simd::{dot, exp, largest, sum, vectorized};
use crate::report::{PositionError, Quality};

/// A softmax over the slices seen so far.
#[derive(Clone, Copy)]
struct Running {
    top: f32,
    top_token: usize,
    /// Of `exp(logit - top)`.
    sum: f64,
    target_logit: f32,
}

#[derive(Clone, Copy)]
struct Position {
    target: Option<usize>,
    reference: Running,
    quantized: Running,
    /// The sum of `exp(reference - reference.top) * (reference - quantized)`.
    gap: f64,
}

/// One window's positions.
#[derive(Clone)]
pub struct Tally(Vec<Position>);

impl Running {
    /// Takes in a slice, leaves its exponentials in `weights`, and returns what earlier sums were scaled by.
    #[inline(always)]
    fn add(&mut self, first_token: usize, logits: &[f32], target: Option<usize>, weights: &mut [f32]) -> f64 {
        let (previous, top) = (self.top, largest(logits));
        if top > previous {
            (self.top, self.top_token) =
                (top, first_token + logits.iter().position(|&logit| logit == top).unwrap_or(0));
        }
        if let Some(logit) = target.and_then(|target| logits.get(target.wrapping_sub(first_token))) {
            self.target_logit = *logit;
        }
        weights.iter_mut().zip(logits).for_each(|(weight, logit)| *weight = exp(logit - self.top));
        let shrink = (f64::from(previous) - f64::from(self.top)).exp();
        self.sum = self.sum * shrink + f64::from(sum(weights));
        shrink
    }

    fn log_total(self) -> f64 {
        f64::from(self.top) + self.sum.ln()
    }
}

impl Position {
    fn kl(&self) -> f64 {
        self.gap / self.reference.sum - self.reference.log_total() + self.quantized.log_total()
    }
}

impl Tally {
    pub fn new(window: &[u32]) -> Self {
        let empty = Running { top: f32::MIN, top_token: 0, sum: 0.0, target_logit: 0.0 };
        let target = |index: usize| window.get(index + 1).map(|&token| token as usize);
        Self(
            (0..window.len())
                .map(|index| Position { target: target(index), reference: empty, quantized: empty, gap: 0.0 })
                .collect(),
        )
    }

    /// Takes in both models' logits for `tokens`, one row for each of `positions`.
    pub fn add(&mut self, positions: Range<usize>, tokens: Range<usize>, reference: &[f32], quantized: &[f32]) {
        let width = tokens.len();
        let rows = self.0[positions].par_iter_mut().zip(reference.par_chunks(width).zip(quantized.par_chunks(width)));
        rows.for_each_init(
            || (vec![0.0; width], vec![0.0; width]),
            |(weights, gaps), (position, (reference, quantized))| {
                vectorized!({
                    position.quantized.add(tokens.start, quantized, position.target, weights);
                    let shrink = position.reference.add(tokens.start, reference, position.target, weights);
                    gaps.iter_mut().zip(reference).zip(quantized).for_each(|((gap, a), b)| *gap = a - b);
                    position.gap = position.gap * shrink + f64::from(dot(weights, gaps));
                });
            },
        );
    }

    pub fn kl(&self) -> f64 {
        mean(self.0.iter().map(Position::kl))
    }

    /// The figures over windows of one length.
    pub fn quality(windows: &[Self]) -> Quality {
        let positions = || windows.iter().flat_map(|window| &window.0);
        let perplexity = |side: fn(&Position) -> Running| {
            let scored = positions().filter(|position| position.target.is_some()).map(side);
            mean(scored.map(|running| running.log_total() - f64::from(running.target_logit))).exp().min(f64::MAX)
        };
        let (kl, count, window_len) = (mean(windows.iter().map(Self::kl)), windows.len(), windows[0].0.len());
        let variance = mean(windows.iter().map(|window| (window.kl() - kl).powi(2)));
        // The first position stands alone, since its outliers make it unlike any other. From 16, spans double.
        let starts = [0, 1].into_iter().chain((4..).map(|power| 1 << power)).take_while(|&start| start < window_len);
        let by_position = starts.map(|start: usize| {
            let end = if start == 0 { 1 } else { (2 * start).max(16).min(window_len) };
            PositionError {
                start,
                end,
                kl: mean(windows.iter().flat_map(|window| &window.0[start..end]).map(Position::kl)),
            }
        });
        Quality {
            kl,
            kl_se: (count > 1).then(|| (variance / (count - 1) as f64).sqrt()),
            ppl: perplexity(|position| position.quantized),
            ref_ppl: perplexity(|position| position.reference),
            top1: mean(
                positions().map(|position| f64::from(position.reference.top_token == position.quantized.top_token)),
            ),
            windows: count,
            window_len,
            by_position: by_position.collect(),
        }
    }
}

fn mean(values: impl Iterator<Item = f64>) -> f64 {
    let (total, count) = values.fold((0.0, 0.0), |(total, count), value| (total + value, count + 1.0));
    total / count
}
