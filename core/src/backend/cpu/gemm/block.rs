//! The product's inner loops: packing a block of the right operand, and multiplying by it in tiles of registers.
//!
//! Everything here is inlined into a `dispatch!`, which is what lets it use the wide instruction sets.

use fearless_simd::prelude::*;

use super::DEPTH;
use crate::backend::cpu::operand::Operand;

/// Six rows by two vectors fills twelve of the sixteen registers that AVX2 and WebAssembly engines have.
/// WebAssembly has no fused multiply-add, so it needs more of them for products.
pub const TILE_ROWS: usize = if cfg!(target_arch = "wasm32") { 4 } else { 6 };
/// The vectors across a tile.
pub const NARROW: usize = 2;
/// The vectors across a tile with AVX-512, which has twice the registers.
pub const WIDE: usize = 4;
const AVX_512_LANES: usize = 16;

/// Whether a block of `cols` columns takes wide tiles. It does not if they would need more padding.
#[inline(always)]
pub fn is_wide<S: Simd>(_: S, cols: usize) -> bool {
    let narrow_tiles = cols.div_ceil(NARROW * AVX_512_LANES);
    S::f32s::LEN == AVX_512_LANES && narrow_tiles.is_multiple_of(WIDE / NARROW)
}

#[inline(always)]
pub fn tile_width<S: Simd>(simd: S, cols: usize) -> usize {
    let vectors = if is_wide(simd, cols) { WIDE } else { NARROW };
    vectors * S::f32s::LEN
}

/// Lays out one tile's width of a block, in the order that the tile reads it.
#[inline(always)]
pub fn pack_panel<S: Simd, const VECTORS: usize>(
    _: S,
    block: Operand,
    index: usize,
    panel: &mut [f32],
) {
    let width = VECTORS * S::f32s::LEN;
    let first = index * width;
    let count = width.min(block.layout.cols - first);
    if block.layout.col_stride == 1 && count == width {
        for (row, target) in panel.chunks_exact_mut(width).enumerate() {
            target.copy_from_slice(&block.starting_at(row, first)[..width]);
        }
        return;
    }
    if count < width {
        panel.fill(0.0);
    }
    for col in 0..count {
        let source = block.starting_at(0, first + col);
        for (row, target) in panel.chunks_exact_mut(width).enumerate() {
            target[col] = source[row * block.layout.row_stride];
        }
    }
}

/// What a sum of integers is multiplied by, for its row and for its column. A product of floats has none.
#[derive(Clone, Copy, Default)]
pub struct Scales<'a> {
    pub rows: &'a [f32],
    pub cols: &'a [f32],
}

/// A packed block of the right operand, and how its products go into the output.
pub struct Block<'a, const PAIRS: bool> {
    pub packed: &'a [f32],
    pub cols: usize,
    /// The output's rows are this far apart.
    pub stride: usize,
    /// Unless a sum overwrites the output, it is multiplied by this and added.
    pub factor: f32,
    pub overwrite: bool,
    /// For a symmetric result, the column at which the first row meets the diagonal.
    pub diagonal: Option<isize>,
    pub scales: Scales<'a>,
}

impl<const PAIRS: bool> Block<'_, PAIRS> {
    #[inline(always)]
    pub fn multiply<S: Simd, const VECTORS: usize>(
        &self,
        simd: S,
        left: Operand,
        output: &mut [f32],
    ) {
        let Operand { values, layout } = left;
        let width = VECTORS * S::f32s::LEN;
        let depth = layout.cols;
        // Rows that are not contiguous are gathered here, once for all the panels.
        let mut gathered = [[0.0; TILE_ROWS]; DEPTH];
        let gathered = &mut gathered[..depth];
        for first_row in (0..layout.rows).step_by(TILE_ROWS) {
            let count = TILE_ROWS.min(layout.rows - first_row);
            // A short tile repeats its last row, and stores only the real ones.
            let starts: [usize; TILE_ROWS] =
                std::array::from_fn(|row| layout.index(first_row + row.min(count - 1), 0));
            if layout.col_stride != 1 {
                gather_tile(left, starts, count, gathered);
            }
            for panel in self.first_panel(first_row, width)..self.cols.div_ceil(width) {
                let right = &self.packed[panel * depth * width..][..depth * width];
                let sums: [[_; VECTORS]; TILE_ROWS] = if layout.col_stride == 1 {
                    let mut rows = [&values[..depth]; TILE_ROWS];
                    for (row, start) in rows.iter_mut().zip(starts) {
                        *row = &values[start..][..depth];
                    }
                    tile::<_, _, PAIRS>(
                        simd,
                        depth,
                        right,
                        #[inline(always)]
                        |step, row| rows[row][step],
                    )
                } else {
                    tile::<_, _, PAIRS>(
                        simd,
                        depth,
                        right,
                        #[inline(always)]
                        |step, row| gathered[step][row],
                    )
                };
                let col = panel * width;
                let cols = width.min(self.cols - col);
                // The loop runs over every row, so that it can unroll. It borrows the sums, because moving them into an
                // iterator copies them through memory in pieces that the processor can't forward.
                for (row, &sums) in sums.iter().enumerate() {
                    if row < count {
                        let row = first_row + row;
                        let target = &mut output[row * self.stride + col..][..cols];
                        self.store(simd, sums, row, col, target);
                    }
                }
            }
        }
    }

    /// The first panel that a tile needs. A symmetric result skips those that lie wholly below the diagonal.
    #[inline(always)]
    fn first_panel(&self, first_row: usize, width: usize) -> usize {
        match self.diagonal {
            Some(diagonal) => (diagonal + first_row as isize).max(0) as usize / width,
            None => 0,
        }
    }

    /// Stores one row of a tile's sums into `target`, which starts at `row` and `col`.
    #[inline(always)]
    fn store<S: Simd, const VECTORS: usize>(
        &self,
        simd: S,
        mut sums: [S::f32s; VECTORS],
        row: usize,
        col: usize,
        target: &mut [f32],
    ) {
        let lanes = S::f32s::LEN;
        if PAIRS {
            for (index, sum) in sums.iter_mut().enumerate() {
                let col_scales = &self.scales.cols[col + index * lanes..][..lanes];
                let col_scales = S::f32s::from_slice(simd, col_scales);
                let unscaled = S::f32s::float_from(sum.bitcast::<S::i32s>());
                *sum = unscaled * self.scales.rows[row] * col_scales;
            }
        }
        if target.len() == VECTORS * lanes {
            for (&sum, target) in sums.iter().zip(target.chunks_exact_mut(lanes)) {
                let value = if self.overwrite {
                    sum
                } else {
                    sum * self.factor + S::f32s::from_slice(simd, target)
                };
                value.store_slice(target);
            }
        } else {
            for (sum, target) in sums.iter().flat_map(|sum| sum.as_slice()).zip(target) {
                *target = if self.overwrite {
                    *sum
                } else {
                    sum * self.factor + *target
                };
            }
        }
    }
}

/// Copies the rows of `left` that begin at `starts`, one step after another. Only `count` of them are distinct.
#[inline(always)]
fn gather_tile(
    left: Operand,
    starts: [usize; TILE_ROWS],
    count: usize,
    gathered: &mut [[f32; TILE_ROWS]],
) {
    for (step, column) in gathered.iter_mut().enumerate() {
        let source = &left.values[step * left.layout.col_stride..];
        if left.layout.row_stride == 1 && count == TILE_ROWS {
            column.copy_from_slice(&source[starts[0]..][..TILE_ROWS]);
        } else {
            *column = starts.map(|start| source[start]);
        }
    }
}

/// Sums one tile over `depth` steps of a panel. `left(step, row)` reads the left operand.
/// With `PAIRS`, the sums are the bits of 32-bit integers.
#[inline(always)]
fn tile<S: Simd, const VECTORS: usize, const PAIRS: bool>(
    simd: S,
    depth: usize,
    right: &[f32],
    left: impl Fn(usize, usize) -> f32,
) -> [[S::f32s; VECTORS]; TILE_ROWS] {
    let lanes = S::f32s::LEN;
    let mut sums = [[S::f32s::splat(simd, 0.0); VECTORS]; TILE_ROWS];
    for (step, right) in (0..depth).zip(right.chunks_exact(VECTORS * lanes)) {
        let mut columns = [S::f32s::splat(simd, 0.0); VECTORS];
        for (index, column) in columns.iter_mut().enumerate() {
            *column = S::f32s::from_slice(simd, &right[index * lanes..][..lanes]);
        }
        for (row, sums) in sums.iter_mut().enumerate() {
            let factor = S::f32s::splat(simd, left(step, row));
            for (sum, column) in sums.iter_mut().zip(columns) {
                *sum = if PAIRS {
                    let column = column.bitcast::<S::i16s>();
                    let products = column.pairwise_dot_product(factor.bitcast::<S::i16s>());
                    (sum.bitcast::<S::i32s>() + products).bitcast()
                } else {
                    factor.mul_add(column, *sum)
                };
            }
        }
    }
    sums
}
