//! Residual vector quantization: from latents to codes, and back.

use super::{Frame, Interpreter, Monitor, Resident};
use crate::backend::{Backend, Combine, Matrix};
use crate::graph::{Node, Op, WeightId};
use crate::simd::dot;

pub struct Codebook {
    /// One entry a row.
    entries: Matrix,
    offsets: Matrix,
}

/// Less half of each entry's squared length. With that added, the nearest entry has the largest product.
pub fn score_offsets(entries: &[f32], width: usize) -> Vec<f32> {
    entries
        .chunks(width)
        .map(|entry| -0.5 * dot(entry, entry))
        .collect()
}

impl Codebook {
    pub(super) fn new(backend: &dyn Backend, entries: Vec<f32>, width: usize) -> Self {
        let offsets = backend.upload(score_offsets(&entries, width), entries.len() / width);
        Self {
            entries: backend.upload(entries, width),
            offsets,
        }
    }
}

impl Interpreter {
    fn loaded_codebooks(&self, table: WeightId) -> &[Codebook] {
        let Resident::Codebooks(codebooks) = &self.weights[&table] else {
            unreachable!("it is a table")
        };
        codebooks
    }

    pub(super) fn search(
        &self,
        node: &Node,
        frame: &Frame,
        mut monitor: Option<&mut Monitor>,
    ) -> Matrix {
        let Op::Search {
            table, first_edge, ..
        } = node.op
        else {
            unreachable!("it is a search")
        };
        let (backend, codebooks) = (&*self.backend, self.loaded_codebooks(table));
        let mut settle = |edge, values: &mut Matrix| {
            monitor
                .iter_mut()
                .for_each(|monitor| monitor.watch(backend, edge, values));
            self.round(edge, values);
        };
        let mut residuals =
            [0, 1].map(|index| backend.copy(frame.value(node.inputs[index]).view()));
        let mut codes = backend.zeros(residuals[0].rows, codebooks.len());
        for (index, Codebook { entries, offsets }) in codebooks.iter().enumerate() {
            let (residual, edge) = (&mut residuals[index.min(1)], first_edge + 2 * index);
            let mut scores = backend.product(residual.view(), entries.view().transposed());
            settle(edge, &mut scores);
            backend.combine(&mut scores, Combine::Add(1.0), offsets);
            settle(edge, &mut scores);
            backend.best_columns(&scores, &mut codes, index);
            backend.add_rows(residual, -1.0, entries, &codes, index);
            settle(edge + 1, residual);
        }
        codes
    }

    pub(super) fn look_up(&self, table: WeightId, first: bool, codes: &Matrix) -> Matrix {
        let codebooks = self.loaded_codebooks(table);
        let mut sum = self.backend.zeros(codes.rows, codebooks[0].entries.cols);
        for index in if first { 0..1 } else { 1..codes.cols } {
            self.backend
                .add_rows(&mut sum, 1.0, &codebooks[index].entries, codes, index);
        }
        sum
    }
}
