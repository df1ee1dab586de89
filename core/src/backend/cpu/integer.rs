//! A product of 16-bit activations and packed weights in integers, as the HTP does it.
//!
//! Every instruction set multiplies pairs of 16-bit integers into 32-bit sums, at twice the rate of floats. Weights
//! stay packed, since a step of one row is as fast as they can be read.

use fearless_simd::{Level, dispatch, prelude::*};
use prefetch_index::prefetch_index;
use rayon::prelude::*;

use super::simd::{low_bits, vectorized};
use super::{Cpu, TASK};
use crate::backend::{Backend, Matrix, View};
use crate::quant::{Affine, PackedWeight, WeightFormat};

/// Output channels that lie side by side: two of the widest vectors.
const PANEL: usize = 32;
/// Inputs summed before the sum moves to f32. Each product is under 2^22, so it can't overflow.
const DEPTH: usize = 256;
const TASK_ROWS: usize = 128;
const TASK_PANELS: usize = 8;
/// Takes unsigned 16-bit codes to signed ones.
const MIDDLE: f32 = 32768.0;

pub struct IntegerWeight {
    format: WeightFormat,
    inputs: usize,
    outputs: usize,
    grid: Affine,
    /// By panel, then by word of a row. A word's halves hold the even and the odd inputs.
    codes: Vec<[u32; PANEL]>,
    multipliers: Vec<[u32; PANEL]>,
    /// For each panel: what its sums are multiplied by, and what is added to make up for the zero point.
    scales: Vec<[f32; PANEL]>,
    offsets: Vec<[f32; PANEL]>,
}

/// Centred codes, in rows that start `stride` apart and may overlap.
#[derive(Clone, Copy)]
struct Inputs<'a> {
    codes: &'a [i16],
    stride: usize,
}

impl<'a> Inputs<'a> {
    /// The first `count` pairs of the first rows.
    #[inline(always)]
    fn pairs<const ROWS: usize>(self, count: usize) -> [&'a [[u8; 4]]; ROWS] {
        let mut rows: [&[[u8; 4]]; ROWS] = [&[]; ROWS];
        for (index, row) in rows.iter_mut().enumerate() {
            *row = &bytemuck::cast_slice(&self.codes[index * self.stride..])
                .as_chunks()
                .0[..count];
        }
        rows
    }
}

/// Two vectors of a panel's channels, for some pairs of inputs from `start` on.
#[derive(Clone, Copy)]
struct Part {
    panel: usize,
    lane: usize,
    start: usize,
    pairs: usize,
}

/// Lays rows of `words` words out by panel, passing each word through `reorder`.
fn by_panel(bytes: &[u8], words: usize, reorder: impl Fn(u32) -> u32 + Sync) -> Vec<[u32; PANEL]> {
    let rows = bytes.len().checked_div(4 * words).unwrap_or(0);
    let mut panels = vec![[0; PANEL]; rows.div_ceil(PANEL) * words];
    panels
        .par_chunks_mut(words.max(1))
        .zip(bytes.par_chunks(4 * PANEL * words.max(1)))
        .for_each(|(panel, rows)| {
            for (channel, row) in rows.chunks(4 * words).enumerate() {
                for (lanes, &word) in panel.iter_mut().zip(row.as_chunks().0) {
                    lanes[channel] = u32::from_le_bytes(word);
                }
            }
            panel
                .as_flattened_mut()
                .iter_mut()
                .for_each(|word| *word = reorder(*word));
        });
    panels
}

/// Exchanges the bits under `mask` with those `distance` above them.
fn exchange(word: u32, mask: u32, distance: u32) -> u32 {
    let difference = (word ^ word >> distance) & mask;
    word ^ difference ^ difference << distance
}

impl IntegerWeight {
    pub(super) fn new(weight: &PackedWeight, grid: Affine) -> Self {
        let (format, inputs, outputs) = (weight.format(), weight.inputs(), weight.outputs());
        let (code_words, multiplier_words) = format.row_words(inputs);
        let nibbles = if format.bits() == 4 { 0x00f0_00f0 } else { 0 };
        let evens_first = |word| exchange(exchange(word, nibbles, 4), 0xff00, 8);
        let mut scales = vec![[0.0; PANEL]; outputs.div_ceil(PANEL)];
        scales
            .as_flattened_mut()
            .iter_mut()
            .zip(weight.scales())
            .for_each(|(both, own)| *both = own * grid.scale());
        let mut weight = Self {
            codes: by_panel(weight.code_bytes(0..outputs), code_words, evens_first),
            multipliers: by_panel(
                weight.multiplier_bytes(0..outputs),
                multiplier_words,
                |word| word,
            ),
            offsets: vec![[0.0; PANEL]; scales.len()],
            format,
            inputs,
            outputs,
            grid,
            scales,
        };
        // What inputs of zero would give is what every result is off by.
        let zeros = vec![(f32::from(grid.zero_point()) - MIDDLE) as i16; inputs + 8];
        let excess = weight.multiply(
            Inputs {
                codes: &zeros,
                stride: 0,
            },
            1,
        );
        weight
            .offsets
            .as_flattened_mut()
            .iter_mut()
            .zip(excess)
            .for_each(|(offset, excess)| *offset = -excess);
        weight
    }

    /// `input * weight'`, for an input whose rows are contiguous.
    pub fn project(&self, input: View) -> Matrix {
        let (layout, grid) = (input.layout, self.grid);
        assert_eq!((layout.cols, layout.col_stride), (self.inputs, 1));
        let values =
            &input.buffer.host()[layout.offset..layout.index(layout.rows - 1, layout.cols)];
        // A row of weights is padded to a whole word, and so reads a little further.
        let mut codes = vec![0; values.len() + 8];
        codes
            .par_chunks_mut(TASK)
            .zip(values.par_chunks(TASK))
            .for_each(|(codes, values)| {
                let shift = f32::from(grid.zero_point()) - MIDDLE;
                vectorized!({
                    for (code, &value) in codes.iter_mut().zip(values) {
                        *code = low_bits(grid.steps(value) + shift) as i16;
                    }
                });
            });
        Cpu.upload(
            self.multiply(
                Inputs {
                    codes: &codes,
                    stride: layout.row_stride,
                },
                layout.rows,
            ),
            self.outputs,
        )
    }

    fn multiply(&self, inputs: Inputs, rows: usize) -> Vec<f32> {
        let (mut output, groups) = (
            vec![0.0; rows * self.outputs],
            self.outputs.div_ceil(TASK_PANELS * PANEL),
        );
        let mut tasks: Vec<Vec<&mut [f32]>> = (0..rows.div_ceil(TASK_ROWS) * groups)
            .map(|_| Vec::new())
            .collect();
        for (row, values) in output.chunks_mut(self.outputs).enumerate() {
            let parts = values.chunks_mut(TASK_PANELS * PANEL);
            tasks[row / TASK_ROWS * groups..]
                .iter_mut()
                .zip(parts)
                .for_each(|(task, part)| task.push(part));
        }
        tasks.into_par_iter().enumerate().for_each(|(task, mut rows)| {
            let inputs = Inputs { codes: &inputs.codes[task / groups * TASK_ROWS * inputs.stride..], ..inputs };
            dispatch!(Level::new(), simd => self.run(simd, inputs, task % groups * TASK_PANELS, &mut rows));
        });
        output
    }

    #[inline(always)]
    fn run<S: Simd>(&self, simd: S, inputs: Inputs, first_panel: usize, output: &mut [&mut [f32]]) {
        let (width, fields) = (2 * S::i32s::LEN, 32 / self.format.bits());
        let depth = self.inputs.next_multiple_of(fields);
        let mut pairs =
            vec![[S::i16s::splat(simd, 0); 2]; if output.len() > 2 { DEPTH / 2 } else { 0 }];
        let mut totals = vec![[S::f32s::splat(simd, 0.0); 2]; output.len()];
        for first in (0..output[0].len()).step_by(width) {
            let (panel, lane) = (first_panel + first / PANEL, first % PANEL);
            for start in (0..depth).step_by(DEPTH) {
                let part = Part {
                    panel,
                    lane,
                    start,
                    pairs: DEPTH.min(depth - start) / 2,
                };
                let mut rest = (
                    Inputs {
                        codes: &inputs.codes[start..],
                        ..inputs
                    },
                    &mut totals[..],
                );
                if rest.1.len() <= 2 {
                    match rest.1.len() {
                        1 => self.few_rows::<S, 1>(simd, part, rest),
                        _ => self.few_rows::<S, 2>(simd, part, rest),
                    }
                    continue;
                }
                let pairs = &mut pairs[..part.pairs];
                self.decode(
                    simd,
                    part,
                    #[inline(always)]
                    |first, field, pair| pairs[first + field] = pair,
                );
                // Only the widest vectors come with the registers for eight rows.
                if width == PANEL {
                    rest = tiles::<S, 8>(simd, pairs, rest);
                }
                rest = tiles::<S, 4>(simd, pairs, rest);
                rest = tiles::<S, 2>(simd, pairs, rest);
                tiles::<S, 1>(simd, pairs, rest);
            }
            let [scales, offsets] = [&self.scales, &self.offsets].map(|all| &all[panel][lane..]);
            for (row, totals) in output.iter_mut().zip(&mut totals) {
                for (half, target) in row[first..].chunks_mut(width / 2).take(2).enumerate() {
                    let own = half * width / 2..(half + 1) * width / 2;
                    let values = totals[half] * S::f32s::from_slice(simd, &scales[own.clone()])
                        + S::f32s::from_slice(simd, &offsets[own]);
                    match target.len() {
                        len if len == width / 2 => values.store_slice(target),
                        len => target.copy_from_slice(&values.as_slice()[..len]),
                    }
                }
                *totals = [S::f32s::splat(simd, 0.0); 2];
            }
        }
    }

    /// Multiplies as it decodes, so that waiting for memory and computing overlap.
    #[inline(always)]
    fn few_rows<S: Simd, const ROWS: usize>(
        &self,
        simd: S,
        part: Part,
        (inputs, totals): (Inputs, &mut [[S::f32s; 2]]),
    ) {
        let rows = inputs.pairs::<ROWS>(part.pairs);
        // Four sums in turn, since each product must wait for the last one in its sum.
        let mut sums = [[S::i32s::splat(simd, 0); 2]; 4];
        self.decode(
            simd,
            part,
            #[inline(always)]
            |first, field, pair| {
                for (index, row) in rows.iter().enumerate() {
                    accumulate(
                        simd,
                        &mut sums[(field * ROWS + index) % 4],
                        pair,
                        row[first + field],
                    );
                }
            },
        );
        for index in (ROWS..4).rev() {
            sums[index - ROWS] = [
                sums[index - ROWS][0] + sums[index][0],
                sums[index - ROWS][1] + sums[index][1],
            ];
        }
        add_to_totals::<S>(totals, &sums[..ROWS]);
    }

    /// Gives `take` two vectors of channels for each pair of neighbouring inputs, with the pair's place as two terms:
    /// the first pair of its word, and its own place in that word.
    #[inline(always)]
    fn decode<S: Simd>(
        &self,
        simd: S,
        Part {
            panel,
            lane,
            start,
            pairs,
        }: Part,
        mut take: impl FnMut(usize, usize, [S::i16s; 2]),
    ) {
        let ((code_words, multiplier_words), bits) =
            (self.format.row_words(self.inputs), self.format.bits());
        let codes = &self.codes[panel * code_words + start * bits / 32..][..pairs * bits / 16];
        if bits == 8 {
            for (index, words) in codes.iter().enumerate() {
                prefetch(words);
                let (low, high): (S::i16s, S::i16s) = (
                    load(simd, words, lane, 0).bitcast(),
                    load(simd, words, lane, 1).bitcast(),
                );
                take(2 * index, 0, [low << 8 >> 8, high << 8 >> 8]);
                take(2 * index, 1, [low >> 8, high >> 8]);
            }
            return;
        }
        let (block, mut first) = (self.format.block().unwrap_or(DEPTH), 0);
        for (index, codes) in (start / block..).zip(codes.chunks(block / 8)) {
            let mut multipliers = [S::i16s::splat(simd, 1); 2];
            for half in (0..2).filter(|_| multiplier_words > 0) {
                let words = load(
                    simd,
                    &self.multipliers[panel * multiplier_words + index / 8],
                    lane,
                    half,
                );
                let multiplier = (words >> (index as u32 % 8 * 4) & 15) + 1;
                multipliers[half] = (multiplier | multiplier << 16).bitcast();
            }
            for words in codes {
                prefetch(words);
                let (low, high): (S::i16s, S::i16s) = (
                    load(simd, words, lane, 0).bitcast(),
                    load(simd, words, lane, 1).bitcast(),
                );
                for field in 0..4 {
                    let shift = 12 - 4 * field as u32;
                    take(
                        first,
                        field,
                        [
                            (low << shift >> 12) * multipliers[0],
                            (high << shift >> 12) * multipliers[1],
                        ],
                    );
                }
                first += 4;
            }
        }
    }
}

/// Asks for the weights a page further on, where the processor's own prefetcher would stop.
#[inline(always)]
fn prefetch(words: &[u32; PANEL]) {
    prefetch_index(words, 1024);
    prefetch_index(words, 1024 + PANEL / 2);
}

#[inline(always)]
fn load<S: Simd>(simd: S, words: &[u32; PANEL], lane: usize, half: usize) -> S::u32s {
    S::u32s::from_slice(simd, &words[lane + half * S::u32s::LEN..][..S::u32s::LEN])
}

#[inline(always)]
fn accumulate<S: Simd>(
    simd: S,
    sums: &mut [S::i32s; 2],
    [low, high]: [S::i16s; 2],
    inputs: [u8; 4],
) {
    let inputs: S::i16s = S::i32s::splat(simd, i32::from_le_bytes(inputs)).bitcast();
    *sums = [
        sums[0] + low.pairwise_dot_product(inputs),
        sums[1] + high.pairwise_dot_product(inputs),
    ];
}

#[inline(always)]
fn add_to_totals<S: Simd>(totals: &mut [[S::f32s; 2]], sums: &[[S::i32s; 2]]) {
    for (index, sums) in sums.iter().enumerate() {
        let [low, high] = totals[index];
        totals[index] = [
            low + S::f32s::float_from(sums[0]),
            high + S::f32s::float_from(sums[1]),
        ];
    }
}

/// Adds to the totals of as many whole tiles of rows as there are, and returns the rows that are left.
#[inline(always)]
fn tiles<'a, S: Simd, const ROWS: usize>(
    simd: S,
    pairs: &[[S::i16s; 2]],
    (mut inputs, totals): (Inputs<'a>, &'a mut [[S::f32s; 2]]),
) -> (Inputs<'a>, &'a mut [[S::f32s; 2]]) {
    let (whole, rest) = totals.as_chunks_mut::<ROWS>();
    for totals in whole {
        let (rows, mut sums) = (
            inputs.pairs::<ROWS>(pairs.len()),
            [[S::i32s::splat(simd, 0); 2]; ROWS],
        );
        for (step, &pair) in pairs.iter().enumerate() {
            for (row, sums) in rows.iter().zip(&mut sums) {
                accumulate(simd, sums, pair, row[step]);
            }
        }
        add_to_totals::<S>(totals, &sums);
        inputs.codes = inputs.codes.get(ROWS * inputs.stride..).unwrap_or_default();
    }
    (inputs, rest)
}
