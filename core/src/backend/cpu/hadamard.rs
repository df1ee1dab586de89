//! A Hadamard matrix by its two Kronecker factors: butterflies for Sylvester's, then a small product for Paley's.

use fearless_simd::{Level, dispatch, f32x16, prelude::*};
use rayon::prelude::*;

use super::TASK;
use super::simd::{Lanes, lanes};

/// A vector holds this many neighbours from each of as many runs. Both factors' sides are multiples of it, or one.
pub const QUAD: usize = 4;

/// Multiplies each run of `size` values by `dense`, whose inner factor is Sylvester's of side `power`.
pub fn mix(values: &mut [f32], dense: &[f32], size: usize, power: usize) {
    let side = size / power;
    let outer = Vec::from_iter(
        (0..side * side).map(|index| dense[(index / side * size + index % side) * power]),
    );
    values
        .par_chunks_mut(TASK.next_multiple_of(QUAD * size))
        .for_each(|values| {
            let (mut quads, mut mixed) = (
                vec![Lanes::default(); size / QUAD],
                vec![Lanes::default(); size / QUAD],
            );
            dispatch!(Level::new(), simd => {
                for runs in values.chunks_mut(QUAD * size) {
                    for (index, run) in runs.chunks(size).enumerate() {
                        for (lanes, quad) in quads.iter_mut().zip(run.as_chunks::<QUAD>().0) {
                            lanes.as_chunks_mut().0[index] = *quad;
                        }
                    }
                    butterflies(simd, &mut quads, power / QUAD);
                    match side {
                        1 => multiply::<_, 1>(simd, &outer, side, &quads, &mut mixed),
                        _ => multiply::<_, QUAD>(simd, &outer, side, &quads, &mut mixed),
                    }
                    for (index, run) in runs.chunks_mut(size).enumerate() {
                        for (lanes, quad) in mixed.iter().zip(run.as_chunks_mut::<QUAD>().0) {
                            *quad = lanes.as_chunks().0[index];
                        }
                    }
                }
            });
        });
}

/// Sylvester's matrix, unscaled, on each `count` vectors.
#[inline(always)]
fn butterflies<S: Simd>(simd: S, quads: &mut [Lanes], count: usize) {
    let signs =
        |bit| f32x16::load_array(simd, lanes(|lane| if lane & bit == 0 { 1.0 } else { -1.0 }));
    let (odd, upper) = (signs(1), signs(2));
    let neighbours = <f32x16<S> as Bytes>::Bytes::from_fn(simd, |byte| (byte as u8 % 16) ^ 4);
    for quad in &mut *quads {
        let values = f32x16::load_array(simd, *quad);
        let values = values.mul_add(odd, values.swizzle_dyn_within_blocks(neighbours));
        *quad = values
            .mul_add(upper, values.slide_within_blocks::<2>(values))
            .to_array();
    }
    for half in (0..count.ilog2()).map(|level| 1 << level) {
        for pair in quads.chunks_exact_mut(2 * half) {
            let (low, high) = pair.split_at_mut(half);
            for (low, high) in low.iter_mut().zip(high) {
                let (a, b) = (
                    f32x16::load_array(simd, *low),
                    f32x16::load_array(simd, *high),
                );
                (*low, *high) = ((a + b).to_array(), (a - b).to_array());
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
                // It is symmetric, so a row serves for a column.
                let (factors, values) = (
                    &outer[step * side + first..][..ROWS],
                    quads[step * cols + col],
                );
                for (sum, &factor) in sums.iter_mut().zip(factors) {
                    *sum =
                        f32x16::splat(simd, factor).mul_add(f32x16::load_array(simd, values), *sum);
                }
            }
            for (row, sum) in sums.into_iter().enumerate() {
                mixed[(first + row) * cols + col] = sum.to_array();
            }
        }
    }
}
