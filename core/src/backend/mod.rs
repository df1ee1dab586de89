//! The kernels that everything heavy is written in, on the CPU and on WebGPU.
//!
//! Kernels only record work; [`Backend::read`] waits for it, and reports any failure since the last read.

mod choice;
mod composed;
pub mod cpu;
#[cfg(feature = "gpu")]
pub mod gpu;
mod matrix;
mod operands;

use std::ops::Range;

use async_trait::async_trait;

pub use choice::{DeviceChoice, DeviceInfo, open};
pub use matrix::{Buffer, Layout, Matrix, View, ViewMut};
pub use operands::{Accuracy, Attention, Combine, KvCache, PackedRows, Sweep, Update};

use crate::Result;
use crate::graph::Function;
use crate::quant::{Affine, Encoding, PackedWeight, WeightFormat};

/// The side of the tiles that Cholesky works in.
pub const TILE: usize = 32;
/// A histogram bins a float by its top twelve bits: sign, exponent and three bits of mantissa.
pub const HISTOGRAM_BINS: usize = 1 << 12;
/// How many channel scales the scale search compares. The shader holds them in one 4 x 4 matrix.
pub const SCALE_CANDIDATES: usize = 16;
/// How many multipliers the sweep tries for each block, from just above the one that clips nothing.
pub const MULTIPLIER_CANDIDATES: usize = 6;

/// A place where matrices live and kernels run. Several threads may use one at once.
#[async_trait(?Send)]
pub trait Backend: Send + Sync {
    fn info(&self) -> DeviceInfo;

    /// How many shaders have run so far, which is evidence of where the work was done.
    fn dispatches(&self) -> u64 {
        0
    }

    /// How many independent streams of kernels are worth running at once. `side_by_side` runs them.
    fn threads(&self) -> usize;

    /// The size of matrix that one stream works on best: small enough for a cache, or large enough to fill a GPU.
    /// It does not depend on [`Backend::threads`].
    fn batch_elements(&self) -> usize;

    // These kernels make, read and rearrange matrices.

    fn zeros(&self, rows: usize, cols: usize) -> Matrix;

    fn upload(&self, values: Vec<f32>, cols: usize) -> Matrix;

    /// Reads several matrices, with fewer waits than reading each would take.
    async fn read_each(&self, matrices: &[&Matrix]) -> Result<Vec<Vec<f32>>>;

    async fn read(&self, matrix: &Matrix) -> Result<Vec<f32>> {
        Ok(self.read_each(&[matrix]).await?.remove(0))
    }

    fn copy(&self, source: View) -> Matrix;

    fn copy_into(&self, target: ViewMut, source: View);

    /// `result[r][c] = source[rows[r]][c]`
    fn gather_rows(&self, source: View, rows: &[u32]) -> Matrix;

    /// Copies a square matrix's upper triangle over its lower one.
    fn mirror_upper(&self, matrix: &mut Matrix);

    // These kernels run a model's operators.

    /// Updates `output` with the matrix product `left * right`, computed to `accuracy` or better.
    fn gemm_to(&self, accuracy: Accuracy, output: ViewMut, update: Update, left: View, right: View);

    /// Updates `output` with the matrix product `left * right`, computed in f32.
    fn gemm(&self, output: ViewMut, update: Update, left: View, right: View) {
        self.gemm_to(Accuracy::Float, output, update, left, right);
    }

    /// Makes the matrix product `left * right`, computed in f32.
    fn product(&self, left: View, right: View) -> Matrix;

    /// Multiplies each run of columns by `dense`, which is the Kronecker product of a symmetric matrix and
    /// Sylvester's matrix of side `power`.
    fn hadamard(&self, matrix: Matrix, dense: &Matrix, power: usize) -> Matrix;

    /// Adds or multiplies element by element. An `other` with fewer elements is repeated, as a gain or a bias is
    /// for each position.
    fn combine(&self, target: &mut Matrix, how: Combine, other: &Matrix);

    fn activate(&self, matrix: &mut Matrix, function: Function);

    /// Writes the column of each row's largest value, the first of equals, into a column of `codes`.
    fn best_columns(&self, scores: &Matrix, codes: &mut Matrix, column: usize);

    /// Adds `factor` times the rows of `table` that a column of `codes` names.
    fn add_rows(
        &self,
        target: &mut Matrix,
        factor: f32,
        table: &Matrix,
        codes: &Matrix,
        column: usize,
    );

    /// Divides each row of `matrix` by the root mean square of the same row of `by`.
    fn normalize(&self, matrix: &Matrix, by: &Matrix, epsilon: f32) -> Matrix;

    /// Multiplies each run of columns by its row of `table`, after swapping the run's halves if asked.
    /// The table is dense, and its width is even.
    fn scale_runs(&self, matrix: &Matrix, table: View, swap_halves: bool) -> Matrix;

    /// Mixes the values for each query. It also widens a row of `extremes`, as [`Backend::observe`] does, to hold
    /// the scores that are not masked.
    fn attention(&self, attention: Attention, extremes: Option<(&mut Matrix, usize)>) -> Matrix;

    // These kernels measure ranges, and simulate the HTP's number formats.

    fn round_to(&self, matrix: &mut Matrix, encoding: Encoding);

    /// Raises a row of `extremes` to the largest negative and positive magnitudes. NaN counts as largest.
    fn observe(&self, matrix: &Matrix, extremes: &mut Matrix, row: usize);

    /// Adds to a row of [`HISTOGRAM_BINS`] integer counts.
    fn histogram(&self, matrix: &Matrix, counts: &mut Matrix, row: usize);

    /// Encodes `rows` into the cache, from `position` on.
    fn cache_store(&self, cache: &mut KvCache, position: usize, rows: &Matrix);

    /// Decodes the cache's first `positions` rows.
    fn cache_load(&self, cache: &KvCache, positions: usize) -> Matrix;

    /// Decodes weights, with a row for each output channel.
    fn unpack(&self, packed: &PackedRows) -> Matrix;

    /// The weight in a form that multiplies in integers, for inputs on `grid`, if this backend has one.
    fn integer_weight(&self, _weight: &PackedWeight, _grid: Affine) -> Option<cpu::IntegerWeight> {
        None
    }

    // These kernels are the steps of the solver, which rounds weights.

    /// Replaces the diagonal tile `span`, plus `damping` on its diagonal, with its upper Cholesky factor.
    fn factor_tile(&self, matrix: &mut Matrix, span: Range<usize>, damping: f32);

    /// Solves `tile' * result = panel` in place, for an upper triangular tile.
    fn solve_panel(&self, panel: ViewMut, tile: &Matrix);

    /// Chooses [`Sweep::scales`] for the least rounding error, weighing each row by its pivot squared.
    fn search_scales(&self, weights: &Matrix, pivots: &Matrix, format: WeightFormat) -> Matrix;

    /// Rounds the rows `span` from last to first, so that each makes up for those rounded before it.
    /// `tile` is the factor's diagonal tile for them.
    /// For a format with blocks the span is one block, and takes the multiplier that ends with the least error.
    fn sweep_panel(&self, sweep: &mut Sweep, tile: View, span: Range<usize>);

    /// Packs each column of whole numbers into a row of words, taking field `i` from row `order[i]`.
    fn pack(&self, codes: &Matrix, order: &[u32], bits: usize) -> Matrix;
}

/// The smallest and largest scale to try, as shares of the scale that clips nothing.
pub fn scale_search_range(format: WeightFormat) -> (f32, f32) {
    match (format.group_len(), format.bits()) {
        (Some(_), _) => (0.9, 1.0),
        (None, 4) => (0.4, 1.0),
        // A share above one leaves room for what error feedback adds to the largest weight.
        (None, _) => (0.95, 1.05),
    }
}
