//! Static, per-tensor encodings of activations.

use serde::{Deserialize, Serialize};

use crate::simd::{low_bits, max, min, vectorized};

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
#[cfg_attr(test, derive(ts_rs::TS))]
pub enum Precision {
    Uint8,
    Uint16,
    Fp16,
}

/// A grid on which `value = (code - zero_point) * scale`, for codes from zero to `max_code`.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Affine {
    scale: f32,
    zero_point: u16,
    max_code: u16,
}

/// The grid that an edge's values lie on.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(tag = "kind", rename_all = "lowercase")]
pub enum Encoding {
    Affine(Affine),
    Half,
}

/// No grid is narrower than this, which keeps the scale of an all-zero edge usable.
const MIN_SPAN: f32 = 1e-6;

impl Affine {
    /// Returns the grid that spans `low..=high` and holds zero exactly.
    pub fn spanning(low: f32, high: f32, max_code: u16) -> Self {
        let low = low.min(0.0);
        let high = high.max(0.0);
        let scale = (high - low).max(MIN_SPAN) / f32::from(max_code);
        Self {
            scale,
            zero_point: (-low / scale).round() as u16,
            max_code,
        }
    }

    /// Returns the grid with zero in its middle that reaches `magnitude` on both sides.
    pub fn symmetric(magnitude: f32, max_code: u16) -> Self {
        Self {
            scale: magnitude.max(MIN_SPAN) / f32::from(max_code / 2),
            zero_point: max_code / 2 + 1,
            max_code,
        }
    }

    /// Returns the grid from zero to one, with the power-of-two scale that the HTP fixes for Sigmoid and Softmax.
    pub fn unit(max_code: u16) -> Self {
        Self {
            scale: (f32::from(max_code) + 1.0).recip(),
            zero_point: 0,
            max_code,
        }
    }

    /// Rebuilds a stored grid, unless it is nonsense.
    pub fn from_parts(scale: f32, zero_point: u16, max_code: u16) -> Option<Self> {
        let is_sound = scale.is_normal() && scale > 0.0 && zero_point <= max_code;
        is_sound.then_some(Self {
            scale,
            zero_point,
            max_code,
        })
    }

    pub fn scale(self) -> f32 {
        self.scale
    }

    pub fn zero_point(self) -> u16 {
        self.zero_point
    }

    pub fn max_code(self) -> u16 {
        self.max_code
    }

    pub fn is_symmetric(self) -> bool {
        self.zero_point == self.max_code / 2 + 1
    }

    /// Returns the lowest and highest value on the grid.
    pub fn range(self) -> (f32, f32) {
        (self.decode(0), self.decode(self.max_code))
    }

    /// Returns the largest magnitude on the grid.
    pub fn magnitude(self) -> f32 {
        let (low, high) = self.range();
        high.max(-low)
    }

    pub fn encode(self, value: f32) -> u16 {
        (self.steps(value) + f32::from(self.zero_point)) as u16
    }

    #[inline(always)]
    pub fn decode(self, code: u16) -> f32 {
        (f32::from(code) - f32::from(self.zero_point)) * self.scale
    }

    /// The nearest value on the grid.
    #[inline(always)]
    pub fn round(self, value: f32) -> f32 {
        self.steps(value) * self.scale
    }

    /// Returns the nearest code, less the zero point.
    #[inline(always)]
    pub fn steps(self, value: f32) -> f32 {
        let lowest = -f32::from(self.zero_point);
        let highest = f32::from(self.max_code - self.zero_point);
        let nearest = (value * self.scale.recip()).round_ties_even();
        min(max(nearest, lowest), highest)
    }
}

impl Precision {
    /// The size of a value in the host's memory, where fp16 is held as f32.
    pub fn element_bytes(self) -> usize {
        match self {
            Self::Uint8 => 1,
            Self::Uint16 => 2,
            Self::Fp16 => 4,
        }
    }

    /// Returns the largest code, or `None` for floats.
    pub fn max_code(self) -> Option<u16> {
        match self {
            Self::Uint8 => Some(u8::MAX.into()),
            Self::Uint16 => Some(u16::MAX),
            Self::Fp16 => None,
        }
    }

    /// Returns the encoding of this precision that `grid` builds from the largest code.
    pub fn encoding(self, grid: impl FnOnce(u16) -> Affine) -> Encoding {
        match self.max_code() {
            Some(max_code) => Encoding::Affine(grid(max_code)),
            None => Encoding::Half,
        }
    }

    /// Returns how RoPE's cosines and sines reach a node of this precision.
    pub fn rotary_encoding(self) -> Encoding {
        self.encoding(|max_code| Affine::symmetric(1.0, max_code))
    }
}

impl Encoding {
    pub fn precision(self) -> Precision {
        match self {
            Self::Affine(grid) if grid.max_code == u16::MAX => Precision::Uint16,
            Self::Affine(_) => Precision::Uint8,
            Self::Half => Precision::Fp16,
        }
    }

    /// Returns the bytes of a value at the edge of an ONNX graph, where fp16 travels as f32.
    pub fn element_bytes(self) -> usize {
        self.precision().element_bytes()
    }

    pub fn to_bytes(self, values: &[f32]) -> Vec<u8> {
        match self {
            Self::Affine(grid) if self.precision() == Precision::Uint8 => values
                .iter()
                .map(|&value| grid.encode(value) as u8)
                .collect(),
            Self::Affine(grid) => {
                let mut bytes = vec![0; 2 * values.len()];
                let zero = f32::from(grid.zero_point);
                vectorized!(
                    for (code, &value) in bytes.as_chunks_mut().0.iter_mut().zip(values) {
                        *code = low_bits(grid.steps(value) + zero).to_le_bytes();
                    }
                );
                bytes
            }
            Self::Half => bytemuck::cast_slice(values).to_vec(),
        }
    }

    pub fn decode_bytes(self, bytes: &[u8]) -> Vec<f32> {
        match self {
            Self::Affine(grid) if self.precision() == Precision::Uint8 => {
                bytes.iter().map(|&code| grid.decode(code.into())).collect()
            }
            Self::Affine(grid) => {
                let mut values = vec![0.0; bytes.len() / 2];
                vectorized!(
                    for (value, &code) in values.iter_mut().zip(bytes.as_chunks().0) {
                        *value = grid.decode(u16::from_le_bytes(code));
                    }
                );
                values
            }
            Self::Half => bytemuck::pod_collect_to_vec(bytes),
        }
    }

    /// Replaces each value with the nearest on the grid.
    #[inline(always)]
    pub fn round_all(self, values: &mut [f32]) {
        match self {
            Self::Affine(grid) => values
                .iter_mut()
                .for_each(|value| *value = grid.round(*value)),
            Self::Half => values
                .iter_mut()
                .for_each(|value| *value = round_to_half(*value)),
        }
    }
}

/// The nearest finite fp16, in arithmetic that compiles to vectors, as a conversion there and back does not.
#[inline(always)]
fn round_to_half(value: f32) -> f32 {
    const LARGEST: f32 = half::f16::MAX.to_f32_const();
    const SMALLEST_NORMAL: f32 = half::f16::MIN_POSITIVE.to_f32_const();
    const EXPONENT_BITS: u32 = 0x7f80_0000;
    /// An f32 has 13 more bits than an fp16. So in a sum that is this much larger, its last bit is an fp16's step.
    const SHIFT: f32 = 1.5 * 8192.0;

    let value = value.clamp(-LARGEST, LARGEST);
    // Subnormal fp16s all have the step of the smallest normal one.
    let exponent = (value.to_bits() & EXPONENT_BITS).max(SMALLEST_NORMAL.to_bits());
    let shift = SHIFT * f32::from_bits(exponent);
    (value + shift - shift).copysign(value)
}
