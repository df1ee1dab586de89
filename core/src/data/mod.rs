//! Calibration data: the windows that a model is run on while it is quantized. A model's task makes them.

mod built_in;
pub mod speech;

pub use built_in::BuiltIn;

use crate::checksum::checksum;
use crate::graph::Form;
use crate::interpreter::Input;

pub struct Dataset {
    pub windows: Vec<InputWindow>,
    /// Weights are fitted to this many windows, from the first on. The rest only widen the ranges of activations.
    pub fitted_count: usize,
    /// This many windows, from the first on, are the user's.
    pub own_count: usize,
    /// How many rows tell the solver something new, if the data repeats itself.
    pub distinct_rows: Option<usize>,
}

/// One window of calibration data.
pub struct InputWindow {
    pub input: Input,
    pub emphasis: Emphasis,
    /// If the model makes codes of it, this many of their codebooks are decoded.
    pub codebooks: Option<usize>,
}

/// How much a window counts for in the statistics of each form of weight.
#[derive(Clone, Copy)]
pub struct Emphasis {
    pub matrices: f32,
    pub convolutions: f32,
}

impl Dataset {
    pub fn fitted_windows(&self) -> &[InputWindow] {
        &self.windows[..self.fitted_count]
    }
}

impl InputWindow {
    /// A window that counts as much as any other.
    pub fn plain(input: Input) -> Self {
        Self {
            input,
            emphasis: Emphasis {
                matrices: 1.0,
                convolutions: 1.0,
            },
            codebooks: None,
        }
    }

    pub fn checksum(windows: &[Self]) -> String {
        let each: String = windows
            .iter()
            .map(|window| checksum(window.input.bytes()))
            .collect();
        checksum(each.as_bytes())
    }
}

impl Emphasis {
    pub fn on(self, form: &Form) -> f32 {
        if *form == Form::Matrix {
            self.matrices
        } else {
            self.convolutions
        }
    }
}
