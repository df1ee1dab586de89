//! Chooses each channel's scale, by trying a few and rounding to the nearest code.

use super::{Cheapest, CodeRange, MAX_MULTIPLIER, Strip, row_mut, scatter};
use crate::backend::{Matrix, SCALE_CANDIDATES, Sweep, scale_search_range};
use crate::parallel::*;
use crate::quant::WeightFormat;
use crate::simd::{LANES, Lanes, lanes, max, vectorized};

/// What the search needs that is the same for every channel.
struct Search<'a> {
    pivots: &'a [f32],
    codes: CodeRange,
    /// A format with no blocks is searched as one block, whose multiplier is one.
    block: usize,
    multipliers: CodeRange,
    least_share: f32,
    most_share: f32,
}

struct Found {
    scale: Lanes,
    /// The widest block, which must take the largest multiplier.
    pinned: Lanes,
}

/// Returns the rows of [`Sweep::scales`].
pub fn search_scales(weights: &Matrix, pivots: &[f32], format: WeightFormat) -> Vec<f32> {
    let channels = weights.cols;
    let (block, max_multiplier) = match format.group_len() {
        Some(block) => (block, MAX_MULTIPLIER),
        None => (weights.rows, 1.0),
    };
    let (least_share, most_share) = scale_search_range(format);
    let search = Search {
        pivots,
        codes: CodeRange::of(format),
        block,
        multipliers: CodeRange {
            lowest: 1.0,
            highest: max_multiplier,
        },
        least_share,
        most_share,
    };
    let found: Vec<Found> = (0..channels.div_ceil(LANES))
        .into_par_iter()
        .map(|task| vectorized!(search.run(weights, task)))
        .collect();

    let mut scales = vec![0.0; Sweep::SCALES_ROWS * channels];
    let scale_row = row_mut(&mut scales, channels, Sweep::SCALE_ROW);
    scatter(scale_row, found.iter().map(|task| &task.scale));
    let pinned_row = row_mut(&mut scales, channels, Sweep::PINNED_ROW);
    scatter(pinned_row, found.iter().map(|task| &task.pinned));
    scales
}

impl Search<'_> {
    #[inline(always)]
    fn run(&self, weights: &Matrix, task: usize) -> Found {
        let strip = Strip::new(weights, task);
        let mut rows = Vec::with_capacity(weights.rows);
        for row in 0..weights.rows {
            rows.push(strip.row(row, 0.0));
        }

        // A block's cover is the smallest step that clips none of it.
        let mut covers = Vec::new();
        let mut widest = [0.0; LANES];
        let mut pinned = [0.0; LANES];
        for (block, rows) in rows.chunks(self.block).enumerate() {
            let cover = self.codes.covering_scale(rows);
            pinned = lanes(|lane| {
                if cover[lane] > widest[lane] {
                    block as f32
                } else {
                    pinned[lane]
                }
            });
            widest = lanes(|lane| max(widest[lane], cover[lane]));
            covers.push(cover);
        }

        let spread = self.most_share - self.least_share;
        let mut cheapest = Cheapest::new(widest);
        for candidate in 0..SCALE_CANDIDATES {
            let share =
                self.least_share + spread * candidate as f32 / (SCALE_CANDIDATES - 1) as f32;
            let scale = lanes(|lane| widest[lane] * share / self.multipliers.highest);
            cheapest.offer(scale, self.cost(&rows, &covers, scale));
        }
        Found {
            scale: cheapest.choice,
            pinned,
        }
    }

    /// The weighted squared error if each block takes the multiple of `scale` that is nearest to its cover.
    #[inline(always)]
    fn cost(&self, rows: &[Lanes], covers: &[Lanes], scale: Lanes) -> Lanes {
        let mut cost = [0.0; LANES];
        let blocks = rows.chunks(self.block).zip(self.pivots.chunks(self.block));
        for ((rows, pivots), cover) in blocks.zip(covers) {
            let multiplier = lanes(|lane| self.multipliers.nearest(cover[lane] / scale[lane]));
            let step = lanes(|lane| scale[lane] * multiplier[lane]);
            let inverse = lanes(|lane| step[lane].recip());
            for (row, pivot) in rows.iter().zip(pivots) {
                let miss = lanes(|lane| {
                    let code = self.codes.nearest(row[lane] * inverse[lane]);
                    (row[lane] - code * step[lane]) * pivot
                });
                cost = lanes(|lane| cost[lane] + miss[lane] * miss[lane]);
            }
        }
        cost
    }
}
