//! A product's operands as 16-bit integers, which every instruction set multiplies at twice the rate of floats.
//!
//! Each row of the left operand, and each column of the right one, is scaled to one length. No sum can then pass the
//! square of that length, and a few thousand terms keep about as many digits as in fp16.

use std::ops::RangeInclusive;

use bytemuck::cast_slice_mut;

use crate::backend::Layout;
use crate::backend::cpu::operand::Operand;
use crate::backend::cpu::{TASK, memory};
use crate::parallel::*;
use crate::simd::{dot, low_bits, vectorized};

/// Every row is scaled to this length, so that a code fits 16 bits and a sum 32.
const LENGTH: f32 = 32_000.0;
/// Anything whose square is lost to underflow is far shorter than this.
const LEAST_LENGTH: f32 = 1e-15;
/// One task sums the lengths of this many rows, when they lie side by side.
const STRIP: usize = 256;
/// A result with a shorter side than this does not repay the conversion.
const LEAST_SIDE: usize = 32;
/// A shallower product does not repay the conversion either, and a deeper one loses too many digits.
const DEPTHS: RangeInclusive<usize> = 64..=16_384;
const LOW_HALF: u32 = 0xffff;

/// A matrix whose rows are codes, two to a word.
pub struct Pairs {
    words: Vec<f32>,
    layout: Layout,
    /// Each row's scale, which is not finite if any of the row's values is not. Padding follows, for whole vectors.
    pub scales: Vec<f32>,
}

/// Whether a product is better done in integers.
pub fn pays(left: Layout, right: Layout) -> bool {
    left.rows.min(right.cols) >= LEAST_SIDE && DEPTHS.contains(&left.cols)
}

impl Pairs {
    /// The words lie in memory as the values did, so nothing is transposed.
    pub fn new(source: Operand) -> Self {
        let rows = source.layout.rows;
        let pairs = source.layout.cols.div_ceil(2);
        let mut scales = vec![0.0; rows.next_multiple_of(STRIP)];
        let (words, layout) = if source.layout.col_stride == 1 {
            (encode_rows(source, &mut scales), Layout::dense(rows, pairs))
        } else {
            assert_eq!(source.layout.row_stride, 1);
            measure_by_columns(source, &mut scales[..rows]);
            (
                encode_by_columns(source, &scales),
                Layout::dense(pairs, rows).transposed(),
            )
        };
        Self {
            words,
            layout,
            scales,
        }
    }

    pub fn operand(&self) -> Operand<'_> {
        Operand {
            values: &self.words,
            layout: self.layout,
        }
    }
}

#[inline(always)]
fn scale_for(sum_of_squares: f32) -> f32 {
    (sum_of_squares.sqrt() + LEAST_LENGTH) / LENGTH
}

/// Finds the scales and the codes of a source whose rows are contiguous.
fn encode_rows(source: Operand, scales: &mut [f32]) -> Vec<f32> {
    let depth = source.layout.cols;
    let mut words = memory::zeros(source.layout.rows * depth.div_ceil(2));
    let rows = words.par_chunks_mut(depth.div_ceil(2)).zip(scales);
    let tasks = rows.enumerate().with_min_len(TASK.div_ceil(depth));
    tasks.for_each(|(row, (words, scale))| {
        let values = &source.starting_at(row, 0)[..depth];
        let codes = cast_slice_mut::<_, u16>(words);
        vectorized!({
            *scale = scale_for(dot(values, values));
            let inverse = scale.recip();
            for (code, value) in codes.iter_mut().zip(values) {
                *code = low_bits(value * inverse);
            }
        });
    });
    words
}

/// One column of a source whose columns are contiguous.
#[inline(always)]
fn column(source: Operand<'_>, col: usize) -> &[f32] {
    &source.starting_at(0, col)[..source.layout.rows]
}

/// Finds the scales of a source whose columns are contiguous. Each holds its row's sum of squares until the end.
fn measure_by_columns(source: Operand, scales: &mut [f32]) {
    let strips = scales.par_chunks_mut(STRIP).enumerate();
    strips.for_each(|(strip, sums)| {
        vectorized!({
            for col in 0..source.layout.cols {
                let values = &column(source, col)[strip * STRIP..];
                for (sum, value) in sums.iter_mut().zip(values) {
                    *sum += value * value;
                }
            }
            for sum in sums.iter_mut() {
                *sum = scale_for(*sum);
            }
        });
    });
}

/// Finds the codes of a source whose columns are contiguous. Two of its columns make one column of words.
fn encode_by_columns(source: Operand, scales: &[f32]) -> Vec<f32> {
    let rows = source.layout.rows;
    let depth = source.layout.cols;
    let inverses = Vec::from_iter(scales.iter().map(|scale| scale.recip()));
    let pairs_a_task = TASK.div_ceil(rows);
    let encode_task = |task: usize, words: &mut [f32]| {
        for (pair, words) in (task * pairs_a_task..).zip(words.chunks_mut(rows)) {
            // A last column with no partner is read twice, and its second copy is masked to zero.
            let has_partner = 2 * pair + 1 < depth;
            let first = column(source, 2 * pair);
            let second = column(source, 2 * pair + usize::from(has_partner));
            let mask = if has_partner { u32::MAX } else { LOW_HALF };
            vectorized!({
                let inputs = words.iter_mut().zip(first).zip(second).zip(&inverses);
                for (((word, first), second), inverse) in inputs {
                    let low = u32::from(low_bits(first * inverse));
                    let high = u32::from(low_bits(second * inverse));
                    *word = f32::from_bits((low | (high << u16::BITS)) & mask);
                }
            });
        }
    };
    memory::in_parts(rows * depth.div_ceil(2), pairs_a_task * rows, &encode_task)
}
