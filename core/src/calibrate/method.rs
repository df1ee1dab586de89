//! The settings of the method. An [`Effort`] decides how much work is done, and a task's [`Tuning`] suits it to the data.

use serde::{Deserialize, Serialize};

use crate::Result;
use crate::backend::{Accuracy, Backend, Matrix};
use crate::graph::EdgeRole;
use crate::quant::WeightFormat;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[cfg_attr(test, derive(ts_rs::TS))]
#[serde(rename_all = "lowercase")]
pub enum Effort {
    Fast,
    #[default]
    Standard,
    Max,
}

/// The settings that an effort stands for.
#[derive(Clone, Copy, Debug)]
pub struct Method {
    /// How much of the error so far each linear layer tries to undo. At zero, the float model need not run.
    pub drift_correction: f32,
    /// How many times each 4-bit matrix is rounded. See [`super::Scaling`].
    pub attempts: usize,
    /// The same for a matrix with no groups, whose sweep is cheaper and has only its scale to choose.
    pub channel_attempts: usize,
    pub balances: bool,
    /// How many positions of a window balancing looks at, if not all.
    pub balance_len: Option<usize>,
    /// How many short windows a budget measures each linear layer on.
    pub trial_windows: usize,
    /// Whether a trial follows a block's error to the model's output, or takes all blocks to matter alike.
    pub follows_trials: bool,
    pub report_windows: usize,
}

impl Effort {
    pub fn method(self) -> Method {
        let standard = Method {
            drift_correction: 0.5,
            attempts: 4,
            channel_attempts: 12,
            balances: true,
            balance_len: None,
            trial_windows: 2,
            follows_trials: true,
            report_windows: 4,
        };
        match self {
            Self::Fast => Method {
                drift_correction: 0.0,
                attempts: 1,
                channel_attempts: 1,
                balance_len: Some(192),
                trial_windows: 1,
                follows_trials: false,
                report_windows: 2,
                ..standard
            },
            Self::Standard => standard,
            Self::Max => Method {
                attempts: 16,
                channel_attempts: 16,
                trial_windows: 8,
                report_windows: 8,
                ..standard
            },
        }
    }
}

impl Method {
    pub(super) fn corrects_drift(&self) -> bool {
        self.drift_correction > 0.0
    }

    pub(super) fn attempts_for(&self, format: WeightFormat) -> usize {
        match (format.bits(), format.group_len()) {
            (4, Some(_)) => self.attempts,
            (4, None) => self.channel_attempts,
            // Beyond four bits, there is too little error to be worth another attempt.
            _ => 1,
        }
    }
}

/// What the method needs to know about a task's data.
#[derive(Clone, Copy)]
pub struct Tuning {
    /// How accurately linear layers are computed while windows go through them.
    pub accuracy: Accuracy,
    /// This multiplies the damping that sampling noise calls for.
    pub damping: f32,
    pub headroom: fn(EdgeRole) -> Headroom,
    pub error_measure: ErrorMeasure,
    /// The positions of a window on which a budget measures each linear layer.
    pub trial_len: usize,
    /// The positions of a window on which huge outliers are looked for, if such models may have any.
    pub outlier_len: Option<usize>,
}

/// The spare range that a 16-bit edge gets, for inputs that are unlike the calibration data.
///
/// The range is multiplied by `target_over_median * median magnitude / range`, kept between `least` and `most`. So a
/// range that outliers have already stretched gets less.
#[derive(Clone, Copy)]
pub struct Headroom {
    pub target_over_median: f32,
    pub least: f32,
    pub most: f32,
}

impl Headroom {
    pub const fn fixed(factor: f32) -> Self {
        Self {
            target_over_median: 0.0,
            least: factor,
            most: factor,
        }
    }
}

/// How a block's error is shown to users.
#[derive(Clone, Copy)]
pub enum ErrorMeasure {
    /// Each row counts the same, however large it is.
    ByRow,
    /// Each row counts by its energy.
    Pooled,
}

impl ErrorMeasure {
    /// The size of the error, as a share of the size of `expected`.
    pub(super) async fn share(
        self,
        backend: &dyn Backend,
        found: &Matrix,
        expected: &Matrix,
    ) -> Result<f32> {
        let squared = match self {
            Self::ByRow => backend.relative_errors(&[[found, expected]]).await?[0],
            Self::Pooled => backend.pooled_error(found, expected).await?,
        };
        Ok(squared.sqrt())
    }
}
