//! Residual vector quantization: from latents to codes, and back.

use super::operators::Execution;
use crate::backend::{Backend, Combine, Matrix};
use crate::graph::{Codebooks, EdgeId, Search, WeightId};
use crate::simd::dot;

pub struct Codebook {
    /// Each entry is a row.
    entries: Matrix,
    offsets: Matrix,
}

/// Minus half of each entry's squared length. With that added to its product, the nearest entry scores highest.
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

impl Execution<'_> {
    pub fn search(&mut self, search: Search, inputs: &[EdgeId]) -> Matrix {
        let backend = self.backend();
        let program = self.program;
        let codebooks = program.resident(search.table).codebooks();
        let mut for_first = backend.copy(self.activations.value(inputs[0]).view());
        let mut for_others = backend.copy(self.activations.value(inputs[1]).view());
        let mut codes = backend.zeros(for_first.rows, codebooks.len());
        for (index, Codebook { entries, offsets }) in codebooks.iter().enumerate() {
            let residual = if index == 0 {
                &mut for_first
            } else {
                &mut for_others
            };
            let edges = search.edges(index);
            let mut scores = backend.product(residual.view(), entries.view().transposed());
            self.settle(edges.scores, &mut scores);
            backend.combine(&mut scores, Combine::Add(1.0), offsets);
            self.settle(edges.scores, &mut scores);
            backend.best_columns(&scores, &mut codes, index);
            backend.add_rows(residual, -1.0, entries, &codes, index);
            self.settle(edges.residual, residual);
        }
        codes
    }

    pub fn look_up(&self, table: WeightId, wanted: Codebooks, codes: EdgeId) -> Matrix {
        let backend = self.backend();
        let codebooks = self.program.resident(table).codebooks();
        let codes = self.activations.value(codes);
        let mut sum = backend.zeros(codes.rows, codebooks[0].entries.cols);
        for index in wanted.among(codes.cols) {
            backend.add_rows(&mut sum, 1.0, &codebooks[index].entries, codes, index);
        }
        sum
    }
}
