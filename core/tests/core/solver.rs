//! The solver as a whole, against GPTQ as its paper states it.

use hexquant_core::backend::Backend;
use hexquant_core::backend::gpu::Tiling;
use hexquant_core::calibrate::panels::{PANEL, Panels};
use hexquant_core::calibrate::solver::{Factor, Scaling};
use hexquant_core::graph::Basis;
use hexquant_core::interpreter::rotation::basis_matrix;
use hexquant_core::models::Hadamards;
use hexquant_core::quant::{BlockSize, PackedWeight, WeightBits, WeightFormat};
use pollster::block_on;

use crate::kernels::FORMATS;
use crate::support::*;

/// More than one panel.
const INPUTS: usize = PANEL + 64;
const OUTPUTS: usize = 24;
const DAMPING: f32 = 0.01;

/// Of inputs that are correlated, and of unequal size.
fn hessian(tokens: usize) -> Vec<f32> {
    let (backend, mut inputs) = (cpu(), noise(1, tokens * INPUTS));
    for row in inputs.chunks_mut(INPUTS) {
        (1..INPUTS).for_each(|col| row[col] += 0.9 * row[col - 1]);
        row.iter_mut()
            .enumerate()
            .for_each(|(col, value)| *value *= 1.0 + (col * 7 % 13) as f32 / 4.0);
    }
    let inputs = backend.upload(inputs, INPUTS);
    block_on(backend.read(&backend.product(inputs.view().transposed(), inputs.view()))).unwrap()
}

/// `weights` has a row for each output.
fn solve(
    backend: &dyn Backend,
    hessian: Option<&[f32]>,
    weights: &[f32],
    format: WeightFormat,
) -> PackedWeight {
    solve_with(backend, hessian, weights, format, 1)
}

fn solve_with(
    backend: &dyn Backend,
    hessian: Option<&[f32]>,
    weights: &[f32],
    format: WeightFormat,
    attempts: usize,
) -> PackedWeight {
    let block = format.block().unwrap_or(1);
    let factor = match hessian {
        Some(hessian) => block_on(Factor::new(
            backend,
            &Panels::split(backend, &backend.upload(hessian.to_vec(), INPUTS)),
            block,
            DAMPING,
        ))
        .unwrap(),
        None => Factor::identity(backend, INPUTS, block),
    };
    let weights = backend.copy(backend.upload(weights.to_vec(), INPUTS).view().transposed());
    block_on(factor.solve(
        backend,
        &weights,
        None,
        format,
        Scaling::Searched { attempts },
    ))
    .unwrap()
}

fn cost(hessian: &[f32], weights: &[f32], packed: &PackedWeight) -> f32 {
    let errors: Vec<f32> = packed
        .decode(0..OUTPUTS)
        .iter()
        .zip(weights)
        .map(|(a, b)| a - b)
        .collect();
    let row_cost = |error: &[f32]| {
        (0..INPUTS * INPUTS)
            .map(|i| error[i / INPUTS] * hessian[i] * error[i % INPUTS])
            .sum::<f32>()
    };
    errors.chunks(INPUTS).map(row_cost).sum()
}

/// In f64, with an explicit inverse that is downdated after each input.
fn textbook_gptq(hessian: &[f32], weights: &[f32], scales: &[f32]) -> Vec<f32> {
    let diagonal = |input: usize| hessian[input * (INPUTS + 1)];
    let mut order = Vec::from_iter(0..INPUTS);
    order.sort_by(|&a, &b| diagonal(b).total_cmp(&diagonal(a)));
    let mut inverse: Vec<Vec<f64>> = hessian
        .chunks(INPUTS)
        .map(|row| row.iter().map(|&value| value.into()).collect())
        .collect();
    (0..INPUTS).for_each(|input| {
        inverse[input][input] += f64::from(DAMPING * diagonal(order[INPUTS / 2 - 1]))
    });
    for pivot in 0..INPUTS {
        let divisor = std::mem::replace(&mut inverse[pivot][pivot], 1.0);
        inverse[pivot]
            .iter_mut()
            .for_each(|value| *value /= divisor);
        let pivot_row = inverse[pivot].clone();
        for (_, row) in inverse
            .iter_mut()
            .enumerate()
            .filter(|(index, _)| *index != pivot)
        {
            let factor = std::mem::take(&mut row[pivot]);
            row.iter_mut()
                .zip(&pivot_row)
                .for_each(|(value, pivot)| *value -= factor * pivot);
        }
    }
    let mut weights: Vec<f64> = weights.iter().map(|&weight| weight.into()).collect();
    for input in order {
        let coupling = inverse[input].clone();
        for (row, &scale) in weights.chunks_mut(INPUTS).zip(scales) {
            let error = row[input]
                - (row[input] / f64::from(scale)).round().clamp(-8.0, 7.0) * f64::from(scale);
            row.iter_mut()
                .zip(&coupling)
                .for_each(|(weight, share)| *weight -= error * share / coupling[input]);
        }
        for (row, share) in inverse.iter_mut().zip(&coupling) {
            row.iter_mut()
                .zip(&coupling)
                .for_each(|(value, other)| *value -= share * other / coupling[input]);
        }
    }
    weights.into_iter().map(|weight| weight as f32).collect()
}

#[test]
fn the_sweep_is_gptq() {
    let (hessian, weights) = (hessian(2000), noise(2, INPUTS * OUTPUTS));
    for backend in [cpu(), gpu(Tiling::Registers)] {
        let packed = solve(
            &*backend,
            Some(&hessian),
            &weights,
            WeightFormat::PerChannel(WeightBits::Four),
        );
        let (found, expected) = (
            packed.decode(0..OUTPUTS),
            textbook_gptq(&hessian, &weights, packed.scales()),
        );
        let equal_rows = found
            .chunks(INPUTS)
            .zip(expected.chunks(INPUTS))
            .filter(|(a, b)| largest_difference(a, b) < 1e-3);
        // One near tie that f32 rounds the other way changes the rest of its row.
        assert!(equal_rows.count() >= OUTPUTS - 2);
    }
}

#[test]
fn panels_compute_as_one_matrix_does() {
    let size = 2 * PANEL + 7;
    for backend in [cpu(), gpu(Tiling::Registers)] {
        let (backend, read) = (&*backend, |matrix: &_| {
            block_on(backend.read(matrix)).unwrap()
        });
        let (inputs, right) = (
            backend.upload(noise(1, 5 * size), size),
            backend.upload(noise(2, size * 3), 3),
        );
        let whole = backend.product(inputs.view().transposed(), inputs.view());
        let [mut square, mut product] = [(); 2].map(|()| Panels::zeros(backend, size, size));
        square.add_upper_square(backend, 1.0, &inputs);
        square.mirror_upper(backend);
        product.add_product(backend, 1.0, &inputs, &inputs);
        let mut multiplied = backend.zeros(size, 3);
        product.multiply_into(backend, &mut multiplied, 1.0, &right);
        let (rows, cols) = ([1030, 3, 600], [700, 0, 1025]);
        let gathered = backend.gather_rows(
            backend.gather_rows(whole.view(), &cols).view().transposed(),
            &rows,
        );
        for (found, expected) in [
            (square.columns(backend, 0..size), backend.copy(whole.view())),
            (
                product.columns(backend, 500..1029),
                backend.copy(whole.view().cols(500..1029)),
            ),
            (
                square.diagonal(backend),
                backend.copy(whole.view().diagonal()),
            ),
            (square.gather_symmetric(backend, &rows, &cols), gathered),
            (multiplied, backend.product(whole.view(), right.view())),
        ] {
            assert!(sqnr(&read(&expected), &read(&found)) > 100.0);
        }
    }
}

#[test]
fn every_format_beats_plain_rounding() {
    let (hessian, weights) = (hessian(2000), noise(2, INPUTS * OUTPUTS));
    for format in FORMATS {
        let [solved, rounded] = [Some(&hessian[..]), None]
            .map(|known| cost(&hessian, &weights, &solve(&*cpu(), known, &weights, format)));
        assert!(
            solved < 0.6 * rounded,
            "{format}: {solved} against {rounded}"
        );
    }
}

#[test]
fn more_attempts_leave_less_error() {
    let (hessian, weights) = (hessian(2000), noise(2, INPUTS * OUTPUTS));
    for (backend, format) in [
        (cpu(), FORMATS[3]),
        (cpu(), FORMATS[1]),
        (gpu(Tiling::Registers), FORMATS[1]),
    ] {
        let [one, eight] = [1, 8].map(|attempts| {
            cost(
                &hessian,
                &weights,
                &solve_with(&*backend, Some(&hessian), &weights, format, attempts),
            )
        });
        assert!(eight < 0.985 * one, "{format}: {eight} against {one}");
    }
}

#[test]
fn a_singular_hessian_dead_inputs_and_zero_weights_give_sound_results() {
    let mut weights = noise(2, INPUTS * OUTPUTS);
    weights[..INPUTS].fill(0.0);
    let mut mostly_dead = hessian(2000);
    (0..INPUTS * INPUTS)
        .filter(|index| index / INPUTS >= 20 || index % INPUTS >= 20)
        .for_each(|index| mostly_dead[index] = 0.0);
    for backend in [cpu(), gpu(Tiling::Registers)] {
        for hessian in [
            hessian(1),
            hessian(9),
            mostly_dead.clone(),
            vec![0.0; INPUTS * INPUTS],
            vec![1e12; INPUTS * INPUTS],
        ] {
            let decoded = solve(
                &*backend,
                Some(&hessian),
                &weights,
                WeightFormat::Lpbq(BlockSize::B32),
            )
            .decode(0..OUTPUTS);
            assert!(
                sqnr(&weights, &decoded) > 15.0,
                "{} dB",
                sqnr(&weights, &decoded)
            );
            assert!(decoded[..INPUTS].iter().all(|weight| weight.abs() < 1e-9));
        }
    }
}

#[test]
fn every_basis_is_orthogonal_and_hadamards_are_symmetric() {
    let sizes = Hadamards {
        min_residual: 1,
        ..Hadamards::default()
    };
    let hadamards = [576, 960, 896, 2048, 72, 30].map(|width| Basis::Hadamard {
        size: sizes.residual(width).unwrap(),
    });
    for basis in hadamards
        .into_iter()
        .chain([1, 30, 96].map(|size| Basis::Random { id: 1, size }))
    {
        let (backend, (values, size)) = (cpu(), basis_matrix(basis, 0));
        let matrix = backend.upload(values, size);
        let inverse = if hadamards.contains(&basis) {
            matrix.view()
        } else {
            matrix.view().transposed()
        };
        let identity =
            Vec::from_iter((0..size * size).map(|index| f32::from(index % (size + 1) == 0)));
        assert!(
            largest_difference(
                &block_on(backend.read(&backend.product(matrix.view(), inverse))).unwrap(),
                &identity
            ) < 1e-5,
            "{basis:?}"
        );
    }
}

#[test]
fn a_hessian_that_is_not_finite_is_refused() {
    let backend = cpu();
    assert_refused(
        block_on(Factor::new(
            &*backend,
            &Panels::split(&*backend, &backend.upload(vec![f32::NAN; 4], 2)),
            1,
            DAMPING,
        )),
        &["not numbers"],
    );
}
