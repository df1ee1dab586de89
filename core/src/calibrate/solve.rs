//! The third stage: rounds whole weights, a slice at a time. `gptq` has the algorithm.

use std::ops::Range;

use super::Context;
use super::gptq::{Cholesky, Scaling};
use super::shared_input::SharedInput;
use super::statistics::Statistics;
use crate::Result;
use crate::backend::{Backend, Matrix};
use crate::graph::WeightId;
use crate::interpreter::{Program, Resident};
use crate::quant::{PackedWeight, WeightFormat};

pub struct Solver<'a> {
    context: &'a Context<'a>,
    backend: &'a dyn Backend,
    /// Weights are taken from here, where they are balanced. Any that it lacks are read from the checkpoint.
    float: &'a Program,
}

impl<'a> Solver<'a> {
    pub fn new(context: &'a Context<'a>, float: &'a Program) -> Self {
        Self {
            context,
            backend: &**context.backend,
            float,
        }
    }

    /// Rounds a weight that has no Hessian to follow, such as a gain or a table, to its nearest codes.
    pub async fn round(&self, id: WeightId) -> Result<PackedWeight> {
        let inputs = self.context.plan.network[id].inputs;
        let factor = Cholesky::identity(self.backend, inputs);
        self.solve(id, &factor, None).await
    }

    pub async fn solve_layers(
        &self,
        shared: &SharedInput,
        statistics: &Statistics,
    ) -> Result<Vec<(WeightId, PackedWeight)>> {
        let weights = Vec::from_iter(shared.weights(&self.context.plan.network));
        let mut solved = Vec::new();
        // Weights whose groups have the same length can share a factor.
        for alike in weights.chunk_by(|&a, &b| self.group_len(a) == self.group_len(b)) {
            let factor = self.factor(alike[0], statistics)?;
            for &id in alike {
                solved.push((id, self.solve(id, &factor, Some(statistics)).await?));
            }
        }
        Ok(solved)
    }

    /// How many consecutive inputs must stay together in the sweep, because they share a scale.
    fn group_len(&self, id: WeightId) -> usize {
        self.context.plan.format(id).group_len().unwrap_or(1)
    }

    fn factor(&self, id: WeightId, statistics: &Statistics) -> Result<Cholesky> {
        let weight = &self.context.plan.network[id];
        let distinct_rows = self
            .context
            .dataset
            .distinct_rows
            .unwrap_or(statistics.rows)
            .min(statistics.rows);
        // The fewer distinct rows there are for each input, the noisier the Hessian is, and the more it is damped.
        let noise = (weight.inputs as f32 / distinct_rows as f32).sqrt();
        let damping = self.context.tuning.damping * noise;
        let factor = Cholesky::new(
            self.backend,
            &statistics.hessian,
            &statistics.diagonal,
            self.group_len(id),
            damping,
        );
        factor.map_err(|error| error.at(&weight.name))
    }

    async fn solve(
        &self,
        id: WeightId,
        factor: &Cholesky,
        statistics: Option<&Statistics>,
    ) -> Result<PackedWeight> {
        let weight = &self.context.plan.network[id];
        let format = self.context.plan.format(id);
        let scaling = self.scaling(id, factor).await?;
        let strength = self.context.method.drift_correction;
        let mut packed = Vec::new();
        for (index, rows) in weight.slices().enumerate() {
            let slice = self.slice(id, index, rows.clone()).await?;
            let drift_term = statistics
                .and_then(|statistics| statistics.drift_term(self.backend, &slice, rows, strength));
            let solved = factor
                .solve(self.backend, &slice, drift_term, format, scaling)
                .await;
            packed.push(solved.map_err(|error| error.at(&weight.name))?);
        }
        PackedWeight::concatenate(packed)
    }

    async fn scaling(&self, id: WeightId, factor: &Cholesky) -> Result<Scaling> {
        let format = self.context.plan.format(id);
        let WeightFormat::PerTensor(_) = format else {
            return Ok(Scaling::Searched {
                attempts: self.context.method.attempts_for(format),
            });
        };
        // One scale must serve the channel that needs the largest.
        let mut largest = 0.0_f32;
        for (index, rows) in self.context.plan.network[id].slices().enumerate() {
            let slice = self.slice(id, index, rows).await?;
            let scales = factor.channel_scales(self.backend, &slice, format).await?;
            largest = scales.into_iter().fold(largest, f32::max);
        }
        Ok(Scaling::Shared(largest))
    }

    async fn slice(&self, id: WeightId, index: usize, rows: Range<usize>) -> Result<Matrix> {
        match self.float.weight(id) {
            Some(Resident::Float(slices)) => Ok(self.backend.copy(slices[index].view())),
            _ => self.context.loader.slice(id, rows).await,
        }
    }
}
