//! A view whose memory is a plain slice, so that kernels can also use their own scratch space as a matrix.

use std::ops::Range;

use crate::backend::{Layout, View};

#[derive(Clone, Copy)]
pub struct Operand<'a> {
    pub values: &'a [f32],
    pub layout: Layout,
}

impl<'a> Operand<'a> {
    pub fn new(view: View<'a>) -> Self {
        Self {
            values: view.buffer.host(),
            layout: view.layout,
        }
    }

    pub fn dense(values: &'a [f32], rows: usize, cols: usize) -> Self {
        Self {
            values,
            layout: Layout::dense(rows, cols),
        }
    }

    pub fn part(self, rows: Range<usize>, cols: Range<usize>) -> Self {
        Self {
            layout: self.layout.part(rows, cols),
            ..self
        }
    }

    pub fn transposed(self) -> Self {
        Self {
            layout: self.layout.transposed(),
            ..self
        }
    }

    /// The memory from one element onwards.
    #[inline(always)]
    pub fn starting_at(self, row: usize, col: usize) -> &'a [f32] {
        &self.values[self.layout.index(row, col)..]
    }
}
