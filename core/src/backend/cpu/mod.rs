//! The CPU backend: SIMD chosen at run time, on rayon's threads. In WebAssembly it has one thread.

mod attention;
mod cache;
mod gemm;
mod hadamard;
mod integer;
mod memory;
mod rough;
pub(crate) mod simd;
mod solver;

use std::ops::Range;

use async_trait::async_trait;
use bytemuck::{cast_slice, cast_slice_mut};
use rayon::prelude::*;

use self::gemm::Operand;
pub use self::integer::IntegerWeight;
pub(crate) use self::memory::in_parts;
use self::simd::{dot, exp, gelu, largest, vectorized};
use super::{
    Accuracy, Attention, Backend, Buffer, Combine, DeviceInfo, HISTOGRAM_BINS, KvCache, Matrix,
    PackedRows, Sweep, Update, View, ViewMut,
};
use crate::Result;
use crate::graph::Function;
use crate::quant::{Affine, Encoding, PackedWeight, WeightFormat, words_for};

/// Elements for one thread to take at a time: enough to outweigh handing them over.
pub(crate) const TASK: usize = 1 << 15;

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

fn duplicate(values: &[f32]) -> Vec<f32> {
    in_parts(values.len(), TASK, &|task, part| {
        part.copy_from_slice(&values[task * TASK..][..part.len()])
    })
}

fn operand(view: View<'_>) -> Operand<'_> {
    Operand {
        values: view.buffer.host(),
        layout: view.layout,
    }
}

/// The bits of the largest negative and positive magnitudes. As integers they order as floats do, with NaN last.
#[derive(Clone, Copy, Default)]
struct Extremes([u32; 2]);

impl Extremes {
    #[inline(always)]
    fn of(values: &[f32]) -> Self {
        let (mut unsigned, mut signed) = (0_u32, 0_i32);
        for value in values {
            (unsigned, signed) = (
                unsigned.max(value.to_bits()),
                signed.max(value.to_bits() as i32),
            );
        }
        Self([unsigned.saturating_sub(1 << 31), signed as u32])
    }

    fn merge(self, other: Self) -> Self {
        Self([self.0[0].max(other.0[0]), self.0[1].max(other.0[1])])
    }

    fn record(self, extremes: &mut Matrix, row: usize) {
        let recorded: &mut [u32; 2] = &mut cast_slice_mut(extremes.host_mut())[row];
        *recorded = self.merge(Self(*recorded)).0;
    }
}

impl Cpu {
    /// Makes a matrix by calling `fill` with the index and the memory of each row.
    #[inline(always)]
    fn build(&self, rows: usize, cols: usize, fill: impl Fn(usize, &mut [f32]) + Sync) -> Matrix {
        let task_rows = TASK.div_ceil(cols);
        let values = in_parts(rows * cols, task_rows * cols, &|task, rows| {
            vectorized!({
                for (index, row) in rows.chunks_mut(cols).enumerate() {
                    fill(task * task_rows + index, row);
                }
            });
        });
        self.upload(values, cols)
    }
}

fn gather_into(target: ViewMut, source: View, rows: &[u32]) {
    /// Columns to copy at once from a transposed source, so that its cache lines serve many rows.
    const STRIP: usize = 16;
    let (Operand { values, layout }, stride) = (operand(source), target.layout.row_stride);
    assert_eq!(
        (target.layout.rows, target.layout.cols),
        (rows.len(), layout.cols)
    );
    let strip = if layout.col_stride == 1 {
        layout.cols
    } else {
        STRIP
    };
    let target = &mut target.buffer.host_mut()[target.layout.offset..];
    target
        .par_chunks_mut(64 * stride)
        .zip(rows.par_chunks(64))
        .for_each(|(targets, rows)| {
            for first in (0..layout.cols).step_by(strip) {
                for (target, &row) in targets.chunks_mut(stride).zip(rows) {
                    let target = &mut target[first..layout.cols.min(first + strip)];
                    let source = &values[layout.index(row as usize, first)..];
                    match layout.col_stride {
                        1 => target.copy_from_slice(&source[..target.len()]),
                        stride => target
                            .iter_mut()
                            .enumerate()
                            .for_each(|(col, value)| *value = source[col * stride]),
                    }
                }
            }
        });
}

/// Returns a function that decodes one row of `packed`.
fn row_decoder(packed: &PackedRows) -> impl Fn(usize, &mut [f32]) + Sync {
    let (format, (code_words, multiplier_words)) =
        (packed.format, packed.format.row_words(packed.inputs));
    let (codes, multipliers, scales) = (
        packed.codes.host(),
        packed.multipliers.host(),
        packed.scales.host(),
    );
    #[inline(always)]
    move |row, values| {
        let codes = cast_slice(&codes[row * code_words..][..code_words]);
        format.decode_row(
            codes,
            cast_slice(&multipliers[row * multiplier_words..]),
            scales[row],
            values,
        );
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

    fn batch_elements(&self) -> usize {
        (1 << 17) * rayon::current_num_threads()
    }

    fn zeros(&self, rows: usize, cols: usize) -> Matrix {
        Matrix {
            buffer: Buffer::Host(in_parts(rows * cols, TASK, &|_, _| ())),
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
        Ok(matrices
            .iter()
            .map(|matrix| duplicate(matrix.host()))
            .collect())
    }

    fn copy(&self, source: View) -> Matrix {
        let (values, layout) = (source.buffer.host(), source.layout);
        if layout.col_stride == 1 && layout.row_stride == layout.cols {
            return self.upload(
                duplicate(&values[layout.offset..][..layout.rows * layout.cols]),
                layout.cols,
            );
        }
        self.gather_rows(source, &Vec::from_iter(0..layout.rows as u32))
    }

    fn gather_rows(&self, source: View, rows: &[u32]) -> Matrix {
        let mut result = self.zeros(rows.len(), source.layout.cols);
        gather_into(result.view_mut(), source, rows);
        result
    }

    fn copy_into(&self, target: ViewMut, source: View) {
        let (from, to) = (source.layout, target.layout);
        if from.col_stride == 1 && [from.row_stride, to.row_stride] == [from.cols; 2] {
            let values = &source.buffer.host()[from.offset..][..from.rows * from.cols];
            return target.buffer.host_mut()[to.offset..][..values.len()].copy_from_slice(values);
        }
        gather_into(target, source, &Vec::from_iter(0..from.rows as u32));
    }

    fn mirror_upper(&self, matrix: &mut Matrix) {
        let (size, values) = (matrix.rows, matrix.host_mut());
        for first in (0..size).step_by(16) {
            for row in first..size {
                for col in first..row.min(first + 16) {
                    values[row * size + col] = values[col * size + row];
                }
            }
        }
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
        let gemm = if accuracy == Accuracy::Rough {
            gemm::rough_gemm
        } else {
            gemm::gemm
        };
        gemm(
            output,
            layout.row_stride,
            update,
            operand(left),
            operand(right),
        );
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
        let (other, period) = (other.host(), other.elements());
        assert!(target.elements().is_multiple_of(period));
        let task = if period == target.elements() {
            TASK
        } else {
            TASK.next_multiple_of(period)
        };
        target
            .host_mut()
            .par_chunks_mut(task)
            .enumerate()
            .for_each(|(index, target)| {
                let other = &other[index * task % period..];
                vectorized!({
                    for target in target.chunks_mut(period) {
                        let pairs = target.iter_mut().zip(other);
                        match how {
                            Combine::Add(factor) => {
                                pairs.for_each(|(target, other)| *target += factor * other)
                            }
                            Combine::Multiply => pairs.for_each(|(target, other)| *target *= other),
                        }
                    }
                });
            });
    }

    fn activate(&self, matrix: &mut Matrix, function: Function) {
        matrix.host_mut().par_chunks_mut(TASK).for_each(|values| {
            vectorized!(match function {
                Function::Sigmoid => values.iter_mut().for_each(
                    #[inline(always)]
                    |x| *x = (1.0 + exp(-*x)).recip()
                ),
                Function::Elu => values.iter_mut().for_each(
                    #[inline(always)]
                    |x| *x = if *x > 0.0 { *x } else { exp(*x) - 1.0 }
                ),
                Function::Gelu => values.iter_mut().for_each(
                    #[inline(always)]
                    |x| *x = gelu(*x)
                ),
            });
        });
    }

    fn best_columns(&self, scores: &Matrix, codes: &mut Matrix, column: usize) {
        let stride = codes.cols;
        for (scores, codes) in scores
            .host()
            .chunks(scores.cols)
            .zip(codes.host_mut().chunks_mut(stride))
        {
            let top = vectorized!(largest(scores));
            codes[column] = scores.iter().position(|&score| score == top).unwrap_or(0) as f32;
        }
    }

    fn add_rows(
        &self,
        target: &mut Matrix,
        factor: f32,
        table: &Matrix,
        codes: &Matrix,
        column: usize,
    ) {
        for (target, codes) in target
            .host_mut()
            .chunks_mut(table.cols)
            .zip(codes.host().chunks(codes.cols))
        {
            let entry = &table.host()[codes[column] as usize * table.cols..];
            target
                .iter_mut()
                .zip(entry)
                .for_each(|(target, entry)| *target += factor * entry);
        }
    }

    fn normalize(&self, matrix: &Matrix, by: &Matrix, epsilon: f32) -> Matrix {
        let (values, by_cols, by) = (matrix.host(), by.cols, by.host());
        self.build(
            matrix.rows,
            matrix.cols,
            #[inline(always)]
            |row, output| {
                let by = &by[row * by_cols..][..by_cols];
                let factor = (dot(by, by) / by_cols as f32 + epsilon).sqrt().recip();
                let values = &values[row * output.len()..];
                output
                    .iter_mut()
                    .zip(values)
                    .for_each(|(output, value)| *output = value * factor);
            },
        )
    }

    fn scale_runs(&self, matrix: &Matrix, table: View, swap_halves: bool) -> Matrix {
        let (values, half, table) = (matrix.host(), table.layout.cols / 2, table.buffer.host());
        self.build(
            matrix.rows,
            matrix.cols,
            #[inline(always)]
            |row, output| {
                let values = &values[row * output.len()..];
                for (index, output) in output.chunks_mut(half).enumerate() {
                    let (values, factors) = (
                        &values[(index ^ usize::from(swap_halves)) * half..],
                        &table[(2 * row + index % 2) * half..],
                    );
                    output
                        .iter_mut()
                        .zip(values)
                        .zip(factors)
                        .for_each(|((output, value), factor)| *output = value * factor);
                }
            },
        )
    }

    fn attention(&self, attention: Attention, extremes: Option<(&mut Matrix, usize)>) -> Matrix {
        let width = attention.queries.cols;
        let (output, scores) = attention::attention(attention);
        if let Some((extremes, row)) = extremes {
            scores.record(extremes, row);
        }
        self.upload(output, width)
    }

    fn round_to(&self, matrix: &mut Matrix, encoding: Encoding) {
        let tasks = matrix.host_mut().par_chunks_mut(TASK);
        tasks.for_each(|values| vectorized!(encoding.round_all(values)));
    }

    fn observe(&self, matrix: &Matrix, extremes: &mut Matrix, row: usize) {
        let found = matrix
            .host()
            .par_chunks(TASK)
            .map(|values| vectorized!(Extremes::of(values)));
        found
            .reduce(Extremes::default, Extremes::merge)
            .record(extremes, row);
    }

    fn histogram(&self, matrix: &Matrix, counts: &mut Matrix, row: usize) {
        let counts: &mut [u32] = cast_slice_mut(&mut counts.host_mut()[row * HISTOGRAM_BINS..]);
        let count = |values: &[f32]| {
            let mut own = vec![0_u32; HISTOGRAM_BINS];
            values
                .iter()
                .for_each(|value| own[value.to_bits() as usize >> 20] += 1);
            own
        };
        for own in matrix
            .host()
            .par_chunks(2 * TASK)
            .map(count)
            .collect::<Vec<_>>()
        {
            counts
                .iter_mut()
                .zip(own)
                .for_each(|(total, own)| *total += own);
        }
    }

    fn cache_store(&self, cache: &mut KvCache, position: usize, rows: &Matrix) {
        cache::store(cache, position, rows);
    }

    fn cache_load(&self, cache: &KvCache, positions: usize) -> Matrix {
        self.upload(cache::load(cache, positions), cache.width)
    }

    fn unpack(&self, packed: &PackedRows) -> Matrix {
        self.build(packed.codes.rows, packed.inputs, row_decoder(packed))
    }

    fn integer_weight(&self, weight: &PackedWeight, grid: Affine) -> Option<IntegerWeight> {
        (weight.format().bits() <= 8).then(|| IntegerWeight::new(weight, grid))
    }

    fn factor_tile(&self, matrix: &mut Matrix, span: Range<usize>, damping: f32) {
        let tile = matrix.part_mut(span.clone(), span);
        solver::factor_tile(tile.buffer.host_mut(), tile.layout, damping);
    }

    fn solve_panel(&self, panel: ViewMut, tile: &Matrix) {
        solver::solve_panel(panel.buffer.host_mut(), panel.layout, tile.host());
    }

    fn search_scales(&self, weights: &Matrix, pivots: &Matrix, format: WeightFormat) -> Matrix {
        self.upload(
            solver::search_scales(weights, pivots.host(), format),
            weights.cols,
        )
    }

    fn sweep_panel(&self, sweep: &mut Sweep, tile: View, span: Range<usize>) {
        solver::sweep_panel(sweep, operand(tile), span);
    }

    fn pack(&self, codes: &Matrix, order: &[u32], bits: usize) -> Matrix {
        self.upload(
            solver::pack(codes, order, bits),
            words_for(order.len(), bits),
        )
    }
}
