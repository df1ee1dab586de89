//! Moves values within and between matrices.

use super::operand::Operand;
use crate::backend::{Matrix, View, ViewMut};
use crate::parallel::*;

/// A transposing copy takes this many columns at once, so that each cache line that it reads serves many rows.
const STRIP: usize = 16;
const TASK_ROWS: usize = 64;

/// The values of a view, if they lie in one run.
pub fn dense_values(view: View<'_>) -> Option<&[f32]> {
    let layout = view.layout;
    if !layout.is_dense() {
        return None;
    }
    Some(&view.buffer.host()[layout.offset..][..layout.rows * layout.cols])
}

pub fn copy_into(target: ViewMut, source: View) {
    match dense_values(source) {
        Some(values) if target.layout.row_stride == source.layout.cols => {
            let target = &mut target.buffer.host_mut()[target.layout.offset..];
            target[..values.len()].copy_from_slice(values);
        }
        _ => {
            let all_rows = Vec::from_iter(0..source.layout.rows as u32);
            gather_into(target, source, &all_rows);
        }
    }
}

pub fn gather_into(target: ViewMut, source: View, rows: &[u32]) {
    let source = Operand::new(source);
    assert_eq!(
        (target.layout.rows, target.layout.cols),
        (rows.len(), source.layout.cols)
    );
    let stride = target.layout.row_stride;
    let target = &mut target.buffer.host_mut()[target.layout.offset..];
    target
        .par_chunks_mut(TASK_ROWS * stride)
        .zip(rows.par_chunks(TASK_ROWS))
        .for_each(|(target, rows)| gather_task(target, stride, source, rows));
}

/// The rows of `target` are `stride` apart.
fn gather_task(target: &mut [f32], stride: usize, source: Operand, rows: &[u32]) {
    let cols = source.layout.cols;
    let col_stride = source.layout.col_stride;
    let strip = if col_stride == 1 { cols } else { STRIP };
    for first in (0..cols).step_by(strip) {
        let end = cols.min(first + strip);
        for (target, &row) in target.chunks_mut(stride).zip(rows) {
            let target = &mut target[first..end];
            let source = source.starting_at(row as usize, first);
            if col_stride == 1 {
                target.copy_from_slice(&source[..target.len()]);
            } else {
                for (col, value) in target.iter_mut().enumerate() {
                    *value = source[col * col_stride];
                }
            }
        }
    }
}

pub fn mirror_upper(matrix: &mut Matrix) {
    let size = matrix.rows;
    let values = matrix.host_mut();
    for first in (0..size).step_by(STRIP) {
        for row in first..size {
            for col in first..row.min(first + STRIP) {
                values[row * size + col] = values[col * size + row];
            }
        }
    }
}
