//! Matrices that live on a backend, and strided views of them.

use std::ops::Range;

/// Memory of 32-bit words. Most hold `f32`; packed codes and counters reinterpret the bits.
pub enum Buffer {
    Host(Vec<f32>),
    #[cfg(feature = "gpu")]
    Device(super::gpu::DeviceBuffer),
}

/// A dense, row-major matrix. Only the backend that made it can use it.
pub struct Matrix {
    pub(super) buffer: Buffer,
    pub rows: usize,
    pub cols: usize,
}

/// Where a view's elements lie in its buffer.
#[derive(Clone, Copy, Debug)]
pub struct Layout {
    pub offset: usize,
    pub rows: usize,
    pub cols: usize,
    pub row_stride: usize,
    pub col_stride: usize,
}

/// A readable rectangle, which may be transposed or have rows that overlap.
#[derive(Clone, Copy)]
pub struct View<'a> {
    pub(super) buffer: &'a Buffer,
    pub layout: Layout,
}

/// A writable rectangle. Its rows are always contiguous.
pub struct ViewMut<'a> {
    pub(super) buffer: &'a mut Buffer,
    pub layout: Layout,
}

impl Layout {
    pub fn dense(rows: usize, cols: usize) -> Self {
        Self {
            offset: 0,
            rows,
            cols,
            row_stride: cols,
            col_stride: 1,
        }
    }

    pub fn part(self, rows: Range<usize>, cols: Range<usize>) -> Self {
        assert!(
            rows.end <= self.rows && cols.end <= self.cols,
            "{rows:?} x {cols:?} lies outside {self:?}"
        );
        Self {
            offset: self.index(rows.start, cols.start),
            rows: rows.len(),
            cols: cols.len(),
            ..self
        }
    }

    pub fn transposed(self) -> Self {
        Self {
            rows: self.cols,
            cols: self.rows,
            row_stride: self.col_stride,
            col_stride: self.row_stride,
            ..self
        }
    }

    /// Whether the rows follow one another with no gaps.
    pub(super) fn is_dense(self) -> bool {
        self.col_stride == 1 && self.row_stride == self.cols
    }

    /// Where an element lies in the buffer.
    #[inline(always)]
    pub fn index(self, row: usize, col: usize) -> usize {
        self.offset + row * self.row_stride + col * self.col_stride
    }
}

impl Matrix {
    pub fn elements(&self) -> usize {
        self.rows * self.cols
    }

    pub fn view(&self) -> View<'_> {
        self.view_as(self.cols)
    }

    /// The same elements, in rows of `cols`.
    pub fn view_as(&self, cols: usize) -> View<'_> {
        View {
            buffer: &self.buffer,
            layout: Layout::dense(self.elements() / cols, cols),
        }
    }

    /// A view whose rows are `len` elements long and start `step` elements apart. Rows may overlap.
    pub fn runs(&self, len: usize, step: usize) -> View<'_> {
        let rows = (self.elements() - len) / step + 1;
        let layout = Layout {
            row_stride: step,
            ..Layout::dense(rows, len)
        };
        View {
            buffer: &self.buffer,
            layout,
        }
    }

    pub fn view_mut(&mut self) -> ViewMut<'_> {
        self.part_mut(0..self.rows, 0..self.cols)
    }

    pub fn part_mut(&mut self, rows: Range<usize>, cols: Range<usize>) -> ViewMut<'_> {
        ViewMut {
            layout: Layout::dense(self.rows, self.cols).part(rows, cols),
            buffer: &mut self.buffer,
        }
    }

    pub fn reshaped(self, cols: usize) -> Self {
        Self {
            rows: self.elements() / cols,
            cols,
            buffer: self.buffer,
        }
    }
}

impl View<'_> {
    pub fn part(self, rows: Range<usize>, cols: Range<usize>) -> Self {
        Self {
            layout: self.layout.part(rows, cols),
            ..self
        }
    }

    pub fn rows(self, rows: Range<usize>) -> Self {
        self.part(rows, 0..self.layout.cols)
    }

    pub fn cols(self, cols: Range<usize>) -> Self {
        self.part(0..self.layout.rows, cols)
    }

    pub fn transposed(self) -> Self {
        Self {
            layout: self.layout.transposed(),
            ..self
        }
    }

    /// The diagonal of a square view, as one row.
    pub fn diagonal(self) -> Self {
        let layout = Layout {
            rows: 1,
            col_stride: self.layout.row_stride + self.layout.col_stride,
            ..self.layout
        };
        Self { layout, ..self }
    }
}
