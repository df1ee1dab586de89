//! Orthogonal matrices that spread outliers evenly over channels.

use rand::rngs::ChaCha8Rng;
use rand::{RngExt, SeedableRng};

use crate::graph::Basis;

/// The basis as a row-major matrix, and its size.
pub fn basis_matrix(basis: Basis, seed: u64) -> (Vec<f32>, usize) {
    match basis {
        Basis::Hadamard { size } => {
            ((0..size * size).map(|index| hadamard(index / size, index % size, size)).collect(), size)
        }
        Basis::Random { id, size } => {
            let mut random = ChaCha8Rng::seed_from_u64(seed);
            random.set_stream(id as u64);
            (random_rotation(size, &mut random), size)
        }
    }
}

/// An element of Sylvester's Hadamard matrix, normalised. It is symmetric, and so its own inverse.
fn hadamard(row: usize, col: usize, size: usize) -> f32 {
    let sign = if (row & col).count_ones().is_multiple_of(2) { 1.0 } else { -1.0 };
    sign / (size as f32).sqrt()
}

/// Random signs, times the Kronecker product of a Hadamard and a random rotation of the odd factor.
fn random_rotation(size: usize, random: &mut ChaCha8Rng) -> Vec<f32> {
    let power = 1 << size.trailing_zeros();
    let odd = random_orthogonal(size / power, random);
    let mut matrix = Vec::with_capacity(size * size);
    for row in 0..size {
        let sign = if random.random() { 1.0 } else { -1.0 };
        matrix.extend(
            (0..size)
                .map(|col| sign * odd[row / power][col / power] as f32 * hadamard(row % power, col % power, power)),
        );
    }
    matrix
}

/// Gram-Schmidt on random rows.
fn random_orthogonal(size: usize, random: &mut ChaCha8Rng) -> Vec<Vec<f64>> {
    let dot = |a: &[f64], b: &[f64]| a.iter().zip(b).map(|(a, b)| a * b).sum::<f64>();
    let mut rows: Vec<Vec<f64>> = Vec::with_capacity(size);
    for _ in 0..size {
        let mut row: Vec<f64> = (0..size).map(|_| random.random::<f64>() - 0.5).collect();
        for earlier in &rows {
            let overlap = dot(&row, earlier);
            row.iter_mut().zip(earlier).for_each(|(value, earlier)| *value -= overlap * earlier);
        }
        let length = dot(&row, &row).sqrt();
        rows.push(row.iter().map(|value| value / length).collect());
    }
    rows
}
