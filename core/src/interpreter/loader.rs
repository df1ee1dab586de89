//! Makes a graph's float weights from a checkpoint: folds gains in, balances and rotates.

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::ops::Range;
use std::rc::Rc;

use rayon::prelude::*;

use super::Resident;
use super::codebooks::Codebook;
use super::rotation::{basis_matrix, sylvester_size};
use crate::Result;
use crate::backend::cpu::TASK;
use crate::backend::{Backend, Matrix, Update};
use crate::checkpoint::Checkpoint;
use crate::graph::{Balance, Basis, Form, Graph, Weight, codebook_tensors};
use crate::simd::vectorized;

pub struct Loader<'a> {
    backend: &'a dyn Backend,
    checkpoint: &'a Checkpoint,
    seed: u64,
    bases: RefCell<BTreeMap<Basis, Rc<Matrix>>>,
    /// Factors for the rows and for the columns of weights, by name.
    row_scales: RefCell<BTreeMap<String, Vec<f32>>>,
    column_scales: RefCell<BTreeMap<String, Vec<f32>>>,
}

impl<'a> Loader<'a> {
    pub fn new(backend: &'a dyn Backend, checkpoint: &'a Checkpoint, seed: u64) -> Self {
        let [row_scales, column_scales] = Default::default();
        Self {
            backend,
            checkpoint,
            seed,
            bases: RefCell::default(),
            row_scales,
            column_scales,
        }
    }

    /// Has later loads multiply the columns of a balance's readers by `scales`, and its makers divide by them.
    pub fn rescale(&self, graph: &Graph, balance: &Balance, scales: &[f32]) {
        for maker in balance.makers.iter().map(|&id| &graph.weights[id]) {
            let side = if maker.source.is_none() {
                &self.column_scales
            } else {
                &self.row_scales
            };
            side.borrow_mut().insert(
                maker.name.clone(),
                scales.iter().map(|scale| scale.recip()).collect(),
            );
        }
        let readers = balance
            .readers
            .iter()
            .map(|&id| (graph.weights[id].name.clone(), scales.to_vec()));
        self.column_scales.borrow_mut().extend(readers);
    }

    pub fn forget_scales(&self) {
        self.row_scales.take();
        self.column_scales.take();
    }

    /// Of a table of codebooks, only the first `codebooks`.
    pub async fn load(&self, weight: &Weight, codebooks: usize) -> Result<Resident> {
        if let Form::Codebooks(_) = weight.form {
            let mut loaded = Vec::new();
            for rows in weight.slices().take(codebooks) {
                loaded.push(Codebook::new(
                    self.backend,
                    self.unrotated(weight, rows).await?,
                    weight.inputs,
                ));
            }
            return Ok(Resident::Codebooks(loaded));
        }
        let mut slices = Vec::new();
        for rows in weight.slices() {
            slices.push(self.slice(weight, rows).await?);
        }
        Ok(Resident::Float(slices))
    }

    /// One of [`Weight::slices`], with a column for each output.
    pub async fn slice(&self, weight: &Weight, rows: Range<usize>) -> Result<Matrix> {
        let by_output = async |rows| -> Result<Matrix> {
            let values = self
                .backend
                .upload(self.unrotated(weight, rows).await?, weight.inputs);
            Ok(self.rotate(values, weight.input_basis))
        };
        let Some(dense) = weight
            .output_basis
            .filter(|basis| !rows.len().is_multiple_of(basis.size()))
        else {
            return Ok(self.rotate(
                self.backend
                    .copy(by_output(rows).await?.view().transposed()),
                weight.output_basis,
            ));
        };
        // The basis mixes every row into this slice.
        let (square, mut slice) = (
            self.basis(dense),
            self.backend.zeros(weight.inputs, rows.len()),
        );
        for part in weight.slices() {
            let (values, mixing) = (
                by_output(part.clone()).await?,
                square.view().part(part, rows.clone()),
            );
            self.backend.gemm(
                slice.view_mut(),
                Update::Add(1.0),
                values.view().transposed(),
                mixing,
            );
        }
        Ok(slice)
    }

    /// Rows of a weight in the checkpoint's bases, with its gain and scales folded in.
    pub async fn unrotated(&self, weight: &Weight, rows: Range<usize>) -> Result<Vec<f32>> {
        let mut values = match &weight.source {
            Some(tensor) => self.source_rows(weight, tensor, rows.clone()).await?,
            None => (rows.clone())
                .flat_map(|row| {
                    (0..weight.inputs).map(move |col| f32::from(row == col || weight.outputs == 1))
                })
                .collect(),
        };
        let mut gain = match &weight.gain {
            Some(tensor) => self.checkpoint.read_rows(tensor, 0..weight.inputs).await?,
            None => vec![1.0; weight.inputs],
        };
        if let Some(scales) = self.column_scales.borrow().get(&weight.name) {
            gain.iter_mut()
                .zip(scales)
                .for_each(|(gain, scale)| *gain *= scale);
        }
        let output_gain = match &weight.output_gain {
            Some(tensor) => self.checkpoint.read_rows(tensor, rows.clone()).await?,
            None => vec![1.0; rows.len()],
        };
        let row_scales = self.row_scales.borrow();
        let row_scales = row_scales.get(&weight.name);
        let each_row = values
            .par_chunks_mut(weight.inputs)
            .zip(rows)
            .zip(output_gain);
        each_row
            .with_min_len(TASK.div_ceil(weight.inputs))
            .for_each(|((values, row), output_gain)| {
                let factor =
                    weight.factor * output_gain * row_scales.map_or(1.0, |scales| scales[row]);
                vectorized!(
                    values
                        .iter_mut()
                        .zip(&gain)
                        .for_each(|(value, gain)| *value *= gain * factor)
                );
            });
        Ok(values)
    }

    async fn source_rows(
        &self,
        weight: &Weight,
        tensor: &str,
        rows: Range<usize>,
    ) -> Result<Vec<f32>> {
        /// The original's floor under a cluster's size.
        const LEAST_USAGE: f32 = 1e-5;
        let (stored, first) = match &weight.form {
            Form::Matrix => return self.checkpoint.read_rows(tensor, rows).await,
            Form::Codebooks(paths) => {
                let [sums, sizes] = codebook_tensors(&paths[rows.start / rows.len()]);
                let mut entries = self.checkpoint.read_rows(&sums, 0..rows.len()).await?;
                let sizes = self.checkpoint.read_rows(&sizes, 0..rows.len()).await?;
                for (entry, size) in entries.chunks_mut(weight.inputs).zip(sizes) {
                    entry
                        .iter_mut()
                        .for_each(|sum| *sum /= size.max(LEAST_USAGE));
                }
                return Ok(entries);
            }
            Form::Convolution { .. } => (
                self.checkpoint.read_rows(tensor, rows.clone()).await?,
                rows.start * weight.inputs,
            ),
            Form::Transposed { .. } => (
                self.checkpoint
                    .read_rows(tensor, 0..weight.inputs / 2)
                    .await?,
                0,
            ),
        };
        let element = |row, col| {
            weight
                .source_index(row, col)
                .map_or(0.0, |index| stored[index - first])
        };
        Ok(rows
            .flat_map(|row| (0..weight.inputs).map(move |col| element(row, col)))
            .collect())
    }

    /// The table's rows for `tokens`.
    pub async fn embed(&self, table: &Weight, tokens: &[u32]) -> Result<Matrix> {
        let tensor = table
            .source
            .as_ref()
            .expect("a table comes from the checkpoint");
        let values = self.checkpoint.gather_rows(tensor, tokens).await?;
        Ok(self.rotate(self.backend.upload(values, table.inputs), table.input_basis))
    }

    /// Moves each row into `basis`.
    pub fn rotate(&self, matrix: Matrix, basis: Option<Basis>) -> Matrix {
        match basis {
            Some(basis @ Basis::Hadamard { size }) => {
                self.backend
                    .hadamard(matrix, &self.basis(basis), sylvester_size(size))
            }
            Some(basis) => self.backend.mix_runs(&matrix, self.basis(basis).view()),
            None => matrix,
        }
    }

    fn basis(&self, basis: Basis) -> Rc<Matrix> {
        let make = || {
            let learned = self
                .checkpoint
                .rotations
                .as_ref()
                .and_then(|rotations| rotations.matrices.get(&basis));
            let values = learned
                .cloned()
                .unwrap_or_else(|| basis_matrix(basis, self.seed).0);
            Rc::new(self.backend.upload(values, basis.size()))
        };
        self.bases
            .borrow_mut()
            .entry(basis)
            .or_insert_with(make)
            .clone()
    }
}
