//! A matrix kept as panels of columns, because a Hessian may be larger than a GPU can bind at once.

use std::ops::Range;

use crate::backend::{Accuracy, Backend, Matrix, Update};

/// At the widest layer that we accept, a panel is half of WebGPU's default limit.
pub const PANEL: usize = 512;

pub struct Panels(Vec<Matrix>);

/// One panel, which can be added to while other threads add to the others.
pub struct Panel<'a> {
    /// Its columns in the whole matrix.
    cols: Range<usize>,
    values: &'a mut Matrix,
}

impl Panel<'_> {
    /// Adds this panel's part of `factor * left' * right`.
    pub fn add_product(
        &mut self,
        backend: &dyn Backend,
        factor: f32,
        left: &Matrix,
        right: &Matrix,
    ) {
        let left = left.view().transposed();
        let right = right.view().cols(self.cols.clone());
        backend.gemm_to(
            Accuracy::Rough,
            self.values.view_mut(),
            Update::Add(factor),
            left,
            right,
        );
    }

    /// Adds this panel's part of the upper half of `factor * values' * values`.
    pub fn add_upper_square(&mut self, backend: &dyn Backend, factor: f32, values: &Matrix) {
        let own = values.view().cols(self.cols.clone());
        let above_diagonal = (0..self.cols.start, Update::Add(factor));
        let on_diagonal = (self.cols.clone(), Update::AddUpper(factor));
        for (rows, update) in [above_diagonal, on_diagonal] {
            let left = values.view().cols(rows.clone()).transposed();
            let target = self.values.part_mut(rows, 0..self.cols.len());
            backend.gemm_to(Accuracy::Rough, target, update, left, own);
        }
    }
}

/// Cuts `0..size` into ranges of `step`, of which the last may be shorter.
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

    pub fn each_mut(&mut self) -> impl Iterator<Item = Panel<'_>> {
        let starts = (0..).step_by(PANEL);
        starts.zip(&mut self.0).map(|(start, values)| Panel {
            cols: start..start + values.cols,
            values,
        })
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
        for (span, panel) in self.each() {
            let start = span.start.max(wanted.start);
            let end = span.end.min(wanted.end);
            if start >= end {
                continue;
            }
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
