//! What quantization cost, as it is stored in an artifact and shown to users.

use serde::{Deserialize, Serialize};

/// The quantized model's predictions against the float model's, on the same tokens.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Quality {
    /// The mean of KL(float || quantized), in nats.
    pub kl: f64,
    /// Its standard error over windows. One window gives none.
    pub kl_se: Option<f64>,
    pub ppl: f64,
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
    /// The mean over all tokens, and its standard error if each window is one draw.
    pub fn pooled(windows: &[Self]) -> (f64, Option<f64>) {
        let count = windows.len() as f64;
        let tokens: f64 = windows.iter().map(|window| window.tokens as f64).sum();
        let share = |window: &Self| window.tokens as f64 / tokens;
        let mean: f64 = windows.iter().map(|window| share(window) * window.kl).sum();
        let spread: f64 = windows
            .iter()
            .map(|window| (share(window) * (window.kl - mean)).powi(2))
            .sum();
        (
            mean,
            (windows.len() > 1).then(|| (spread * count / (count - 1.0)).sqrt()),
        )
    }
}

impl Quality {
    pub fn minus(&self, other: &Self) -> Difference {
        let pairs = self.by_window.iter().zip(&other.by_window);
        let gaps = Vec::from_iter(pairs.map(|(own, other)| WindowError {
            kl: own.kl - other.kl,
            ..*own
        }));
        let (kl, kl_se) = WindowError::pooled(&gaps);
        Difference { kl, kl_se }
    }
}

/// A quantized codec against the original.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct AudioQuality {
    /// Of the decoder's waveform, on the same codes, pooled over all the audio.
    pub sqnr_db: f64,
    /// How often the two encoders choose the same entry of the first codebook, and of any.
    pub first_code_agreement: f64,
    pub code_agreement: f64,
    pub codebooks: usize,
    pub seconds: f64,
}

/// On the built-in data that calibration never sees, and on a held-out part of the user's own, if there was enough.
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
pub struct PositionError {
    pub start: usize,
    pub end: usize,
    pub kl: f64,
}

/// Where the error arises.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Diagnostics {
    /// After each layer, the error of the residual stream as a share of its size, averaged over positions.
    /// For a codec, after each block of the encoder and then of the decoder.
    pub layer_errors: Vec<f32>,
    pub clipping: Clipping,
}

/// The activations that passed their static range.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Clipping {
    pub edges: usize,
    pub clipped_edges: usize,
    /// The edge that went furthest, and its largest value as a multiple of its range.
    pub worst_edge: Option<String>,
    pub worst_ratio: f32,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Sample {
    pub prompt: String,
    pub answer: String,
}

/// From the best to the worst.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Grade {
    Excellent,
    Good,
    Degraded,
    Ruined,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Report {
    #[serde(flatten)]
    pub figures: Figures,
    #[serde(flatten)]
    pub diagnostics: Diagnostics,
    pub grade: Grade,
    /// The grade in plain words, with the likely cause and a remedy if it is poor.
    pub verdict: String,
}
