//! GPTQ: rounds a matrix one input at a time, each making up for the errors before it.
//!
//! With `H = U'U`, the cost of an error `e` is `|U e|^2`. `U` is upper triangular, so going from the last
//! input to the first, each term of that sum can be made as small as the grid allows. This is GPTQ's
//! result from one Cholesky factor and no inverse, which is what lets it work in f32.

use std::ops::Range;

use super::panels::{PANEL, Panels, spans};
use crate::backend::{Accuracy, Backend, Combine, Matrix, Sweep, TILE, Update, View};
use crate::quant::{PackedWeight, WeightFormat};
use crate::{Result, ensure};

/// The damped Cholesky factor of a Hessian whose inputs are in sweep order.
pub struct Factor {
    /// The input at each place. The sweep starts from the end, where the most active ones are.
    order: Vec<u32>,
    /// The place of each input.
    places: Vec<u32>,
    block: usize,
    /// Its columns, [`PANEL`] at a time, down to the diagonal.
    panels: Vec<Matrix>,
    /// The diagonal, as one row.
    pivots: Matrix,
}

/// Where a matrix's channel scales come from.
#[derive(Clone, Copy)]
pub enum Scaling {
    /// How well a channel rounds is partly luck. So the sweep may be repeated with scales a little off
    /// the searched ones, and each channel keeps its best attempt.
    Searched {
        attempts: usize,
    },
    Shared(f32),
}

impl Factor {
    /// `damping` is a share of the median of the diagonal. Runs of `block` inputs stay together.
    pub async fn new(
        backend: &dyn Backend,
        hessian: &Panels,
        block: usize,
        damping: f32,
    ) -> Result<Self> {
        Self::with_diagonal(
            backend,
            hessian,
            backend.read(&hessian.diagonal(backend)).await?,
            block,
            damping,
        )
    }

    /// The same, for a Hessian whose diagonal has been read back already.
    pub fn with_diagonal(
        backend: &dyn Backend,
        hessian: &Panels,
        mut activity: Vec<f32>,
        block: usize,
        damping: f32,
    ) -> Result<Self> {
        let size = hessian.rows();
        ensure!(
            activity.iter().sum::<f32>().is_finite(),
            Input,
            "its inputs overflow or are not numbers"
        );
        let order = activation_order(&activity, block);
        activity.sort_by(f32::total_cmp);
        // The floors keep a factor in reach of f32 when most inputs are dead, or a few dwarf the rest.
        let damping = (damping * activity[size / 2])
            .max(1e-5 * activity[size - 1])
            .max(1e-20);

        let mut factor = Self::empty(backend, order, block);
        for span in spans(size, PANEL) {
            let (rows, cols) = (&factor.order[..span.end], &factor.order[span.clone()]);
            let mut panel = hessian.gather_symmetric(backend, rows, cols);
            factor.substitute(backend, &mut panel);
            let (above, mut square) = (
                panel.view().rows(0..span.start),
                backend.copy(panel.view().rows(span.clone())),
            );
            if span.start > 0 {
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
    pub fn identity(backend: &dyn Backend, size: usize, block: usize) -> Self {
        let panel = |span: Range<usize>| {
            let row = |row| span.clone().map(move |col| f32::from(row == col));
            backend.upload((0..span.end).flat_map(row).collect(), span.len())
        };
        let (panels, pivots) = (
            spans(size, PANEL).map(panel).collect(),
            backend.upload(vec![1.0; size], size),
        );
        Self {
            panels,
            pivots,
            ..Self::empty(backend, Vec::from_iter(0..size as u32), block)
        }
    }

    fn empty(backend: &dyn Backend, order: Vec<u32>, block: usize) -> Self {
        Self {
            places: inverse(&order),
            pivots: backend.zeros(1, order.len()),
            order,
            block,
            panels: Vec::new(),
        }
    }

    /// Part of the factor, whose columns must lie in one panel.
    fn part(&self, rows: Range<usize>, cols: Range<usize>) -> View<'_> {
        let start = cols.start % PANEL;
        self.panels[cols.start / PANEL]
            .view()
            .part(rows, start..start + cols.len())
    }

    pub fn block(&self) -> usize {
        self.block
    }

    /// The scale that each output channel would take alone.
    pub async fn channel_scales(
        &self,
        backend: &dyn Backend,
        weights: &Matrix,
        format: WeightFormat,
    ) -> Result<Vec<f32>> {
        let scales = backend.search_scales(
            &backend.gather_rows(weights.view(), &self.order),
            &self.pivots,
            format,
        );
        Ok(backend.read(&scales).await?[..weights.cols].to_vec())
    }

    /// Quantizes `weights`, which has a column for each output, aiming at `weights + H^-1 pull`.
    pub async fn solve(
        &self,
        backend: &dyn Backend,
        weights: &Matrix,
        pull: Option<Matrix>,
        format: WeightFormat,
        scaling: Scaling,
    ) -> Result<PackedWeight> {
        let (inputs, outputs) = (weights.rows, weights.cols);
        if format == WeightFormat::Half {
            return PackedWeight::from_floats(
                inputs,
                &backend
                    .read(&backend.copy(weights.view().transposed()))
                    .await?,
            );
        }
        let weights = backend.gather_rows(weights.view(), &self.order);
        // `U'^-1 pull` is how a move of `H^-1 pull` appears among the terms of the cost.
        let carry = pull.map_or_else(
            || backend.zeros(inputs, outputs),
            |pull| {
                let mut carry = backend.gather_rows(pull.view(), &self.order);
                self.substitute(backend, &mut carry);
                carry
            },
        );
        let (scales, attempts) = match scaling {
            Scaling::Shared(scale) => (backend.upload(vec![scale; 3 * outputs], outputs), 1),
            Scaling::Searched { attempts } => (
                backend.search_scales(&weights, &self.pivots, format),
                attempts,
            ),
        };
        let attempt = |number: usize| {
            // Spread evenly, however many there are, from 5% under the searched scale to 4% over it.
            let share = if number == 0 {
                1.0
            } else {
                0.95 + 0.09 * (0.25 + (number - 1) as f32 * 0.618).fract()
            };
            let mut shares = backend.upload(
                [vec![share; outputs], vec![1.0; 2 * outputs]].concat(),
                outputs,
            );
            backend.combine(&mut shares, Combine::Multiply, &scales);
            let multipliers =
                backend.zeros(format.block().map_or(1, |block| inputs / block), outputs);
            let (weights, carry) = (backend.copy(weights.view()), backend.copy(carry.view()));
            self.sweep(
                backend,
                Sweep {
                    format,
                    weights,
                    carry,
                    scales: shares,
                    multipliers,
                },
            )
        };
        let (parts, mut results) = (Vec::from_iter((0..attempts).flat_map(attempt)), Vec::new());
        for parts in backend
            .read_each(&Vec::from_iter(&parts))
            .await?
            .chunks(parts.len() / attempts)
        {
            let [codes, multipliers] = [1, 2].map(|part| {
                parts
                    .get(part)
                    .map_or(Vec::new(), |words| bytemuck::cast_slice(words).to_vec())
            });
            let packed = PackedWeight::new(
                format,
                inputs,
                codes,
                multipliers,
                parts[0][..outputs].to_vec(),
            )?;
            results.push((packed, parts[0][2 * outputs..].to_vec()));
        }
        let (mut best, mut best_costs) = results.remove(0);
        for (other, costs) in results {
            for (row, (best_cost, cost)) in best_costs
                .iter_mut()
                .zip(costs)
                .enumerate()
                .filter(|(_, (best, cost))| cost < best)
            {
                *best_cost = cost;
                best.take_row(&other, row);
            }
        }
        Ok(best)
    }

    /// Rounds every input. Returns the scales with each channel's cost, the packed codes, and any multipliers.
    fn sweep(&self, backend: &dyn Backend, mut sweep: Sweep) -> Vec<Matrix> {
        let (format, inputs) = (sweep.format, sweep.weights.rows);
        // Errors are passed on to the rest of the matrix in batches, since a deeper product is a faster one.
        for batch in spans(inputs, 4 * TILE).rev() {
            for panel in spans(batch.len(), format.block().unwrap_or(TILE)).rev() {
                let span = batch.start + panel.start..batch.start + panel.end;
                backend.sweep_panel(
                    &mut sweep,
                    self.part(span.clone(), span.clone()),
                    span.clone(),
                );
                self.pass_on(backend, &mut sweep, span.clone(), batch.start..span.start);
            }
            self.pass_on(backend, &mut sweep, batch.clone(), 0..batch.start);
        }
        let multipliers = format.block().map(|block| {
            let places: Vec<u32> = self
                .places
                .iter()
                .step_by(block)
                .map(|place| place / block as u32)
                .collect();
            backend.pack(&sweep.multipliers, &places, 4)
        });
        [
            sweep.scales,
            backend.pack(&sweep.carry, &self.places, format.bits()),
        ]
        .into_iter()
        .chain(multipliers)
        .collect()
    }

    /// Tells the rows `to` what they must make up for in the rows `done`.
    fn pass_on(
        &self,
        backend: &dyn Backend,
        sweep: &mut Sweep,
        done: Range<usize>,
        to: Range<usize>,
    ) {
        let (coupling, errors) = (
            self.part(to.clone(), done.clone()),
            sweep.weights.view().rows(done),
        );
        backend.gemm_to(
            Accuracy::Rough,
            sweep.carry.part_mut(to, 0..sweep.weights.cols),
            Update::Add(1.0),
            coupling,
            errors,
        );
    }

    /// Multiplies by `U'^-1` in place, as far down as the factor has been made.
    fn substitute(&self, backend: &dyn Backend, values: &mut Matrix) {
        for panel in &self.panels {
            let (span, all) = (panel.rows - panel.cols..panel.rows, 0..values.cols);
            let mut band = backend.copy(values.view().rows(span.clone()));
            if span.start > 0 {
                let [coupling, solved] =
                    [panel, &*values].map(|matrix| matrix.view().rows(0..span.start));
                backend.gemm(
                    band.view_mut(),
                    Update::Add(-1.0),
                    coupling.transposed(),
                    solved,
                );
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
            backend.copy_into(values.part_mut(span, all), band.view());
        }
    }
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

/// Act-order that keeps blocks whole, so that a block's multiplier can be chosen when the sweep reaches it:
/// blocks by their most active input, and the inputs within each block.
fn activation_order(activity: &[f32], block: usize) -> Vec<u32> {
    let by_activity = |a: &u32, b: &u32| activity[*a as usize].total_cmp(&activity[*b as usize]);
    let mut blocks: Vec<Vec<u32>> = Vec::from_iter(0..activity.len() as u32)
        .chunks(block)
        .map(<[u32]>::to_vec)
        .collect();
    blocks
        .iter_mut()
        .for_each(|inputs| inputs.sort_by(by_activity));
    blocks.sort_by(|a, b| by_activity(&a[block - 1], &b[block - 1]));
    blocks.concat()
}

fn inverse(order: &[u32]) -> Vec<u32> {
    let mut places = vec![0; order.len()];
    (0..)
        .zip(order)
        .for_each(|(place, &input)| places[input as usize] = place);
    places
}
