//! The task of an audio codec: to turn audio into codes, and codes back into audio.

#[cfg(feature = "quantizer")]
mod calibration;
mod evaluation;
mod probe;
#[cfg(feature = "quantizer")]
mod report;

use std::rc::Rc;

use async_trait::async_trait;

pub use self::evaluation::CodecEvaluation;
pub use self::probe::check_probe;
use super::{DataKind, Runner, Score, Scorer, Scoring, ScoringOptions, Setting, Task};
use crate::artifact::Artifact;
use crate::audio::{AudioReader, has_audio_extension};
use crate::interpreter::Input;
use crate::io::Source;
use crate::models::Mimi;
use crate::runtime::CodecSimulator;
use crate::{Result, ensure, error};

pub(super) struct Codec<'a>(pub &'a Mimi);

#[async_trait(?Send)]
impl Task for Codec<'_> {
    fn data_kind(&self) -> DataKind {
        DataKind {
            name: "audio",
            formats: "WAV, FLAC, MP3 or Ogg",
            has_extension: has_audio_extension,
        }
    }

    fn position_name(&self) -> &'static str {
        "frame"
    }

    fn default_command(&self) -> &'static str {
        "verify"
    }

    fn allow(&self, setting: Setting) -> Result<()> {
        Err(match setting {
            Setting::Steps => error!(Input, "a codec has no context, prefill or shards to choose"),
            Setting::MaxKl => error!(Input, "a codec has no KL. Leave --max-kl out."),
        })
    }

    fn probe_input(&self, _artifact: &Artifact) -> Result<Input> {
        Ok(Input::Samples(probe::tone(self.0)))
    }

    fn load_on(&self, runner: &dyn Runner) -> Result<()> {
        runner.codec(None).map(drop)
    }

    async fn scorer(
        &self,
        _artifact: &Artifact,
        clips: Vec<Rc<dyn Source>>,
        options: ScoringOptions,
    ) -> Result<Box<dyn Scorer>> {
        let has_windows = options.windows.count.is_some() || options.windows.len.is_some();
        ensure!(
            !has_windows,
            Input,
            "a codec is scored on all of the audio. Leave the windows out."
        );
        Ok(Box::new(CodecScorer {
            clips,
            codebooks: options.codebooks,
        }))
    }

    #[cfg(feature = "quantizer")]
    fn quantizing(&self) -> &dyn super::Quantizing {
        self
    }
}

struct CodecScorer {
    clips: Vec<Rc<dyn Source>>,
    codebooks: Option<usize>,
}

#[async_trait(?Send)]
impl Scorer for CodecScorer {
    async fn score(&self, scoring: Scoring<'_>) -> Result<Score> {
        let Scoring {
            backend,
            artifact,
            reference,
            ..
        } = scoring;
        let mut model = match scoring.runner {
            Some(runner) => runner.codec(self.codebooks)?,
            None => Box::new(CodecSimulator::new(
                backend.clone(),
                artifact,
                self.codebooks,
            )?),
        };
        let mut evaluation =
            CodecEvaluation::new(backend.clone(), reference, Some(model.codebooks())).await?;
        for (index, file) in self.clips.iter().enumerate() {
            let clip = AudioReader::from_source(&**file, model.config().sampling_rate).await?;
            let on_progress =
                |share| (scoring.on_progress)((index as f32 + share) / self.clips.len() as f32);
            evaluation.add(&mut *model, clip, &on_progress).await?;
        }
        Ok(Score::Audio(evaluation.quality()))
    }
}
