//! Orthogonal matrices that spread outliers evenly over channels.

use rand::rngs::ChaCha8Rng;
use rand::{RngExt, SeedableRng};

use crate::graph::Basis;

/// The basis as a row-major matrix, and its size.
pub fn basis_matrix(basis: Basis, seed: u64) -> (Vec<f32>, usize) {
    match basis {
        Basis::Hadamard { size } => (
            (0..size * size)
                .map(|index| hadamard(index / size, index % size, size))
                .collect(),
            size,
        ),
        Basis::Random { id, size } => {
            let mut random = ChaCha8Rng::seed_from_u64(seed);
            random.set_stream(id as u64);
            (random_rotation(size, &mut random), size)
        }
    }
}

/// Paley's second construction gives a symmetric Hadamard matrix of order `2 (q + 1)` for each of these.
const PALEY_PRIMES: [usize; 4] = [5, 13, 17, 29];

/// The prime whose Paley matrix, times a power of two, has this size.
fn paley_prime(size: usize) -> Option<usize> {
    PALEY_PRIMES.into_iter().find(|prime| {
        size.is_multiple_of(2 * prime + 2) && (size / (2 * prime + 2)).is_power_of_two()
    })
}

/// The side of a Hadamard matrix's Sylvester factor.
pub fn sylvester_size(size: usize) -> usize {
    paley_prime(size).map_or(size, |prime| size / (2 * prime + 2))
}

/// An element of a normalised Hadamard matrix: Sylvester's, times Paley's unless the size is a power of two.
/// Both are symmetric, so it is its own inverse.
fn hadamard(row: usize, col: usize, size: usize) -> f32 {
    let (prime, power) = (paley_prime(size), sylvester_size(size));
    let sylvester = ((row % power) & (col % power)).count_ones() % 2 == 1;
    let negative =
        sylvester ^ prime.is_some_and(|prime| paley_is_negative(row / power, col / power, prime));
    (if negative { -1.0 } else { 1.0 }) / (size as f32).sqrt()
}

/// Each entry of a conference matrix becomes two by two: `[[1, 1], [1, -1]]` times the entry or, for the
/// zeros on its diagonal, `[[1, -1], [-1, -1]]`.
fn paley_is_negative(row: usize, col: usize, prime: usize) -> bool {
    let (outer_row, outer_col) = (row / 2, col / 2);
    if outer_row == outer_col {
        return (row | col) & 1 == 1;
    }
    let is_square = (1..prime).any(|root| root * root % prime == outer_row.abs_diff(outer_col));
    (outer_row > 0 && outer_col > 0 && !is_square) ^ (row & col & 1 == 1)
}

/// Random signs, times the Kronecker product of a Hadamard and a random rotation of the odd factor.
fn random_rotation(size: usize, random: &mut ChaCha8Rng) -> Vec<f32> {
    let power = 1 << size.trailing_zeros();
    let odd = random_orthogonal(size / power, random);
    let mut matrix = Vec::with_capacity(size * size);
    for row in 0..size {
        let sign = if random.random() { 1.0 } else { -1.0 };
        matrix.extend((0..size).map(|col| {
            sign * odd[row / power][col / power] as f32 * hadamard(row % power, col % power, power)
        }));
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
            row.iter_mut()
                .zip(earlier)
                .for_each(|(value, earlier)| *value -= overlap * earlier);
        }
        let length = dot(&row, &row).sqrt();
        rows.push(row.iter().map(|value| value / length).collect());
    }
    rows
}
