//! The solver's kernels. Output channels are independent, so each takes one vector lane, and a task takes one
//! vector of them.

mod pack;
mod search;
mod sweep;

pub use self::pack::pack;
pub use self::search::search_scales;
pub use self::sweep::sweep_panel;
use crate::backend::Matrix;
use crate::quant::WeightFormat;
use crate::simd::{LANES, Lanes, lanes, load, max, min};

const MAX_MULTIPLIER: f32 = crate::quant::MAX_MULTIPLIER as f32;
/// A channel of zeros gets this scale.
const MIN_SCALE: f32 = 1e-12;

/// The whole numbers that a code may be.
#[derive(Clone, Copy)]
struct CodeRange {
    lowest: f32,
    highest: f32,
}

impl CodeRange {
    fn of(format: WeightFormat) -> Self {
        let (lowest, highest) = format.code_range();
        Self { lowest, highest }
    }

    #[inline(always)]
    fn nearest(self, steps: f32) -> f32 {
        min(max(steps.round_ties_even(), self.lowest), self.highest)
    }

    /// The smallest scale at which none of `rows` is clipped.
    #[inline(always)]
    fn covering_scale(self, rows: &[Lanes]) -> Lanes {
        let down = self.lowest.recip();
        let up = self.highest.recip();
        let mut scale = [MIN_SCALE; LANES];
        for row in rows {
            scale = lanes(|lane| max(scale[lane], max(row[lane] * up, row[lane] * down)));
        }
        scale
    }
}

/// The columns of a matrix that belong to one task.
#[derive(Clone, Copy)]
struct Strip<'a> {
    values: &'a [f32],
    /// The rows are this far apart.
    stride: usize,
    /// Only the last task may have fewer columns than lanes.
    cols: usize,
}

impl<'a> Strip<'a> {
    #[inline(always)]
    fn new(matrix: &'a Matrix, task: usize) -> Self {
        let first = task * LANES;
        Self {
            values: &matrix.host()[first..],
            stride: matrix.cols,
            cols: LANES.min(matrix.cols - first),
        }
    }

    /// Spare lanes get `padding`.
    #[inline(always)]
    fn row(self, row: usize, padding: f32) -> Lanes {
        let values = &self.values[row * self.stride..][..self.cols];
        match values.first_chunk() {
            Some(whole) => *whole,
            None => padded(values, padding),
        }
    }
}

/// This stays out of line, or the compiler loads even a whole vector one lane at a time.
#[cold]
#[inline(never)]
fn padded(values: &[f32], padding: f32) -> Lanes {
    load(values, padding)
}

/// Writes each task's lanes into a row, and drops the padding.
fn scatter<'a>(row: &mut [f32], mut tasks: impl Iterator<Item = &'a Lanes>) {
    let (whole, rest) = row.as_chunks_mut();
    for (target, lanes) in whole.iter_mut().zip(&mut tasks) {
        *target = *lanes;
    }
    if let Some(lanes) = tasks.next() {
        rest.copy_from_slice(&lanes[..rest.len()]);
    }
}

fn row_mut(values: &mut [f32], channels: usize, row: usize) -> &mut [f32] {
    &mut values[row * channels..][..channels]
}

/// The cheapest choice so far in each lane. The first of equals wins.
struct Cheapest {
    choice: Lanes,
    cost: Lanes,
}

impl Cheapest {
    /// A lane keeps `fallback` if none of its costs is finite.
    #[inline(always)]
    fn new(fallback: Lanes) -> Self {
        Self {
            choice: fallback,
            cost: [f32::INFINITY; LANES],
        }
    }

    #[inline(always)]
    fn offer(&mut self, choice: Lanes, cost: Lanes) {
        self.choice = lanes(|lane| {
            if cost[lane] < self.cost[lane] {
                choice[lane]
            } else {
                self.choice[lane]
            }
        });
        self.cost = lanes(|lane| min(cost[lane], self.cost[lane]));
    }
}
