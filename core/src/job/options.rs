//! What a user may choose about a run.

use std::rc::Rc;

use crate::calibrate::{Effort, Method};
use crate::checkpoint::Checkpoint;
use crate::data::BuiltIn;
use crate::io::Source;
use crate::recipe::{Plan, Recipe};
use crate::tasks::DataRequest;
use crate::text::Windows;
use crate::{Result, ensure};

const DEFAULT_ACTIVATION_MEMORY: u64 = 400_000_000;

pub struct Options {
    pub recipe: Recipe,
    pub effort: Effort,
    /// These settings take the place of the effort's own, to measure what a part of the method is worth.
    pub method: Option<Method>,
    /// The user's own data. Audio takes the place of the built-in speech, and text gets the built-in text beside it.
    pub calibration: Vec<Rc<dyn Source>>,
    /// Fits the weights to the user's text alone, as other quantizers do. Plain text then makes chat worse.
    pub calibration_only: bool,
    pub built_in: BuiltIn,
    pub windows: Windows,
    /// The seed chooses the random rotations.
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
            method: None,
            calibration: Vec::new(),
            calibration_only: false,
            built_in: BuiltIn::default(),
            windows: Windows::default(),
            seed: 0,
            report: true,
            activation_memory: DEFAULT_ACTIVATION_MEMORY,
        }
    }

    pub(super) fn method(&self) -> Method {
        self.method.unwrap_or(self.effort.method())
    }

    pub(super) fn data_request(&self) -> DataRequest<'_> {
        DataRequest {
            own: &self.calibration,
            own_only: self.calibration_only,
            built_in: &self.built_in,
            windows: self.windows,
            effort: self.effort,
            held_out_windows: self.method().report_windows,
            seed: self.seed,
        }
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
