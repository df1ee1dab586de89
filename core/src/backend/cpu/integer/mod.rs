//! A product of 16-bit activations and packed weights in integers, as the HTP does it.
//!
//! Every instruction set multiplies pairs of 16-bit integers into 32-bit sums, at twice the rate of floats. Weights
//! stay packed, since a step of one row is as fast as they can be read.
//!
//! This file lays the weights out and divides the work among threads. `kernel` has the inner loops.

mod kernel;

use fearless_simd::{Level, dispatch};

use self::kernel::Inputs;
use super::{Cpu, TASK};
use crate::backend::{Backend, Matrix, View};
use crate::parallel::*;
use crate::quant::{Affine, PackedWeight, WeightFormat};
use crate::simd::{low_bits, vectorized};

/// Wider weights would overflow the 32-bit sums.
pub const MAX_WEIGHT_BITS: usize = 8;
/// A panel is this many output channels, side by side. They fill two of the widest vectors.
const PANEL: usize = 32;
const TASK_ROWS: usize = 128;
const TASK_PANELS: usize = 8;
const TASK_CHANNELS: usize = TASK_PANELS * PANEL;
/// Subtracting this takes unsigned 16-bit codes to signed ones.
const MIDDLE: f32 = 32768.0;
/// A row of weights is padded to a whole word, and so reads up to this many inputs past its end.
const INPUT_PADDING: usize = 8;
const WORD_BYTES: usize = size_of::<u32>();

pub struct IntegerWeight {
    format: WeightFormat,
    inputs: usize,
    outputs: usize,
    grid: Affine,
    /// The codes are ordered by panel, then by word of a row. A word's halves hold the even and the odd inputs.
    codes: Vec<[u32; PANEL]>,
    multipliers: Vec<[u32; PANEL]>,
    /// Each panel's sums are multiplied by these.
    scales: Vec<[f32; PANEL]>,
    /// These are then added, to make up for the inputs' zero point.
    offsets: Vec<[f32; PANEL]>,
}

impl IntegerWeight {
    pub(super) fn new(weight: &PackedWeight, grid: Affine) -> Self {
        let format = weight.format();
        let inputs = weight.inputs();
        let outputs = weight.outputs();
        let (code_words, multiplier_words) = format.row_words(inputs);
        let panels = outputs.div_ceil(PANEL);

        let mut scales = vec![[0.0; PANEL]; panels];
        for (scale, weight_scale) in scales.as_flattened_mut().iter_mut().zip(weight.scales()) {
            *scale = weight_scale * grid.scale();
        }
        let code_bytes = weight.code_bytes(0..outputs);
        let multiplier_bytes = weight.multiplier_bytes(0..outputs);
        let mut integer = Self {
            format,
            inputs,
            outputs,
            grid,
            codes: by_panel(code_bytes, code_words, evens_first(format.bits())),
            multipliers: by_panel(multiplier_bytes, multiplier_words, |word| word),
            scales,
            offsets: vec![[0.0; PANEL]; panels],
        };
        integer.find_offsets();
        integer
    }

    /// Inputs of zero should give zero, so whatever they give is what every result is off by.
    fn find_offsets(&mut self) {
        let zeros = vec![self.code_of_zero() as i16; self.inputs + INPUT_PADDING];
        let inputs = Inputs {
            codes: &zeros,
            stride: 0,
        };
        let excess = self.multiply(inputs, 1);
        for (offset, excess) in self.offsets.as_flattened_mut().iter_mut().zip(excess) {
            *offset = -excess;
        }
    }

    /// The signed code that stands for an input of zero.
    fn code_of_zero(&self) -> f32 {
        f32::from(self.grid.zero_point()) - MIDDLE
    }

    /// `input * weight'`, for an input whose rows are contiguous.
    pub fn project(&self, input: View) -> Matrix {
        let layout = input.layout;
        assert_eq!((layout.cols, layout.col_stride), (self.inputs, 1));
        let end = layout.index(layout.rows - 1, layout.cols);
        let codes = self.encode(&input.buffer.host()[layout.offset..end]);
        let inputs = Inputs {
            codes: &codes,
            stride: layout.row_stride,
        };
        Cpu.upload(self.multiply(inputs, layout.rows), self.outputs)
    }

    /// Rounds `values` to signed codes, and pads them.
    fn encode(&self, values: &[f32]) -> Vec<i16> {
        let mut codes = vec![0; values.len() + INPUT_PADDING];
        let tasks = codes.par_chunks_mut(TASK).zip(values.par_chunks(TASK));
        tasks.for_each(|(codes, values)| {
            let grid = self.grid;
            let zero = self.code_of_zero();
            vectorized!({
                for (code, &value) in codes.iter_mut().zip(values) {
                    *code = low_bits(grid.steps(value) + zero) as i16;
                }
            });
        });
        codes
    }

    /// Each task makes a rectangle of the output, which it is given as a slice of each of its rows.
    fn multiply(&self, inputs: Inputs, rows: usize) -> Vec<f32> {
        let mut output = vec![0.0; rows * self.outputs];
        let tasks_across = self.outputs.div_ceil(TASK_CHANNELS);
        let tasks_down = rows.div_ceil(TASK_ROWS);
        let mut tasks: Vec<Vec<&mut [f32]>> = Vec::new();
        tasks.resize_with(tasks_down * tasks_across, Vec::new);
        for (row, values) in output.chunks_mut(self.outputs).enumerate() {
            let row_tasks = &mut tasks[row / TASK_ROWS * tasks_across..];
            for (task, slice) in row_tasks.iter_mut().zip(values.chunks_mut(TASK_CHANNELS)) {
                task.push(slice);
            }
        }
        let tasks = tasks.into_par_iter().enumerate();
        tasks.for_each(|(task, mut slices)| {
            let first_row = task / tasks_across * TASK_ROWS;
            let first_panel = task % tasks_across * TASK_PANELS;
            let inputs = inputs.skip(first_row * inputs.stride);
            dispatch!(Level::new(), simd => self.run(simd, inputs, first_panel, &mut slices));
        });
        output
    }
}

/// Lays rows of `words` words out by panel, so that one load reads the same word of many channels.
/// Each word passes through `reorder`.
fn by_panel(bytes: &[u8], words: usize, reorder: impl Fn(u32) -> u32 + Sync) -> Vec<[u32; PANEL]> {
    if words == 0 {
        return Vec::new();
    }
    let row_bytes = words * WORD_BYTES;
    let rows = bytes.len() / row_bytes;
    let mut panels = vec![[0; PANEL]; rows.div_ceil(PANEL) * words];
    let panel_rows = bytes.par_chunks(PANEL * row_bytes);
    let tasks = panels.par_chunks_mut(words).zip(panel_rows);
    tasks.for_each(|(panel, rows)| {
        for (channel, row) in rows.chunks(row_bytes).enumerate() {
            for (lanes, &word) in panel.iter_mut().zip(row.as_chunks().0) {
                lanes[channel] = u32::from_le_bytes(word);
            }
        }
        for word in panel.as_flattened_mut() {
            *word = reorder(*word);
        }
    });
    panels
}

/// Returns a function that moves a word's even fields to its low half, and its odd ones to its high half.
/// One shift of 16-bit lanes then brings out a pair of neighbouring inputs.
fn evens_first(bits: usize) -> impl Fn(u32) -> u32 + Sync {
    const SECOND_NIBBLES: u32 = 0x00f0_00f0;
    const SECOND_BYTE: u32 = 0x0000_ff00;
    // Fields of four bits are first sorted within each half. Then the middle two bytes change places.
    let nibbles = if bits == 4 { SECOND_NIBBLES } else { 0 };
    move |word| exchange(exchange(word, nibbles, 4), SECOND_BYTE, 8)
}

/// Exchanges the bits under `mask` with those `distance` above them.
fn exchange(word: u32, mask: u32, distance: u32) -> u32 {
    let difference = (word ^ (word >> distance)) & mask;
    word ^ difference ^ (difference << distance)
}
