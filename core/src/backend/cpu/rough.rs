//! A product's operands as 16-bit integers, which every instruction set multiplies at twice the rate of floats.
//!
//! Each row of the left operand, and each column of the right one, is scaled to one length. No sum can then pass the
//! square of that length, and a few thousand terms keep about as many digits as in fp16.

use bytemuck::cast_slice_mut;
use rayon::prelude::*;

use super::gemm::Operand;
use super::simd::{dot, low_bits, vectorized};
use super::{TASK, in_parts};
use crate::backend::Layout;

const LENGTH: f32 = 32_000.0;
/// Anything whose square is lost to underflow is far shorter than this.
const LEAST_LENGTH: f32 = 1e-15;
/// Rows whose lengths one task sums, when they lie side by side.
const STRIP: usize = 256;

/// A matrix whose rows are codes, two to a word.
pub struct Pairs {
    words: Vec<f32>,
    layout: Layout,
    /// Each row's step. It is not finite if any of the row's values is not. Padding follows, for whole vectors.
    pub scales: Vec<f32>,
}

/// Whether a product is large enough to repay the conversion, and shallow enough to keep its digits.
pub fn pays(left: Layout, right: Layout) -> bool {
    left.rows.min(right.cols) >= 32 && (64..=16_384).contains(&left.cols)
}

#[inline(always)]
fn scale(sum_of_squares: f32) -> f32 {
    (sum_of_squares.sqrt() + LEAST_LENGTH) / LENGTH
}

impl Pairs {
    /// The words lie in memory as the values did, so nothing is transposed.
    pub fn new(Operand { values, layout }: Operand) -> Self {
        let (rows, depth, pairs) = (layout.rows, layout.cols, layout.cols.div_ceil(2));
        let (mut words, mut scales) = (
            in_parts(rows * pairs, TASK, &|_, _| ()),
            vec![0.0; rows.next_multiple_of(STRIP)],
        );
        if layout.col_stride == 1 {
            let each_row = words.par_chunks_mut(pairs).zip(&mut scales).enumerate();
            each_row
                .with_min_len(TASK.div_ceil(depth))
                .for_each(|(row, (words, step))| {
                    let (values, codes) = (
                        &values[layout.index(row, 0)..][..depth],
                        cast_slice_mut::<_, u16>(words),
                    );

                    vectorized!({
                        *step = scale(dot(values, values));
                        let inverse = step.recip();
                        codes
                            .iter_mut()
                            .zip(values)
                            .for_each(|(code, value)| *code = low_bits(value * inverse));
                    });
                });
            return Self {
                words,
                layout: Layout::dense(rows, pairs),
                scales,
            };
        }
        assert_eq!(layout.row_stride, 1);
        let column = |col| &values[layout.index(0, col)..][..rows];
        scales[..rows]
            .par_chunks_mut(STRIP)
            .enumerate()
            .for_each(|(strip, sums)| {
                vectorized!({
                    for col in 0..depth {
                        sums.iter_mut()
                            .zip(&column(col)[strip * STRIP..])
                            .for_each(|(sum, value)| *sum += value * value);
                    }
                    sums.iter_mut().for_each(|sum| *sum = scale(*sum));
                });
            });
        let inverses = Vec::from_iter(scales.iter().map(|step| step.recip()));
        words
            .par_chunks_mut(rows)
            .enumerate()
            .with_min_len(TASK.div_ceil(rows))
            .for_each(|(pair, words)| {
                let (first, second) = (column(2 * pair), column((2 * pair + 1).min(depth - 1)));
                let mask = if 2 * pair + 1 < depth {
                    u32::MAX
                } else {
                    0xffff
                };
                vectorized!({
                    for (((word, first), second), inverse) in
                        words.iter_mut().zip(first).zip(second).zip(&inverses)
                    {
                        let [low, high] = [low_bits(first * inverse), low_bits(second * inverse)];
                        *word = f32::from_bits((u32::from(low) | u32::from(high) << 16) & mask);
                    }
                });
            });
        Self {
            words,
            layout: Layout::dense(pairs, rows).transposed(),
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
