//! The matrix product, where nearly all of a run's time goes.
//!
//! It is our own because libraries compute both halves of a symmetric product, and are a third
//! slower on WebAssembly. Each element's sum has one order, so the thread count changes no bit.

use std::cell::Cell;
use std::ops::Range;

use fearless_simd::{Level, dispatch, prelude::*};
use rayon::prelude::*;

use super::rough::{self, Pairs};
use crate::backend::{Layout, Update};

/// Six rows by two vectors fills twelve of the sixteen registers that AVX2 and WebAssembly engines have.
/// WebAssembly has no fused multiply-add, so it needs more of them for products.
const TILE_ROWS: usize = if cfg!(target_arch = "wasm32") { 4 } else { 6 };
/// A packed block of the right operand is `DEPTH x WIDTH`, which fits a 512 KB L2 cache.
const DEPTH: usize = 288;
const WIDTH: usize = 320;
const TASK_ROWS: usize = 24;
const BAND_ROWS: usize = 64;
/// The values in a cache line.
const LINE: usize = 16;
/// Up to here, packing the right operand would cost more than the product.
const FEW_ROWS: usize = 4;

#[derive(Clone, Copy)]
pub struct Operand<'a> {
    pub values: &'a [f32],
    pub layout: Layout,
}

impl Operand<'_> {
    fn transposed(self) -> Self {
        Self {
            layout: self.layout.transposed(),
            ..self
        }
    }
}

thread_local! {
    #[cfg_attr(target_os = "android", allow(clippy::missing_const_for_thread_local, reason = "it is const"))]
    static PACKED: Cell<Vec<f32>> = const { Cell::new(Vec::new()) };
}

/// `output` starts at the result's first element, and its rows are `stride` apart.
pub fn gemm(output: &mut [f32], stride: usize, update: Update, left: Operand, right: Operand) {
    let (rows, depth, cols) = (left.layout.rows, left.layout.cols, right.layout.cols);
    assert_eq!(depth, right.layout.rows);
    if rows == 0 || cols == 0 {
        return;
    }

    if rows <= FEW_ROWS
        && left.layout.col_stride == 1
        && (right.layout.col_stride == 1 || right.layout.row_stride == 1)
    {
        let output = &mut output[..(rows - 1) * stride + cols];
        return dispatch!(Level::new(), simd => few_rows(simd, output, stride, update, left, right));
    }
    blocked::<false>(output, stride, update, [left, right], [&[], &[]]);
}

/// The same in 16-bit integers, where that is faster.
pub fn rough_gemm(
    output: &mut [f32],
    stride: usize,
    update: Update,
    left: Operand,
    right: Operand,
) {
    if !rough::pays(left.layout, right.layout) {
        return gemm(output, stride, update, left, right);
    }
    let (left, right) = (Pairs::new(left), Pairs::new(right.transposed()));
    let operands = [left.operand(), right.operand().transposed()];
    blocked::<true>(
        output,
        stride,
        update,
        operands,
        [&left.scales, &right.scales],
    );
}

/// Gives each thread a band of rows and its own packed copy, since handing that between cores costs more than making it.
/// With `PAIRS`, the operands' words are [`Pairs`], and come with their scales.
fn blocked<const PAIRS: bool>(
    output: &mut [f32],
    stride: usize,
    update: Update,
    [left, right]: [Operand; 2],
    scales: [&[f32]; 2],
) {
    let rows = left.layout.rows;
    let band_rows = rows
        .div_ceil((rows / BAND_ROWS).clamp(1, rayon::current_num_threads()))
        .next_multiple_of(TILE_ROWS);
    let bands =
        output[..(rows - 1) * stride + right.layout.cols].par_chunks_mut(band_rows * stride);
    bands.enumerate().for_each(|(index, output)| {
        let rows = index * band_rows..rows.min((index + 1) * band_rows);
        band::<PAIRS>(output, stride, update, [left, right], scales, rows);
    });
}

/// `output` holds only the rows `own`. Threads that have no band of their own take a share of its tasks.
fn band<const PAIRS: bool>(
    output: &mut [f32],
    stride: usize,
    update: Update,
    [left, right]: [Operand; 2],
    scales: [&[f32]; 2],
    own: Range<usize>,
) {
    let (level, depth, cols) = (Level::new(), left.layout.cols, right.layout.cols);
    let mut buffer = PACKED.take();
    buffer.resize(DEPTH * WIDTH + LINE, 0.0);
    // A vector that straddles two cache lines takes two loads.
    let skipped = buffer.as_ptr().align_offset(4 * LINE).min(LINE);
    let packed = &mut buffer[skipped..];
    // Even steps, so that no block is a sliver.
    let step = depth.div_ceil(depth.div_ceil(DEPTH));
    for first_col in (0..cols).step_by(WIDTH) {
        let last_col = cols.min(first_col + WIDTH);
        let upper = matches!(update, Update::AddUpper(_));
        let end = if upper {
            own.end.min(last_col)
        } else {
            own.end
        };
        for start in (0..depth).step_by(step).filter(|_| own.start < end) {
            let span = start..depth.min(start + step);
            let right = Operand {
                layout: right.layout.part(span.clone(), first_col..last_col),
                ..right
            };
            let width = dispatch!(level, simd => tile_width(simd, right.layout.cols));
            let panels = packed
                .par_chunks_exact_mut(span.len() * width)
                .take(right.layout.cols.div_ceil(width));
            panels.enumerate().for_each(|(index, panel)| {
                dispatch!(level, simd => match is_wide(simd, right.layout.cols) {
                    true => pack::<_, 4>(simd, right, index, panel),
                    false => pack::<_, 2>(simd, right, index, panel),
                });
            });
            let (factor, overwrite) = match update {
                Update::Set => (1.0, start == 0),
                Update::Add(factor) | Update::AddUpper(factor) => (factor, false),
            };
            let task = |(task, output): (usize, &mut [f32])| {
                let first_row = own.start + task * TASK_ROWS;
                let layout = left
                    .layout
                    .part(first_row..end.min(first_row + TASK_ROWS), span.clone());
                let diagonal = upper.then_some(first_row as isize - first_col as isize);
                let scales = if PAIRS {
                    [&scales[0][first_row..], &scales[1][first_col..]]
                } else {
                    scales
                };
                let block = Block::<PAIRS> {
                    packed,
                    cols: right.layout.cols,
                    stride,
                    factor,
                    overwrite,
                    diagonal,
                    scales,
                };
                let (left, output) = (Operand { layout, ..left }, &mut output[first_col..]);
                dispatch!(level, simd => match is_wide(simd, block.cols) {
                    true => block.multiply::<_, 4>(simd, left, output),
                    false => block.multiply::<_, 2>(simd, left, output),
                });
            };
            output
                .par_chunks_mut(TASK_ROWS * stride)
                .take((end - own.start).div_ceil(TASK_ROWS))
                .enumerate()
                .for_each(task);
        }
    }
    PACKED.set(buffer);
}

/// Whether a tile is four vectors wide rather than two. AVX-512 has the registers for that.
#[inline(always)]
fn is_wide<S: Simd>(_: S, cols: usize) -> bool {
    S::f32s::LEN == 16 && cols.div_ceil(32).is_multiple_of(2)
}

#[inline(always)]
fn tile_width<S: Simd>(simd: S, cols: usize) -> usize {
    S::f32s::LEN * if is_wide(simd, cols) { 4 } else { 2 }
}

/// Reads the right operand where it lies, along whichever of its sides is contiguous.
#[inline(always)]
fn few_rows<S: Simd>(
    simd: S,
    output: &mut [f32],
    stride: usize,
    update: Update,
    left: Operand,
    right: Operand,
) {
    let (lanes, depth, cols) = (S::f32s::LEN, left.layout.cols, right.layout.cols);
    let store = |target: &mut f32, sum: f32| match update {
        Update::Set => *target = sum,
        Update::Add(factor) | Update::AddUpper(factor) => *target += factor * sum,
    };
    let factors = |row| &left.values[left.layout.index(row, 0)..][..depth];
    if right.layout.row_stride == 1 {
        for col in 0..cols {
            let column = &right.values[right.layout.index(0, col)..][..depth];
            for row in 0..left.layout.rows {
                let (a, b) = (factors(row).chunks_exact(lanes), column.chunks_exact(lanes));
                let rest: f32 = a
                    .remainder()
                    .iter()
                    .zip(b.remainder())
                    .map(|(a, b)| a * b)
                    .sum();
                let mut sum = S::f32s::splat(simd, 0.0);
                for (a, b) in a.zip(b) {
                    sum = S::f32s::from_slice(simd, a).mul_add(S::f32s::from_slice(simd, b), sum);
                }
                store(&mut output[row * stride + col], sum.reduce_sum() + rest);
            }
        }
        return;
    }
    for (row, output) in output.chunks_mut(stride).enumerate() {
        let mut strips = output[..cols].chunks_exact_mut(4 * lanes);
        for (strip, targets) in strips.by_ref().enumerate() {
            let mut sums = [S::f32s::splat(simd, 0.0); 4];
            for (step, &factor) in factors(row).iter().enumerate() {
                let values =
                    &right.values[right.layout.index(step, 4 * lanes * strip)..][..4 * lanes];
                for (sum, values) in sums.iter_mut().zip(values.chunks_exact(lanes)) {
                    *sum = S::f32s::splat(simd, factor)
                        .mul_add(S::f32s::from_slice(simd, values), *sum);
                }
            }
            for (targets, sum) in targets.chunks_exact_mut(lanes).zip(sums) {
                targets
                    .iter_mut()
                    .zip(sum.as_slice())
                    .for_each(|(target, &sum)| store(target, sum));
            }
        }
        for (col, target) in (cols - cols % (4 * lanes)..).zip(strips.into_remainder()) {
            let terms = factors(row)
                .iter()
                .enumerate()
                .map(|(step, factor)| factor * right.values[right.layout.index(step, col)]);
            store(target, terms.sum());
        }
    }
}

/// Lays out one tile's width of the right operand, in the order that the tile reads it.
#[inline(always)]
fn pack<S: Simd, const VECTORS: usize>(
    _: S,
    Operand { values, layout }: Operand,
    index: usize,
    panel: &mut [f32],
) {
    let width = VECTORS * S::f32s::LEN;
    let (first, count) = (index * width, width.min(layout.cols - index * width));
    if layout.col_stride == 1 && count == width {
        for (row, target) in panel.chunks_exact_mut(width).enumerate() {
            target.copy_from_slice(&values[layout.index(row, first)..][..width]);
        }
        return;
    }
    if count < width {
        panel.fill(0.0);
    }
    for col in 0..count {
        let source = &values[layout.index(0, first + col)..];
        for (row, target) in panel.chunks_exact_mut(width).enumerate() {
            target[col] = source[row * layout.row_stride];
        }
    }
}

struct Block<'a, const PAIRS: bool> {
    packed: &'a [f32],
    cols: usize,
    stride: usize,
    factor: f32,
    overwrite: bool,
    /// For a symmetric result, the column at which the first row meets the diagonal.
    diagonal: Option<isize>,
    scales: [&'a [f32]; 2],
}

impl<const PAIRS: bool> Block<'_, PAIRS> {
    #[inline(always)]
    fn multiply<S: Simd, const VECTORS: usize>(
        &self,
        simd: S,
        Operand { values, layout }: Operand,
        output: &mut [f32],
    ) {
        let (width, depth) = (VECTORS * S::f32s::LEN, layout.cols);
        let mut gathered = [[0.0; TILE_ROWS]; DEPTH];
        let gathered = &mut gathered[..depth];
        for first_row in (0..layout.rows).step_by(TILE_ROWS) {
            let count = TILE_ROWS.min(layout.rows - first_row);
            // A short tile repeats its last row, and stores only the real ones.
            let starts: [usize; TILE_ROWS] =
                std::array::from_fn(|row| layout.index(first_row + row.min(count - 1), 0));
            if layout.col_stride != 1 {
                for (step, column) in gathered.iter_mut().enumerate() {
                    let source = &values[step * layout.col_stride..];
                    if layout.row_stride == 1 && count == TILE_ROWS {
                        column.copy_from_slice(&source[starts[0]..][..TILE_ROWS]);
                    } else {
                        *column = starts.map(|start| source[start]);
                    }
                }
            }
            let skipped = self
                .diagonal
                .map_or(0, |col| (col + first_row as isize).max(0) as usize / width);
            for panel in skipped..self.cols.div_ceil(width) {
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
                let cols = width.min(self.cols - panel * width);
                for (row, sums) in sums.into_iter().enumerate() {
                    if row < count {
                        let (row, col) = (first_row + row, panel * width);
                        self.store(
                            simd,
                            sums,
                            [row, col],
                            &mut output[row * self.stride + col..][..cols],
                        );
                    }
                }
            }
        }
    }

    #[inline(always)]
    fn store<S: Simd, const VECTORS: usize>(
        &self,
        simd: S,
        mut sums: [S::f32s; VECTORS],
        [row, col]: [usize; 2],
        target: &mut [f32],
    ) {
        let lanes = S::f32s::LEN;
        for (index, sum) in sums.iter_mut().enumerate().filter(|_| PAIRS) {
            let scales = S::f32s::from_slice(simd, &self.scales[1][col + index * lanes..][..lanes]);
            *sum = S::f32s::float_from(sum.bitcast::<S::i32s>()) * self.scales[0][row] * scales;
        }
        if target.len() == VECTORS * lanes {
            for (sum, target) in sums.into_iter().zip(target.chunks_exact_mut(lanes)) {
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
        let mut columns = sums[0];
        for (index, column) in columns.iter_mut().enumerate() {
            *column = S::f32s::from_slice(simd, &right[index * lanes..][..lanes]);
        }
        for (row, sums) in sums.iter_mut().enumerate() {
            let factor = S::f32s::splat(simd, left(step, row));
            for (sum, column) in sums.iter_mut().zip(columns) {
                *sum = match PAIRS {
                    true => (sum.bitcast::<S::i32s>()
                        + column
                            .bitcast::<S::i16s>()
                            .pairwise_dot_product(factor.bitcast::<S::i16s>()))
                    .bitcast(),
                    false => factor.mul_add(column, *sum),
                };
            }
        }
    }
    sums
}
