//! The solver's kernels. Output channels are independent, so each takes one vector lane.

use std::ops::Range;

use rayon::prelude::*;

use super::gemm::Operand;
use super::simd::{LANES, Lanes, lanes, load, low_bits, max, min, vectorized};
use crate::backend::{
    Layout, MULTIPLIER_CANDIDATES, Matrix, SCALE_CANDIDATES, Sweep, scale_search_range,
};
use crate::quant::{MAX_MULTIPLIER, WeightFormat, words_for};

const TOP: f32 = MAX_MULTIPLIER as f32;

/// The scale of a channel that is all zeros.
const MIN_SCALE: f32 = 1e-12;

pub fn factor_tile(values: &mut [f32], tile: Layout, damping: f32) {
    for pivot in 0..tile.rows {
        // In exact arithmetic a pivot is at least the damping, so anything less is rounding error.
        let root = (values[tile.index(pivot, pivot)].max(0.0) + damping).sqrt();
        values[tile.index(pivot, pivot)] = root;
        for col in pivot + 1..tile.rows {
            values[tile.index(pivot, col)] /= root;
        }
        for row in pivot + 1..tile.rows {
            for col in row..tile.rows {
                values[tile.index(row, col)] -=
                    values[tile.index(pivot, row)] * values[tile.index(pivot, col)];
            }
        }
    }
}

pub fn solve_panel(values: &mut [f32], panel: Layout, tile: &[f32]) {
    vectorized!({
        for row in 0..panel.rows {
            let (done, target) = values.split_at_mut(panel.index(row, 0));
            let target = &mut target[..panel.cols];
            for earlier in 0..row {
                let (factor, source) = (
                    tile[earlier * panel.rows + row],
                    &done[panel.index(earlier, 0)..],
                );
                target
                    .iter_mut()
                    .zip(source)
                    .for_each(|(target, source)| *target -= factor * source);
            }
            target
                .iter_mut()
                .for_each(|target| *target /= tile[row * panel.rows + row]);
        }
    });
}

/// The lanes of one row that belong to a task.
#[inline(always)]
fn row_lanes(values: &[f32], channels: usize, row: usize, task: usize, padding: f32) -> Lanes {
    load(&values[row * channels..][task * LANES..channels], padding)
}

/// Writes each task's lanes into a row.
fn scatter<'a>(row: &mut [f32], mut tasks: impl Iterator<Item = &'a Lanes>) {
    let (whole, rest) = row.as_chunks_mut();
    whole
        .iter_mut()
        .zip(&mut tasks)
        .for_each(|(target, lanes)| *target = *lanes);
    if let Some(lanes) = tasks.next() {
        rest.copy_from_slice(&lanes[..rest.len()]);
    }
}

/// The smallest scale at which none of `rows` is clipped.
#[inline(always)]
fn covering_scale(rows: &[Lanes], (lowest, highest): (f32, f32)) -> Lanes {
    let (down, up) = (lowest.recip(), highest.recip());
    let mut scale = [MIN_SCALE; LANES];
    for row in rows {
        scale = lanes(|lane| max(scale[lane], max(row[lane] * up, row[lane] * down)));
    }
    scale
}

#[inline(always)]
fn nearest_code(steps: f32, (lowest, highest): (f32, f32)) -> f32 {
    min(max(steps.round_ties_even(), lowest), highest)
}

pub fn search_scales(weights: &Matrix, pivots: &[f32], format: WeightFormat) -> Vec<f32> {
    let (inputs, channels, codes) = (weights.rows, weights.cols, format.code_range());
    let weights = weights.host();
    let (block, top) = format.block().map_or((inputs, 1.0), |block| (block, TOP));
    let (least, most) = scale_search_range(format);

    let search = |task| {
        vectorized!({
            let rows: Vec<Lanes> = (0..inputs)
                .map(|row| row_lanes(weights, channels, row, task, 0.0))
                .collect();
            let (mut widest, mut pinned, mut covers) = ([0.0; LANES], [0.0; LANES], Vec::new());
            for (index, rows) in rows.chunks(block).enumerate() {
                let cover = covering_scale(rows, codes);
                pinned = lanes(|lane| {
                    if cover[lane] > widest[lane] {
                        index as f32
                    } else {
                        pinned[lane]
                    }
                });
                widest = lanes(|lane| max(widest[lane], cover[lane]));
                covers.push(cover);
            }
            let (mut best, mut best_error) = (widest, [f32::INFINITY; LANES]);
            for candidate in 0..SCALE_CANDIDATES {
                let share =
                    least + (most - least) * candidate as f32 / (SCALE_CANDIDATES - 1) as f32;
                let scale = lanes(|lane| widest[lane] * share / top);
                let mut error = [0.0; LANES];
                for ((rows, pivots), cover) in
                    rows.chunks(block).zip(pivots.chunks(block)).zip(&covers)
                {
                    let step = lanes(|lane| {
                        scale[lane] * nearest_code(cover[lane] / scale[lane], (1.0, top))
                    });
                    let inverse = lanes(|lane| step[lane].recip());
                    for (row, pivot) in rows.iter().zip(pivots) {
                        let miss = lanes(|lane| {
                            (row[lane]
                                - nearest_code(row[lane] * inverse[lane], codes) * step[lane])
                                * pivot
                        });
                        error = lanes(|lane| error[lane] + miss[lane] * miss[lane]);
                    }
                }
                best = lanes(|lane| {
                    if error[lane] < best_error[lane] {
                        scale[lane]
                    } else {
                        best[lane]
                    }
                });
                best_error = lanes(|lane| min(error[lane], best_error[lane]));
            }
            [best, pinned]
        })
    };
    let found: Vec<[Lanes; 2]> = (0..channels.div_ceil(LANES))
        .into_par_iter()
        .map(search)
        .collect();
    let mut scales = vec![0.0; 3 * channels];
    for (index, row) in scales.chunks_mut(channels).take(2).enumerate() {
        scatter(row, found.iter().map(|found| &found[index]));
    }
    scales
}

/// One task's share of a panel.
struct Panel<'a> {
    /// The factor's diagonal tile, each row divided by its pivot.
    feedback: &'a [f32],
    pivots: &'a [f32],
    codes: (f32, f32),
    weights: Vec<Lanes>,
    /// The weights, plus what earlier panels ask them to make up for.
    targets: Vec<Lanes>,
}

struct Rounded {
    codes: Vec<Lanes>,
    errors: Vec<Lanes>,
    multiplier: Lanes,
    pinned: Lanes,
    cost: Lanes,
}

impl Panel<'_> {
    /// Rounds every row to multiples of `step`, and returns the cost in the Hessian's norm.
    #[inline(always)]
    fn round(&self, step: Lanes, rounded: &mut Rounded) -> Lanes {
        let size = self.pivots.len();
        let inverse = lanes(|lane| step[lane].recip());
        let mut cost = [0.0; LANES];
        for row in (0..size).rev() {
            let mut target = self.targets[row];
            let later = self.feedback[row * size..][row + 1..size]
                .iter()
                .zip(&rounded.errors[row + 1..size]);
            // The newest error comes last, so that the rest of the sum need not wait for it.
            for (feedback, error) in later.rev() {
                target = lanes(|lane| target[lane] + feedback * error[lane]);
            }
            let code = lanes(|lane| nearest_code(target[lane] * inverse[lane], self.codes));
            let miss = lanes(|lane| (target[lane] - code[lane] * step[lane]) * self.pivots[row]);
            cost = lanes(|lane| cost[lane] + miss[lane] * miss[lane]);
            rounded.errors[row] = lanes(|lane| self.weights[row][lane] - code[lane] * step[lane]);
            rounded.codes[row] = code;
        }
        cost
    }

    #[inline(always)]
    fn choose_multiplier(&self, scale: Lanes, block: f32, rounded: &mut Rounded) {
        let cover = covering_scale(&self.targets, self.codes);
        let first = lanes(|lane| min((cover[lane] / scale[lane]).ceil() + 1.0, TOP));
        let (mut best, mut best_cost) = (first, [f32::INFINITY; LANES]);
        for candidate in 0..MULTIPLIER_CANDIDATES {
            let multiplier = lanes(|lane| max(first[lane] - candidate as f32, 1.0));
            let cost = self.round(lanes(|lane| scale[lane] * multiplier[lane]), rounded);
            best = lanes(|lane| {
                if cost[lane] < best_cost[lane] {
                    multiplier[lane]
                } else {
                    best[lane]
                }
            });
            best_cost = lanes(|lane| min(cost[lane], best_cost[lane]));
        }
        rounded.multiplier = lanes(|lane| {
            if rounded.pinned[lane] == block {
                TOP
            } else {
                best[lane]
            }
        });
        rounded.pinned = lanes(|lane| {
            if rounded.multiplier[lane] == TOP {
                -1.0
            } else {
                rounded.pinned[lane]
            }
        });
    }
}

pub fn sweep_panel(
    sweep: &mut Sweep,
    Operand {
        values: factor,
        layout: tile,
    }: Operand,
    span: Range<usize>,
) {
    let (format, channels, size) = (sweep.format, sweep.weights.cols, span.len());

    let pivots: Vec<f32> = (0..size).map(|row| factor[tile.index(row, row)]).collect();
    let feedback: Vec<f32> = (0..size * size)
        .map(|i| factor[tile.index(i / size, i % size)] / pivots[i / size])
        .collect();
    let (weights, carry, scales) = (
        sweep.weights.host(),
        sweep.carry.host(),
        sweep.scales.host(),
    );
    let block = span.start / size;
    let round = |task| {
        vectorized!({
            let weights: Vec<Lanes> = span
                .clone()
                .map(|row| row_lanes(weights, channels, row, task, 0.0))
                .collect();
            let mut targets = weights.clone();
            for (row, target) in targets.iter_mut().enumerate() {
                let carry = row_lanes(carry, channels, span.start + row, task, 0.0);
                *target = lanes(|lane| target[lane] + carry[lane] / pivots[row]);
            }
            let panel = Panel {
                feedback: &feedback,
                pivots: &pivots,
                codes: format.code_range(),
                weights,
                targets,
            };
            let (scale, pinned) = (
                row_lanes(scales, channels, 0, task, 1.0),
                row_lanes(scales, channels, 1, task, -1.0),
            );

            let mut rounded = Rounded {
                codes: vec![[0.0; LANES]; size],
                errors: vec![[0.0; LANES]; size],
                multiplier: [1.0; LANES],
                pinned,
                cost: row_lanes(scales, channels, 2, task, 0.0),
            };
            if format.block().is_some() {
                panel.choose_multiplier(scale, block as f32, &mut rounded);
            }
            let cost = panel.round(
                lanes(|lane| scale[lane] * rounded.multiplier[lane]),
                &mut rounded,
            );
            rounded.cost = lanes(|lane| rounded.cost[lane] + cost[lane]);
            rounded.multiplier = lanes(|lane| rounded.multiplier[lane] - 1.0);
            rounded
        })
    };
    let rounded: Vec<Rounded> = (0..channels.div_ceil(LANES))
        .into_par_iter()
        .map(round)
        .collect();
    let rows = sweep
        .weights
        .host_mut()
        .par_chunks_mut(channels)
        .zip(sweep.carry.host_mut().par_chunks_mut(channels));
    rows.skip(span.start)
        .take(size)
        .enumerate()
        .with_min_len(8)
        .for_each(|(row, (errors, codes))| {
            scatter(errors, rounded.iter().map(|task| &task.errors[row]));
            scatter(codes, rounded.iter().map(|task| &task.codes[row]));
        });
    scatter(
        &mut sweep.scales.host_mut()[2 * channels..],
        rounded.iter().map(|task| &task.cost),
    );
    if format.block().is_some() {
        let multipliers = &mut sweep.multipliers.host_mut()[block * channels..][..channels];
        scatter(multipliers, rounded.iter().map(|task| &task.multiplier));
        scatter(
            &mut sweep.scales.host_mut()[channels..2 * channels],
            rounded.iter().map(|task| &task.pinned),
        );
    }
}

pub fn pack(codes: &Matrix, order: &[u32], bits: usize) -> Vec<f32> {
    let (channels, codes, words) = (codes.cols, codes.host(), words_for(order.len(), bits));
    let mut packed = vec![0.0; channels * words];
    packed
        .par_chunks_mut(LANES * words)
        .enumerate()
        .for_each(|(task, packed)| {
            vectorized!(for (word, fields) in order.chunks(32 / bits).enumerate() {
                let mut lanes = [0; LANES];
                for (field, &row) in fields.iter().enumerate() {
                    for (word, code) in
                        lanes
                            .iter_mut()
                            .zip(row_lanes(codes, channels, row as usize, task, 0.0))
                    {
                        *word |= (u32::from(low_bits(code)) & ((1 << bits) - 1)) << (field * bits);
                    }
                }
                packed
                    .chunks_mut(words)
                    .zip(lanes)
                    .for_each(|(row, bits)| row[word] = f32::from_bits(bits));
            });
        });
    packed
}
