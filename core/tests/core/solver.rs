//! The solver as a whole, against GPTQ as its paper states it.

use hexquant_core::Result;
use hexquant_core::backend::gpu::Tiling;
use hexquant_core::backend::{Backend, Matrix};
use hexquant_core::calibrate::panels::{PANEL, Panels};
use hexquant_core::calibrate::{Cholesky, Scaling};
use hexquant_core::graph::Basis;
use hexquant_core::models::Hadamards;
use hexquant_core::quant::{BlockSize, PackedWeight, WeightBits, WeightFormat};
use pollster::block_on;

use crate::kernels::FORMATS;
use crate::support::*;

/// The inputs fill more than one panel.
const INPUTS: usize = PANEL + 64;
const OUTPUTS: usize = 24;
const DAMPING: f32 = 0.01;
/// So many tokens give a Hessian of full rank.
const MANY_TOKENS: usize = 2000;

fn read(backend: &dyn Backend, matrix: &Matrix) -> Vec<f32> {
    block_on(backend.read(matrix)).unwrap()
}

/// The Hessian of inputs that are correlated, and of unequal size.
fn hessian(tokens: usize) -> Vec<f32> {
    let mut inputs = noise(1, tokens * INPUTS);
    for row in inputs.chunks_mut(INPUTS) {
        for col in 1..INPUTS {
            row[col] += 0.9 * row[col - 1];
        }
        for (col, value) in row.iter_mut().enumerate() {
            // The sizes run from 1 to 4, in a scrambled order.
            *value *= 1.0 + (col * 7 % 13) as f32 / 4.0;
        }
    }
    let backend = cpu();
    let inputs = backend.upload(inputs, INPUTS);
    let square = backend.product(inputs.view().transposed(), inputs.view());
    read(&*backend, &square)
}

fn diagonal(square: &[f32]) -> Vec<f32> {
    let size = square.len().isqrt();
    square.iter().step_by(size + 1).copied().collect()
}

fn factor(backend: &dyn Backend, hessian: &[f32], run_len: usize) -> Result<Cholesky> {
    let activity = diagonal(hessian);
    let whole = backend.upload(hessian.to_vec(), activity.len());
    let panels = Panels::split(backend, &whole);
    Cholesky::new(backend, &panels, &activity, run_len, DAMPING)
}

/// A linear layer, and what is known of its inputs.
struct Layer {
    hessian: Vec<f32>,
    /// There is a row for each output.
    weights: Vec<f32>,
}

impl Layer {
    fn typical() -> Self {
        Self {
            hessian: hessian(MANY_TOKENS),
            weights: noise(2, INPUTS * OUTPUTS),
        }
    }

    fn solved(&self, backend: &dyn Backend, format: WeightFormat, attempts: usize) -> PackedWeight {
        let run_len = format.group_len().unwrap_or(1);
        let factor = factor(backend, &self.hessian, run_len).unwrap();
        self.swept(backend, &factor, format, attempts)
    }

    fn plainly_rounded(&self, backend: &dyn Backend, format: WeightFormat) -> PackedWeight {
        self.swept(backend, &Cholesky::identity(backend, INPUTS), format, 1)
    }

    fn swept(
        &self,
        backend: &dyn Backend,
        factor: &Cholesky,
        format: WeightFormat,
        attempts: usize,
    ) -> PackedWeight {
        let by_output = backend.upload(self.weights.clone(), INPUTS);
        let by_input = backend.copy(by_output.view().transposed());
        let scaling = Scaling::Searched { attempts };
        block_on(factor.solve(backend, &by_input, None, format, scaling)).unwrap()
    }

    /// The squared error of the layer's outputs, summed over the Hessian's tokens.
    fn cost(&self, packed: &PackedWeight) -> f32 {
        let mut errors = packed.decode(0..OUTPUTS);
        for (error, weight) in errors.iter_mut().zip(&self.weights) {
            *error -= weight;
        }
        let mut cost = 0.0;
        for errors in errors.chunks(INPUTS) {
            for (error, couplings) in errors.iter().zip(self.hessian.chunks(INPUTS)) {
                let coupled: f32 = couplings.iter().zip(errors).map(|(a, b)| a * b).sum();
                cost += error * coupled;
            }
        }
        cost
    }
}

/// Subtracts `factor` times `other` from `row`.
fn subtract(row: &mut [f64], factor: f64, other: &[f64]) {
    for (value, other) in row.iter_mut().zip(other) {
        *value -= factor * other;
    }
}

/// Inverts a matrix in place, by Gauss-Jordan elimination.
fn invert(matrix: &mut [Vec<f64>]) {
    for pivot in 0..matrix.len() {
        let divisor = std::mem::replace(&mut matrix[pivot][pivot], 1.0);
        for value in &mut matrix[pivot] {
            *value /= divisor;
        }
        let pivot_row = matrix[pivot].clone();
        for (index, row) in matrix.iter_mut().enumerate() {
            if index != pivot {
                let factor = std::mem::take(&mut row[pivot]);
                subtract(row, factor, &pivot_row);
            }
        }
    }
}

fn rows_in_f64(values: &[f32]) -> Vec<Vec<f64>> {
    let widened = |row: &[f32]| row.iter().copied().map(f64::from).collect();
    values.chunks(INPUTS).map(widened).collect()
}

/// Rounds to four bits in f64, with an explicit inverse that is downdated after each input.
fn textbook_gptq(layer: &Layer, scales: &[f32]) -> Vec<f32> {
    let activity = diagonal(&layer.hessian);
    let mut most_active_first = Vec::from_iter(0..INPUTS);
    most_active_first.sort_by(|&a, &b| activity[b].total_cmp(&activity[a]));
    let median_activity = activity[most_active_first[INPUTS / 2 - 1]];

    let mut inverse = rows_in_f64(&layer.hessian);
    for (input, row) in inverse.iter_mut().enumerate() {
        row[input] += f64::from(DAMPING * median_activity);
    }
    invert(&mut inverse);

    let mut weights = rows_in_f64(&layer.weights);
    for input in most_active_first {
        let coupling = inverse[input].clone();
        for (row, &scale) in weights.iter_mut().zip(scales) {
            let scale = f64::from(scale);
            let code = (row[input] / scale).round().clamp(-8.0, 7.0);
            let error = row[input] - code * scale;
            subtract(row, error / coupling[input], &coupling);
        }
        for (row, share) in inverse.iter_mut().zip(&coupling) {
            subtract(row, share / coupling[input], &coupling);
        }
    }
    let weights = weights.into_iter().flatten();
    weights.map(|weight| weight as f32).collect()
}

#[test]
fn the_sweep_is_gptq() {
    let layer = Layer::typical();
    for backend in [cpu(), gpu(Tiling::Registers)] {
        let packed = layer.solved(&*backend, WeightFormat::PerChannel(WeightBits::Four), 1);
        let found = packed.decode(0..OUTPUTS);
        let expected = textbook_gptq(&layer, packed.scales());
        let rows = found.chunks(INPUTS).zip(expected.chunks(INPUTS));
        let equal_rows = rows.filter(|(a, b)| largest_difference(a, b) < 1e-3);
        // One near tie that f32 rounds the other way changes the rest of its row.
        assert!(equal_rows.count() >= OUTPUTS - 2);
    }
}

#[test]
fn panels_compute_as_one_matrix_does() {
    const SIZE: usize = 2 * PANEL + 7;
    for backend in [cpu(), gpu(Tiling::Registers)] {
        let backend = &*backend;
        let assert_same = |what: &str, found: Matrix, expected: Matrix| {
            let agreement = sqnr(&read(backend, &expected), &read(backend, &found));
            assert!(agreement > 100.0, "{what}: {agreement} dB");
        };
        let inputs = backend.upload(noise(1, 5 * SIZE), SIZE);
        let whole = backend.product(inputs.view().transposed(), inputs.view());

        let mut square = Panels::zeros(backend, SIZE, SIZE);
        for mut panel in square.each_mut() {
            panel.add_upper_square(backend, 1.0, &inputs);
        }
        square.mirror_upper(backend);
        let expected = backend.copy(whole.view());
        assert_same("a square", square.columns(backend, 0..SIZE), expected);
        let expected = backend.copy(whole.view().diagonal());
        assert_same("a diagonal", square.diagonal(backend), expected);

        // These lie in all three panels, and out of order.
        let rows = [1030, 3, 600];
        let cols = [700, 0, 1025];
        let columns = backend.gather_rows(whole.view(), &cols);
        let expected = backend.gather_rows(columns.view().transposed(), &rows);
        let gathered = square.gather_symmetric(backend, &rows, &cols);
        assert_same("a gather", gathered, expected);

        let mut product = Panels::zeros(backend, SIZE, SIZE);
        for mut panel in product.each_mut() {
            panel.add_product(backend, 1.0, &inputs, &inputs);
        }
        let across_panels = PANEL - 12..2 * PANEL + 5;
        let expected = backend.copy(whole.view().cols(across_panels.clone()));
        assert_same("columns", product.columns(backend, across_panels), expected);

        let right = backend.upload(noise(2, SIZE * 3), 3);
        let mut multiplied = backend.zeros(SIZE, right.cols);
        product.multiply_into(backend, &mut multiplied, 1.0, &right);
        let expected = backend.product(whole.view(), right.view());
        assert_same("a product", multiplied, expected);
    }
}

#[test]
fn every_format_beats_plain_rounding() {
    let layer = Layer::typical();
    let backend = cpu();
    for format in FORMATS {
        let solved = layer.cost(&layer.solved(&*backend, format, 1));
        let rounded = layer.cost(&layer.plainly_rounded(&*backend, format));
        assert!(
            solved < 0.6 * rounded,
            "{format}: {solved} against {rounded}"
        );
    }
}

#[test]
fn more_attempts_leave_less_error() {
    let layer = Layer::typical();
    for (backend, format) in [
        (cpu(), WeightFormat::PerChannel(WeightBits::Four)),
        (cpu(), WeightFormat::Lpbq(BlockSize::B32)),
        (gpu(Tiling::Registers), WeightFormat::Lpbq(BlockSize::B32)),
    ] {
        let one = layer.cost(&layer.solved(&*backend, format, 1));
        let eight = layer.cost(&layer.solved(&*backend, format, 8));
        assert!(eight < 0.985 * one, "{format}: {eight} against {one}");
    }
}

/// The Hessian of inputs of which all but the first few are always zero.
fn mostly_dead_hessian() -> Vec<f32> {
    const LIVE_INPUTS: usize = 20;
    let mut hessian = hessian(MANY_TOKENS);
    hessian[LIVE_INPUTS * INPUTS..].fill(0.0);
    for row in hessian.chunks_mut(INPUTS) {
        row[LIVE_INPUTS..].fill(0.0);
    }
    hessian
}

#[test]
fn a_singular_hessian_dead_inputs_and_zero_weights_give_sound_results() {
    let first_row = ..INPUTS;
    let mut weights = noise(2, INPUTS * OUTPUTS);
    weights[first_row].fill(0.0);
    let backends = [cpu(), gpu(Tiling::Registers)];
    for hessian in [
        hessian(1),
        hessian(9),
        mostly_dead_hessian(),
        vec![0.0; INPUTS * INPUTS],
        vec![1e12; INPUTS * INPUTS],
    ] {
        let layer = Layer {
            hessian,
            weights: weights.clone(),
        };
        for backend in &backends {
            let packed = layer.solved(&**backend, WeightFormat::Lpbq(BlockSize::B32), 1);
            let decoded = packed.decode(0..OUTPUTS);
            let agreement = sqnr(&weights, &decoded);
            assert!(agreement > 15.0, "{agreement} dB");
            assert!(decoded[first_row].iter().all(|weight| weight.abs() < 1e-9));
        }
    }
}

#[test]
fn a_hessian_that_is_not_finite_is_refused() {
    assert_refused(factor(&*cpu(), &[f32::NAN; 4], 1), &["not numbers"]);
}

fn is_identity(backend: &dyn Backend, matrix: &Matrix) -> bool {
    let mut identity = vec![0.0; matrix.elements()];
    for one in identity.iter_mut().step_by(matrix.cols + 1) {
        *one = 1.0;
    }
    largest_difference(&read(backend, matrix), &identity) < 1e-5
}

#[test]
fn every_hadamard_is_its_own_inverse() {
    let backend = cpu();
    let sizes = Hadamards {
        min_residual: 1,
        ..Hadamards::default()
    };
    for width in [576, 960, 896, 2048, 72, 30] {
        let size = sizes.residual(width).unwrap();
        let matrix = backend.upload(Basis::Hadamard { size }.matrix(0), size);
        let square = backend.product(matrix.view(), matrix.view());
        assert!(is_identity(&*backend, &square), "a width of {width}");
    }
}

#[test]
fn every_random_basis_is_orthogonal() {
    let backend = cpu();
    for size in [1, 30, 96] {
        let matrix = backend.upload(Basis::Random { id: 1, size }.matrix(0), size);
        let square = backend.product(matrix.view(), matrix.view().transposed());
        assert!(is_identity(&*backend, &square), "a size of {size}");
    }
}
