//! A matrix kept as panels of columns, because a Hessian may be larger than a GPU can bind at once.

use std::ops::Range;

use crate::backend::{Accuracy, Backend, Matrix, Update};

/// At the widest layer that we accept, a panel is half of WebGPU's default limit.
pub const PANEL: usize = 512;

pub struct Panels(Vec<Matrix>);

pub fn spans(size: usize, step: usize) -> impl DoubleEndedIterator<Item = Range<usize>> {
    (0..size)
        .step_by(step)
        .map(move |start| start..size.min(start + step))
}

impl Panels {
    pub fn zeros(backend: &dyn Backend, rows: usize, cols: usize) -> Self {
        Self(
            spans(cols, PANEL)
                .map(|span| backend.zeros(rows, span.len()))
                .collect(),
        )
    }

    pub fn split(backend: &dyn Backend, matrix: &Matrix) -> Self {
        Self(
            spans(matrix.cols, PANEL)
                .map(|span| backend.copy(matrix.view().cols(span)))
                .collect(),
        )
    }

    pub fn rows(&self) -> usize {
        self.0[0].rows
    }

    fn each(&self) -> impl Iterator<Item = (Range<usize>, &Matrix)> {
        (0..)
            .step_by(PANEL)
            .zip(&self.0)
            .map(|(start, panel)| (start..start + panel.cols, panel))
    }

    /// Adds `factor * left' * right`.
    pub fn add_product(
        &mut self,
        backend: &dyn Backend,
        factor: f32,
        left: &Matrix,
        right: &Matrix,
    ) {
        for (span, panel) in spans(right.cols, PANEL).zip(&mut self.0) {
            let (left, right) = (left.view().transposed(), right.view().cols(span));
            backend.gemm_to(
                Accuracy::Rough,
                panel.view_mut(),
                Update::Add(factor),
                left,
                right,
            );
        }
    }

    /// Adds the upper half of `factor * values' * values`.
    pub fn add_upper_square(&mut self, backend: &dyn Backend, factor: f32, values: &Matrix) {
        for (span, panel) in spans(values.cols, PANEL).zip(&mut self.0) {
            let own = values.view().cols(span.clone());
            for (rows, update) in [
                (0..span.start, Update::Add(factor)),
                (span.clone(), Update::AddUpper(factor)),
            ] {
                let left = values.view().cols(rows.clone()).transposed();
                backend.gemm_to(
                    Accuracy::Rough,
                    panel.part_mut(rows, 0..span.len()),
                    update,
                    left,
                    own,
                );
            }
        }
    }

    /// Copies a square matrix's upper triangle over its lower one.
    pub fn mirror_upper(&mut self, backend: &dyn Backend) {
        for (index, span) in spans(self.rows(), PANEL).enumerate() {
            let (earlier, [panel, ..]) = self.0.split_at_mut(index) else {
                unreachable!("it is square")
            };
            for (rows, other) in spans(span.start, PANEL).zip(earlier) {
                backend.copy_into(
                    other.part_mut(span.clone(), 0..PANEL),
                    panel.view().rows(rows).transposed(),
                );
            }
            let mut square = backend.copy(panel.view().rows(span.clone()));
            backend.mirror_upper(&mut square);
            backend.copy_into(panel.part_mut(span.clone(), 0..span.len()), square.view());
        }
    }

    /// A square matrix's diagonal, as one row.
    pub fn diagonal(&self, backend: &dyn Backend) -> Matrix {
        let mut diagonal = backend.zeros(1, self.rows());
        for (span, panel) in self.each() {
            backend.copy_into(
                diagonal.part_mut(0..1, span.clone()),
                panel.view().rows(span).diagonal(),
            );
        }
        diagonal
    }

    pub fn columns(&self, backend: &dyn Backend, wanted: Range<usize>) -> Matrix {
        let mut columns = backend.zeros(self.rows(), wanted.len());
        for (span, panel) in self
            .each()
            .filter(|(span, _)| span.start < wanted.end && wanted.start < span.end)
        {
            let (start, end) = (span.start.max(wanted.start), span.end.min(wanted.end));
            let target = columns.part_mut(0..self.rows(), start - wanted.start..end - wanted.start);
            backend.copy_into(
                target,
                panel.view().cols(start - span.start..end - span.start),
            );
        }
        columns
    }

    /// The elements of a symmetric matrix at these rows and columns.
    pub fn gather_symmetric(&self, backend: &dyn Backend, rows: &[u32], cols: &[u32]) -> Matrix {
        let mut columns = backend.zeros(self.rows(), cols.len());
        for (span, panel) in self.each() {
            let mirrored = backend.gather_rows(panel.view(), cols);
            backend.copy_into(
                columns.part_mut(span, 0..cols.len()),
                mirrored.view().transposed(),
            );
        }
        backend.gather_rows(columns.view(), rows)
    }

    /// Adds `factor * self * right` to `target`.
    pub fn multiply_into(
        &self,
        backend: &dyn Backend,
        target: &mut Matrix,
        factor: f32,
        right: &Matrix,
    ) {
        for (span, panel) in self.each() {
            backend.gemm(
                target.view_mut(),
                Update::Add(factor),
                panel.view(),
                right.view().rows(span),
            );
        }
    }
}
