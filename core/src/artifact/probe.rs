//! A short input that an artifact carries with its expected output, so that a device that computes wrongly is caught
//! before it answers anyone. The model's task makes it, and knows what it means.

use serde::{Deserialize, Serialize};

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Probe {
    /// These are the input's tokens or codes.
    pub symbols: Vec<u32>,
    /// Each of these is a sample of one output.
    pub expected: Vec<Vec<f32>>,
}
