//! Weight formats, and weights packed in them.

use std::fmt;
use std::ops::Range;

use crate::{Result, ensure};

/// The block multipliers of LPBQ (low-power block quantization) run from one to this.
pub const MAX_MULTIPLIER: u8 = 16;
const MULTIPLIER_BITS: usize = 4;
const WORD_BYTES: usize = size_of::<u32>();
const LARGEST_HALF: f32 = half::f16::MAX.to_f32_const();

/// There is no 2-bit variant: the HTP accepts per-channel int2, and computes noise from it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum WeightBits {
    Four = 4,
    Eight = 8,
    Sixteen = 16,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum BlockSize {
    B16 = 16,
    B32 = 32,
    B64 = 64,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum WeightFormat {
    PerTensor(WeightBits),
    PerChannel(WeightBits),
    /// Each weight is `int4 * block multiplier * channel scale`.
    Lpbq(BlockSize),
    Half,
}

/// Counts the 32-bit words that hold `count` fields of `bits` bits. Rows are padded to whole words, for shaders.
pub fn words_for(count: usize, bits: usize) -> usize {
    (count * bits).div_ceil(32)
}

impl WeightFormat {
    pub fn bits(self) -> usize {
        match self {
            Self::PerTensor(bits) | Self::PerChannel(bits) => bits as usize,
            Self::Lpbq(_) => 4,
            Self::Half => 16,
        }
    }

    pub fn group_len(self) -> Option<usize> {
        match self {
            Self::Lpbq(size) => Some(size as usize),
            _ => None,
        }
    }

    /// Returns the lowest and highest code.
    pub fn code_range(self) -> (f32, f32) {
        match self.bits() {
            4 => (-8.0, 7.0),
            8 => (-127.0, 127.0),
            // The limit is 0x7f7f, so that a code still fits when it is split into two signed bytes.
            _ => (-32639.0, 32639.0),
        }
    }

    /// Returns the words of codes, and of multipliers, in a row of `inputs` weights.
    pub fn row_words(self, inputs: usize) -> (usize, usize) {
        (self.code_words(inputs), self.multiplier_words(inputs))
    }

    fn code_words(self, inputs: usize) -> usize {
        words_for(inputs, self.bits())
    }

    fn multiplier_words(self, inputs: usize) -> usize {
        match self.group_len() {
            Some(block) => words_for(inputs / block, MULTIPLIER_BITS),
            None => 0,
        }
    }

    /// Returns what a matrix takes in an artifact, scales included.
    pub fn bytes(self, outputs: usize, inputs: usize) -> u64 {
        let words = self.code_words(inputs) + self.multiplier_words(inputs);
        let row_bytes = WORD_BYTES as u64 * words as u64 + size_of::<f32>() as u64;
        outputs as u64 * row_bytes
    }

    /// Writes out one row's weights from its packed codes and multipliers.
    #[inline(always)]
    pub fn decode_row(self, codes: &[u8], multipliers: &[u8], scale: f32, row: &mut [f32]) {
        let pairs = codes.as_chunks::<2>().0;
        match (self, self.bits()) {
            (Self::Half, _) => fill(row, pairs, |&pair| {
                half::f16::from_le_bytes(pair).to_f32() * scale
            }),
            (_, 16) => fill(row, pairs, |&pair| {
                f32::from(i16::from_le_bytes(pair)) * scale
            }),
            (_, 8) => fill(row, codes, |&code| f32::from(code as i8) * scale),
            (Self::Lpbq(size), _) => {
                let blocks = row
                    .chunks_mut(size as usize)
                    .zip(codes.chunks(size as usize / 2));
                for (block, (row, codes)) in blocks.enumerate() {
                    let multiplier = nibble(multipliers, block) + 1;
                    decode_nibbles(codes, scale * f32::from(multiplier), row);
                }
            }
            _ => decode_nibbles(codes, scale, row),
        }
    }
}

#[inline(always)]
fn fill<T>(row: &mut [f32], codes: &[T], decode: impl Fn(&T) -> f32) {
    row.iter_mut()
        .zip(codes)
        .for_each(|(weight, code)| *weight = decode(code));
}

/// Works a word at a time, which compiles to one vector shift for eight weights.
#[inline(always)]
fn decode_nibbles(codes: &[u8], scale: f32, row: &mut [f32]) {
    let decode = |word: &[u8; 4]| -> [f32; 8] {
        std::array::from_fn(|index| {
            // Shifting a code to the top of the word and back down extends its sign.
            let at_top = i32::from_le_bytes(*word) << (28 - 4 * index);
            (at_top >> 28) as f32 * scale
        })
    };
    let words = codes.as_chunks::<4>().0;
    let (whole, rest) = row.as_chunks_mut::<8>();
    whole
        .iter_mut()
        .zip(words)
        .for_each(|(weights, word)| *weights = decode(word));
    if !rest.is_empty() {
        rest.copy_from_slice(&decode(&words[whole.len()])[..rest.len()]);
    }
}

#[inline(always)]
fn nibble(bytes: &[u8], index: usize) -> u8 {
    (bytes[index / 2] >> (index % 2 * 4)) & 0xf
}

impl fmt::Display for WeightFormat {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::PerTensor(_) => write!(formatter, "int{} per tensor", self.bits()),
            Self::PerChannel(_) => write!(formatter, "int{} per channel", self.bits()),
            Self::Lpbq(size) => write!(formatter, "int4 block {}", *size as usize),
            Self::Half => formatter.write_str("fp16"),
        }
    }
}

/// A quantized matrix, one output channel a row. Fields are packed from the low bits up.
#[derive(Clone, Debug, PartialEq)]
pub struct PackedWeight {
    format: WeightFormat,
    inputs: usize,
    codes: Vec<u8>,
    /// Each block has four bits, which hold its multiplier less one.
    multipliers: Vec<u8>,
    scales: Vec<f32>,
}

impl PackedWeight {
    /// This is the only constructor, so that every packed weight means to the HTP what it means to us.
    pub fn new(
        format: WeightFormat,
        inputs: usize,
        codes: Vec<u8>,
        multipliers: Vec<u8>,
        scales: Vec<f32>,
    ) -> Result<Self> {
        let weight = Self {
            format,
            inputs,
            codes,
            multipliers,
            scales,
        };
        ensure!(
            weight.has_right_size(),
            Artifact,
            "its size does not fit {format}"
        );
        weight.check_scales()?;
        weight.check_multipliers()?;
        Ok(weight)
    }

    fn has_right_size(&self) -> bool {
        let has_whole_blocks = self
            .format
            .group_len()
            .is_none_or(|block| self.inputs.is_multiple_of(block));
        has_whole_blocks
            && self.codes.len() == self.code_stride() * self.outputs()
            && self.multipliers.len() == self.multiplier_stride() * self.outputs()
    }

    fn check_scales(&self) -> Result<()> {
        let scales = &self.scales;
        let are_positive = scales.iter().all(|scale| scale.is_normal() && *scale > 0.0);
        ensure!(are_positive, Artifact, "a scale is not positive");
        if let WeightFormat::PerTensor(_) = self.format {
            let are_equal = scales.iter().all(|scale| *scale == scales[0]);
            ensure!(are_equal, Artifact, "its channels' scales differ");
        }
        Ok(())
    }

    /// The QNN provider takes a channel's largest block scale to be 16 channel scales, and silently rounds the other
    /// blocks onto that grid. So every channel must have a block at the largest multiplier.
    fn check_multipliers(&self) -> Result<()> {
        let Some(block_size) = self.format.group_len() else {
            return Ok(());
        };
        let blocks = self.inputs / block_size;
        for row in 0..self.outputs() {
            let has_largest =
                (0..blocks).any(|block| self.multiplier(row, block) == MAX_MULTIPLIER);
            ensure!(
                has_largest,
                Artifact,
                "a channel has no block at multiplier 16"
            );
        }
        Ok(())
    }

    /// Rounds rows of `inputs` values to fp16.
    pub fn from_floats(inputs: usize, values: &[f32]) -> Result<Self> {
        let mut codes = Vec::new();
        for row in values.chunks(inputs) {
            for &value in row {
                codes.extend(half::f16::from_f32(value).to_le_bytes());
            }
            codes.resize(codes.len().next_multiple_of(WORD_BYTES), 0);
        }
        let fits = values.iter().all(|value| value.abs() <= LARGEST_HALF);
        ensure!(fits, Recipe, "it is too large for fp16. Use 16a16w.");
        let scales = vec![1.0; values.len() / inputs];
        Self::new(WeightFormat::Half, inputs, codes, Vec::new(), scales)
    }

    /// Joins slices of rows into one matrix.
    pub fn concatenate(slices: Vec<Self>) -> Result<Self> {
        let format = slices[0].format;
        let inputs = slices[0].inputs;
        let code_bytes = slices.iter().map(|slice| slice.codes.len()).sum();
        let mut codes = Vec::with_capacity(code_bytes);
        let mut multipliers = Vec::new();
        let mut scales = Vec::new();
        for slice in slices {
            codes.extend(slice.codes);
            multipliers.extend(slice.multipliers);
            scales.extend(slice.scales);
        }
        Self::new(format, inputs, codes, multipliers, scales)
    }

    pub fn rows(&self, rows: Range<usize>) -> Self {
        Self {
            codes: self.code_bytes(rows.clone()).to_vec(),
            multipliers: self.multiplier_bytes(rows.clone()).to_vec(),
            scales: self.scales[rows].to_vec(),
            ..*self
        }
    }

    /// Replaces a channel with that of another quantization of the same matrix, in the same format.
    pub fn take_row(&mut self, other: &Self, row: usize) {
        assert!(self.format == other.format && !matches!(self.format, WeightFormat::PerTensor(_)));
        let codes = other.code_bytes(row..row + 1);
        let multipliers = other.multiplier_bytes(row..row + 1);
        self.codes[row * codes.len()..][..codes.len()].copy_from_slice(codes);
        self.multipliers[row * multipliers.len()..][..multipliers.len()]
            .copy_from_slice(multipliers);
        self.scales[row] = other.scales[row];
    }

    pub fn format(&self) -> WeightFormat {
        self.format
    }

    pub fn outputs(&self) -> usize {
        self.scales.len()
    }

    pub fn inputs(&self) -> usize {
        self.inputs
    }

    pub fn scales(&self) -> &[f32] {
        &self.scales
    }

    /// Returns the bytes of codes in a row.
    fn code_stride(&self) -> usize {
        WORD_BYTES * self.format.code_words(self.inputs)
    }

    /// Returns the bytes of multipliers in a row.
    fn multiplier_stride(&self) -> usize {
        WORD_BYTES * self.format.multiplier_words(self.inputs)
    }

    pub fn code_bytes(&self, rows: Range<usize>) -> &[u8] {
        let stride = self.code_stride();
        &self.codes[rows.start * stride..rows.end * stride]
    }

    pub fn multiplier_bytes(&self, rows: Range<usize>) -> &[u8] {
        let stride = self.multiplier_stride();
        &self.multipliers[rows.start * stride..rows.end * stride]
    }

    pub fn multiplier(&self, row: usize, block: usize) -> u8 {
        nibble(self.multiplier_bytes(row..row + 1), block) + 1
    }

    /// Returns the weights of the given rows, one after another.
    pub fn decode(&self, rows: impl ExactSizeIterator<Item = usize>) -> Vec<f32> {
        let mut values = vec![0.0; rows.len() * self.inputs];
        for (row, values) in rows.zip(values.chunks_mut(self.inputs)) {
            let codes = self.code_bytes(row..row + 1);
            let multipliers = self.multiplier_bytes(row..row + 1);
            self.format
                .decode_row(codes, multipliers, self.scales[row], values);
        }
        values
    }
}
