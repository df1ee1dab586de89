//! Rounds one panel of inputs from last to first, so that each makes up for the errors of those before it.

use std::ops::Range;

use fearless_simd::{Level, dispatch, f32x16, prelude::*};

use super::{Cheapest, CodeRange, MAX_MULTIPLIER, Strip, row_mut, scatter};
use crate::backend::cpu::operand::Operand;
use crate::backend::{MULTIPLIER_CANDIDATES, Sweep};
use crate::parallel::*;
use crate::simd::{LANES, Lanes, lanes, max, min};

/// No block is pinned once one has taken the largest multiplier.
const NONE_PINNED: f32 = -1.0;
/// A thread writes back at least this many rows, which is enough to outweigh handing them over.
const TASK_ROWS: usize = 8;

pub fn sweep_panel(sweep: &mut Sweep, tile: Operand, span: Range<usize>) {
    let factor = Cholesky::new(tile, span.len());
    let block = span.start / span.len();
    let rounded: Vec<Rounded> = (0..sweep.weights.cols.div_ceil(LANES))
        .into_par_iter()
        .map(|task| dispatch!(Level::new(), simd => round_task(simd, sweep, &factor, &span, block, task)))
        .collect();
    write_back(sweep, &rounded, span, block);
}

/// The Cholesky factor's diagonal tile for a panel.
struct Cholesky {
    pivots: Vec<f32>,
    /// Each row of the tile is divided by its pivot, to give the share of each later error that it makes up for.
    feedback: Vec<f32>,
}

impl Cholesky {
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
fn round_task<S: Simd>(
    simd: S,
    sweep: &Sweep,
    factor: &Cholesky,
    span: &Range<usize>,
    block: usize,
    task: usize,
) -> Rounded {
    let panel = Panel::new(sweep, factor, span, task);
    let scales = Strip::new(&sweep.scales, task);
    let scale = scales.row(Sweep::SCALE_ROW, 1.0);
    let mut pinned = scales.row(Sweep::PINNED_ROW, NONE_PINNED);
    let earlier_cost = scales.row(Sweep::COST_ROW, 0.0);
    let mut codes = vec![[0.0; LANES]; span.len()];
    let mut errors = vec![[0.0; LANES]; span.len()];

    let mut multiplier = [1.0; LANES];
    if sweep.format.group_len().is_some() {
        let cheapest = panel.cheapest_multiplier(simd, scale, &mut codes, &mut errors);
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
    let cost = panel.round(simd, step, &mut codes, &mut errors);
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
    fn new(sweep: &Sweep, factor: &'a Cholesky, span: &Range<usize>, task: usize) -> Self {
        let weight_strip = Strip::new(&sweep.weights, task);
        let carry_strip = Strip::new(&sweep.carry, task);
        let mut weights = Vec::with_capacity(span.len());
        let mut targets = Vec::with_capacity(span.len());
        for (row, pivot) in span.clone().zip(&factor.pivots) {
            let weight = weight_strip.row(row, 0.0);
            let carry = carry_strip.row(row, 0.0);
            weights.push(weight);
            targets.push(lanes(|lane| weight[lane] + carry[lane] / pivot));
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
    ///
    /// The sums are explicit vectors, because from plain loops the compiler may make slow, ragged ones.
    #[inline(always)]
    fn round<S: Simd>(
        &self,
        simd: S,
        step: Lanes,
        codes: &mut [Lanes],
        errors: &mut [Lanes],
    ) -> Lanes {
        let size = self.pivots.len();
        let step = f32x16::load_array(simd, step);
        let inverse = f32x16::splat(simd, 1.0) / step;
        let mut cost = f32x16::splat(simd, 0.0);
        for row in (0..size).rev() {
            let mut target = f32x16::load_array(simd, self.targets[row]);
            let feedback = &self.feedback[row * size..][row + 1..size];
            let later = feedback.iter().zip(&errors[row + 1..size]);
            // The newest error comes last, so that the rest of the sum need not wait for it.
            for (&feedback, &error) in later.rev() {
                target += f32x16::load_array(simd, error) * feedback;
            }
            let steps = (target * inverse).to_array();
            let code = f32x16::load_array(simd, lanes(|lane| self.codes.nearest(steps[lane])));
            let rounded = code * step;
            let miss = (target - rounded) * self.pivots[row];
            cost += miss * miss;
            let weight = f32x16::load_array(simd, self.weights[row]);
            errors[row] = (weight - rounded).to_array();
            codes[row] = code.to_array();
        }
        cost.to_array()
    }

    /// Tries multipliers downwards, from just above the one that clips nothing. `codes` and `errors` are scratch.
    #[inline(always)]
    fn cheapest_multiplier<S: Simd>(
        &self,
        simd: S,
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
            cheapest.offer(multiplier, self.round(simd, step, codes, errors));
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
    if sweep.format.group_len().is_some() {
        let pinned = row_mut(scales, channels, Sweep::PINNED_ROW);
        scatter(pinned, rounded.iter().map(|task| &task.pinned));
        let multipliers = row_mut(sweep.multipliers.host_mut(), channels, block);
        scatter(
            multipliers,
            rounded.iter().map(|task| &task.stored_multiplier),
        );
    }
}
