//! What a task gives the quantizer.

use std::rc::Rc;

use async_trait::async_trait;

use super::Scoring;
use crate::Result;
use crate::artifact::{Artifact, Extras, Probe};
use crate::calibrate::cost::Workload;
use crate::calibrate::{Effort, Tuning};
use crate::checkpoint::Checkpoint;
use crate::data::{BuiltIn, Dataset};
use crate::io::Source;
use crate::recipe::Plan;
use crate::report::Report;
use crate::text::Windows;

#[async_trait(?Send)]
pub trait Quantizing {
    fn tuning(&self) -> Tuning;

    /// What the task puts into an artifact. A forecast needs only this, and not the data.
    async fn extras(&self, checkpoint: &Checkpoint) -> Result<Extras>;

    /// How much data [`Quantizing::prepare`] will make, if the user's files have enough.
    fn workload(&self, request: &DataRequest) -> Workload;

    /// The positions in each window that the report scores by default.
    fn report_window_len(&self) -> usize;

    /// The bytes of the original that the report holds at once, beside the artifact's.
    fn report_memory(&self, plan: &Plan) -> u64;

    /// Reads the calibration data.
    async fn prepare(&self, checkpoint: &Checkpoint, request: &DataRequest<'_>)
    -> Result<Prepared>;
}

/// What a user has chosen about the calibration data.
pub struct DataRequest<'a> {
    pub own: &'a [Rc<dyn Source>],
    /// Whether weights are fitted to the user's data alone.
    pub own_only: bool,
    pub built_in: &'a BuiltIn,
    pub windows: Windows,
    pub effort: Effort,
    /// How many windows of the user's data to keep back for the report.
    pub held_out_windows: usize,
    pub seed: u64,
}

pub struct Prepared {
    pub dataset: Dataset,
    /// These are as [`Quantizing::extras`] gives them.
    pub extras: Extras,
    pub examiner: Box<dyn Examiner>,
}

/// Examines an artifact once its weights are written. It holds the data that calibration never sees.
#[async_trait(?Send)]
pub trait Examiner {
    async fn probe(&self, artifact: &Artifact) -> Result<Probe>;

    async fn report(&self, request: ReportRequest<'_>) -> Result<Report>;
}

#[derive(Clone, Copy)]
pub struct ReportRequest<'a> {
    pub scoring: Scoring<'a>,
    pub built_in: &'a BuiltIn,
    /// How many windows of the built-in data to score. Each is as long as a calibration window.
    pub windows: usize,
}
