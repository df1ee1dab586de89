//! The kernels that everything heavy is written in, on the CPU and on WebGPU.
//!
//! Kernels only record work; [`Backend::read`] waits for it, and reports any failure since the last read.

pub mod cpu;
#[cfg(feature = "gpu")]
pub mod gpu;
mod matrix;

use std::ops::Range;
use std::rc::Rc;

use async_trait::async_trait;
use serde::{Deserialize, Serialize};

pub use matrix::{Buffer, Layout, Matrix, View, ViewMut};

use crate::Result;
use crate::graph::Function;
use crate::quant::{
    Affine, CacheEncoding, Encoding, KvFormat, PackedWeight, WeightFormat, words_for,
};

/// The side of the tiles that Cholesky works in.
pub const TILE: usize = 32;
/// A histogram bins a float by its top twelve bits: sign, exponent and three bits of mantissa.
pub const HISTOGRAM_BINS: usize = 1 << 12;
/// How many channel scales the scale search compares. The shader holds them in one 4 x 4 matrix.
pub const SCALE_CANDIDATES: usize = 16;
/// How many multipliers the sweep tries for each block, from just above the one that clips nothing.
pub const MULTIPLIER_CANDIDATES: usize = 6;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum DeviceChoice {
    /// A hardware GPU if there is one. A software adapter is far slower than the CPU backend.
    #[default]
    Auto,
    Cpu,
    Gpu,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct DeviceInfo {
    /// `cpu` or `gpu`.
    pub backend: String,
    pub name: String,
    /// Whether a GPU is emulated on the CPU.
    pub software: bool,
}

impl std::fmt::Display for DeviceInfo {
    fn fmt(&self, formatter: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        match (self.backend.as_str(), self.software) {
            ("gpu", true) => write!(formatter, "a software GPU ({})", self.name),
            ("gpu", false) => write!(formatter, "the GPU ({})", self.name),
            _ => formatter.write_str("the CPU"),
        }
    }
}

pub async fn open(choice: DeviceChoice) -> Result<Rc<dyn Backend>> {
    #[cfg(feature = "gpu")]
    if choice != DeviceChoice::Cpu {
        match (gpu::Gpu::open(None).await, choice) {
            (gpu, DeviceChoice::Gpu) => return Ok(Rc::new(gpu?)),
            (Ok(gpu), _) if !gpu.info().software => return Ok(Rc::new(gpu)),
            _ => {}
        }
    }
    crate::ensure!(
        choice != DeviceChoice::Gpu,
        Device,
        "this build has no GPU backend. Choose the CPU."
    );
    Ok(Rc::new(cpu::Cpu))
}

/// What a matrix product does with the matrix that it is written to.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Update {
    Set,
    Add(f32),
    /// As `Add`, for a symmetric result: what lies below the diagonal is left undefined.
    AddUpper(f32),
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Accuracy {
    Float,
    /// About that of fp16, if it is faster. This is enough to gather statistics.
    Rough,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Combine {
    /// Adds a multiple of the other matrix.
    Add(f32),
    Multiply,
}

/// Causal attention. The queries are the last positions of the keys, and heads share keys in groups.
pub struct Attention<'a> {
    pub queries: &'a Matrix,
    pub keys: &'a Matrix,
    pub values: &'a Matrix,
    pub head_size: usize,
    /// How many positions a query sees, its own included.
    pub window: usize,
    /// The encodings of the scores and of the probabilities.
    pub encodings: Option<(Encoding, Encoding)>,
}

/// Rows of a [`PackedWeight`], on a backend.
pub struct PackedRows {
    pub format: WeightFormat,
    pub inputs: usize,
    pub codes: Matrix,
    pub multipliers: Matrix,
    pub scales: Matrix,
}

/// Keys or values, stored as their codes.
pub struct KvCache {
    pub encoding: CacheEncoding,
    pub head_size: usize,
    pub width: usize,
    /// One row a position, of signed codes.
    pub codes: Matrix,
    /// For a per-token cache, a row for each four heads, counted across positions: their f32 scales, then a
    /// word of their int8 zero points.
    pub token_scales: Matrix,
}

/// The solver's state for one matrix. Each column is an output channel, and rows are inputs in sweep order.
pub struct Sweep {
    pub format: WeightFormat,
    /// For rows still to come, the weights. For rows done, their errors.
    pub weights: Matrix,
    /// For rows still to come, the error that they must make up for. For rows done, their codes.
    pub carry: Matrix,
    /// Three rows: each channel's scale; the block that must take multiplier 16, or -1 once one has; and
    /// the cost of its errors so far.
    pub scales: Matrix,
    /// One row a block: its multipliers, less one.
    pub multipliers: Matrix,
}

#[async_trait(?Send)]
pub trait Backend {
    fn info(&self) -> DeviceInfo;
    /// The shaders run so far: evidence of where the work was done.
    fn dispatches(&self) -> u64 {
        0
    }

    /// The size of matrix that it works on best: small enough for a cache, or large enough to fill a GPU.
    fn batch_elements(&self) -> usize;

    fn zeros(&self, rows: usize, cols: usize) -> Matrix;
    fn upload(&self, values: Vec<f32>, cols: usize) -> Matrix;
    /// The values of several matrices, for few waits.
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

    fn gemm_to(&self, accuracy: Accuracy, output: ViewMut, update: Update, left: View, right: View);
    fn gemm(&self, output: ViewMut, update: Update, left: View, right: View) {
        self.gemm_to(Accuracy::Float, output, update, left, right);
    }
    fn product(&self, left: View, right: View) -> Matrix;
    /// Multiplies each run of columns by `dense`: the Kronecker product of a symmetric matrix and Sylvester's of side `power`.
    fn hadamard(&self, matrix: Matrix, dense: &Matrix, power: usize) -> Matrix;
    /// An `other` with fewer elements is repeated, as a gain or a bias is for each position.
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
    /// Also widens a row of `extremes`, as [`Backend::observe`] does, to hold the scores that are not masked.
    fn attention(&self, attention: Attention, extremes: Option<(&mut Matrix, usize)>) -> Matrix;

    fn round_to(&self, matrix: &mut Matrix, encoding: Encoding);
    /// Raises a row of `extremes` to the largest negative and positive magnitudes. NaN counts as largest.
    fn observe(&self, matrix: &Matrix, extremes: &mut Matrix, row: usize);
    /// Adds to a row of [`HISTOGRAM_BINS`] integer counts.
    fn histogram(&self, matrix: &Matrix, counts: &mut Matrix, row: usize);
    fn cache_store(&self, cache: &mut KvCache, position: usize, rows: &Matrix);
    fn cache_load(&self, cache: &KvCache, positions: usize) -> Matrix;
    /// Decodes weights, one output channel a row.
    fn unpack(&self, packed: &PackedRows) -> Matrix;
    /// The weight in a form that multiplies in integers, for inputs on `grid`, if this backend has one.
    fn integer_weight(&self, _weight: &PackedWeight, _grid: Affine) -> Option<cpu::IntegerWeight> {
        None
    }

    /// Replaces the diagonal tile `span`, plus `damping` on its diagonal, with its upper Cholesky factor.
    fn factor_tile(&self, matrix: &mut Matrix, span: Range<usize>, damping: f32);
    /// Solves `tile' * result = panel` in place, for an upper triangular tile.
    fn solve_panel(&self, panel: ViewMut, tile: &Matrix);
    /// Chooses [`Sweep::scales`] for the least rounding error, weighing each row by its pivot squared.
    fn search_scales(&self, weights: &Matrix, pivots: &Matrix, format: WeightFormat) -> Matrix;
    /// Rounds the rows `span` from last to first, each making up for those before.
    /// `tile` is the factor's diagonal tile for them.
    /// For LPBQ the span is one block, and takes the multiplier that ends with the least error.
    fn sweep_panel(&self, sweep: &mut Sweep, tile: View, span: Range<usize>);
    /// Packs each column of whole numbers into a row of words, taking field `i` from row `order[i]`.
    fn pack(&self, codes: &Matrix, order: &[u32], bits: usize) -> Matrix;
}

/// The smallest and largest scale to try, as shares of the scale that clips nothing.
pub fn scale_search_range(format: WeightFormat) -> (f32, f32) {
    match (format.block(), format.bits()) {
        (Some(_), _) => (0.9, 1.0),
        (None, 4) => (0.4, 1.0),
        // Room for what error feedback adds to the largest weight.
        (None, _) => (0.95, 1.05),
    }
}

impl dyn Backend + '_ {
    /// Multiplies each run of columns by a square matrix.
    pub fn mix_runs(&self, matrix: &Matrix, square: View) -> Matrix {
        self.product(matrix.view_as(square.layout.rows), square)
            .reshaped(matrix.cols)
    }

    /// `output = input * packed'`
    pub fn project(&self, output: ViewMut, input: View, packed: &PackedRows) {
        self.gemm(
            output,
            Update::Set,
            input,
            self.unpack(packed).view().transposed(),
        );
    }

    /// The rows of several matrices, one under another.
    pub fn stack(&self, parts: &[View]) -> Matrix {
        let (rows, cols) = (
            parts.iter().map(|part| part.layout.rows).sum(),
            parts[0].layout.cols,
        );
        let (mut stacked, mut start) = (self.zeros(rows, cols), 0);
        for &part in parts {
            self.copy_into(
                stacked.part_mut(start..start + part.layout.rows, 0..cols),
                part,
            );
            start += part.layout.rows;
        }
        stacked
    }

    pub fn difference(&self, from: &Matrix, other: &Matrix) -> Matrix {
        let mut difference = self.copy(from.view());
        self.combine(&mut difference, Combine::Add(-1.0), other);
        difference
    }

    /// For each pair, the mean over rows of the squared distance to the second, as a share of that row's squared length.
    pub async fn relative_errors(&self, pairs: &[[&Matrix; 2]]) -> Result<Vec<f32>> {
        let relative = |&[found, expected]: &[&Matrix; 2]| {
            self.normalize(&self.difference(found, expected), expected, 1e-12)
        };
        let errors = Vec::from_iter(pairs.iter().map(relative));
        let errors = self.read_each(&Vec::from_iter(&errors)).await?;
        Ok(errors
            .iter()
            .map(|error| cpu::simd::dot(error, error) / error.len() as f32)
            .collect())
    }

    /// The squared distance to `expected`, as a share of its squared length.
    pub async fn pooled_error(&self, found: &Matrix, expected: &Matrix) -> Result<f32> {
        let (error, signal) = (
            self.read(&self.difference(found, expected)).await?,
            self.read(expected).await?,
        );
        Ok(cpu::simd::dot(&error, &error) / cpu::simd::dot(&signal, &signal).max(1e-30))
    }

    pub fn upload_packed(&self, weight: &PackedWeight, rows: Range<usize>) -> PackedRows {
        let words = |bytes: &[u8]| match bytes.len() / 4 / rows.len() {
            0 => self.zeros(1, 1),
            cols => self.upload(bytemuck::pod_collect_to_vec(bytes), cols),
        };
        PackedRows {
            format: weight.format(),
            inputs: weight.inputs(),
            codes: words(weight.code_bytes(rows.clone())),
            multipliers: words(weight.multiplier_bytes(rows.clone())),
            scales: self.upload(weight.scales()[rows].to_vec(), 1),
        }
    }

    pub fn new_cache(
        &self,
        encoding: CacheEncoding,
        positions: usize,
        width: usize,
        head_size: usize,
    ) -> KvCache {
        let token_scales = match encoding.format() {
            KvFormat::Int8PerToken => self.zeros((positions * width / head_size).div_ceil(4), 5),
            _ => self.zeros(1, 1),
        };
        let codes = self.zeros(positions, words_for(width, encoding.format().code_bits()));
        KvCache {
            encoding,
            head_size,
            width,
            codes,
            token_scales,
        }
    }
}
