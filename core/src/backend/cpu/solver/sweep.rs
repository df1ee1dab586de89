//! Rounds one panel of inputs from last to first, so that each makes up for the errors of those before it.

use std::ops::Range;

use rayon::prelude::*;

use super::{Cheapest, CodeRange, MAX_MULTIPLIER, row_lanes, row_mut, scatter};
use crate::backend::cpu::operand::Operand;
use crate::backend::{MULTIPLIER_CANDIDATES, Sweep};
use crate::simd::{LANES, Lanes, lanes, max, min, vectorized};

/// No block is pinned once one has taken the largest multiplier.
const NONE_PINNED: f32 = -1.0;
/// A thread writes back at least this many rows, which is enough to outweigh handing them over.
const TASK_ROWS: usize = 8;

pub fn sweep_panel(sweep: &mut Sweep, tile: Operand, span: Range<usize>) {
    let factor = Factor::new(tile, span.len());
    let block = span.start / span.len();
    let rounded: Vec<Rounded> = (0..sweep.weights.cols.div_ceil(LANES))
        .into_par_iter()
        .map(|task| vectorized!(round_task(sweep, &factor, &span, block, task)))
        .collect();
    write_back(sweep, &rounded, span, block);
}

/// The Cholesky factor's diagonal tile for a panel.
struct Factor {
    pivots: Vec<f32>,
    /// Each row of the tile is divided by its pivot, to give the share of each later error that it makes up for.
    feedback: Vec<f32>,
}

impl Factor {
    fn new(tile: Operand, size: usize) -> Self {
        let element = |row, col| tile.values[tile.layout.index(row, col)];
        let pivots = Vec::from_iter((0..size).map(|row| element(row, row)));
        let share = |index| {
            let row = index / size;
            element(row, index % size) / pivots[row]
        };
        let feedback = (0..size * size).map(share).collect();
        Self { pivots, feedback }
    }
}

/// One task's share of a panel.
struct Panel<'a> {
    pivots: &'a [f32],
    feedback: &'a [f32],
    codes: CodeRange,
    weights: Vec<Lanes>,
    /// The weights, plus what earlier panels ask them to make up for.
    targets: Vec<Lanes>,
}

/// One task's results.
struct Rounded {
    codes: Vec<Lanes>,
    errors: Vec<Lanes>,
    /// The block's multiplier less one, as it is stored.
    stored_multiplier: Lanes,
    pinned: Lanes,
    /// The cost of this panel and of all those before it.
    cost: Lanes,
}

#[inline(always)]
fn round_task(
    sweep: &Sweep,
    factor: &Factor,
    span: &Range<usize>,
    block: usize,
    task: usize,
) -> Rounded {
    let panel = Panel::new(sweep, factor, span, task);
    let scale = row_lanes(&sweep.scales, Sweep::SCALE_ROW, task, 1.0);
    let mut pinned = row_lanes(&sweep.scales, Sweep::PINNED_ROW, task, NONE_PINNED);
    let earlier_cost = row_lanes(&sweep.scales, Sweep::COST_ROW, task, 0.0);
    let mut codes = vec![[0.0; LANES]; span.len()];
    let mut errors = vec![[0.0; LANES]; span.len()];

    let mut multiplier = [1.0; LANES];
    if sweep.format.block().is_some() {
        let cheapest = panel.cheapest_multiplier(scale, &mut codes, &mut errors);
        multiplier = lanes(|lane| {
            if pinned[lane] == block as f32 {
                MAX_MULTIPLIER
            } else {
                cheapest[lane]
            }
        });
        pinned = lanes(|lane| {
            if multiplier[lane] == MAX_MULTIPLIER {
                NONE_PINNED
            } else {
                pinned[lane]
            }
        });
    }
    let step = lanes(|lane| scale[lane] * multiplier[lane]);
    let cost = panel.round(step, &mut codes, &mut errors);
    Rounded {
        codes,
        errors,
        stored_multiplier: lanes(|lane| multiplier[lane] - 1.0),
        pinned,
        cost: lanes(|lane| earlier_cost[lane] + cost[lane]),
    }
}

impl<'a> Panel<'a> {
    #[inline(always)]
    fn new(sweep: &Sweep, factor: &'a Factor, span: &Range<usize>, task: usize) -> Self {
        let weights: Vec<Lanes> = span
            .clone()
            .map(|row| row_lanes(&sweep.weights, row, task, 0.0))
            .collect();
        let mut targets = weights.clone();
        for (row, target) in targets.iter_mut().enumerate() {
            let carry = row_lanes(&sweep.carry, span.start + row, task, 0.0);
            let pivot = factor.pivots[row];
            *target = lanes(|lane| target[lane] + carry[lane] / pivot);
        }
        Self {
            pivots: &factor.pivots,
            feedback: &factor.feedback,
            codes: CodeRange::of(sweep.format),
            weights,
            targets,
        }
    }

    /// Rounds every row to multiples of `step`, and returns the cost in the Hessian's norm.
    #[inline(always)]
    fn round(&self, step: Lanes, codes: &mut [Lanes], errors: &mut [Lanes]) -> Lanes {
        let size = self.pivots.len();
        let inverse = lanes(|lane| step[lane].recip());
        let mut cost = [0.0; LANES];
        for row in (0..size).rev() {
            let mut target = self.targets[row];
            let feedback = &self.feedback[row * size..][row + 1..size];
            let later = feedback.iter().zip(&errors[row + 1..size]);
            // The newest error comes last, so that the rest of the sum need not wait for it.
            for (feedback, error) in later.rev() {
                target = lanes(|lane| target[lane] + feedback * error[lane]);
            }
            let code = lanes(|lane| self.codes.nearest(target[lane] * inverse[lane]));
            let miss = lanes(|lane| (target[lane] - code[lane] * step[lane]) * self.pivots[row]);
            cost = lanes(|lane| cost[lane] + miss[lane] * miss[lane]);
            errors[row] = lanes(|lane| self.weights[row][lane] - code[lane] * step[lane]);
            codes[row] = code;
        }
        cost
    }

    /// Tries multipliers downwards, from just above the one that clips nothing. `codes` and `errors` are scratch.
    #[inline(always)]
    fn cheapest_multiplier(
        &self,
        scale: Lanes,
        codes: &mut [Lanes],
        errors: &mut [Lanes],
    ) -> Lanes {
        let cover = self.codes.covering_scale(&self.targets);
        let first = lanes(|lane| min((cover[lane] / scale[lane]).ceil() + 1.0, MAX_MULTIPLIER));
        let mut cheapest = Cheapest::new(first);
        for candidate in 0..MULTIPLIER_CANDIDATES {
            let multiplier = lanes(|lane| max(first[lane] - candidate as f32, 1.0));
            let step = lanes(|lane| scale[lane] * multiplier[lane]);
            cheapest.offer(multiplier, self.round(step, codes, errors));
        }
        cheapest.choice
    }
}

/// Replaces the panel's weights with their errors and its carry with its codes, and updates each channel's state.
fn write_back(sweep: &mut Sweep, rounded: &[Rounded], span: Range<usize>, block: usize) {
    let channels = sweep.weights.cols;
    let elements = span.start * channels..span.end * channels;
    let error_rows = sweep.weights.host_mut()[elements.clone()].par_chunks_mut(channels);
    let code_rows = sweep.carry.host_mut()[elements].par_chunks_mut(channels);
    let rows = error_rows.zip(code_rows).enumerate();
    rows.with_min_len(TASK_ROWS)
        .for_each(|(row, (errors, codes))| {
            scatter(errors, rounded.iter().map(|task| &task.errors[row]));
            scatter(codes, rounded.iter().map(|task| &task.codes[row]));
        });

    let scales = sweep.scales.host_mut();
    let costs = row_mut(scales, channels, Sweep::COST_ROW);
    scatter(costs, rounded.iter().map(|task| &task.cost));
    if sweep.format.block().is_some() {
        let pinned = row_mut(scales, channels, Sweep::PINNED_ROW);
        scatter(pinned, rounded.iter().map(|task| &task.pinned));
        let multipliers = row_mut(sweep.multipliers.host_mut(), channels, block);
        scatter(
            multipliers,
            rounded.iter().map(|task| &task.stored_multiplier),
        );
    }
}
