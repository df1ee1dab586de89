//! Formats of the key and value cache.

use serde::{Deserialize, Serialize};

use super::{Affine, Precision};

/// A per-token code is a signed byte.
const LOWEST_CODE: f32 = i8::MIN as f32;
const HIGHEST_CODE: f32 = i8::MAX as f32;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
#[cfg_attr(test, derive(ts_rs::TS))]
pub enum KvFormat {
    /// Each layer has one symmetric scale for its keys, and one for its values.
    Int8,
    /// A scale and a zero point for each position and head.
    Int8PerToken,
    Int16,
}

impl KvFormat {
    /// Returns the precision of the cache's static range. Per-token codes are made from 16-bit values.
    pub fn precision(self) -> Precision {
        match self {
            Self::Int8 => Precision::Uint8,
            Self::Int8PerToken | Self::Int16 => Precision::Uint16,
        }
    }

    pub fn code_bits(self) -> usize {
        match self {
            Self::Int8 | Self::Int8PerToken => 8,
            Self::Int16 => 16,
        }
    }

    /// Returns what one head takes at one position, with its f32 scale and int8 zero point if it has them.
    pub fn head_bytes(self, head_size: usize) -> usize {
        let code_bytes = head_size * self.code_bits() / 8;
        match self {
            Self::Int8PerToken => code_bytes + size_of::<f32>() + size_of::<i8>(),
            Self::Int8 | Self::Int16 => code_bytes,
        }
    }
}

/// How one cache turns values into codes.
///
/// A cache is the second operand of a product of two activations, which the HTP gets wrong without
/// any error if that operand is 16-bit and asymmetric. So a static grid is always symmetric.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct CacheEncoding {
    format: KvFormat,
    grid: Affine,
}

impl CacheEncoding {
    /// Returns `None` unless the grid is symmetric and has the format's precision.
    pub fn new(format: KvFormat, grid: Affine) -> Option<Self> {
        let fits_format = Some(grid.max_code()) == format.precision().max_code();
        (fits_format && grid.is_symmetric()).then_some(Self { format, grid })
    }

    pub fn format(self) -> KvFormat {
        self.format
    }

    /// Returns the grid of the codes or, for a per-token cache, the range that its values stay within.
    pub fn grid(self) -> Affine {
        self.grid
    }
}

/// The scale and zero point of one head at one position.
///
/// The arithmetic follows PyTorch's `quantized_decomposed.choose_qparams_per_token_asymmetric` and
/// `quantize_per_token` operation for operation, so that results are equal bit for bit.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct TokenScale {
    pub scale: f32,
    pub zero_point: i8,
}

impl TokenScale {
    #[inline(always)]
    pub fn choose(values: &[f32]) -> Self {
        let low = values.iter().fold(0.0_f32, |low, &value| low.min(value));
        let high = values.iter().fold(0.0_f32, |high, &value| high.max(value));
        let scale = ((high - low) / (HIGHEST_CODE - LOWEST_CODE)).max(f32::EPSILON);
        let low_steps = low / scale;
        let high_steps = high / scale;
        // Either end of the range could fix the zero point, and this test is how PyTorch picks one.
        let low_error = LOWEST_CODE + low_steps;
        let high_error = HIGHEST_CODE + high_steps;
        let zero_point = if low_error + high_error > 0.0 {
            LOWEST_CODE - low_steps
        } else {
            HIGHEST_CODE - high_steps
        };
        Self {
            scale,
            zero_point: zero_point.round_ties_even() as i8,
        }
    }

    #[inline(always)]
    pub fn encode(self, value: f32) -> i8 {
        // PyTorch widens the scale to f64, which decides values that lie close to a tie.
        let steps = f64::from(value) * f64::from(self.scale).recip();
        (steps + f64::from(self.zero_point)).round_ties_even() as i8
    }

    #[inline(always)]
    pub fn decode(self, code: i8) -> f32 {
        (f32::from(code) - f32::from(self.zero_point)) * self.scale
    }
}
