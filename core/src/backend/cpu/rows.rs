//! Kernels that treat each row of a matrix on its own.

use bytemuck::cast_slice;

use super::{Cpu, TASK, in_parts};
use crate::backend::{Backend, Matrix, PackedRows, View};
use crate::simd::{dot, largest, vectorized};

/// Makes a matrix by calling `fill` with the index and the memory of each row.
/// `fill` must be `#[inline(always)]`, or it is compiled without the wide instruction sets.
#[inline(always)]
fn build(rows: usize, cols: usize, fill: impl Fn(usize, &mut [f32]) + Sync) -> Matrix {
    let task_rows = TASK.div_ceil(cols);
    let values = in_parts(rows * cols, task_rows * cols, &|task, rows| {
        vectorized!({
            for (index, row) in rows.chunks_mut(cols).enumerate() {
                fill(task * task_rows + index, row);
            }
        });
    });
    Cpu.upload(values, cols)
}

pub fn normalize(matrix: &Matrix, by: &Matrix, epsilon: f32) -> Matrix {
    let values = matrix.host();
    let by_cols = by.cols;
    let by = by.host();
    build(
        matrix.rows,
        matrix.cols,
        #[inline(always)]
        |row, output| {
            let by = &by[row * by_cols..][..by_cols];
            let mean_square = dot(by, by) / by_cols as f32;
            let factor = (mean_square + epsilon).sqrt().recip();
            let values = &values[row * output.len()..];
            for (output, value) in output.iter_mut().zip(values) {
                *output = value * factor;
            }
        },
    )
}

pub fn scale_runs(matrix: &Matrix, table: View, swap_halves: bool) -> Matrix {
    let values = matrix.host();
    let half_len = table.layout.cols / 2;
    let table = table.buffer.host();
    build(
        matrix.rows,
        matrix.cols,
        #[inline(always)]
        |row, output| {
            let values = &values[row * output.len()..];
            for (half, output) in output.chunks_mut(half_len).enumerate() {
                // The two halves of a run differ in the lowest bit of their index.
                let source_half = half ^ usize::from(swap_halves);
                let table_half = 2 * row + half % 2;
                let values = &values[source_half * half_len..];
                let factors = &table[table_half * half_len..];
                for ((output, value), factor) in output.iter_mut().zip(values).zip(factors) {
                    *output = value * factor;
                }
            }
        },
    )
}

pub fn unpack(packed: &PackedRows) -> Matrix {
    let format = packed.format;
    let (code_words, multiplier_words) = format.row_words(packed.inputs);
    let codes = packed.codes.host();
    let multipliers = packed.multipliers.host();
    let scales = packed.scales.host();
    build(
        packed.codes.rows,
        packed.inputs,
        #[inline(always)]
        move |row, output| {
            let codes = cast_slice(&codes[row * code_words..][..code_words]);
            let multipliers = cast_slice(&multipliers[row * multiplier_words..]);
            format.decode_row(codes, multipliers, scales[row], output);
        },
    )
}

pub fn best_columns(scores: &Matrix, codes: &mut Matrix, column: usize) {
    let code_cols = codes.cols;
    let code_rows = codes.host_mut().chunks_mut(code_cols);
    for (scores, codes) in scores.host().chunks(scores.cols).zip(code_rows) {
        let top = vectorized!(largest(scores));
        // Nothing equals the top in a row of NaNs, which gets the first column.
        let best = scores.iter().position(|&score| score == top).unwrap_or(0);
        codes[column] = best as f32;
    }
}

pub fn add_rows(target: &mut Matrix, factor: f32, table: &Matrix, codes: &Matrix, column: usize) {
    let code_rows = codes.host().chunks(codes.cols);
    for (target, codes) in target.host_mut().chunks_mut(table.cols).zip(code_rows) {
        let entry = &table.host()[codes[column] as usize * table.cols..];
        for (target, entry) in target.iter_mut().zip(entry) {
            *target += factor * entry;
        }
    }
}
