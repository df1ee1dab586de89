//! The report: scores a finished artifact on text that calibration did not see, and says what that means.

use crate::Result;
use crate::quant::Precision;
use crate::recipe::Plan;
use crate::report::{Diagnostics, Grade, Report, Sample};
use crate::runtime::{Evaluation, Generation, GenerationOptions, Simulator};
use crate::text::{Message, Tokenizer};

const SAMPLE_PROMPT: &str = "What is the largest planet in the solar system?";
const SAMPLE_TOKENS: usize = 16;

pub async fn assess(evaluation: Evaluation<'_>, tokenizer: &Tokenizer) -> Result<Report> {
    let mut diagnostics = Diagnostics::default();
    let quality = evaluation.simulate(Some(&mut diagnostics)).await?;
    let grade = match quality.kl {
        ..0.02 => Grade::Excellent,
        ..0.15 => Grade::Good,
        ..0.6 => Grade::Degraded,
        _ => Grade::Ruined,
    };
    let provenance = &evaluation.artifact.manifest.provenance;
    let advice = advice(
        &evaluation.artifact.plan,
        provenance.calibration_windows * provenance.calibration_window_len,
        &diagnostics,
    );
    let verdict = match grade {
        Grade::Excellent => "Excellent: it is hard to tell from the original.".into(),
        Grade::Good => "Good: it answers much as the original does.".into(),
        Grade::Degraded => format!("Degraded: it is noticeably worse than the original. {advice}"),
        Grade::Ruined => format!("Ruined: expect nonsense from it. {advice}"),
    };

    Ok(Report { quality, diagnostics, sample: sample(&evaluation, tokenizer).await?, grade, verdict })
}

/// The likeliest cause of a poor grade, and what to try.
fn advice(plan: &Plan, calibration_tokens: usize, diagnostics: &Diagnostics) -> &'static str {
    if plan.choices.iter().any(|choice| choice.kv.is_none() && choice.precision == Precision::Uint8) {
        "The likely cause is 8-bit activations, which can't hold a language model's outliers. Try the recipe 16a4w-block."
    } else if plan.recipe.rotation.residual == Some(false) {
        "The likely cause is that rotation is off. Turn it on, or try the recipe 16a8w."
    } else if calibration_tokens < 4096 || diagnostics.clipping.worst_ratio > 2.0 {
        "The likely cause is calibration text that is too short or too narrow. Try the built-in text with the recipe auto."
    } else {
        "The likely cause is that the weights have too few bits for this model. Try a larger budget, or the recipe 16a8w."
    }
}

async fn sample(evaluation: &Evaluation<'_>, tokenizer: &Tokenizer) -> Result<Sample> {
    let prompt = tokenizer.encode_chat(&[Message::new("user", SAMPLE_PROMPT)], true)?;
    let options = GenerationOptions { max_tokens: SAMPLE_TOKENS, ..Default::default() };
    let mut generation = Generation::new(tokenizer, prompt, options)?;
    let context = generation.context_needed(evaluation.artifact.plan.config.max_positions())?;
    let mut model = Simulator::new(evaluation.backend.clone(), evaluation.artifact, context).await?;
    let mut answer = String::new();
    while let Some(text) = generation.next(&mut model).await? {
        answer += &text;
    }
    // The report has a fixed room in the file, and a token may be any length.
    answer.truncate(answer.floor_char_boundary(400));
    Ok(Sample { prompt: SAMPLE_PROMPT.into(), answer })
}
