//! Measures the range of values: its two ends, or a histogram of it.

use bytemuck::cast_slice_mut;

use super::TASK;
use crate::backend::{HISTOGRAM_BINS, Matrix};
use crate::parallel::*;
use crate::simd::vectorized;

const SIGN_BIT: u32 = 1 << 31;
/// Shifting a float's bits by this leaves its bin.
const BIN_SHIFT: u32 = u32::BITS - HISTOGRAM_BINS.ilog2();

/// The bits of the largest negative and positive magnitudes. As integers they order as floats do, with NaN last.
#[derive(Clone, Copy, Default)]
pub struct Extremes {
    negative: u32,
    positive: u32,
}

impl Extremes {
    /// Negative floats have the largest bits when those are read as unsigned, and positive ones when they are read
    /// as signed. So two integer maxima find both extremes, with no branch.
    #[inline(always)]
    pub fn of(values: &[f32]) -> Self {
        let mut unsigned = 0_u32;
        let mut signed = 0_i32;
        for value in values {
            unsigned = unsigned.max(value.to_bits());
            signed = signed.max(value.to_bits() as i32);
        }
        Self {
            negative: unsigned.saturating_sub(SIGN_BIT),
            positive: signed as u32,
        }
    }

    pub fn merge(self, other: Self) -> Self {
        Self {
            negative: self.negative.max(other.negative),
            positive: self.positive.max(other.positive),
        }
    }

    /// Raises a row of `extremes` to these.
    pub fn record(self, extremes: &mut Matrix, row: usize) {
        let rows: &mut [[u32; 2]] = cast_slice_mut(extremes.host_mut());
        let [negative, positive] = &mut rows[row];
        *negative = self.negative.max(*negative);
        *positive = self.positive.max(*positive);
    }
}

pub fn observe(values: &[f32]) -> Extremes {
    values
        .par_chunks(TASK)
        .map(|values| vectorized!(Extremes::of(values)))
        .reduce_with(Extremes::merge)
        .unwrap_or_default()
}

/// Adds to the counts in `totals`. Each task counts into bins of its own, so that no thread waits for another.
pub fn histogram(values: &[f32], totals: &mut [u32]) {
    let each_task: Vec<_> = values.par_chunks(2 * TASK).map(count_bins).collect();
    for counts in each_task {
        for (total, count) in totals.iter_mut().zip(counts) {
            *total += count;
        }
    }
}

fn count_bins(values: &[f32]) -> Vec<u32> {
    let mut counts = vec![0; HISTOGRAM_BINS];
    for value in values {
        counts[(value.to_bits() >> BIN_SHIFT) as usize] += 1;
    }
    counts
}
