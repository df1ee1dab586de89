//! Makes a network's float weights from a checkpoint. It folds gains in, applies balancing's scales, and rotates.

use std::collections::BTreeMap;
use std::ops::Range;
use std::rc::Rc;
use std::sync::Arc;

use async_trait::async_trait;

use super::codebooks::Codebook;
use super::resident::codebooks_in_use;
use super::{Program, Resident, WeightSource};
use crate::Result;
use crate::backend::cpu::TASK;
use crate::backend::{Backend, Matrix, Update};
use crate::checkpoint::Checkpoint;
use crate::graph::{
    Balance, Basis, CodebookTensors, Form, Network, Node, Weight, WeightId, sylvester_size,
};
use crate::parallel::*;
use crate::simd::vectorized;

#[derive(Clone)]
pub struct Loader {
    backend: Arc<dyn Backend>,
    checkpoint: Rc<Checkpoint>,
    network: Arc<Network>,
    /// The matrix of every basis that a weight is in.
    bases: Rc<BTreeMap<Basis, Matrix>>,
    scales: BalanceFactors,
}

/// Factors for the rows and the columns of some weights, which together leave the model as it was.
#[derive(Clone, Default)]
pub struct BalanceFactors {
    rows: BTreeMap<WeightId, Vec<f32>>,
    columns: BTreeMap<WeightId, Vec<f32>>,
}

impl BalanceFactors {
    /// Multiplies the columns of a balance's readers by `factors`, and has its makers divide by them.
    pub fn add(&mut self, network: &Network, balance: &Balance, factors: &[f32]) {
        self.divide(network, &balance.makers, factors);
        for &reader in &balance.readers {
            self.columns.insert(reader, factors.into());
        }
    }

    /// Has `makers` divide each channel of their output by its factor.
    pub fn divide(&mut self, network: &Network, makers: &[WeightId], factors: &[f32]) {
        for &maker in makers {
            // A gain or a bias is one row, so its channels are its columns.
            let is_vector = network[maker].source.is_none();
            let side = if is_vector {
                &mut self.columns
            } else {
                &mut self.rows
            };
            side.insert(maker, factors.iter().map(|factor| factor.recip()).collect());
        }
    }
}

impl Loader {
    /// `seed` chooses each random rotation for which the checkpoint brings no learned one.
    pub fn new(
        backend: Arc<dyn Backend>,
        checkpoint: &Checkpoint,
        network: Arc<Network>,
        seed: u64,
    ) -> Self {
        let mut bases = BTreeMap::new();
        let wanted = network
            .weights()
            .iter()
            .flat_map(|weight| [weight.input_basis, weight.output_basis]);
        for basis in wanted.flatten() {
            bases.entry(basis).or_insert_with(|| {
                let learned = checkpoint
                    .rotations
                    .as_ref()
                    .and_then(|learned| learned.matrices.get(&basis));
                let values = learned.cloned().unwrap_or_else(|| basis.matrix(seed));
                backend.upload(values, basis.size())
            });
        }
        Self {
            backend,
            checkpoint: Rc::new(checkpoint.clone()),
            network,
            bases: Rc::new(bases),
            scales: BalanceFactors::default(),
        }
    }

    pub fn with_scales(&self, scales: BalanceFactors) -> Self {
        Self {
            scales,
            ..self.clone()
        }
    }

    /// One of a weight's [`Weight::slices`], transposed: each of the weight's `rows` becomes a column.
    pub async fn slice(&self, id: WeightId, rows: Range<usize>) -> Result<Matrix> {
        let weight = &self.network[id];
        match weight.output_basis {
            Some(basis) if !rows.len().is_multiple_of(basis.size()) => {
                self.slice_of_all_rows(id, rows, basis).await
            }
            basis => {
                let by_output = self.with_inputs_rotated(id, rows).await?;
                Ok(self.rotate(self.backend.copy(by_output.view().transposed()), basis))
            }
        }
    }

    /// A slice of a weight whose output basis is larger than a slice, and so mixes every row into it.
    async fn slice_of_all_rows(
        &self,
        id: WeightId,
        rows: Range<usize>,
        basis: Basis,
    ) -> Result<Matrix> {
        let weight = &self.network[id];
        let mut slice = self.backend.zeros(weight.inputs, rows.len());
        for part in weight.slices() {
            let values = self.with_inputs_rotated(id, part.clone()).await?;
            let mixing = self.bases[&basis].view().part(part, rows.clone());
            self.backend.gemm(
                slice.view_mut(),
                Update::Add(1.0),
                values.view().transposed(),
                mixing,
            );
        }
        Ok(slice)
    }

    async fn with_inputs_rotated(&self, id: WeightId, rows: Range<usize>) -> Result<Matrix> {
        let weight = &self.network[id];
        let values = self
            .backend
            .upload(self.unrotated(id, rows).await?, weight.inputs);
        Ok(self.rotate(values, weight.input_basis))
    }

    /// Rows of a weight in the checkpoint's bases, with its gains and scales folded in.
    pub async fn unrotated(&self, id: WeightId, rows: Range<usize>) -> Result<Vec<f32>> {
        let weight = &self.network[id];
        let mut values = self.source_rows(weight, rows.clone()).await?;

        let mut column_factors = self.gain(&weight.gain, 0..weight.inputs).await?;
        if let Some(part) = weight.gain_part {
            column_factors = part.of(&column_factors);
        }
        if let Some(scales) = self.scales.columns.get(&id) {
            multiply(&mut column_factors, scales);
        }
        let mut row_factors = self.gain(&weight.output_gain, rows.clone()).await?;
        for factor in &mut row_factors {
            *factor *= weight.factor;
        }
        if let Some(scales) = self.scales.rows.get(&id) {
            multiply(&mut row_factors, &scales[rows]);
        }

        let each_row = values.par_chunks_mut(weight.inputs).zip(row_factors);
        each_row
            .with_min_len(TASK.div_ceil(weight.inputs))
            .for_each(|(row, row_factor)| {
                vectorized!(
                    for (value, column_factor) in row.iter_mut().zip(&column_factors) {
                        *value *= column_factor * row_factor;
                    }
                );
            });
        Ok(values)
    }

    /// Part of a vector of the checkpoint, or ones if there is no such vector.
    async fn gain(&self, tensor: &Option<String>, part: Range<usize>) -> Result<Vec<f32>> {
        match tensor {
            Some(tensor) => self.checkpoint.read_rows(tensor, part).await,
            None => Ok(vec![1.0; part.len()]),
        }
    }

    async fn source_rows(&self, weight: &Weight, rows: Range<usize>) -> Result<Vec<f32>> {
        let Some(tensor) = &weight.source else {
            return Ok(tabulate(weight, rows, |row, col| {
                f32::from(row == col || weight.outputs == 1)
            }));
        };
        let stored_rows = match &weight.form {
            Form::Matrix => return self.checkpoint.read_rows(tensor, rows).await,
            Form::Codebooks(paths) => {
                let path = &paths[rows.start / rows.len()];
                return self.codebook_entries(path, rows.len()).await;
            }
            Form::Convolution { .. } => rows.clone(),
            // Its tensor has a row for each input channel, so every output needs all of it.
            Form::Transposed { .. } => 0..weight.source_shape()[0],
        };
        let first = stored_rows.start * weight.inputs;
        let stored = self.checkpoint.read_rows(tensor, stored_rows).await?;
        let element = |row, col| {
            weight
                .source_index(row, col)
                .map_or(0.0, |index| stored[index - first])
        };
        Ok(tabulate(weight, rows, element))
    }

    async fn codebook_entries(&self, path: &str, count: usize) -> Result<Vec<f32>> {
        /// This is the original's floor under a cluster's size.
        const LEAST_SIZE: f32 = 1e-5;
        let tensors = CodebookTensors::at(path);
        let mut entries = self.checkpoint.read_rows(&tensors.sums, 0..count).await?;
        let sizes = self.checkpoint.read_rows(&tensors.sizes, 0..count).await?;
        let width = entries.len() / count;
        for (entry, size) in entries.chunks_mut(width).zip(sizes) {
            for sum in entry {
                *sum /= size.max(LEAST_SIZE);
            }
        }
        Ok(entries)
    }

    /// Moves each row into `basis`, which must be that of some weight.
    pub fn rotate(&self, matrix: Matrix, basis: Option<Basis>) -> Matrix {
        let Some(basis) = basis else { return matrix };
        let square = &self.bases[&basis];
        match basis {
            Basis::Hadamard { size } => self.backend.hadamard(matrix, square, sylvester_size(size)),
            Basis::Random { .. } => self.backend.mix_runs(&matrix, square.view()),
        }
    }
}

#[async_trait(?Send)]
impl WeightSource for Loader {
    async fn resident(&self, program: &Program, node: &Node) -> Result<Resident> {
        let id = node.reads().expect("the node has a weight");
        let weight = &self.network[id];
        if let Form::Codebooks(_) = weight.form {
            let mut codebooks = Vec::new();
            for rows in codebooks_in_use(program, weight) {
                let entries = self.unrotated(id, rows).await?;
                codebooks.push(Codebook::new(&*self.backend, entries, weight.inputs));
            }
            return Ok(Resident::Codebooks(codebooks));
        }
        let mut slices = Vec::new();
        for rows in weight.slices() {
            slices.push(self.slice(id, rows).await?);
        }
        Ok(Resident::Float(slices))
    }

    async fn embed(&self, _program: &Program, table: WeightId, tokens: &[u32]) -> Result<Matrix> {
        let table = &self.network[table];
        let tensor = table
            .source
            .as_ref()
            .expect("a table comes from the checkpoint");
        let mut rows = self.checkpoint.gather_rows(tensor, tokens).await?;
        for value in &mut rows {
            *value *= table.factor;
        }
        Ok(self.rotate(self.backend.upload(rows, table.inputs), table.input_basis))
    }
}

fn multiply(values: &mut [f32], factors: &[f32]) {
    for (value, factor) in values.iter_mut().zip(factors) {
        *value *= factor;
    }
}

/// Some rows of a weight, from a function of the row and the column.
fn tabulate(
    weight: &Weight,
    rows: Range<usize>,
    element: impl Fn(usize, usize) -> f32,
) -> Vec<f32> {
    let mut values = Vec::with_capacity(rows.len() * weight.inputs);
    for row in rows {
        values.extend((0..weight.inputs).map(|col| element(row, col)));
    }
    values
}
