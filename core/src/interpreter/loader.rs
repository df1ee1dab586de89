//! Makes a graph's float weights from a checkpoint: folds gains in, and rotates.

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::ops::Range;

use super::Resident;
use super::rotation::basis_matrix;
use crate::Result;
use crate::backend::{Backend, Matrix};
use crate::checkpoint::Checkpoint;
use crate::graph::{Basis, Weight};

pub struct Loader<'a> {
    backend: &'a dyn Backend,
    checkpoint: &'a Checkpoint,
    seed: u64,
    bases: RefCell<BTreeMap<Basis, Matrix>>,
}

impl<'a> Loader<'a> {
    pub fn new(backend: &'a dyn Backend, checkpoint: &'a Checkpoint, seed: u64) -> Self {
        Self { backend, checkpoint, seed, bases: RefCell::default() }
    }

    pub async fn load(&self, weight: &Weight) -> Result<Resident> {
        let mut slices = Vec::new();
        for rows in weight.slices() {
            slices.push(self.slice(weight, rows).await?);
        }
        Ok(Resident::Float(slices))
    }

    /// One of [`Weight::slices`], with a column for each output.
    pub async fn slice(&self, weight: &Weight, rows: Range<usize>) -> Result<Matrix> {
        let mut values = match &weight.source {
            Some(tensor) => self.checkpoint.read_rows(tensor, rows).await?,
            None => rows
                .flat_map(|row| (0..weight.inputs).map(move |col| f32::from(row == col || weight.outputs == 1)))
                .collect(),
        };
        let gain = match &weight.gain {
            Some(tensor) => self.checkpoint.read_rows(tensor, 0..weight.inputs).await?,
            None => vec![1.0; weight.inputs],
        };
        for row in values.chunks_mut(weight.inputs) {
            row.iter_mut().zip(&gain).for_each(|(value, gain)| *value *= gain * weight.factor);
        }
        let by_output = self.rotate(self.backend.upload(values, weight.inputs), weight.input_basis);
        Ok(self.rotate(self.backend.copy(by_output.view().transposed()), weight.output_basis))
    }

    /// The table's rows for `tokens`.
    pub async fn embed(&self, table: &Weight, tokens: &[u32]) -> Result<Matrix> {
        let tensor = table.source.as_ref().expect("a table comes from the checkpoint");
        let values = self.checkpoint.gather_rows(tensor, tokens).await?;
        Ok(self.rotate(self.backend.upload(values, table.inputs), table.input_basis))
    }

    /// Moves each row into `basis`.
    pub fn rotate(&self, matrix: Matrix, basis: Option<Basis>) -> Matrix {
        let Some(basis) = basis else { return matrix };
        let mut bases = self.bases.borrow_mut();
        let square = bases.entry(basis).or_insert_with(|| {
            let (values, size) = basis_matrix(basis, self.seed);
            self.backend.upload(values, size)
        });
        self.backend.mix_runs(&matrix, square.view())
    }
}
