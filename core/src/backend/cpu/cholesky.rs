//! The two steps of a tiled Cholesky factorization that are not matrix products.

use crate::backend::Layout;
use crate::simd::vectorized;

pub fn factor_tile(values: &mut [f32], tile: Layout, damping: f32) {
    for pivot in 0..tile.rows {
        // In exact arithmetic a pivot is at least the damping, so anything less is rounding error.
        let root = (values[tile.index(pivot, pivot)].max(0.0) + damping).sqrt();
        values[tile.index(pivot, pivot)] = root;
        for col in pivot + 1..tile.rows {
            values[tile.index(pivot, col)] /= root;
        }
        for row in pivot + 1..tile.rows {
            for col in row..tile.rows {
                let term = values[tile.index(pivot, row)] * values[tile.index(pivot, col)];
                values[tile.index(row, col)] -= term;
            }
        }
    }
}

/// Solves by forward substitution, a whole row of the panel at a time.
pub fn solve_panel(values: &mut [f32], panel: Layout, tile: &[f32]) {
    vectorized!({
        for row in 0..panel.rows {
            let (solved, rest) = values.split_at_mut(panel.index(row, 0));
            let target = &mut rest[..panel.cols];
            for earlier in 0..row {
                let factor = tile[earlier * panel.rows + row];
                let source = &solved[panel.index(earlier, 0)..];
                for (target, source) in target.iter_mut().zip(source) {
                    *target -= factor * source;
                }
            }
            let pivot = tile[row * panel.rows + row];
            for target in target {
                *target /= pivot;
            }
        }
    });
}
