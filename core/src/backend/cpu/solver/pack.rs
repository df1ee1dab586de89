//! Packs each column of whole numbers into a row of words.

use super::Strip;
use crate::backend::Matrix;
use crate::parallel::*;
use crate::quant::words_for;
use crate::simd::{LANES, low_bits, vectorized};

pub fn pack(codes: &Matrix, order: &[u32], bits: usize) -> Vec<f32> {
    let row_words = words_for(order.len(), bits);
    let fields = u32::BITS as usize / bits;
    let mut packed = vec![0.0; codes.cols * row_words];
    let tasks = packed.par_chunks_mut(LANES * row_words).enumerate();
    tasks.for_each(|(task, packed)| {
        let codes = Strip::new(codes, task);
        vectorized!({
            for (index, rows) in order.chunks(fields).enumerate() {
                let words = pack_words(codes, rows, bits);
                for (channel, word) in packed.chunks_mut(row_words).zip(words) {
                    channel[index] = f32::from_bits(word);
                }
            }
        });
    });
    packed
}

/// Makes one word for each of a task's channels, with a field from each of `rows`.
#[inline(always)]
fn pack_words(codes: Strip, rows: &[u32], bits: usize) -> [u32; LANES] {
    let mask = (1 << bits) - 1;
    let mut words = [0; LANES];
    for (field, &row) in rows.iter().enumerate() {
        let codes = codes.row(row as usize, 0.0);
        for (word, code) in words.iter_mut().zip(codes) {
            *word |= (u32::from(low_bits(code)) & mask) << (field * bits);
        }
    }
    words
}
