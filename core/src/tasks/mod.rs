//! What a model is for. A task owns all that depends on that: its calibration data, its measure of quality, its probe
//! and its report. Shared code calls a [`Task`], and never asks which one it has.

mod clipping;
pub mod codec;
mod probe;
#[cfg(feature = "quantizer")]
mod quantizing;
mod reference;
mod scoring;
pub mod text;

use std::rc::Rc;

use async_trait::async_trait;

pub use self::probe::{Trace, trace};
#[cfg(feature = "quantizer")]
pub use self::quantizing::{DataRequest, Examiner, Prepared, Quantizing, ReportRequest};
pub use self::reference::confirm_reference;
pub use self::scoring::{Runner, Score, Scorer, Scoring, ScoringOptions};
use crate::Result;
use crate::artifact::Artifact;
use crate::interpreter::Input;
use crate::io::Source;
use crate::models::ModelConfig;

/// The task that a model does.
pub fn of(config: &ModelConfig) -> Box<dyn Task + '_> {
    match config {
        ModelConfig::Decoder(config) => Box::new(text::Text(config)),
        ModelConfig::Mimi(config) => Box::new(codec::Codec(config)),
    }
}

#[async_trait(?Send)]
pub trait Task {
    fn data_kind(&self) -> DataKind;

    /// What users call one position, such as "token".
    fn position_name(&self) -> &'static str;

    /// The command that a bundled runner gives when it is started with none.
    fn default_command(&self) -> &'static str;

    /// Refuses a setting that a user gave, if it means nothing for this task.
    fn allow(&self, setting: Setting) -> Result<()>;

    /// The input of an artifact's probe.
    fn probe_input(&self, artifact: &Artifact) -> Result<Input>;

    /// Loads the model on a runner, which checks the probe.
    fn load_on(&self, runner: &dyn Runner) -> Result<()>;

    /// Gets ready to score files of this model on the user's data. Bad data fails here, before any model runs.
    async fn scorer(
        &self,
        artifact: &Artifact,
        data: Vec<Rc<dyn Source>>,
        options: ScoringOptions,
    ) -> Result<Box<dyn Scorer>>;

    #[cfg(feature = "quantizer")]
    fn quantizing(&self) -> &dyn Quantizing;
}

/// The files that a task reads.
#[derive(Clone, Copy)]
pub struct DataKind {
    /// Such as "text".
    pub name: &'static str,
    /// Such as "WAV, FLAC, MP3 or Ogg".
    pub formats: &'static str,
    /// Whether a file of this name is one of them.
    pub has_extension: fn(&str) -> bool,
}

/// The settings that only some tasks have.
#[derive(Clone, Copy, PartialEq)]
pub enum Setting {
    /// The context, the prefill step or the shards to compile for.
    Steps,
    /// A limit on the KL.
    MaxKl,
}
