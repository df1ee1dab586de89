//! What a user may choose about a run.

use std::rc::Rc;

use serde::{Deserialize, Serialize};

use super::BuiltIn;
use crate::checkpoint::Checkpoint;
use crate::io::Source;
use crate::recipe::{Plan, Recipe};
use crate::text::Windows;
use crate::{Result, ensure};

pub struct Options {
    pub recipe: Recipe,
    pub effort: Effort,
    /// The user's own data. Audio takes the place of the built-in speech, and text gets the built-in text beside it.
    pub calibration: Vec<Rc<dyn Source>>,
    /// Fits the weights to the user's text alone, as other quantizers do. Plain text then makes chat worse.
    pub calibration_only: bool,
    pub built_in: BuiltIn,
    pub windows: Windows,
    /// Chooses the rotations.
    pub seed: u64,
    pub report: bool,
    /// The bytes of calibration activations to hold. The rest wait on disk, which changes no bit of the result.
    pub activation_memory: u64,
}

impl Options {
    pub fn new(recipe: Recipe) -> Self {
        Self {
            recipe,
            effort: Effort::default(),
            calibration: Vec::new(),
            calibration_only: false,
            built_in: BuiltIn::default(),
            windows: Windows::default(),
            seed: 0,
            report: true,
            activation_memory: 400_000_000,
        }
    }

    /// How many windows to calibrate on, if the text has them and the user names no number.
    pub(super) fn default_windows(&self, plan: &Plan) -> usize {
        let usual = self.effort.method().default_windows;
        if plan.graph.is_codec() {
            return self.effort.method().audio_windows;
        }
        // The built-in text must stand for every kind of text, so more of it helps.
        if self.effort == Effort::Standard && self.calibration.is_empty() {
            2 * usual
        } else {
            usual
        }
    }

    /// Whether each window of the user's text is joined by one of the built-in text.
    pub(super) fn blends(&self, plan: &Plan) -> bool {
        !self.calibration.is_empty() && !self.calibration_only && !plan.graph.is_codec()
    }

    pub(super) fn plan(&self, checkpoint: &Checkpoint) -> Result<Plan> {
        let mut recipe = self.recipe.clone();
        if checkpoint.rotations.is_some() {
            ensure!(
                recipe.rotation.residual != Some(false)
                    && recipe.rotation.fold_gains != Some(false),
                Recipe,
                "a learned rotation needs the residual stream rotated and gains folded. Take `residual` and \
                 `fold_gains` out of the recipe."
            );
            // It was learned with folded gains, and is too dense to undo at run time.
            recipe.rotation.fold_gains = Some(true);
        }
        Plan::new(&checkpoint.config, &recipe)
    }
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
#[cfg_attr(test, derive(ts_rs::TS))]
pub enum Effort {
    Fast,
    #[default]
    Standard,
    Max,
}

/// The settings that an effort stands for.
#[derive(Clone, Copy)]
pub(super) struct Method {
    pub default_windows: usize,
    pub audio_windows: usize,
    /// How much of the error so far each layer tries to undo. At zero the float model is not run.
    pub drift_correction: f32,
    /// How many times each 4-bit matrix is rounded. See [`super::solver::Scaling`].
    pub attempts: usize,
    /// The same for one with no blocks, whose sweep is cheaper and has only its scale to choose.
    pub channel_attempts: usize,
    /// How much of a window balancing looks at.
    pub balance_len: usize,
    /// The short windows on which a budget measures each layer.
    pub probe_windows: usize,
    /// Whether that follows each block's error to the logits, or takes all blocks to matter alike.
    pub probe_to_logits: bool,
    pub report_windows: usize,
}

impl Effort {
    pub(super) fn method(self) -> Method {
        match self {
            Self::Fast => Method {
                default_windows: 4,
                audio_windows: 6,
                drift_correction: 0.0,
                attempts: 1,
                channel_attempts: 1,
                balance_len: 192,
                probe_windows: 1,
                probe_to_logits: false,
                report_windows: 2,
            },
            Self::Standard => Method {
                default_windows: 32,
                audio_windows: 24,
                drift_correction: 0.5,
                attempts: 4,
                channel_attempts: 12,
                balance_len: usize::MAX,
                probe_windows: 2,
                probe_to_logits: true,
                report_windows: 4,
            },
            Self::Max => Method {
                default_windows: 128,
                audio_windows: 96,
                drift_correction: 0.5,
                attempts: 16,
                channel_attempts: 16,
                balance_len: usize::MAX,
                probe_windows: 8,
                probe_to_logits: true,
                report_windows: 8,
            },
        }
    }
}
