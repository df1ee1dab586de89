//! What quantization cost, as it is stored in an artifact and shown to users.

mod tally;
mod verdict;

use serde::{Deserialize, Serialize};

pub use tally::Tally;
pub use verdict::{Grades, Wording};

/// The quantized model's predictions against the float model's, on the same tokens.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[cfg_attr(test, derive(ts_rs::TS))]
pub struct Quality {
    /// The mean Kullback-Leibler divergence, KL(float || quantized), in nats.
    pub kl: f64,
    /// The standard error of `kl` over windows. One window gives none.
    pub kl_se: Option<f64>,
    /// The quantized model's perplexity.
    pub ppl: f64,
    /// The float model's perplexity.
    pub ref_ppl: f64,
    /// How often both models rank the same token first.
    pub top1: f64,
    pub windows: usize,
    /// The context length that was checked.
    pub window_len: usize,
    /// How many positions were scored. Of a conversation, only the replies are.
    #[serde(default)]
    pub tokens: usize,
    pub by_position: Vec<PositionError>,
    #[serde(skip)]
    pub by_window: Vec<WindowError>,
}

/// The mean KL of one window's scored tokens.
#[derive(Clone, Copy, Debug)]
pub struct WindowError {
    pub kl: f64,
    pub tokens: usize,
}

/// One file's KL less another's, on the same windows.
#[derive(Clone, Copy, Debug, Serialize)]
pub struct Difference {
    pub kl: f64,
    /// Hard windows are hard for both files, so this is far below either file's own standard error.
    pub kl_se: Option<f64>,
}

impl WindowError {
    /// Returns the mean over all tokens, and its standard error if each window is one draw.
    pub fn pooled(windows: &[Self]) -> (f64, Option<f64>) {
        let count = windows.len() as f64;
        let tokens: f64 = windows.iter().map(|window| window.tokens as f64).sum();
        let share = |window: &Self| window.tokens as f64 / tokens;
        let mean: f64 = windows.iter().map(|window| share(window) * window.kl).sum();
        if windows.len() < 2 {
            return (mean, None);
        }
        let deviation = |window: &Self| share(window) * (window.kl - mean);
        let spread: f64 = windows.iter().map(|window| deviation(window).powi(2)).sum();
        let variance = spread * count / (count - 1.0);
        (mean, Some(variance.sqrt()))
    }
}

impl Quality {
    /// Compares two files that were scored on the same windows, window by window.
    pub fn minus(&self, other: &Self) -> Difference {
        let mut gaps = Vec::new();
        for (own, other) in self.by_window.iter().zip(&other.by_window) {
            gaps.push(WindowError {
                kl: own.kl - other.kl,
                tokens: own.tokens,
            });
        }
        let (kl, kl_se) = WindowError::pooled(&gaps);
        Difference { kl, kl_se }
    }
}

/// A quantized codec against the original.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[cfg_attr(test, derive(ts_rs::TS))]
pub struct AudioQuality {
    /// The signal-to-quantization-noise ratio of the decoder's waveform, on the same codes, pooled over all the audio.
    pub sqnr_db: f64,
    /// How often the two encoders choose the same entry of the first codebook, and of any.
    pub first_code_agreement: f64,
    pub code_agreement: f64,
    pub codebooks: usize,
    pub seconds: f64,
}

/// The quality on built-in data that calibration never sees. `own_data` is that on a held-out part of the user's own, if
/// there was enough.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(untagged)]
pub enum Figures {
    Text {
        #[serde(flatten)]
        quality: Quality,
        #[serde(default, skip_serializing_if = "Option::is_none")]
        own_data: Option<Box<Quality>>,
        sample: Sample,
    },
    Audio {
        #[serde(flatten)]
        quality: AudioQuality,
        #[serde(default, skip_serializing_if = "Option::is_none")]
        own_data: Option<AudioQuality>,
    },
}

/// The mean KL of the positions `start..end`.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[cfg_attr(test, derive(ts_rs::TS))]
pub struct PositionError {
    pub start: usize,
    pub end: usize,
    pub kl: f64,
}

/// Where the error arises.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[cfg_attr(test, derive(ts_rs::TS))]
pub struct Diagnostics {
    /// After each layer, the error of the residual stream as a share of its size, averaged over positions.
    /// A codec has one after each block of the encoder and then of the decoder.
    pub layer_errors: Vec<f32>,
    pub clipping: Clipping,
}

/// The activations that passed their static range.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[cfg_attr(test, derive(ts_rs::TS))]
pub struct Clipping {
    pub edges: usize,
    pub clipped_edges: usize,
    /// The edge that went furthest, and its largest value as a multiple of its range.
    pub worst_edge: Option<String>,
    pub worst_ratio: f32,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
#[cfg_attr(test, derive(ts_rs::TS))]
pub struct Sample {
    pub prompt: String,
    pub answer: String,
}

/// The grades are ordered from the best to the worst.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
#[cfg_attr(test, derive(ts_rs::TS))]
pub enum Grade {
    Excellent,
    Good,
    Degraded,
    Ruined,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
#[cfg_attr(test, derive(ts_rs::TS))]
pub struct Report {
    #[serde(flatten)]
    #[cfg_attr(test, ts(skip))]
    pub figures: Figures,
    #[serde(flatten)]
    pub diagnostics: Diagnostics,
    pub grade: Grade,
    /// The grade in plain words, with the likely cause and a remedy if it is poor.
    pub verdict: String,
}

/// The ratio of a signal's energy to that of its error, in decibels.
pub fn decibels(expected: &[f32], found: &[f32]) -> f64 {
    let mut energies = Energies::default();
    energies.add(expected, found);
    energies.decibels()
}

/// The energy of a signal, and that of its error.
#[derive(Default)]
pub struct Energies {
    signal: f64,
    noise: f64,
}

impl Energies {
    pub fn add(&mut self, expected: &[f32], found: &[f32]) {
        for (&expected, &found) in expected.iter().zip(found) {
            self.signal += f64::from(expected).powi(2);
            self.noise += f64::from(expected - found).powi(2);
        }
    }

    pub fn decibels(&self) -> f64 {
        /// This keeps the ratio finite for silence, and for no error at all.
        const LEAST: f64 = 1e-30;
        10.0 * (self.signal.max(LEAST) / self.noise.max(LEAST)).log10()
    }
}
