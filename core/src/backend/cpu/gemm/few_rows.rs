//! The product for a left operand of very few rows, as in a step of generation.
//!
//! Packing would cost more than the product, so it reads the right operand where it lies, along whichever of its
//! sides is contiguous.

use fearless_simd::prelude::*;

use crate::backend::cpu::operand::Operand;
use crate::backend::{Layout, Update};

const MAX_ROWS: usize = 4;
/// This many vectors of sums go together, so that none waits for its own last addition.
const STRIP_VECTORS: usize = 4;

pub fn suits(left: Layout, right: Layout) -> bool {
    let has_contiguous_side = right.col_stride == 1 || right.row_stride == 1;
    left.rows <= MAX_ROWS && left.col_stride == 1 && has_contiguous_side
}

#[inline(always)]
pub fn multiply<S: Simd>(
    simd: S,
    output: &mut [f32],
    stride: usize,
    update: Update,
    left: Operand,
    right: Operand,
) {
    let depth = left.layout.cols;
    let cols = right.layout.cols;
    if right.layout.row_stride == 1 {
        for col in 0..cols {
            let column = &right.starting_at(0, col)[..depth];
            for row in 0..left.layout.rows {
                let sum = dot(simd, &left.starting_at(row, 0)[..depth], column);
                store(&mut output[row * stride + col], update, sum);
            }
        }
    } else {
        for (row, output) in output.chunks_mut(stride).enumerate() {
            let factors = &left.starting_at(row, 0)[..depth];
            mix_rows(simd, &mut output[..cols], update, factors, right);
        }
    }
}

#[inline(always)]
fn dot<S: Simd>(simd: S, left: &[f32], right: &[f32]) -> f32 {
    let left = left.chunks_exact(S::f32s::LEN);
    let right = right.chunks_exact(S::f32s::LEN);
    let leftovers = left.remainder().iter().zip(right.remainder());
    let rest: f32 = leftovers.map(|(left, right)| left * right).sum();
    let mut sum = S::f32s::splat(simd, 0.0);
    for (left, right) in left.zip(right) {
        let left = S::f32s::from_slice(simd, left);
        let right = S::f32s::from_slice(simd, right);
        sum = left.mul_add(right, sum);
    }
    sum.reduce_sum() + rest
}

/// Updates one row of the output with the sum of the rows of `right`, each times its factor.
#[inline(always)]
fn mix_rows<S: Simd>(simd: S, output: &mut [f32], update: Update, factors: &[f32], right: Operand) {
    let lanes = S::f32s::LEN;
    let width = STRIP_VECTORS * lanes;
    let first_leftover = output.len() - output.len() % width;
    let mut strips = output.chunks_exact_mut(width);
    for (strip, targets) in strips.by_ref().enumerate() {
        let mut sums = [S::f32s::splat(simd, 0.0); STRIP_VECTORS];
        for (step, &factor) in factors.iter().enumerate() {
            let factor = S::f32s::splat(simd, factor);
            let values = &right.starting_at(step, strip * width)[..width];
            for (sum, values) in sums.iter_mut().zip(values.chunks_exact(lanes)) {
                *sum = factor.mul_add(S::f32s::from_slice(simd, values), *sum);
            }
        }
        for (targets, sums) in targets.chunks_exact_mut(lanes).zip(sums) {
            for (target, &sum) in targets.iter_mut().zip(sums.as_slice()) {
                store(target, update, sum);
            }
        }
    }
    for (col, target) in (first_leftover..).zip(strips.into_remainder()) {
        let terms = factors
            .iter()
            .enumerate()
            .map(|(step, factor)| factor * right.values[right.layout.index(step, col)]);
        store(target, update, terms.sum());
    }
}

#[inline(always)]
fn store(target: &mut f32, update: Update, sum: f32) {
    match update {
        Update::Set => *target = sum,
        Update::Add(factor) | Update::AddUpper(factor) => *target += factor * sum,
    }
}
