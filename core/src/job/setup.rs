//! All that a run settles before it reads a weight: the plan, the calibration data and what goes into the header.

use std::sync::Arc;

use serde_json::json;

use super::{Forecast, Options};
use crate::artifact::{Extras, Provenance};
use crate::backend::{Backend, DeviceInfo};
use crate::calibrate::cost::Workload;
use crate::calibrate::{Context, Method, Tuning};
use crate::checkpoint::Checkpoint;
use crate::checksum::checksum;
use crate::data::{Dataset, InputWindow};
use crate::interpreter::Loader;
use crate::recipe::Plan;
use crate::tasks::{self, Examiner, Prepared};
use crate::{Result, ensure};

pub(super) struct Job {
    /// This is the plan before any budget is spent.
    pub plan: Plan,
    pub extras: Extras,
    pub examiner: Box<dyn Examiner>,
    dataset: Dataset,
    method: Method,
    tuning: Tuning,
}

impl Job {
    pub async fn new(
        checkpoint: &Checkpoint,
        options: &Options,
        device: DeviceInfo,
    ) -> Result<Self> {
        let has_own_data = !options.calibration.is_empty();
        ensure!(
            has_own_data || !options.calibration_only,
            Input,
            "calibration is to use only your data, but none was given"
        );
        let plan = options.plan(checkpoint)?;
        let task = tasks::of(&checkpoint.config);
        let task = task.quantizing();
        let Prepared {
            dataset,
            mut extras,
            examiner,
        } = task.prepare(checkpoint, &options.data_request()).await?;
        extras.licence = checkpoint.licence().await?;
        extras.provenance = Provenance {
            hexquant_version: env!("CARGO_PKG_VERSION").into(),
            device,
            seed: options.seed,
            effort: format!("{:?}", options.effort).to_lowercase(),
            calibration_windows: dataset.fitted_count,
            own_windows: Some(dataset.own_count),
            calibration_window_len: dataset.windows[0].input.positions(&plan.network),
            calibration_checksum: InputWindow::checksum(dataset.fitted_windows()),
            weights_checksum: None,
            rotation_checksum: checkpoint
                .rotations
                .as_ref()
                .map(|rotations| rotations.checksum.clone()),
            imported_from: checkpoint.layout.prior_quantization().map(Into::into),
        };
        Ok(Self {
            plan,
            extras,
            examiner,
            dataset,
            method: options.method(),
            tuning: task.tuning(),
        })
    }

    /// The forecast for the data that has really been read.
    pub fn forecast(&self, checkpoint: &Checkpoint, options: &Options) -> Result<Forecast> {
        let workload = Workload::of(&self.dataset, &self.plan.network);
        Forecast::new(checkpoint, &self.plan, &self.extras, options, workload)
    }

    pub fn context<'a>(
        &'a self,
        backend: &'a Arc<dyn Backend>,
        plan: &'a Plan,
        loader: &'a Loader,
    ) -> Context<'a> {
        Context {
            backend,
            plan,
            loader,
            dataset: &self.dataset,
            method: self.method,
            tuning: self.tuning,
        }
    }

    /// A run on very few windows is meant to be quick, so its report scores no more than that.
    pub fn report_windows(&self) -> usize {
        self.method.report_windows.min(self.dataset.fitted_count)
    }

    /// A hash of everything that decides the artifact's weights.
    pub fn fingerprint(&self) -> String {
        let everything = json!([
            crate::BUILD,
            self.plan.config,
            self.plan.recipe,
            format!("{:?}", self.method),
            InputWindow::checksum(&self.dataset.windows),
            checksum(&self.extras.compressed_tokenizer),
            self.extras.chat,
            self.extras.licence,
            self.extras.provenance,
        ]);
        checksum(everything.to_string().as_bytes())
    }
}
