//! Attention, a few queries at a time so that their scores stay in cache.

use std::ops::Range;

use super::extremes::Extremes;
use super::gemm::gemm;
use super::memory::zeros;
use super::operand::Operand;
use crate::backend::{Attention, Update};
use crate::parallel::*;
use crate::quant::Encoding;
use crate::simd::{capped, exp, largest, sum, vectorized};

const TILE_QUERIES: usize = 32;

/// Returns the mixed values, and the extremes of the scores that are not masked.
pub fn attention(inputs: &Attention) -> (Vec<f32>, Extremes) {
    let width = inputs.queries.cols;
    let mut output = zeros(inputs.queries.elements());
    let extremes = output
        .par_chunks_mut(TILE_QUERIES * width)
        .enumerate()
        .map(|(tile, output)| {
            let first = tile * TILE_QUERIES;
            attend(inputs, first..first + output.len() / width, output)
        })
        .reduce_with(Extremes::merge)
        .unwrap_or_default();
    (output, extremes)
}

/// Fills `output` for the rows `span` of the queries.
fn attend(inputs: &Attention, span: Range<usize>, output: &mut [f32]) -> Extremes {
    let head_size = inputs.head_size;
    let width = inputs.queries.cols;
    let queries = &inputs.queries.host()[span.start * width..span.end * width];
    let keys = Operand::new(inputs.keys.view());
    let values = Operand::new(inputs.values.view());
    let visible = inputs.keys_seen_by(span.clone());

    // The query heads that share a head of keys are stacked as rows, to make one taller product.
    let stacked_rows = span.len() * inputs.group();
    let group_width = inputs.group() * head_size;
    let mut stacked = vec![0.0; stacked_rows * head_size];
    let mut scores = vec![0.0; stacked_rows * visible.len()];
    let mut extremes = Extremes::default();
    for key_head in 0..keys.layout.cols / head_size {
        let key_cols = key_head * head_size..(key_head + 1) * head_size;
        let query_cols = key_head * group_width..(key_head + 1) * group_width;
        for (group, row) in stacked.chunks_mut(group_width).zip(queries.chunks(width)) {
            group.copy_from_slice(&row[query_cols.clone()]);
        }

        let head_queries = Operand::dense(&stacked, stacked_rows, head_size);
        let head_keys = keys.part(visible.clone(), key_cols.clone()).transposed();
        gemm(
            &mut scores,
            visible.len(),
            Update::Set,
            head_queries,
            head_keys,
        );
        extremes = extremes.merge(masked_softmax(inputs, span.start, &visible, &mut scores));

        let probabilities = Operand::dense(&scores, stacked_rows, visible.len());
        let head_values = values.part(visible.clone(), key_cols);
        gemm(
            &mut stacked,
            head_size,
            Update::Set,
            probabilities,
            head_values,
        );
        for (group, row) in stacked.chunks(group_width).zip(output.chunks_mut(width)) {
            row[query_cols.clone()].copy_from_slice(group);
        }
    }
    extremes
}

/// Turns stacked rows of scores for the keys `visible` into probabilities, which are zero where they are masked.
fn masked_softmax(
    inputs: &Attention,
    first_query: usize,
    visible: &Range<usize>,
    scores: &mut [f32],
) -> Extremes {
    let group = inputs.group();
    let mut extremes = Extremes::default();
    vectorized!({
        for (row, scores) in scores.chunks_mut(visible.len()).enumerate() {
            let query = first_query + row / group;
            let keys = inputs.keys_seen_by(query..query + 1);
            let (earlier, later) = scores.split_at_mut(keys.end - visible.start);
            let (forgotten, seen) = earlier.split_at_mut(keys.start - visible.start);
            forgotten.fill(0.0);
            if let Some(cap) = inputs.cap {
                for score in seen.iter_mut() {
                    *score = capped(*score, cap);
                }
            }
            extremes = extremes.merge(Extremes::of(seen));
            softmax(seen, inputs.encodings);
            later.fill(0.0);
        }
    });
    extremes
}

#[inline(always)]
fn softmax(scores: &mut [f32], encodings: Option<(Encoding, Encoding)>) {
    if let Some((score_encoding, _)) = encodings {
        score_encoding.round_all(scores);
    }
    let top = largest(scores);
    for score in scores.iter_mut() {
        *score = exp(*score - top);
    }
    let share = sum(scores).recip();
    for score in scores.iter_mut() {
        *score *= share;
    }
    if let Some((_, probability_encoding)) = encodings {
        probability_encoding.round_all(scores);
    }
}
