//! Rounds a weight to one fixed coarseness for a trial, and works out how each real format compares with that.

use super::allocate::Candidate;
use crate::backend::{Backend, Matrix};
use crate::interpreter::Resident;
use crate::parallel::*;
use crate::quant::WeightFormat;
use crate::simd::{Lanes, lanes, max, min, vectorized};

/// The trial's step, as a share of a channel's root mean square. It is about that of 4-bit groups.
const TRIAL_STEP: f32 = 0.25;
/// This keeps the step of a channel of zeros from being zero.
const LEAST_STEP: f32 = 1e-20;
/// Each format's error is estimated from about this many channels of each slice.
const SAMPLED_CHANNELS: usize = 16;
/// Rounding to whole steps leaves a mean squared error of one over this.
const STEP_ERROR_DIVISOR: f32 = 12.0;

pub struct Coarse {
    pub weight: Resident,
    /// Each format's squared error, as a multiple of this rounding's.
    pub candidates: Vec<Candidate>,
}

/// `values` holds what was read from each of `slices`.
pub fn coarsen(
    backend: &dyn Backend,
    slices: &[Matrix],
    values: Vec<Vec<f32>>,
    formats: &[WeightFormat],
) -> Coarse {
    let mut coarse = Vec::new();
    let mut sampled: Vec<Vec<f32>> = Vec::new();
    for (slice, mut values) in slices.iter().zip(values) {
        let channels = slice.cols;
        let steps = channel_steps(&values, channels);
        for channel in (0..channels).step_by(channels.div_ceil(SAMPLED_CHANNELS)) {
            let weights = values[channel..].iter().step_by(channels);
            sampled.push(weights.map(|weight| weight / steps[channel]).collect());
        }
        round_to_steps(&mut values, &steps);
        coarse.push(backend.upload(values, channels));
    }
    let count: usize = sampled.iter().map(Vec::len).sum();
    let candidate = |&format: &WeightFormat| {
        let total: f32 = sampled
            .iter()
            .map(|channel| rounding_error(channel, format))
            .sum();
        Candidate {
            format,
            error: STEP_ERROR_DIVISOR * total / count as f32,
        }
    };
    Coarse {
        weight: Resident::Float(coarse),
        candidates: formats.iter().map(candidate).collect(),
    }
}

/// The trial's step for each column.
fn channel_steps(values: &[f32], channels: usize) -> Vec<f32> {
    let mut energies = vec![0.0; channels];
    for row in values.chunks(channels) {
        for (energy, value) in energies.iter_mut().zip(row) {
            *energy += value * value;
        }
    }
    let rows = (values.len() / channels) as f32;
    let step = |energy: f32| (TRIAL_STEP * (energy / rows).sqrt()).max(LEAST_STEP);
    energies.into_iter().map(step).collect()
}

fn round_to_steps(values: &mut [f32], steps: &[f32]) {
    /// A thread takes at least this many rows.
    const TASK_ROWS: usize = 64;
    values
        .par_chunks_mut(steps.len())
        .with_min_len(TASK_ROWS)
        .for_each(|row| {
            vectorized!(for (value, step) in row.iter_mut().zip(steps) {
                *value = (*value / step).round_ties_even() * step;
            });
        });
}

/// The squared error of rounding a channel, with the best of a few scales for each group.
fn rounding_error(channel: &[f32], format: WeightFormat) -> f32 {
    /// Each lane of a vector tries one scale, from 60% to 100% of the one that clips nothing.
    const SCALES: usize = 5;
    const LOWEST_SHARE: f32 = 0.6;
    const SHARE_STEP: f32 = 0.1;
    const LEAST_SCALE: f32 = 1e-12;

    let (lowest, highest) = format.code_range();
    let shares = lanes(|lane| LOWEST_SHARE + SHARE_STEP * (lane % SCALES) as f32);
    let mut total = 0.0;
    vectorized!(
        for group in channel.chunks(format.group_len().unwrap_or(channel.len())) {
            let mut unclipped = LEAST_SCALE;
            for value in group {
                unclipped = max(unclipped, max(value / highest, value / lowest));
            }
            let steps = lanes(|lane| unclipped * shares[lane]);
            let inverses = lanes(|lane| steps[lane].recip());
            let mut errors = Lanes::default();
            for value in group {
                let nearest = lanes(|lane| (value * inverses[lane]).round_ties_even());
                let codes = lanes(|lane| min(max(nearest[lane], lowest), highest));
                errors = lanes(|lane| errors[lane] + (value - codes[lane] * steps[lane]).powi(2));
            }
            total += errors[..SCALES].iter().copied().fold(f32::INFINITY, min);
        }
    );
    total
}
