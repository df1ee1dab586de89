//! Multiplies by a Hadamard matrix through its two Kronecker factors: butterflies for Sylvester's, then a small
//! product for Paley's.

use fearless_simd::{Level, dispatch, f32x16, prelude::*};

use super::TASK;
use crate::parallel::*;
use crate::simd::{Lanes, lanes};

/// A vector holds a quad of neighbours from each of four runs. Each factor's side is a multiple of this, or one.
pub const QUAD: usize = 4;
const QUAD_BYTES: u8 = 16;
const VALUE_BYTES: u8 = 4;

/// Multiplies each run of `size` values by `dense`, whose inner factor is Sylvester's of side `power`.
pub fn mix(values: &mut [f32], dense: &[f32], size: usize, power: usize) {
    let side = size / power;
    let outer = outer_factor(dense, side, power);
    let tasks = values.par_chunks_mut(TASK.next_multiple_of(QUAD * size));
    tasks.for_each(|values| {
        let mut quads = vec![Lanes::default(); size / QUAD];
        let mut mixed = vec![Lanes::default(); size / QUAD];
        dispatch!(Level::new(), simd => {
            for runs in values.chunks_mut(QUAD * size) {
                interleave(runs, size, &mut quads);
                butterflies(simd, &mut quads, power / QUAD);
                if side == 1 {
                    multiply::<_, 1>(simd, &outer, side, &quads, &mut mixed);
                } else {
                    multiply::<_, QUAD>(simd, &outer, side, &quads, &mut mixed);
                }
                deinterleave(&mixed, size, runs);
            }
        });
    });
}

/// Sylvester's matrix begins with a one, so the outer factor is the first element of each block of `dense`.
fn outer_factor(dense: &[f32], side: usize, power: usize) -> Vec<f32> {
    let size = side * power;
    let element = |index| {
        let row = index / side * power;
        let col = index % side * power;
        dense[row * size + col]
    };
    (0..side * side).map(element).collect()
}

/// Gives each vector one quad from each of up to four runs.
#[inline(always)]
fn interleave(runs: &[f32], size: usize, quads: &mut [Lanes]) {
    for (index, run) in runs.chunks(size).enumerate() {
        for (lanes, quad) in quads.iter_mut().zip(run.as_chunks::<QUAD>().0) {
            lanes.as_chunks_mut().0[index] = *quad;
        }
    }
}

#[inline(always)]
fn deinterleave(quads: &[Lanes], size: usize, runs: &mut [f32]) {
    for (index, run) in runs.chunks_mut(size).enumerate() {
        for (lanes, quad) in quads.iter().zip(run.as_chunks_mut::<QUAD>().0) {
            *quad = lanes.as_chunks().0[index];
        }
    }
}

/// Multiplies each `count` vectors by Sylvester's matrix, unscaled.
#[inline(always)]
fn butterflies<S: Simd>(simd: S, quads: &mut [Lanes], count: usize) {
    // The first two levels lie within a quad: they pair neighbours, and then the quad's halves.
    let signs =
        |bit| f32x16::load_array(simd, lanes(|lane| if lane & bit == 0 { 1.0 } else { -1.0 }));
    let odd_negated = signs(1);
    let upper_negated = signs(2);
    let swap_neighbours =
        <f32x16<S> as Bytes>::Bytes::from_fn(simd, |byte| (byte as u8 % QUAD_BYTES) ^ VALUE_BYTES);
    for quad in &mut *quads {
        let values = f32x16::load_array(simd, *quad);
        let neighbours = values.swizzle_dyn_within_blocks(swap_neighbours);
        let values = values.mul_add(odd_negated, neighbours);
        let other_halves = values.slide_within_blocks::<2>(values);
        *quad = values.mul_add(upper_negated, other_halves).to_array();
    }
    // The later levels pair whole vectors.
    for level in 0..count.ilog2() {
        let half = 1 << level;
        for pair in quads.chunks_exact_mut(2 * half) {
            let (lows, highs) = pair.split_at_mut(half);
            for (low, high) in lows.iter_mut().zip(highs) {
                let a = f32x16::load_array(simd, *low);
                let b = f32x16::load_array(simd, *high);
                *low = (a + b).to_array();
                *high = (a - b).to_array();
            }
        }
    }
}

/// `mixed = outer * quads`, taking both as `side` rows of vectors. `ROWS` sums go together, so that none waits.
#[inline(always)]
fn multiply<S: Simd, const ROWS: usize>(
    simd: S,
    outer: &[f32],
    side: usize,
    quads: &[Lanes],
    mixed: &mut [Lanes],
) {
    let cols = quads.len() / side;
    for first in (0..side).step_by(ROWS) {
        for col in 0..cols {
            let mut sums = [f32x16::splat(simd, 0.0); ROWS];
            for step in 0..side {
                // The outer factor is symmetric, so a row serves for a column.
                let factors = &outer[step * side + first..][..ROWS];
                let values = f32x16::load_array(simd, quads[step * cols + col]);
                for (sum, &factor) in sums.iter_mut().zip(factors) {
                    *sum = f32x16::splat(simd, factor).mul_add(values, *sum);
                }
            }
            for (row, sum) in sums.into_iter().enumerate() {
                mixed[(first + row) * cols + col] = sum.to_array();
            }
        }
    }
}
