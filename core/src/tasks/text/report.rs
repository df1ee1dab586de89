//! A language model's report: its figures on text that calibration did not see, and what they mean.

use std::sync::Arc;

use async_trait::async_trait;

use super::calibration::built_in_windows;
use super::{Evaluation, probe};
use crate::Result;
use crate::artifact::{Artifact, Probe};
use crate::backend::cpu::Cpu;
use crate::quant::Precision;
use crate::report::{Diagnostics, Figures, Grade, Grades, Quality, Report, Sample, Wording};
use crate::runtime::{Generation, GenerationOptions, Simulator};
use crate::tasks::{Examiner, ReportRequest, Scoring};
use crate::text::{ChatOptions, Corpus, Message, Passage, Tokenizer};

const SAMPLE_PROMPT: &str = "What is the largest planet in the solar system?";
const SAMPLE_TOKENS: usize = 16;
/// The report has a fixed room in the file, and a token may be of any length.
const SAMPLE_BYTES: usize = 400;
/// The sample answer holds this much of the weights, and reads the rest again for each token.
pub const SAMPLE_MEMORY: u64 = 450_000_000;
/// No language model that gets its own tokens predicts ordinary text this badly.
const SENSELESS_PERPLEXITY: f64 = 1000.0;
/// Fewer calibration tokens than this leave the solver guessing.
const FEW_TOKENS: usize = 4096;
/// A value this far beyond its range shows that the calibration text was unlike the scored one.
const FAR_BEYOND_RANGE: f32 = 2.0;

pub(super) struct TextExaminer {
    pub tokenizer: Tokenizer,
    /// These windows were kept back from the user's text.
    pub held_out: Vec<Passage>,
}

#[async_trait(?Send)]
impl Examiner for TextExaminer {
    async fn probe(&self, artifact: &Artifact) -> Result<Probe> {
        probe::make(artifact, &self.tokenizer).await
    }

    async fn report(&self, request: ReportRequest<'_>) -> Result<Report> {
        let scoring = request.scoring;
        let built_in = self.built_in_passages(request).await?;
        let parts = if self.held_out.is_empty() { 1.0 } else { 2.0 };

        let mut diagnostics = Diagnostics::default();
        let on_progress = &|share: f32| (scoring.on_progress)(share / parts);
        let evaluation = Evaluation::new(
            Scoring {
                on_progress,
                ..scoring
            },
            &built_in,
        );
        let quality = evaluation.simulate(Some(&mut diagnostics)).await?;

        let mut own_data = None;
        if !self.held_out.is_empty() {
            let on_progress = &|share: f32| (scoring.on_progress)((1.0 + share) / parts);
            let evaluation = Evaluation::new(
                Scoring {
                    on_progress,
                    ..scoring
                },
                &self.held_out,
            );
            own_data = Some(Box::new(evaluation.simulate(None).await?));
        }

        let grades = Grades {
            built_in: grade(&quality),
            own: own_data.as_deref().map(grade),
        };
        let verdict = verdict(scoring.artifact, &grades, &quality, &diagnostics);
        let sample = self.sample_answer(scoring).await?;
        Ok(Report {
            figures: Figures::Text {
                quality,
                own_data,
                sample,
            },
            diagnostics,
            grade: grades.worse(),
            verdict,
        })
    }
}

impl TextExaminer {
    async fn built_in_passages(&self, request: ReportRequest<'_>) -> Result<Vec<Passage>> {
        let len = request
            .scoring
            .artifact
            .manifest
            .provenance
            .calibration_window_len;
        let text = Corpus::new(&[request.built_in.open("held-out.jsonl").await?]);
        let windows = text
            .windows(&self.tokenizer, built_in_windows(len), request.windows, len)
            .await?;
        Ok(windows.into_iter().map(Passage::whole).collect())
    }

    async fn sample_answer(
        &self,
        Scoring {
            backend, artifact, ..
        }: Scoring<'_>,
    ) -> Result<Sample> {
        let chat = ChatOptions {
            opens_reply: true,
            no_think: true,
            ..ChatOptions::transcript()
        };
        let prompt = self
            .tokenizer
            .encode_chat(&[Message::new("user", SAMPLE_PROMPT)], &chat)?;
        // The likeliest answer shows what quantization did, and a drawn one would show luck too.
        let options = GenerationOptions {
            max_tokens: SAMPLE_TOKENS,
            temperature: Some(0.0),
            ..Default::default()
        };
        let mut generation = Generation::new(&self.tokenizer, prompt, options)?;
        let context = generation.context_needed(artifact.language()?.max_position_embeddings)?;
        // A software adapter would spend a whole tile's work on each token.
        let backend = if backend.info().software {
            Arc::new(Cpu)
        } else {
            backend.clone()
        };
        let mut model = Simulator::within(SAMPLE_MEMORY, backend, artifact, context).await?;
        let mut answer = String::new();
        while let Some(text) = generation.next(&mut model).await? {
            answer += &text;
        }
        answer.truncate(answer.floor_char_boundary(SAMPLE_BYTES));
        Ok(Sample {
            prompt: SAMPLE_PROMPT.into(),
            answer,
        })
    }
}

fn grade(quality: &Quality) -> Grade {
    match quality.kl {
        ..0.02 => Grade::Excellent,
        ..0.15 => Grade::Good,
        ..0.6 => Grade::Degraded,
        _ => Grade::Ruined,
    }
}

fn verdict(
    artifact: &Artifact,
    grades: &Grades,
    quality: &Quality,
    diagnostics: &Diagnostics,
) -> String {
    let advice = advice(artifact, grades, diagnostics);
    let mut verdict = grades.verdict(Wording {
        data: "text",
        good: "it answers",
        ruined: "nonsense",
        advice,
    });
    if let Some(source) = &artifact.manifest.provenance.imported_from {
        verdict += &format!(
            " The original here is the {source} model, so this is the cost of moving it to the HTP's grid."
        );
    }
    if quality.ref_ppl > SENSELESS_PERPLEXITY {
        verdict += " But the original itself predicts text no better than chance: check that the tokenizer is its own.";
    }
    verdict
}

/// The likeliest cause of a poor grade, and what to try. It blames the user's text only if the figures point there.
fn advice(artifact: &Artifact, grades: &Grades, diagnostics: &Diagnostics) -> &'static str {
    let plan = &artifact.plan;
    let provenance = &artifact.manifest.provenance;
    let has_few_tokens =
        provenance.calibration_windows * provenance.calibration_window_len < FEW_TOKENS;
    let is_own_alone = provenance.own_windows == Some(provenance.calibration_windows);
    let suits_own_better = grades.own.is_some_and(|own| own < grades.built_in);
    let clips_far = diagnostics.clipping.worst_ratio > FAR_BEYOND_RANGE;
    if plan
        .activation_precisions()
        .any(|precision| precision == Precision::Uint8)
    {
        "The likely cause is 8-bit activations, which can't hold a language model's outliers. Try the recipe \
         16a4w-block."
    } else if plan.recipe.rotation.residual == Some(false) {
        "The likely cause is that rotation is off. Turn it on, or try the recipe 16a8w."
    } else if is_own_alone && (has_few_tokens || suits_own_better || clips_far) {
        "The likely cause is calibration on your text alone, which is too short or too narrow. Let the built-in \
         text be blended in."
    } else if has_few_tokens {
        "The likely causes are too few windows, and too few bits for this model. Try the standard effort with its \
         own number of windows, or the recipe 16a8w."
    } else {
        "The likely cause is that the weights have too few bits for this model. Try a larger budget, or the \
         recipe 16a8w."
    }
}
