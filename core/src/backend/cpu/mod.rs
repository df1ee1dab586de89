//! The CPU backend: SIMD chosen at run time, on rayon's threads. In WebAssembly it has one thread.

mod attention;
mod cache;
mod cholesky;
mod copy;
mod elements;
mod extremes;
mod gemm;
mod hadamard;
mod integer;
mod memory;
mod operand;
mod rows;
mod solver;
mod threads;

use std::ops::Range;

use async_trait::async_trait;
use bytemuck::cast_slice_mut;

pub use self::integer::IntegerWeight;
pub(crate) use self::memory::in_parts;
use self::operand::Operand;
pub use self::threads::share_threads;
use super::{
    Accuracy, Attention, Backend, Buffer, Combine, DeviceInfo, HISTOGRAM_BINS, KvCache, Matrix,
    PackedRows, Sweep, Update, View, ViewMut,
};
use crate::Result;
use crate::graph::Function;
use crate::quant::{Affine, Encoding, PackedWeight, WeightFormat, words_for};

/// A thread takes this many elements at a time, which is enough to outweigh handing them over.
pub(crate) const TASK: usize = 1 << 15;
/// A matrix of this many elements takes 512 KB, and so stays in one core's cache.
const BATCH_ELEMENTS: usize = 1 << 17;

pub struct Cpu;

impl Buffer {
    fn host(&self) -> &[f32] {
        match self {
            Self::Host(values) => values,
            #[cfg(feature = "gpu")]
            Self::Device(_) => unreachable!("a GPU matrix was given to the CPU backend"),
        }
    }

    fn host_mut(&mut self) -> &mut [f32] {
        match self {
            Self::Host(values) => values,
            #[cfg(feature = "gpu")]
            Self::Device(_) => unreachable!("a GPU matrix was given to the CPU backend"),
        }
    }
}

impl Matrix {
    fn host(&self) -> &[f32] {
        self.buffer.host()
    }

    fn host_mut(&mut self) -> &mut [f32] {
        self.buffer.host_mut()
    }
}

#[async_trait(?Send)]
impl Backend for Cpu {
    fn info(&self) -> DeviceInfo {
        DeviceInfo {
            backend: "cpu".into(),
            name: std::env::consts::ARCH.into(),
            software: false,
        }
    }

    fn threads(&self) -> usize {
        crate::parallel::current_num_threads()
    }

    fn batch_elements(&self) -> usize {
        BATCH_ELEMENTS
    }

    fn zeros(&self, rows: usize, cols: usize) -> Matrix {
        Matrix {
            buffer: Buffer::Host(memory::zeros(rows * cols)),
            rows,
            cols,
        }
    }

    fn upload(&self, values: Vec<f32>, cols: usize) -> Matrix {
        Matrix {
            rows: values.len() / cols,
            cols,
            buffer: Buffer::Host(values),
        }
    }

    async fn read_each(&self, matrices: &[&Matrix]) -> Result<Vec<Vec<f32>>> {
        let read = |matrix: &&Matrix| memory::duplicate(matrix.host());
        Ok(matrices.iter().map(read).collect())
    }

    fn copy(&self, source: View) -> Matrix {
        if let Some(values) = copy::dense_values(source) {
            return self.upload(memory::duplicate(values), source.layout.cols);
        }
        let mut output = self.zeros(source.layout.rows, source.layout.cols);
        self.copy_into(output.view_mut(), source);
        output
    }

    fn copy_into(&self, target: ViewMut, source: View) {
        copy::copy_into(target, source);
    }

    fn gather_rows(&self, source: View, rows: &[u32]) -> Matrix {
        let mut output = self.zeros(rows.len(), source.layout.cols);
        copy::gather_into(output.view_mut(), source, rows);
        output
    }

    fn mirror_upper(&self, matrix: &mut Matrix) {
        copy::mirror_upper(matrix);
    }

    fn gemm_to(
        &self,
        accuracy: Accuracy,
        output: ViewMut,
        update: Update,
        left: View,
        right: View,
    ) {
        let layout = output.layout;
        assert_eq!(
            (layout.rows, layout.cols),
            (left.layout.rows, right.layout.cols)
        );
        let output = &mut output.buffer.host_mut()[layout.offset..];
        let left = Operand::new(left);
        let right = Operand::new(right);
        match accuracy {
            Accuracy::Float => gemm::gemm(output, layout.row_stride, update, left, right),
            Accuracy::Rough => gemm::rough_gemm(output, layout.row_stride, update, left, right),
        }
    }

    fn product(&self, left: View, right: View) -> Matrix {
        let mut output = self.zeros(left.layout.rows, right.layout.cols);
        self.gemm(output.view_mut(), Update::Set, left, right);
        output
    }

    fn hadamard(&self, mut matrix: Matrix, dense: &Matrix, power: usize) -> Matrix {
        if power < hadamard::QUAD {
            return (self as &dyn Backend).mix_runs(&matrix, dense.view());
        }
        hadamard::mix(matrix.host_mut(), dense.host(), dense.cols, power);
        matrix
    }

    fn combine(&self, target: &mut Matrix, how: Combine, other: &Matrix) {
        elements::combine(target.host_mut(), how, other.host());
    }

    fn activate(&self, matrix: &mut Matrix, function: Function) {
        elements::activate(matrix.host_mut(), function);
    }

    fn best_columns(&self, scores: &Matrix, codes: &mut Matrix, column: usize) {
        rows::best_columns(scores, codes, column);
    }

    fn add_rows(
        &self,
        target: &mut Matrix,
        factor: f32,
        table: &Matrix,
        codes: &Matrix,
        column: usize,
    ) {
        rows::add_rows(target, factor, table, codes, column);
    }

    fn normalize(&self, matrix: &Matrix, by: &Matrix, epsilon: f32) -> Matrix {
        rows::normalize(matrix, by, epsilon)
    }

    fn scale_runs(&self, matrix: &Matrix, table: View, swap_halves: bool) -> Matrix {
        rows::scale_runs(matrix, table, swap_halves)
    }

    fn attention(&self, attention: Attention, extremes: Option<(&mut Matrix, usize)>) -> Matrix {
        let (output, score_extremes) = attention::attention(&attention);
        if let Some((extremes, row)) = extremes {
            score_extremes.record(extremes, row);
        }
        self.upload(output, attention.queries.cols)
    }

    fn round_to(&self, matrix: &mut Matrix, encoding: Encoding) {
        elements::round_to(matrix.host_mut(), encoding);
    }

    fn observe(&self, matrix: &Matrix, extremes: &mut Matrix, row: usize) {
        extremes::observe(matrix.host()).record(extremes, row);
    }

    fn histogram(&self, matrix: &Matrix, counts: &mut Matrix, row: usize) {
        let counts = cast_slice_mut(&mut counts.host_mut()[row * HISTOGRAM_BINS..]);
        extremes::histogram(matrix.host(), counts);
    }

    fn cache_store(&self, cache: &mut KvCache, position: usize, rows: &Matrix) {
        cache::store(cache, position, rows.host());
    }

    fn cache_load(&self, cache: &KvCache, positions: usize) -> Matrix {
        self.upload(cache::load(cache, positions), cache.width)
    }

    fn unpack(&self, packed: &PackedRows) -> Matrix {
        rows::unpack(packed)
    }

    fn integer_weight(&self, weight: &PackedWeight, grid: Affine) -> Option<IntegerWeight> {
        if weight.format().bits() > integer::MAX_WEIGHT_BITS {
            return None;
        }
        Some(IntegerWeight::new(weight, grid))
    }

    fn factor_tile(&self, matrix: &mut Matrix, span: Range<usize>, damping: f32) {
        let tile = matrix.part_mut(span.clone(), span);
        cholesky::factor_tile(tile.buffer.host_mut(), tile.layout, damping);
    }

    fn solve_panel(&self, panel: ViewMut, tile: &Matrix) {
        cholesky::solve_panel(panel.buffer.host_mut(), panel.layout, tile.host());
    }

    fn search_scales(&self, weights: &Matrix, pivots: &Matrix, format: WeightFormat) -> Matrix {
        let scales = solver::search_scales(weights, pivots.host(), format);
        self.upload(scales, weights.cols)
    }

    fn sweep_panel(&self, sweep: &mut Sweep, tile: View, span: Range<usize>) {
        solver::sweep_panel(sweep, Operand::new(tile), span);
    }

    fn pack(&self, codes: &Matrix, order: &[u32], bits: usize) -> Matrix {
        let words = solver::pack(codes, order, bits);
        self.upload(words, words_for(order.len(), bits))
    }
}
