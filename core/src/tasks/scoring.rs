//! Scores an artifact against its original. The command and the package both do it through a [`Scorer`].

use std::sync::Arc;

use async_trait::async_trait;
use serde::Serialize;

use crate::Result;
use crate::artifact::Artifact;
use crate::backend::Backend;
use crate::checkpoint::Checkpoint;
use crate::report::{AudioQuality, Diagnostics, Quality};
use crate::runtime::{CodecStep, Step};
use crate::text::Windows;

/// How much of the data, and of the model, to score.
#[derive(Clone, Copy, Default)]
pub struct ScoringOptions {
    pub windows: Windows,
    pub codebooks: Option<usize>,
}

/// It holds the data, so that several files can be scored on the same.
#[async_trait(?Send)]
pub trait Scorer {
    async fn score(&self, scoring: Scoring<'_>) -> Result<Score>;
}

#[derive(Clone, Copy)]
pub struct Scoring<'a> {
    /// The original runs here. So does the simulator, unless there is a runner.
    pub backend: &'a Arc<dyn Backend>,
    pub artifact: &'a Artifact,
    /// The original, as [`super::confirm_reference`] gives it.
    pub reference: &'a Checkpoint,
    pub runner: Option<&'a dyn Runner>,
    /// Whether to find where the error arises too. Only the simulator can.
    pub diagnoses: bool,
    /// It is told the share of the work that is done.
    pub on_progress: &'a dyn Fn(f32),
}

/// Something other than the simulator that runs an artifact, such as the HTP.
pub trait Runner {
    /// The language model, with a cache of at least `context` tokens.
    fn language(&self, context: usize) -> Result<Box<dyn Step>>;

    fn codec(&self, codebooks: Option<usize>) -> Result<Box<dyn CodecStep>>;
}

#[derive(Serialize)]
#[serde(untagged)]
pub enum Score {
    Text {
        #[serde(flatten)]
        quality: Quality,
        #[serde(flatten)]
        diagnostics: Option<Diagnostics>,
    },
    Audio(AudioQuality),
}

impl Score {
    /// The figures that have a KL, if the task has one.
    pub fn with_kl(&self) -> Option<&Quality> {
        match self {
            Self::Text { quality, .. } => Some(quality),
            Self::Audio(_) => None,
        }
    }
}
