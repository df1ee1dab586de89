//! Compares two models' logits a slice of the vocabulary at a time, so that neither's are ever held whole.

use std::ops::Range;

use crate::parallel::*;
use crate::report::{PositionError, Quality, WindowError};
use crate::simd::{dot, exp, largest, sum, vectorized};
use crate::text::Passage;

/// The report gives the error by position, in spans that double in length from this position on.
const FIRST_DOUBLING: usize = 16;

/// A softmax over the slices seen so far.
#[derive(Clone, Copy)]
struct Running {
    /// The largest logit, and the token that has it.
    top: f32,
    top_token: usize,
    /// The sum of `exp(logit - top)`.
    sum: f64,
    target_logit: f32,
}

#[derive(Clone, Copy)]
struct Position {
    is_scored: bool,
    /// The token that comes next. The last position of a window has none.
    target: Option<usize>,
    reference: Running,
    quantized: Running,
    /// The sum of `exp(reference - reference.top) * (reference - quantized)`.
    gap: f64,
}

/// One window's positions.
#[derive(Clone)]
pub struct Tally {
    positions: Vec<Position>,
}

impl Running {
    /// A softmax starts from this, before its first slice.
    const EMPTY: Self = Self {
        top: f32::MIN,
        top_token: 0,
        sum: 0.0,
        target_logit: 0.0,
    };

    /// Takes in a slice, leaves its exponentials in `weights`, and returns what earlier sums were scaled by.
    #[inline(always)]
    fn add(
        &mut self,
        first_token: usize,
        logits: &[f32],
        target: Option<usize>,
        weights: &mut [f32],
    ) -> f64 {
        let previous = self.top;
        let top = largest(logits);
        if top > previous {
            let offset = logits.iter().position(|&logit| logit == top);
            self.top = top;
            self.top_token = first_token + offset.unwrap_or(0);
        }
        if let Some(target) = target
            && let Some(offset) = target.checked_sub(first_token)
            && let Some(&logit) = logits.get(offset)
        {
            self.target_logit = logit;
        }
        weights
            .iter_mut()
            .zip(logits)
            .for_each(|(weight, logit)| *weight = exp(logit - self.top));
        let shrink = (f64::from(previous) - f64::from(self.top)).exp();
        self.sum = self.sum * shrink + f64::from(sum(weights));
        shrink
    }

    /// Returns the logarithm of the sum of `exp(logit)`.
    fn log_total(self) -> f64 {
        f64::from(self.top) + self.sum.ln()
    }

    /// Returns the negative log-probability of the target.
    fn loss(self) -> f64 {
        self.log_total() - f64::from(self.target_logit)
    }
}

impl Position {
    /// Returns the Kullback-Leibler divergence (KL) of the quantized prediction from the reference's.
    fn kl(&self) -> f64 {
        self.gap / self.reference.sum - self.reference.log_total() + self.quantized.log_total()
    }

    fn models_agree(&self) -> bool {
        self.reference.top_token == self.quantized.top_token
    }
}

impl Tally {
    pub fn new(window: &Passage) -> Self {
        let mut positions = Vec::with_capacity(window.scored.len());
        for (index, &is_scored) in window.scored.iter().enumerate() {
            positions.push(Position {
                is_scored,
                target: window.tokens.get(index + 1).map(|&token| token as usize),
                reference: Running::EMPTY,
                quantized: Running::EMPTY,
                gap: 0.0,
            });
        }
        Self { positions }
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
        let first = tokens.start;
        let logits = reference.par_chunks(width).zip(quantized.par_chunks(width));
        let rows = self.positions[positions].par_iter_mut().zip(logits);
        let scratch = || (vec![0.0; width], vec![0.0; width]);
        rows.for_each_init(
            scratch,
            |(weights, gaps), (position, (reference, quantized))| {
                let target = position.target;
                vectorized!({
                    // The reference goes second, because its exponentials must be the ones left in `weights`.
                    position.quantized.add(first, quantized, target, weights);
                    let shrink = position.reference.add(first, reference, target, weights);
                    gaps.iter_mut()
                        .zip(reference)
                        .zip(quantized)
                        .for_each(|((gap, a), b)| *gap = a - b);
                    position.gap = position.gap * shrink + f64::from(dot(weights, gaps));
                });
            },
        );
    }

    /// Returns the mean KL of the scored positions.
    pub fn kl(&self) -> f64 {
        mean(self.scored(0..self.positions.len()).map(Position::kl))
    }

    fn scored(&self, span: Range<usize>) -> impl Iterator<Item = &Position> {
        self.positions
            .iter()
            .take(span.end)
            .skip(span.start)
            .filter(|position| position.is_scored)
    }

    fn error(&self) -> WindowError {
        WindowError {
            kl: self.kl(),
            tokens: self.scored(0..self.positions.len()).count(),
        }
    }

    /// Returns the figures over all the scored positions, each of which counts the same.
    pub fn quality(windows: &[Self]) -> Quality {
        let lengths = windows.iter().map(|window| window.positions.len());
        let window_len = lengths.max().unwrap_or(0);
        let positions = || scored_within(windows, 0..window_len);
        let predicting = || positions().filter(|position| position.target.is_some());

        let by_window: Vec<_> = windows.iter().map(Self::error).collect();
        let (kl, kl_se) = WindowError::pooled(&by_window);
        Quality {
            kl,
            kl_se,
            ppl: perplexity(predicting().map(|position| position.quantized)),
            ref_ppl: perplexity(predicting().map(|position| position.reference)),
            top1: mean(positions().map(|position| f64::from(position.models_agree()))),
            windows: windows.len(),
            window_len,
            tokens: positions().count(),
            by_position: errors_by_position(windows, window_len),
            by_window,
        }
    }
}

/// Returns the scored positions that lie in `span`, of every window.
fn scored_within(windows: &[Tally], span: Range<usize>) -> impl Iterator<Item = &Position> {
    windows
        .iter()
        .flat_map(move |window| window.scored(span.clone()))
}

/// Returns the mean KL in each span of positions that has a scored one.
fn errors_by_position(windows: &[Tally], window_len: usize) -> Vec<PositionError> {
    let mut errors = Vec::new();
    let mut start = 0;
    while start < window_len {
        let end = match start {
            // The first position stands alone, since its outliers make it unlike any other.
            0 => 1,
            _ => (2 * start).max(FIRST_DOUBLING).min(window_len),
        };
        let mut positions = scored_within(windows, start..end).peekable();
        if positions.peek().is_some() {
            let kl = mean(positions.map(Position::kl));
            errors.push(PositionError { start, end, kl });
        }
        start = end;
    }
    errors
}

/// The result is kept finite, because JSON has no infinity.
fn perplexity(predictions: impl Iterator<Item = Running>) -> f64 {
    let loss = mean(predictions.map(Running::loss));
    loss.exp().min(f64::MAX)
}

fn mean(values: impl Iterator<Item = f64>) -> f64 {
    let mut total = 0.0;
    let mut count = 0.0;
    for value in values {
        total += value;
        count += 1.0;
    }
    total / count
}
