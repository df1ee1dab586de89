//! The integer product's inner loops. They work on two vectors of channels at a time, a low one and a high one.
//!
//! Everything here is inlined into a `dispatch!`, which is what lets it use the wide instruction sets.

use fearless_simd::prelude::*;
use prefetch_index::prefetch_index;

use super::{IntegerWeight, PANEL};

/// This many inputs are summed before the sum moves to f32. Each product is under 2^22, so it can't overflow.
const DEPTH: usize = 256;
/// With more rows than this, decoding the weights into memory first pays for itself.
const FEW_ROWS: usize = 2;
/// Few rows take turns among this many sums, since each product must wait for the last one in its sum.
const CHAINS: usize = 4;
const WORD_BITS: usize = 32;
const NIBBLE_BITS: u32 = 4;
const NIBBLE_MASK: u32 = 0xf;
const NIBBLES_A_WORD: usize = 8;
/// Shifting a 16-bit lane down by this leaves its top nibble, with its sign.
const TOP_NIBBLE: u32 = 12;
const PAGE_WORDS: usize = 1024;
const LINE_WORDS: usize = 16;

/// Each channel's weights for two neighbouring inputs.
type Pair<S> = [<S as Simd>::i16s; 2];
/// One row's sums over at most `DEPTH` inputs.
type Sums<S> = [<S as Simd>::i32s; 2];
/// One row's sums over all the inputs so far.
type Totals<S> = [<S as Simd>::f32s; 2];
/// The bytes of two neighbouring inputs.
type InputPair = [u8; 4];

/// Signed codes, in rows that start `stride` apart and may overlap.
#[derive(Clone, Copy)]
pub struct Inputs<'a> {
    pub codes: &'a [i16],
    pub stride: usize,
}

impl<'a> Inputs<'a> {
    /// Starts `count` codes further on, or at the end if there are not so many.
    #[inline(always)]
    pub fn skip(self, count: usize) -> Self {
        Self {
            codes: self.codes.get(count..).unwrap_or_default(),
            ..self
        }
    }

    /// The first `count` pairs of the first rows.
    #[inline(always)]
    fn pairs<const ROWS: usize>(self, count: usize) -> [&'a [InputPair]; ROWS] {
        let mut rows: [&[InputPair]; ROWS] = [&[]; ROWS];
        for (index, row) in rows.iter_mut().enumerate() {
            let bytes: &[u8] = bytemuck::cast_slice(&self.codes[index * self.stride..]);
            *row = &bytes.as_chunks().0[..count];
        }
        rows
    }
}

/// The weights of two vectors of a panel's channels from `lane` on, for some pairs of inputs from `start` on.
#[derive(Clone, Copy)]
struct Part {
    panel: usize,
    lane: usize,
    start: usize,
    pairs: usize,
}

/// Rows that are still to be multiplied by a part, and the totals that they add to.
struct Rows<'a, S: Simd> {
    inputs: Inputs<'a>,
    totals: &'a mut [Totals<S>],
}

impl IntegerWeight {
    /// Fills `output`, which has a slice for each row of `inputs`, with the channels from `first_panel` on.
    #[inline(always)]
    pub(super) fn run<S: Simd>(
        &self,
        simd: S,
        inputs: Inputs,
        first_panel: usize,
        output: &mut [&mut [f32]],
    ) {
        let width = 2 * S::i32s::LEN;
        let depth = self.inputs.next_multiple_of(WORD_BITS / self.format.bits());
        let decoded_len = if output.len() > FEW_ROWS {
            DEPTH / 2
        } else {
            0
        };
        let mut decoded = vec![[S::i16s::splat(simd, 0); 2]; decoded_len];
        let mut totals = vec![[S::f32s::splat(simd, 0.0); 2]; output.len()];
        for first in (0..output[0].len()).step_by(width) {
            let panel = first_panel + first / PANEL;
            let lane = first % PANEL;
            for start in (0..depth).step_by(DEPTH) {
                let pairs = DEPTH.min(depth - start) / 2;
                let part = Part {
                    panel,
                    lane,
                    start,
                    pairs,
                };
                let rows = Rows::<S> {
                    inputs: inputs.skip(start),
                    totals: &mut totals,
                };
                match output.len() {
                    1 => self.few_rows::<S, 1>(simd, part, rows),
                    FEW_ROWS => self.few_rows::<S, FEW_ROWS>(simd, part, rows),
                    _ => self.many_rows(simd, part, rows, &mut decoded[..pairs]),
                }
            }
            let scales = &self.scales[panel][lane..];
            let offsets = &self.offsets[panel][lane..];
            for (row, totals) in output.iter_mut().zip(&mut totals) {
                store(simd, totals, scales, offsets, &mut row[first..]);
                *totals = [S::f32s::splat(simd, 0.0); 2];
            }
        }
    }

    /// Multiplies as it decodes, so that waiting for memory and computing overlap.
    #[inline(always)]
    fn few_rows<S: Simd, const ROWS: usize>(&self, simd: S, part: Part, rows: Rows<S>) {
        let inputs = rows.inputs.pairs::<ROWS>(part.pairs);
        let mut sums = [[S::i32s::splat(simd, 0); 2]; CHAINS];
        self.decode(
            simd,
            part,
            #[inline(always)]
            |first, field, pair| {
                for (row, inputs) in inputs.iter().enumerate() {
                    let chain = (field * ROWS + row) % CHAINS;
                    accumulate(simd, &mut sums[chain], pair, inputs[first + field]);
                }
            },
        );
        // A row's chains lie `ROWS` apart, and are added into the first of them.
        for chain in (ROWS..CHAINS).rev() {
            let [low, high] = sums[chain - ROWS];
            sums[chain - ROWS] = [low + sums[chain][0], high + sums[chain][1]];
        }
        add_to_totals::<S>(rows.totals, &sums[..ROWS]);
    }

    /// Decodes the part once, and multiplies it by ever shorter tiles of rows until none is left.
    #[inline(always)]
    fn many_rows<S: Simd>(&self, simd: S, part: Part, mut rows: Rows<S>, decoded: &mut [Pair<S>]) {
        self.decode(
            simd,
            part,
            #[inline(always)]
            |first, field, pair| decoded[first + field] = pair,
        );
        // Only the widest vectors come with the registers for eight rows.
        if 2 * S::i32s::LEN == PANEL {
            rows = tiles::<S, 8>(simd, decoded, rows);
        }
        rows = tiles::<S, 4>(simd, decoded, rows);
        rows = tiles::<S, 2>(simd, decoded, rows);
        tiles::<S, 1>(simd, decoded, rows);
    }

    /// Calls `take(first, field, pair)` for each pair of a part. The pair's index is `first + field`, where `first`
    /// is that of the first pair in its word. They come apart so that `field` is a constant once loops are unrolled.
    #[inline(always)]
    fn decode<S: Simd>(&self, simd: S, part: Part, take: impl FnMut(usize, usize, Pair<S>)) {
        let bits = self.format.bits();
        let (code_words, multiplier_words) = self.format.row_words(self.inputs);
        let first_word = part.panel * code_words + part.start * bits / WORD_BITS;
        let codes = &self.codes[first_word..][..2 * part.pairs * bits / WORD_BITS];
        if bits == 8 {
            decode_bytes(simd, codes, part.lane, take);
        } else {
            self.decode_nibbles(simd, codes, part, multiplier_words, take);
        }
    }

    #[inline(always)]
    fn decode_nibbles<S: Simd>(
        &self,
        simd: S,
        codes: &[[u32; PANEL]],
        part: Part,
        multiplier_words: usize,
        mut take: impl FnMut(usize, usize, Pair<S>),
    ) {
        const PAIRS_A_WORD: usize = NIBBLES_A_WORD / 2;
        // In a format with no blocks, the whole part is one block whose multiplier is one.
        let block_len = self.format.group_len().unwrap_or(DEPTH);
        let first_block = part.start / block_len;
        let mut first = 0;
        for (block, codes) in (first_block..).zip(codes.chunks(block_len / NIBBLES_A_WORD)) {
            let mut multipliers = [S::i16s::splat(simd, 1); 2];
            if multiplier_words > 0 {
                let words =
                    &self.multipliers[part.panel * multiplier_words + block / NIBBLES_A_WORD];
                multipliers[0] = multiplier::<S>(load(simd, words, part.lane, 0), block);
                multipliers[1] = multiplier::<S>(load(simd, words, part.lane, 1), block);
            }
            for words in codes {
                prefetch(words);
                let low: S::i16s = load(simd, words, part.lane, 0).bitcast();
                let high: S::i16s = load(simd, words, part.lane, 1).bitcast();
                for field in 0..PAIRS_A_WORD {
                    let to_top = TOP_NIBBLE - NIBBLE_BITS * field as u32;
                    let low = (low << to_top >> TOP_NIBBLE) * multipliers[0];
                    let high = (high << to_top >> TOP_NIBBLE) * multipliers[1];
                    take(first, field, [low, high]);
                }
                first += PAIRS_A_WORD;
            }
        }
    }
}

#[inline(always)]
fn decode_bytes<S: Simd>(
    simd: S,
    codes: &[[u32; PANEL]],
    lane: usize,
    mut take: impl FnMut(usize, usize, Pair<S>),
) {
    for (index, words) in codes.iter().enumerate() {
        prefetch(words);
        let low: S::i16s = load(simd, words, lane, 0).bitcast();
        let high: S::i16s = load(simd, words, lane, 1).bitcast();
        // A word's first pair is the low byte of each half, and its second pair the high byte.
        take(2 * index, 0, [low << 8 >> 8, high << 8 >> 8]);
        take(2 * index, 1, [low >> 8, high >> 8]);
    }
}

/// Takes a block's multiplier out of each channel's word, where it is stored less one, and repeats it for a pair.
#[inline(always)]
fn multiplier<S: Simd>(words: S::u32s, block: usize) -> S::i16s {
    let shift = (block % NIBBLES_A_WORD) as u32 * NIBBLE_BITS;
    let multiplier = ((words >> shift) & NIBBLE_MASK) + 1;
    (multiplier | (multiplier << u16::BITS)).bitcast()
}

/// Asks for both cache lines of the weights a page further on, where the processor's own prefetcher would stop.
#[inline(always)]
fn prefetch(words: &[u32; PANEL]) {
    prefetch_index(words, PAGE_WORDS);
    prefetch_index(words, PAGE_WORDS + LINE_WORDS);
}

/// Loads the low (0) or the high (1) vector of channels from `lane` on.
#[inline(always)]
fn load<S: Simd>(simd: S, words: &[u32; PANEL], lane: usize, vector: usize) -> S::u32s {
    S::u32s::from_slice(simd, &words[lane + vector * S::u32s::LEN..][..S::u32s::LEN])
}

#[inline(always)]
fn accumulate<S: Simd>(simd: S, sums: &mut Sums<S>, [low, high]: Pair<S>, inputs: InputPair) {
    let inputs: S::i16s = S::i32s::splat(simd, i32::from_le_bytes(inputs)).bitcast();
    *sums = [
        sums[0] + low.pairwise_dot_product(inputs),
        sums[1] + high.pairwise_dot_product(inputs),
    ];
}

#[inline(always)]
fn add_to_totals<S: Simd>(totals: &mut [Totals<S>], sums: &[Sums<S>]) {
    for (row, sums) in sums.iter().enumerate() {
        let [low, high] = totals[row];
        totals[row] = [
            low + S::f32s::float_from(sums[0]),
            high + S::f32s::float_from(sums[1]),
        ];
    }
}

/// Adds to the totals of as many whole tiles of rows as there are, and returns the rows that are left.
#[inline(always)]
fn tiles<'a, S: Simd, const ROWS: usize>(
    simd: S,
    pairs: &[Pair<S>],
    rows: Rows<'a, S>,
) -> Rows<'a, S> {
    let Rows { mut inputs, totals } = rows;
    let (whole, rest) = totals.as_chunks_mut::<ROWS>();
    for totals in whole {
        let tile = inputs.pairs::<ROWS>(pairs.len());
        let mut sums = [[S::i32s::splat(simd, 0); 2]; ROWS];
        for (step, &pair) in pairs.iter().enumerate() {
            for (row, sums) in tile.iter().zip(&mut sums) {
                accumulate(simd, sums, pair, row[step]);
            }
        }
        add_to_totals::<S>(totals, &sums);
        inputs = inputs.skip(ROWS * inputs.stride);
    }
    Rows {
        inputs,
        totals: rest,
    }
}

/// Scales and offsets one row's totals into the start of `row`, which may be shorter than they are.
#[inline(always)]
fn store<S: Simd>(simd: S, totals: &Totals<S>, scales: &[f32], offsets: &[f32], row: &mut [f32]) {
    let lanes = S::f32s::LEN;
    for (vector, target) in row.chunks_mut(lanes).take(2).enumerate() {
        let scales = S::f32s::from_slice(simd, &scales[vector * lanes..][..lanes]);
        let offsets = S::f32s::from_slice(simd, &offsets[vector * lanes..][..lanes]);
        let values = totals[vector] * scales + offsets;
        if target.len() == lanes {
            values.store_slice(target);
        } else {
            target.copy_from_slice(&values.as_slice()[..target.len()]);
        }
    }
}
