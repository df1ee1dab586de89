//! GPTQ: rounds a matrix one input at a time, each making up for the errors before it.
//!
//! Rounding one output's weights leaves errors `e`. On the calibration data they cost `e'He`, where `H` is the Hessian
//! and `'` transposes. Cholesky's method writes `H` as `U'U`, with `U` upper triangular, so the cost is the sum of the
//! squares of `Ue`. Term `i` of that depends only on inputs `i` and later. So a *sweep* rounds the last input first, and
//! picks each code to make its own term smallest. This gives GPTQ's result with no inverse, which lets it work in f32.
//!
//! Weights are transposed here: a row is an input, and a column is an output. A file has them the other way round.

use std::ops::Range;

use super::panels::{PANEL, Panels, spans};
use crate::backend::{Accuracy, Backend, Combine, Matrix, Sweep, TILE, Update, View};
use crate::order::sort_by;
use crate::quant::{PackedWeight, WeightFormat};
use crate::{Result, ensure};

/// Errors are passed on to the rest of the matrix this many rows at a time, since a deeper product is a faster one.
const BATCH_ROWS: usize = 4 * TILE;
/// A group's multiplier is stored in this many bits.
const MULTIPLIER_BITS: usize = 4;

/// On a GPU, attempts share a sweep until it has this many elements, which is half of what WebGPU can bind by default.
const SHARED_SWEEP_ELEMENTS: usize = 1 << 24;

/// The damped Cholesky factor of a Hessian whose inputs are in the order of the sweep.
pub struct Cholesky {
    /// The input at each place. The sweep starts from the end, where the most active ones are.
    order: Vec<u32>,
    /// The place of each input.
    places: Vec<u32>,
    /// The factor's columns, [`PANEL`] at a time, down to the diagonal.
    panels: Vec<Matrix>,
    /// The diagonal, as one row.
    pivots: Matrix,
}

/// Where a matrix's channel scales come from.
#[derive(Clone, Copy)]
pub enum Scaling {
    /// How well a channel rounds is partly luck. So the sweep may be repeated with scales a little off
    /// the searched ones, and each channel keeps its best attempt.
    Searched { attempts: usize },
    /// All channels have this scale.
    Shared(f32),
}

/// What one sweep made, still on the backend. It has every channel once for each of its attempts.
struct Swept {
    /// This is [`Sweep::scales`], which ends with each channel's cost.
    scales: Matrix,
    codes: Matrix,
    multipliers: Option<Matrix>,
}

impl Cholesky {
    /// `activity` is the Hessian's diagonal, and `damping` is a share of its median. Groups of `group_len` inputs stay
    /// together.
    pub fn new(
        backend: &dyn Backend,
        hessian: &Panels,
        activity: &[f32],
        group_len: usize,
        damping: f32,
    ) -> Result<Self> {
        ensure!(
            activity.iter().sum::<f32>().is_finite(),
            Input,
            "its inputs overflow or are not numbers"
        );
        let damping = absolute_damping(activity, damping);
        let mut factor = Self::empty(backend, activation_order(activity, group_len));
        for span in spans(hessian.rows(), PANEL) {
            let mut panel = hessian.gather_symmetric(
                backend,
                &factor.order[..span.end],
                &factor.order[span.clone()],
            );
            factor.substitute(backend, &mut panel);
            let mut square = backend.copy(panel.view().rows(span.clone()));
            if span.start > 0 {
                let above = panel.view().rows(0..span.start);
                backend.gemm(
                    square.view_mut(),
                    Update::AddUpper(-1.0),
                    above.transposed(),
                    above,
                );
            }
            factor_square(backend, &mut square, damping);
            backend.copy_into(panel.part_mut(span.clone(), 0..span.len()), square.view());
            backend.copy_into(factor.pivots.part_mut(0..1, span), square.view().diagonal());
            factor.panels.push(panel);
        }
        Ok(factor)
    }

    /// The factor that makes the sweep plain rounding.
    pub fn identity(backend: &dyn Backend, size: usize) -> Self {
        let mut factor = Self::empty(backend, Vec::from_iter(0..size as u32));
        factor.pivots = backend.upload(vec![1.0; size], size);
        for span in spans(size, PANEL) {
            let mut values = vec![0.0; span.end * span.len()];
            for (col, row) in span.clone().enumerate() {
                values[row * span.len() + col] = 1.0;
            }
            factor.panels.push(backend.upload(values, span.len()));
        }
        factor
    }

    fn empty(backend: &dyn Backend, order: Vec<u32>) -> Self {
        let mut places = vec![0; order.len()];
        for (place, &input) in (0..).zip(&order) {
            places[input as usize] = place;
        }
        Self {
            places,
            pivots: backend.zeros(1, order.len()),
            order,
            panels: Vec::new(),
        }
    }

    /// Part of the factor, whose columns must lie in one panel.
    fn part(&self, rows: Range<usize>, cols: Range<usize>) -> View<'_> {
        let panel = &self.panels[cols.start / PANEL];
        let start = cols.start % PANEL;
        panel.view().part(rows, start..start + cols.len())
    }

    /// The scale that each output channel would take alone.
    pub async fn channel_scales(
        &self,
        backend: &dyn Backend,
        weights: &Matrix,
        format: WeightFormat,
    ) -> Result<Vec<f32>> {
        let ordered = backend.gather_rows(weights.view(), &self.order);
        let scales = backend
            .read(&backend.search_scales(&ordered, &self.pivots, format))
            .await?;
        Ok(row(&scales, Sweep::SCALE_ROW).into())
    }

    /// Quantizes `weights`, which has a column for each output. To correct drift, it aims at `weights + H^-1 drift_term`.
    pub async fn solve(
        &self,
        backend: &dyn Backend,
        weights: &Matrix,
        drift_term: Option<Matrix>,
        format: WeightFormat,
        scaling: Scaling,
    ) -> Result<PackedWeight> {
        let inputs = weights.rows;
        let outputs = weights.cols;
        if format == WeightFormat::Half {
            let by_output = backend.copy(weights.view().transposed());
            return PackedWeight::from_floats(inputs, &backend.read(&by_output).await?);
        }
        let weights = backend.gather_rows(weights.view(), &self.order);
        let carry = match drift_term {
            Some(drift_term) => {
                // That aim is the same as starting the sweep with `U'^-1 drift_term` of error to make up for.
                let mut carry = backend.gather_rows(drift_term.view(), &self.order);
                self.substitute(backend, &mut carry);
                carry
            }
            None => backend.zeros(inputs, outputs),
        };
        let (scales, attempts) = match scaling {
            Scaling::Shared(scale) => (
                backend.upload(vec![scale; Sweep::SCALES_ROWS * outputs], outputs),
                1,
            ),
            Scaling::Searched { attempts } => (
                backend.search_scales(&weights, &self.pivots, format),
                attempts,
            ),
        };
        let sweeps = spans(attempts, attempts_a_sweep(backend, &weights));
        let swept = backend.side_by_side(sweeps, |numbers| {
            let groups = format.group_len().map_or(1, |len| inputs / len);
            let sweep = Sweep {
                format,
                weights: repeated(backend, &weights, numbers.len()),
                carry: repeated(backend, &carry, numbers.len()),
                multipliers: backend.zeros(groups, numbers.len() * outputs),
                scales: scales_for_attempts(backend, &scales, numbers),
            };
            self.sweep(backend, sweep)
        });
        best_of(backend, &swept, format, inputs, outputs).await
    }

    /// Rounds every input, from the last to the first.
    fn sweep(&self, backend: &dyn Backend, mut sweep: Sweep) -> Swept {
        let format = sweep.format;
        let step = format.group_len().unwrap_or(TILE);
        for batch in spans(sweep.weights.rows, BATCH_ROWS).rev() {
            for rows in spans(batch.len(), step).rev() {
                let rows = batch.start + rows.start..batch.start + rows.end;
                backend.sweep_panel(
                    &mut sweep,
                    self.part(rows.clone(), rows.clone()),
                    rows.clone(),
                );
                self.pass_on(backend, &mut sweep, rows.clone(), batch.start..rows.start);
            }
            self.pass_on(backend, &mut sweep, batch.clone(), 0..batch.start);
        }
        let multipliers = format.group_len().map(|len| {
            let group_places = self
                .places
                .iter()
                .step_by(len)
                .map(|place| place / len as u32);
            backend.pack(
                &sweep.multipliers,
                &Vec::from_iter(group_places),
                MULTIPLIER_BITS,
            )
        });
        Swept {
            codes: backend.pack(&sweep.carry, &self.places, format.bits()),
            scales: sweep.scales,
            multipliers,
        }
    }

    /// Tells the rows `to` what they must make up for in the rows `done`.
    fn pass_on(
        &self,
        backend: &dyn Backend,
        sweep: &mut Sweep,
        done: Range<usize>,
        to: Range<usize>,
    ) {
        let coupling = self.part(to.clone(), done.clone());
        let errors = sweep.weights.view().rows(done);
        let target = sweep.carry.part_mut(to, 0..sweep.weights.cols);
        backend.gemm_to(Accuracy::Rough, target, Update::Add(1.0), coupling, errors);
    }

    /// Multiplies by `U'^-1` in place, as far down as the factor has been made.
    fn substitute(&self, backend: &dyn Backend, values: &mut Matrix) {
        let all = 0..values.cols;
        for panel in &self.panels {
            let span = panel.rows - panel.cols..panel.rows;
            let mut band = backend.copy(values.view().rows(span.clone()));
            if span.start > 0 {
                let coupling = panel.view().rows(0..span.start).transposed();
                let solved = values.view().rows(0..span.start);
                backend.gemm(band.view_mut(), Update::Add(-1.0), coupling, solved);
            }
            let square = panel.view().rows(span.clone());
            for tile in spans(span.len(), TILE) {
                let rest = tile.end..span.len();
                let pivots = backend.copy(square.part(tile.clone(), tile.clone()));
                backend.solve_panel(band.part_mut(tile.clone(), all.clone()), &pivots);
                let solved = backend.copy(band.view().rows(tile.clone()));
                let coupling = square.part(tile, rest.clone()).transposed();
                backend.gemm(
                    band.part_mut(rest, all.clone()),
                    Update::Add(-1.0),
                    coupling,
                    solved.view(),
                );
            }
            backend.copy_into(values.part_mut(span, all.clone()), band.view());
        }
    }
}

/// A sweep's kernels are too small to fill a GPU, so there several attempts go through one sweep, as more channels.
/// A CPU does better with a sweep for each thread.
fn attempts_a_sweep(backend: &dyn Backend, weights: &Matrix) -> usize {
    if backend.info().backend == "gpu" {
        (SHARED_SWEEP_ELEMENTS / weights.elements()).max(1)
    } else {
        1
    }
}

/// Copies of a matrix, one beside another.
fn repeated(backend: &dyn Backend, matrix: &Matrix, copies: usize) -> Matrix {
    if copies == 1 {
        return backend.copy(matrix.view());
    }
    let mut wide = backend.zeros(matrix.rows, copies * matrix.cols);
    for cols in spans(wide.cols, matrix.cols) {
        backend.copy_into(wide.part_mut(0..matrix.rows, cols), matrix.view());
    }
    wide
}

fn scales_for_attempts(backend: &dyn Backend, searched: &Matrix, numbers: Range<usize>) -> Matrix {
    let mut scales = repeated(backend, searched, numbers.len());
    let mut factors = vec![1.0; scales.elements()];
    let shares = factors[Sweep::SCALE_ROW * scales.cols..].chunks_mut(searched.cols);
    for (shares, number) in shares.zip(numbers) {
        shares.fill(share_for_attempt(number));
    }
    let factors = backend.upload(factors, scales.cols);
    backend.combine(&mut scales, Combine::Multiply, &factors);
    scales
}

/// The first attempt has the searched scales, and the others lie from 5% under them to 4% over.
fn share_for_attempt(number: usize) -> f32 {
    const LOWEST_SHARE: f32 = 0.95;
    const SHARE_RANGE: f32 = 0.09;
    const FIRST_PLACE: f32 = 0.25;
    /// Steps of the golden ratio cover a range evenly, however many there are.
    const GOLDEN_STEP: f32 = 0.618;

    match number.checked_sub(1) {
        None => 1.0,
        Some(steps) => {
            LOWEST_SHARE + SHARE_RANGE * (FIRST_PLACE + steps as f32 * GOLDEN_STEP).fract()
        }
    }
}

/// Gives each channel the attempt that cost it least.
async fn best_of(
    backend: &dyn Backend,
    swept: &[Swept],
    format: WeightFormat,
    inputs: usize,
    outputs: usize,
) -> Result<PackedWeight> {
    let mut matrices = Vec::new();
    for sweep in swept {
        matrices.extend([&sweep.scales, &sweep.codes]);
        matrices.extend(&sweep.multipliers);
    }
    let read = backend.read_each(&matrices).await?;
    let mut results = Vec::new();
    for parts in read.chunks(matrices.len() / swept.len()) {
        let scales = row(&parts[0], Sweep::SCALE_ROW);
        let costs = row(&parts[0], Sweep::COST_ROW);
        for channels in spans(scales.len(), outputs) {
            let bytes = |words: &Vec<f32>| {
                let row_len = words.len() / scales.len();
                let own = &words[channels.start * row_len..channels.end * row_len];
                bytemuck::cast_slice(own).to_vec()
            };
            let codes = bytes(&parts[1]);
            let multipliers = parts.get(2).map(bytes).unwrap_or_default();
            let scales = scales[channels.clone()].to_vec();
            let packed = PackedWeight::new(format, inputs, codes, multipliers, scales)?;
            results.push((packed, costs[channels].to_vec()));
        }
    }
    let (mut best, mut least_costs) = results.remove(0);
    for (other, costs) in results {
        for (channel, (least_cost, cost)) in least_costs.iter_mut().zip(costs).enumerate() {
            if cost < *least_cost {
                *least_cost = cost;
                best.take_row(&other, channel);
            }
        }
    }
    Ok(best)
}

/// One row of [`Sweep::scales`], once that has been read.
fn row(scales: &[f32], index: usize) -> &[f32] {
    let len = scales.len() / Sweep::SCALES_ROWS;
    &scales[index * len..][..len]
}

/// What to add to the Hessian's diagonal. The floors keep a factor in reach of f32 when a few inputs dwarf the rest,
/// or when all are dead.
fn absolute_damping(activity: &[f32], share_of_median: f32) -> f32 {
    const LEAST_SHARE_OF_LARGEST: f32 = 1e-5;
    const LEAST: f32 = 1e-20;
    let mut sorted = activity.to_vec();
    sorted.sort_by(f32::total_cmp);
    let median = sorted[sorted.len() / 2];
    let largest = sorted[sorted.len() - 1];
    (share_of_median * median)
        .max(LEAST_SHARE_OF_LARGEST * largest)
        .max(LEAST)
}

/// Replaces a matrix's upper triangle with the Cholesky factor of the matrix plus `damping` on its diagonal.
fn factor_square(backend: &dyn Backend, square: &mut Matrix, damping: f32) {
    for span in spans(square.rows, TILE) {
        backend.factor_tile(square, span.clone(), damping);
        let rest = span.end..square.rows;
        if !rest.is_empty() {
            let tile = backend.copy(square.view().part(span.clone(), span.clone()));
            backend.solve_panel(square.part_mut(span.clone(), rest.clone()), &tile);
            let panel = backend.copy(square.view().part(span, rest.clone()));
            let target = square.part_mut(rest.clone(), rest);
            backend.gemm(
                target,
                Update::AddUpper(-1.0),
                panel.view().transposed(),
                panel.view(),
            );
        }
    }
}

/// Sorts inputs by their activity, but keeps each group whole, so that its multiplier can be chosen when the sweep
/// reaches it. Groups are sorted by their most active input.
fn activation_order(activity: &[f32], group_len: usize) -> Vec<u32> {
    let by_activity = |a: &u32, b: &u32| activity[*a as usize].total_cmp(&activity[*b as usize]);
    let mut inputs = Vec::from_iter(0..activity.len() as u32);
    let mut groups = Vec::from_iter(inputs.chunks_mut(group_len));
    for group in &mut groups {
        group.sort_by(by_activity);
    }
    sort_by(&mut groups, |a, b| {
        by_activity(&a[group_len - 1], &b[group_len - 1])
    });
    groups.concat()
}
