//! Causal attention, a few queries at a time so that their scores stay in cache.

use rayon::prelude::*;

use super::gemm::{Operand, gemm};
use super::simd::{exp, largest, sum, vectorized};
use super::{Extremes, TASK, in_parts, operand};
use crate::backend::{Attention, Layout, Update};
use crate::quant::Encoding;

const TILE_QUERIES: usize = 32;

pub fn attention(
    Attention {
        queries,
        keys,
        values,
        head_size,
        window,
        encodings,
    }: Attention,
) -> (Vec<f32>, Extremes) {
    let (width, group, past) = (
        queries.cols,
        queries.cols / keys.cols,
        keys.rows - queries.rows,
    );
    let (queries, keys, values) = (queries.host(), operand(keys.view()), operand(values.view()));
    let mut output = in_parts(queries.len(), TASK, &|_, _| ());
    let tiles = output
        .par_chunks_mut(TILE_QUERIES * width)
        .zip(queries.par_chunks(TILE_QUERIES * width));
    let extremes = tiles.enumerate().map(|(tile, (output, queries))| {
        let (first, count) = (past + tile * TILE_QUERIES, queries.len() / width);
        let oldest = (first + 1).saturating_sub(window);
        let visible = first + count - oldest;
        let mut extremes = Extremes::default();
        let mut scores = vec![0.0; count * group * visible];
        let mut heads = vec![0.0; count * group * head_size];
        for key_head in 0..keys.layout.cols / head_size {
            // The heads that share these keys are stacked, to make one taller product.
            let (run, head) = (
                group * head_size,
                key_head * head_size..(key_head + 1) * head_size,
            );
            for (stacked, row) in heads.chunks_mut(run).zip(queries.chunks(width)) {
                stacked.copy_from_slice(&row[key_head * run..][..run]);
            }
            let stacked = Operand {
                values: &heads,
                layout: Layout::dense(count * group, head_size),
            };
            let head_keys = Operand {
                layout: keys
                    .layout
                    .part(oldest..first + count, head.clone())
                    .transposed(),
                ..keys
            };
            gemm(&mut scores, visible, Update::Set, stacked, head_keys);
            vectorized!({
                for (row, scores) in scores.chunks_mut(visible).enumerate() {
                    let end = first + row / group + 1;
                    let (earlier, masked) = scores.split_at_mut(end - oldest);
                    let (forgotten, seen) =
                        earlier.split_at_mut(end.saturating_sub(window) - oldest);
                    forgotten.fill(0.0);
                    extremes = extremes.merge(Extremes::of(seen));
                    softmax(seen, encodings);
                    masked.fill(0.0);
                }
            });
            let probabilities = Operand {
                values: &scores,
                layout: Layout::dense(count * group, visible),
            };
            let head_values = Operand {
                layout: values.layout.part(oldest..first + count, head),
                ..values
            };
            gemm(
                &mut heads,
                head_size,
                Update::Set,
                probabilities,
                head_values,
            );
            for (stacked, row) in heads.chunks(run).zip(output.chunks_mut(width)) {
                row[key_head * run..][..run].copy_from_slice(stacked);
            }
        }
        extremes
    });
    let extremes = extremes.reduce(Extremes::default, Extremes::merge);
    (output, extremes)
}

#[inline(always)]
fn softmax(scores: &mut [f32], encodings: Option<(Encoding, Encoding)>) {
    if let Some((encoding, _)) = encodings {
        encoding.round_all(scores);
    }
    let top = largest(scores);
    scores
        .iter_mut()
        .for_each(|score| *score = exp(*score - top));
    let share = sum(scores).recip();
    scores.iter_mut().for_each(|score| *score *= share);
    if let Some((_, encoding)) = encodings {
        encoding.round_all(scores);
    }
}
