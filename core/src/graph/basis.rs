//! Orthogonal matrices that spread a few very large values evenly over many channels.

use rand::rngs::ChaCha8Rng;
use rand::{RngExt, SeedableRng};

/// Paley's second construction gives a symmetric Hadamard matrix of order `2 (q + 1)` for each of these primes.
const PALEY_PRIMES: [usize; 4] = [5, 13, 17, 29];

/// An orthogonal matrix, which is applied to each run of `size` channels.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Basis {
    /// It is drawn from the seed and `id`. Both of its sides are folded into weights, so it is free at run time.
    Random { id: usize, size: usize },
    /// It is the counterpart of an [`super::Op::Hadamard`], and does not depend on the seed.
    Hadamard { size: usize },
}

impl Basis {
    pub fn size(self) -> usize {
        let (Self::Random { size, .. } | Self::Hadamard { size }) = self;
        size
    }

    /// The matrix, row by row.
    pub fn matrix(self, seed: u64) -> Vec<f32> {
        match self {
            Self::Hadamard { size } => Self::hadamard_matrix(size),
            Self::Random { id, size } => {
                let mut random = ChaCha8Rng::seed_from_u64(seed);
                random.set_stream(id as u64);
                random_rotation(size, &mut random)
            }
        }
    }

    pub fn hadamard_matrix(size: usize) -> Vec<f32> {
        let element = |index| hadamard(index / size, index % size, size);
        (0..size * size).map(element).collect()
    }
}

fn paley_order(prime: usize) -> usize {
    2 * (prime + 1)
}

/// The prime whose Paley matrix, times a power of two, has this size.
fn paley_prime(size: usize) -> Option<usize> {
    PALEY_PRIMES.into_iter().find(|&prime| {
        let order = paley_order(prime);
        size.is_multiple_of(order) && (size / order).is_power_of_two()
    })
}

/// The side of a Hadamard matrix's Sylvester factor.
pub fn sylvester_size(size: usize) -> usize {
    paley_prime(size).map_or(size, |prime| size / paley_order(prime))
}

/// An element of a normalised Hadamard matrix: Sylvester's, times Paley's unless the size is a power of two.
/// Both are symmetric, so the matrix is its own inverse.
fn hadamard(row: usize, col: usize, size: usize) -> f32 {
    let power = sylvester_size(size);
    let shared_bits = (row % power) & (col % power);
    let mut is_negative = shared_bits.count_ones() % 2 == 1;
    if let Some(prime) = paley_prime(size) {
        is_negative ^= paley_is_negative(row / power, col / power, prime);
    }
    let sign = if is_negative { -1.0 } else { 1.0 };
    sign / (size as f32).sqrt()
}

/// Each entry of a conference matrix becomes two by two: `[[1, 1], [1, -1]]` times the entry or, for the zeros on
/// its diagonal, `[[1, -1], [-1, -1]]`.
fn paley_is_negative(row: usize, col: usize, prime: usize) -> bool {
    let outer_row = row / 2;
    let outer_col = col / 2;
    if outer_row == outer_col {
        return row % 2 == 1 || col % 2 == 1;
    }
    let distance = outer_row.abs_diff(outer_col);
    let is_square = (1..prime).any(|root| root * root % prime == distance);
    let entry_is_negative = outer_row > 0 && outer_col > 0 && !is_square;
    entry_is_negative ^ (row % 2 == 1 && col % 2 == 1)
}

/// Random signs, times the Kronecker product of a Hadamard matrix and a random rotation of the size's odd factor.
fn random_rotation(size: usize, random: &mut ChaCha8Rng) -> Vec<f32> {
    let power = 1 << size.trailing_zeros();
    let odd = random_orthogonal(size / power, random);
    let mut matrix = Vec::with_capacity(size * size);
    for row in 0..size {
        let sign = if random.random() { 1.0 } else { -1.0 };
        for col in 0..size {
            let outer = odd[row / power][col / power] as f32;
            let inner = hadamard(row % power, col % power, power);
            matrix.push(sign * outer * inner);
        }
    }
    matrix
}

/// Makes random rows orthonormal, by the method of Gram and Schmidt.
fn random_orthogonal(size: usize, random: &mut ChaCha8Rng) -> Vec<Vec<f64>> {
    let dot = |a: &[f64], b: &[f64]| a.iter().zip(b).map(|(a, b)| a * b).sum::<f64>();
    let mut rows: Vec<Vec<f64>> = Vec::with_capacity(size);
    for _ in 0..size {
        let mut row: Vec<f64> = (0..size).map(|_| random.random::<f64>() - 0.5).collect();
        for earlier in &rows {
            let overlap = dot(&row, earlier);
            for (value, earlier) in row.iter_mut().zip(earlier) {
                *value -= overlap * earlier;
            }
        }
        let length = dot(&row, &row).sqrt();
        rows.push(row.iter().map(|value| value / length).collect());
    }
    rows
}
