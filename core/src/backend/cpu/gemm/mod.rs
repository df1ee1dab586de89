//! The matrix product, where nearly all of a run's time goes.
//!
//! It is our own because libraries compute both halves of a symmetric product, and are a third
//! slower on WebAssembly. Each element's sum has one order, so the thread count changes no bit.
//!
//! Each thread takes a band of the output's rows. It packs the right operand one block at a time, and multiplies
//! its rows of the left operand by that block, in tiles whose sums fit in registers.

mod block;
mod few_rows;
mod rough;

use std::cell::Cell;
use std::ops::Range;

use fearless_simd::{Level, dispatch};

use self::block::{Block, NARROW, Scales, TILE_ROWS, WIDE, is_wide, pack_panel, tile_width};
use self::rough::Pairs;
use super::operand::Operand;
use super::threads::own_threads;
use crate::backend::Update;
use crate::parallel::*;

/// A packed block of the right operand is `DEPTH x WIDTH`, which fits a 512 KB L2 cache.
const DEPTH: usize = 288;
const WIDTH: usize = 320;
/// A band has at least this many rows, so that its product repays its packing.
const BAND_ROWS: usize = 64;
/// A band's rows are handed out in tasks of this many, so that a thread with no band of its own can help.
const TASK_ROWS: usize = 24;
const LINE_BYTES: usize = 64;
const LINE_VALUES: usize = LINE_BYTES / size_of::<f32>();

thread_local! {
    #[cfg_attr(target_os = "android", allow(clippy::missing_const_for_thread_local, reason = "it is const"))]
    static PACKED: Cell<Vec<f32>> = const { Cell::new(Vec::new()) };
}

/// Updates `output` with `left * right`. It starts at the result's first element, and its rows are `stride` apart.
pub fn gemm(output: &mut [f32], stride: usize, update: Update, left: Operand, right: Operand) {
    let rows = left.layout.rows;
    let cols = right.layout.cols;
    assert_eq!(left.layout.cols, right.layout.rows);
    if rows == 0 || cols == 0 {
        return;
    }
    if few_rows::suits(left.layout, right.layout) {
        let output = &mut output[..(rows - 1) * stride + cols];
        dispatch!(Level::new(), simd => few_rows::multiply(simd, output, stride, update, left, right));
        return;
    }
    let product = Product::<false> {
        left,
        right,
        scales: Scales::default(),
        stride,
        update,
    };
    product.run(output);
}

/// Does what [`gemm`] does, but in 16-bit integers where that is faster.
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
    let left = Pairs::new(left);
    let right = Pairs::new(right.transposed());
    let product = Product::<true> {
        left: left.operand(),
        right: right.operand().transposed(),
        scales: Scales {
            rows: &left.scales,
            cols: &right.scales,
        },
        stride,
        update,
    };
    product.run(output);
}

/// With `PAIRS`, the operands' words are [`Pairs`] of codes rather than floats, and come with their scales.
struct Product<'a, const PAIRS: bool> {
    left: Operand<'a>,
    right: Operand<'a>,
    scales: Scales<'a>,
    /// The output's rows are this far apart.
    stride: usize,
    update: Update,
}

impl<const PAIRS: bool> Product<'_, PAIRS> {
    /// Gives each thread a band of rows. Each packs its own copy of the right operand, since handing that between
    /// cores costs more than making it.
    fn run(&self, output: &mut [f32]) {
        let rows = self.left.layout.rows;
        let cols = self.right.layout.cols;
        let band_count = (rows / BAND_ROWS).clamp(1, own_threads());
        let band_rows = rows.div_ceil(band_count).next_multiple_of(TILE_ROWS);
        let output = &mut output[..(rows - 1) * self.stride + cols];
        let bands = output.par_chunks_mut(band_rows * self.stride).enumerate();
        bands.for_each(|(band, output)| {
            let first_row = band * band_rows;
            self.run_band(output, first_row..rows.min(first_row + band_rows));
        });
    }

    /// `output` holds only the rows `band`.
    fn run_band(&self, output: &mut [f32], band: Range<usize>) {
        // The buffer is taken rather than borrowed, because a thread that waits in rayon may start another band.
        let mut buffer = PACKED.take();
        buffer.resize(DEPTH * WIDTH + LINE_VALUES, 0.0);
        // A vector that straddles two cache lines takes two loads.
        let misalignment = buffer.as_ptr().align_offset(LINE_BYTES).min(LINE_VALUES);
        let packed = &mut buffer[misalignment..];

        let depth = self.left.layout.cols;
        let width = self.right.layout.cols;
        // The depth is divided evenly, so that no block is a sliver.
        let block_depth = depth.div_ceil(depth.div_ceil(DEPTH));
        for first_col in (0..width).step_by(WIDTH) {
            let cols = first_col..width.min(first_col + WIDTH);
            let mut rows = band.clone();
            if self.is_upper() {
                rows.end = rows.end.min(cols.end);
            }
            if rows.is_empty() {
                continue;
            }
            for start in (0..depth).step_by(block_depth) {
                let steps = start..depth.min(start + block_depth);
                pack(self.right.part(steps.clone(), cols.clone()), packed);
                self.run_block(output, packed, &rows, &steps, &cols);
            }
        }
        PACKED.set(buffer);
    }

    /// Multiplies `left[rows, steps]` by `right[steps, cols]`, which `packed` holds. `output` starts at `rows`.
    fn run_block(
        &self,
        output: &mut [f32],
        packed: &[f32],
        rows: &Range<usize>,
        steps: &Range<usize>,
        cols: &Range<usize>,
    ) {
        let level = Level::new();
        let factor = match self.update {
            Update::Set => 1.0,
            Update::Add(factor) | Update::AddUpper(factor) => factor,
        };
        // Only the first block of a sum sets the output, and the later ones add to it.
        let overwrite = self.update == Update::Set && steps.start == 0;
        let run_task = |(task, output): (usize, &mut [f32])| {
            let first_row = rows.start + task * TASK_ROWS;
            let end_row = rows.end.min(first_row + TASK_ROWS);
            let diagonal = first_row as isize - cols.start as isize;
            let mut scales = self.scales;
            if PAIRS {
                scales.rows = &scales.rows[first_row..];
                scales.cols = &scales.cols[cols.start..];
            }
            let block = Block::<PAIRS> {
                packed,
                cols: cols.len(),
                stride: self.stride,
                factor,
                overwrite,
                diagonal: self.is_upper().then_some(diagonal),
                scales,
            };
            let left = self.left.part(first_row..end_row, steps.clone());
            let output = &mut output[cols.start..];
            dispatch!(level, simd => if is_wide(simd, block.cols) {
                block.multiply::<_, WIDE>(simd, left, output);
            } else {
                block.multiply::<_, NARROW>(simd, left, output);
            });
        };
        output
            .par_chunks_mut(TASK_ROWS * self.stride)
            .take(rows.len().div_ceil(TASK_ROWS))
            .enumerate()
            .for_each(run_task);
    }

    /// Whether the result is symmetric, so that what lies below its diagonal may be skipped.
    fn is_upper(&self) -> bool {
        matches!(self.update, Update::AddUpper(_))
    }
}

/// Lays a block of the right operand out as panels, each as wide as a tile.
fn pack(block: Operand, packed: &mut [f32]) {
    let level = Level::new();
    let cols = block.layout.cols;
    let width = dispatch!(level, simd => tile_width(simd, cols));
    let panels = packed
        .par_chunks_exact_mut(block.layout.rows * width)
        .take(cols.div_ceil(width));
    panels.enumerate().for_each(|(index, panel)| {
        dispatch!(level, simd => if is_wide(simd, cols) {
            pack_panel::<_, WIDE>(simd, block, index, panel);
        } else {
            pack_panel::<_, NARROW>(simd, block, index, panel);
        });
    });
}
