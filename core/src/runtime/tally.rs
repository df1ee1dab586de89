//! Compares two models' logits a slice of the vocabulary at a time, so that neither's are ever held whole.

use std::ops::Range;

use rayon::prelude::*;

use crate::report::{PositionError, Quality, WindowError};
use crate::simd::{dot, exp, largest, sum, vectorized};
use crate::text::Passage;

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
    is_scored: bool,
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
    fn add(
        &mut self,
        first_token: usize,
        logits: &[f32],
        target: Option<usize>,
        weights: &mut [f32],
    ) -> f64 {
        let (previous, top) = (self.top, largest(logits));
        if top > previous {
            (self.top, self.top_token) = (
                top,
                first_token + logits.iter().position(|&logit| logit == top).unwrap_or(0),
            );
        }
        if let Some(logit) = target.and_then(|target| logits.get(target.wrapping_sub(first_token)))
        {
            self.target_logit = *logit;
        }
        weights
            .iter_mut()
            .zip(logits)
            .for_each(|(weight, logit)| *weight = exp(logit - self.top));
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
    pub fn new(window: &Passage) -> Self {
        let empty = Running {
            top: f32::MIN,
            top_token: 0,
            sum: 0.0,
            target_logit: 0.0,
        };
        let position = |(index, &is_scored): (usize, &bool)| {
            let target = window.tokens.get(index + 1).map(|&token| token as usize);
            Position {
                is_scored,
                target,
                reference: empty,
                quantized: empty,
                gap: 0.0,
            }
        };
        Self(window.scored.iter().enumerate().map(position).collect())
    }

    /// Takes in both models' logits for `tokens`, one row for each of `positions`.
    pub fn add(
        &mut self,
        positions: Range<usize>,
        tokens: Range<usize>,
        reference: &[f32],
        quantized: &[f32],
    ) {
        let width = tokens.len();
        let rows = self.0[positions]
            .par_iter_mut()
            .zip(reference.par_chunks(width).zip(quantized.par_chunks(width)));
        rows.for_each_init(
            || (vec![0.0; width], vec![0.0; width]),
            |(weights, gaps), (position, (reference, quantized))| {
                vectorized!({
                    position
                        .quantized
                        .add(tokens.start, quantized, position.target, weights);
                    let shrink =
                        position
                            .reference
                            .add(tokens.start, reference, position.target, weights);
                    gaps.iter_mut()
                        .zip(reference)
                        .zip(quantized)
                        .for_each(|((gap, a), b)| *gap = a - b);
                    position.gap = position.gap * shrink + f64::from(dot(weights, gaps));
                });
            },
        );
    }

    pub fn kl(&self) -> f64 {
        mean(self.scored(0..self.0.len()).map(Position::kl))
    }

    fn scored(&self, span: Range<usize>) -> impl Iterator<Item = &Position> {
        self.0
            .iter()
            .take(span.end)
            .skip(span.start)
            .filter(|position| position.is_scored)
    }

    /// The figures over all the scored positions, each of which counts the same.
    pub fn quality(windows: &[Self]) -> Quality {
        let window_len = windows
            .iter()
            .map(|window| window.0.len())
            .max()
            .unwrap_or(0);
        let within = |span: Range<usize>| {
            windows
                .iter()
                .flat_map(move |window| window.scored(span.clone()))
        };
        let positions = || within(0..window_len);
        let perplexity = |side: fn(&Position) -> Running| {
            let scored = positions()
                .filter(|position| position.target.is_some())
                .map(side);
            mean(scored.map(|running| running.log_total() - f64::from(running.target_logit)))
                .exp()
                .min(f64::MAX)
        };
        let error = |window: &Self| WindowError {
            kl: window.kl(),
            tokens: window.scored(0..window_len).count(),
        };
        let by_window = Vec::from_iter(windows.iter().map(error));
        let (kl, kl_se) = WindowError::pooled(&by_window);
        // The first position stands alone, since its outliers make it unlike any other. From 16, spans double.
        let starts = [0, 1]
            .into_iter()
            .chain((4..).map(|power| 1 << power))
            .take_while(|&start| start < window_len);
        let by_position = starts.map(|start: usize| {
            let end = if start == 0 {
                1
            } else {
                (2 * start).max(16).min(window_len)
            };
            PositionError {
                start,
                end,
                kl: mean(within(start..end).map(Position::kl)),
            }
        });
        let agrees =
            |position: &Position| position.reference.top_token == position.quantized.top_token;
        Quality {
            kl,
            kl_se,
            ppl: perplexity(|position| position.quantized),
            ref_ppl: perplexity(|position| position.reference),
            top1: mean(positions().map(|position| f64::from(agrees(position)))),
            windows: windows.len(),
            window_len,
            tokens: positions().count(),
            by_position: by_position
                .filter(|span| within(span.start..span.end).next().is_some())
                .collect(),
            by_window,
        }
    }
}

fn mean(values: impl Iterator<Item = f64>) -> f64 {
    let (total, count) = values.fold((0.0, 0.0), |(total, count), value| {
        (total + value, count + 1.0)
    });
    total / count
}
