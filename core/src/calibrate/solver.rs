//! GPTQ: rounds a matrix one input at a time, each making up for the errors before it.
//!
//! With `H = U'U`, the cost of an error `e` is `|U e|^2`. `U` is upper triangular, so going from the last
//! input to the first, each term of that sum can be made as small as the grid allows. This is GPTQ's
//! result from one Cholesky factor and no inverse, which is what lets it work in f32.

use std::ops::Range;

use crate::backend::{Backend, Combine, Matrix, Sweep, TILE, Update};
use crate::quant::{PackedWeight, WeightFormat};
use crate::{Result, ensure};

/// The damped Cholesky factor of a Hessian whose inputs are in sweep order.
pub struct Factor {
    /// The input at each place. The sweep starts from the end, where the most active ones are.
    order: Vec<u32>,
    /// The place of each input.
    places: Vec<u32>,
    block: usize,
    upper: Matrix,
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

fn tiles(size: usize, step: usize) -> impl DoubleEndedIterator<Item = Range<usize>> {
    (0..size).step_by(step).map(move |start| start..size.min(start + step))
}

impl Factor {
    /// `damping` is a share of the median of the diagonal. Runs of `block` inputs stay together.
    pub async fn new(backend: &dyn Backend, hessian: &Matrix, block: usize, damping: f32) -> Result<Self> {
        let size = hessian.rows;
        let mut activity = backend.read(&backend.copy(hessian.diagonal())).await?;
        ensure!(activity.iter().sum::<f32>().is_finite(), Input, "its inputs overflow or are not numbers");
        let order = activation_order(&activity, block);
        activity.sort_by(f32::total_cmp);
        // The floors keep a factor in reach of f32 when most inputs are dead, or a few dwarf the rest.
        let damping = (damping * activity[size / 2]).max(1e-5 * activity[size - 1]).max(1e-20);

        let mut upper = backend.gather_rows(backend.gather_rows(hessian.view(), &order).view().transposed(), &order);
        for span in tiles(size, TILE) {
            backend.factor_tile(&mut upper, span.clone(), damping);
            let rest = span.end..size;
            if !rest.is_empty() {
                let tile = backend.copy(upper.view().part(span.clone(), span.clone()));
                backend.solve_panel(upper.part_mut(span.clone(), rest.clone()), &tile);
                let panel = backend.copy(upper.view().part(span, rest.clone()));
                backend.gemm(
                    upper.part_mut(rest.clone(), rest),
                    Update::AddUpper(-1.0),
                    panel.view().transposed(),
                    panel.view(),
                );
            }
        }
        Ok(Self { places: inverse(&order), order, block, upper })
    }

    /// The factor that makes the sweep plain rounding.
    pub fn identity(backend: &dyn Backend, size: usize, block: usize) -> Self {
        let identity = (0..size * size).map(|index| f32::from(index % (size + 1) == 0)).collect();
        let order = Vec::from_iter(0..size as u32);
        Self { places: order.clone(), order, block, upper: backend.upload(identity, size) }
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
        let scales = backend.search_scales(&backend.gather_rows(weights.view(), &self.order), &self.upper, format);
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
            return PackedWeight::from_floats(inputs, &backend.read(&backend.copy(weights.view().transposed())).await?);
        }
        let weights = backend.gather_rows(weights.view(), &self.order);
        let carry = pull.map_or_else(|| backend.zeros(inputs, outputs), |pull| self.substitute(backend, &pull));
        let (scales, attempts) = match scaling {
            Scaling::Shared(scale) => (backend.upload(vec![scale; 3 * outputs], outputs), 1),
            Scaling::Searched { attempts } => (backend.search_scales(&weights, &self.upper, format), attempts),
        };
        let attempt = async |number: usize| {
            // Spread evenly, however many there are, from 5% under the searched scale to 4% over it.
            let share = if number == 0 { 1.0 } else { 0.95 + 0.09 * (0.25 + (number - 1) as f32 * 0.618).fract() };
            let mut shares = backend.upload([vec![share; outputs], vec![1.0; 2 * outputs]].concat(), outputs);
            backend.combine(&mut shares, Combine::Multiply, &scales);
            let multipliers = backend.zeros(format.block().map_or(1, |block| inputs / block), outputs);
            let (weights, carry) = (backend.copy(weights.view()), backend.copy(carry.view()));
            self.sweep(backend, Sweep { format, weights, carry, scales: shares, multipliers }).await
        };
        let (mut best, mut best_costs) = attempt(0).await?;
        for number in 1..attempts {
            let (other, costs) = attempt(number).await?;
            for (row, (best_cost, cost)) in
                best_costs.iter_mut().zip(costs).enumerate().filter(|(_, (best, cost))| cost < best)
            {
                *best_cost = cost;
                best.take_row(&other, row);
            }
        }
        Ok(best)
    }

    /// Rounds every input, and returns the result with each channel's cost.
    async fn sweep(&self, backend: &dyn Backend, mut sweep: Sweep) -> Result<(PackedWeight, Vec<f32>)> {
        let (format, inputs) = (sweep.format, sweep.weights.rows);
        // Errors are passed on to the rest of the matrix in batches, since a deeper product is a faster one.
        for batch in tiles(inputs, 4 * TILE).rev() {
            for panel in tiles(batch.len(), format.block().unwrap_or(TILE)).rev() {
                let span = batch.start + panel.start..batch.start + panel.end;
                backend.sweep_panel(&mut sweep, &self.upper, span.clone());
                self.pass_on(backend, &mut sweep, span.clone(), batch.start..span.start);
            }
            self.pass_on(backend, &mut sweep, batch.clone(), 0..batch.start);
        }
        self.pack(backend, &sweep).await
    }

    /// Tells the rows `to` what they must make up for in the rows `done`.
    fn pass_on(&self, backend: &dyn Backend, sweep: &mut Sweep, done: Range<usize>, to: Range<usize>) {
        let (coupling, errors) = (self.upper.view().part(to.clone(), done.clone()), sweep.weights.view().rows(done));
        backend.gemm(sweep.carry.part_mut(to, 0..sweep.weights.cols), Update::Add(1.0), coupling, errors);
    }

    /// `U'^-1 pull`, which is how a move of `H^-1 pull` appears among the terms of the cost.
    fn substitute(&self, backend: &dyn Backend, pull: &Matrix) -> Matrix {
        let (size, all) = (pull.rows, 0..pull.cols);
        let mut solved = backend.gather_rows(pull.view(), &self.order);
        for span in tiles(size, TILE) {
            let tile = backend.copy(self.upper.view().part(span.clone(), span.clone()));
            backend.solve_panel(solved.part_mut(span.clone(), all.clone()), &tile);
            let panel = backend.copy(solved.view().rows(span.clone()));
            let coupling = self.upper.view().part(span.clone(), span.end..size).transposed();
            backend.gemm(solved.part_mut(span.end..size, all.clone()), Update::Add(-1.0), coupling, panel.view());
        }
        solved
    }

    async fn pack(&self, backend: &dyn Backend, sweep: &Sweep) -> Result<(PackedWeight, Vec<f32>)> {
        let bytes = async |matrix: Matrix| Ok(bytemuck::cast_slice(&backend.read(&matrix).await?).to_vec());
        let codes = bytes(backend.pack(&sweep.carry, &self.places, sweep.format.bits())).await?;
        let multipliers = match sweep.format.block() {
            Some(block) => {
                let places: Vec<u32> = self.places.iter().step_by(block).map(|place| place / block as u32).collect();
                bytes(backend.pack(&sweep.multipliers, &places, 4)).await?
            }
            None => Vec::new(),
        };
        let (scales, outputs) = (backend.read(&sweep.scales).await?, sweep.weights.cols);
        let packed =
            PackedWeight::new(sweep.format, sweep.weights.rows, codes, multipliers, scales[..outputs].to_vec())?;
        Ok((packed, scales[2 * outputs..].to_vec()))
    }
}

/// Act-order that keeps blocks whole, so that a block's multiplier can be chosen when the sweep reaches it:
/// blocks by their most active input, and the inputs within each block.
fn activation_order(activity: &[f32], block: usize) -> Vec<u32> {
    let by_activity = |a: &u32, b: &u32| activity[*a as usize].total_cmp(&activity[*b as usize]);
    let mut blocks: Vec<Vec<u32>> =
        Vec::from_iter(0..activity.len() as u32).chunks(block).map(<[u32]>::to_vec).collect();
    blocks.iter_mut().for_each(|inputs| inputs.sort_by(by_activity));
    blocks.sort_by(|a, b| by_activity(&a[block - 1], &b[block - 1]));
    blocks.concat()
}

fn inverse(order: &[u32]) -> Vec<u32> {
    let mut places = vec![0; order.len()];
    (0..).zip(order).for_each(|(place, &input)| places[input as usize] = place);
    places
}
