//! A codec's report: its figures on speech that calibration did not see, and what they mean.

use async_trait::async_trait;

use super::{CodecEvaluation, probe};
use crate::Result;
use crate::artifact::{Artifact, Probe};
use crate::audio::AudioReader;
use crate::report::{AudioQuality, Diagnostics, Figures, Grade, Grades, Report, Wording};
use crate::runtime::{CodecSimulator, CodecStep};
use crate::tasks::{Examiner, ReportRequest, Scoring};

const WORDING: Wording = Wording {
    data: "speech",
    good: "its decoder sounds",
    ruined: "noise",
    advice: "The likely cause is too few bits in the convolutions or the activations. Try the recipe mimi-w4-conv8 or 16a8w.",
};

pub(super) struct CodecExaminer {
    /// These samples were kept back from the user's audio.
    pub held_out: Vec<f32>,
}

#[async_trait(?Send)]
impl Examiner for CodecExaminer {
    async fn probe(&self, artifact: &Artifact) -> Result<Probe> {
        probe::make(artifact).await
    }

    async fn report(&self, request: ReportRequest<'_>) -> Result<Report> {
        let scoring = request.scoring;
        let speech = built_in_speech(request).await?;
        let total = speech.len() + self.held_out.len();
        let show = |done: usize| (scoring.on_progress)(done as f32 / total as f32);

        let mut diagnostics = Diagnostics::default();
        let quality = score(scoring, &speech, Some(&mut diagnostics), &show).await?;
        let mut own_data = None;
        if !self.held_out.is_empty() {
            own_data = Some(
                score(scoring, &self.held_out, None, &|done| {
                    show(speech.len() + done);
                })
                .await?,
            );
        }
        let grades = Grades {
            built_in: grade(&quality),
            own: own_data.as_ref().map(grade),
        };
        Ok(Report {
            figures: Figures::Audio { quality, own_data },
            diagnostics,
            grade: grades.worse(),
            verdict: grades.verdict(WORDING),
        })
    }
}

/// The samples fill whole frames.
async fn built_in_speech(request: ReportRequest<'_>) -> Result<Vec<f32>> {
    let artifact = request.scoring.artifact;
    let config = artifact.codec()?;
    let frames = request.windows * artifact.manifest.provenance.calibration_window_len;
    let file = request.built_in.open("held-out.ogg").await?;
    let mut reader = AudioReader::from_source(&*file, config.sampling_rate).await?;
    let mut speech = reader.read(frames * config.frame_len())?;
    speech.truncate(frames.min(speech.len() / config.frame_len()) * config.frame_len());
    Ok(speech)
}

/// `on_samples` is told how many samples are done.
async fn score(
    scoring: Scoring<'_>,
    speech: &[f32],
    diagnostics: Option<&mut Diagnostics>,
    on_samples: &dyn Fn(usize),
) -> Result<AudioQuality> {
    let Scoring {
        backend,
        artifact,
        reference,
        ..
    } = scoring;
    let mut model = CodecSimulator::new(backend.clone(), artifact, None)?;
    let mut evaluation = CodecEvaluation::new(backend.clone(), reference, None).await?;
    let step_len = CodecSimulator::FRAMES_AT_ONCE * model.config().frame_len();
    if let Some(diagnostics) = diagnostics {
        let first_step = &speech[..step_len.min(speech.len())];
        *diagnostics = evaluation
            .diagnose(&mut model, artifact, first_step)
            .await?;
    }
    for (step, samples) in speech.chunks(step_len).enumerate() {
        evaluation
            .add_frames(&mut model, step * CodecSimulator::FRAMES_AT_ONCE, samples)
            .await?;
        on_samples(step * step_len + samples.len());
    }
    Ok(evaluation.quality())
}

fn grade(quality: &AudioQuality) -> Grade {
    match (quality.sqnr_db, quality.first_code_agreement) {
        (32.0.., 0.97..) => Grade::Excellent,
        (20.0.., 0.85..) => Grade::Good,
        (10.0.., 0.6..) => Grade::Degraded,
        _ => Grade::Ruined,
    }
}
