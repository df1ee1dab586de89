//! The report: scores a finished artifact on data that calibration did not see, and says what that means.

use std::rc::Rc;

use super::BuiltIn;
use super::job::{Job, built_in_windows};
use crate::Result;
use crate::artifact::Artifact;
use crate::audio::AudioReader;
use crate::backend::Backend;
use crate::backend::cpu::Cpu;
use crate::checkpoint::Checkpoint;
use crate::quant::Precision;
use crate::report::{AudioQuality, Diagnostics, Figures, Grade, Quality, Report, Sample};
use crate::runtime::{
    CodecEvaluation, CodecSimulator, CodecStep, Evaluation, Generation, GenerationOptions,
    Simulator,
};
use crate::text::{ChatOptions, Corpus, Message, Passage, Tokenizer};

const SAMPLE_PROMPT: &str = "What is the largest planet in the solar system?";
const SAMPLE_TOKENS: usize = 16;
/// The weights that the sample answer holds. It reads the rest again for each token.
pub const SAMPLE_MEMORY: u64 = 450_000_000;
/// No language model that gets its own tokens predicts ordinary text this badly.
const SENSELESS_PERPLEXITY: f64 = 1000.0;
/// Fewer calibration tokens than this leave the solver guessing.
const FEW_TOKENS: usize = 4096;
/// The frames of audio that are scored at once.
const FRAMES: usize = 32;

pub struct Assessment<'a> {
    pub backend: Rc<dyn Backend>,
    pub artifact: &'a Artifact,
    pub reference: &'a Checkpoint,
    pub job: &'a Job,
    pub built_in: &'a BuiltIn,
    pub on_progress: &'a dyn Fn(f32),
}

impl Assessment<'_> {
    pub async fn report(&self) -> Result<Report> {
        match &self.job.tokenizer {
            Some(tokenizer) => self.of_text(tokenizer).await,
            None => self.of_audio().await,
        }
    }

    /// How many windows of the built-in data to score, and their length.
    fn extent(&self) -> (usize, usize) {
        let count = self
            .job
            .method
            .report_windows
            .min(self.job.data.windows.len());
        (
            count,
            self.artifact.manifest.provenance.calibration_window_len,
        )
    }

    async fn of_audio(&self) -> Result<Report> {
        let config = self.artifact.codec()?;
        let (count, len) = self.extent();
        let wanted = count * len * config.frame_len();
        let file = self.built_in.held_out(true).await?;
        let mut speech = AudioReader::from_source(&*file, config.sampling_rate)
            .await?
            .read(wanted)?;
        speech.truncate((speech.len() / config.frame_len() * config.frame_len()).min(wanted));

        let own = &self.job.data.held_out_audio;
        let total = (speech.len() + own.len()) as f32;
        let mut diagnostics = Diagnostics::default();
        let show = |done: usize| (self.on_progress)(done as f32 / total);
        let quality = self
            .score_audio(&speech, Some(&mut diagnostics), &show)
            .await?;
        let own_data = match own.is_empty() {
            true => None,
            false => Some(
                self.score_audio(own, None, &|done| show(speech.len() + done))
                    .await?,
            ),
        };
        let grades = Grades {
            built_in: grade_audio(&quality),
            own: own_data.as_ref().map(grade_audio),
        };
        let advice = "The likely cause is too few bits in the convolutions or the activations. Try the recipe \
            mimi-w4-conv8 or 16a8w.";
        let verdict = grades.verdict("speech", "its decoder sounds", "noise", advice);
        Ok(Report {
            figures: Figures::Audio { quality, own_data },
            diagnostics,
            grade: grades.worse(),
            verdict,
        })
    }

    /// `on_progress` is told how many samples are done.
    async fn score_audio(
        &self,
        speech: &[f32],
        diagnostics: Option<&mut Diagnostics>,
        on_progress: &dyn Fn(usize),
    ) -> Result<AudioQuality> {
        let mut model = CodecSimulator::new(self.backend.clone(), self.artifact, None)?;
        let mut evaluation =
            CodecEvaluation::new(self.backend.clone(), self.reference, None).await?;
        let len = FRAMES * model.config().frame_len();
        if let Some(diagnostics) = diagnostics {
            *diagnostics = evaluation
                .diagnose(&mut model, self.artifact, &speech[..len.min(speech.len())])
                .await?;
        }
        for (index, chunk) in speech.chunks(len).enumerate() {
            evaluation
                .add_frames(&mut model, index * FRAMES, chunk)
                .await?;
            on_progress(index * len + chunk.len());
        }
        Ok(evaluation.quality())
    }

    async fn of_text(&self, tokenizer: &Tokenizer) -> Result<Report> {
        let (count, len) = self.extent();
        let text = Corpus::new(&[self.built_in.held_out(false).await?]);
        let windows = text
            .windows(tokenizer, built_in_windows(len), count, len)
            .await?;
        let windows = Vec::from_iter(windows.into_iter().map(Passage::whole));

        let own = &self.job.data.held_out_text;
        let first_share = if own.is_empty() { 1.0 } else { 0.5 };
        let mut diagnostics = Diagnostics::default();
        let show_first = |share: f32| (self.on_progress)(first_share * share);
        let quality = self
            .evaluation(&windows, &show_first)
            .simulate(Some(&mut diagnostics))
            .await?;
        let own_data = match own.is_empty() {
            true => None,
            false => Some(
                self.evaluation(own, &|share| show_first(1.0 + share))
                    .simulate(None)
                    .await?,
            ),
        };
        let grades = Grades {
            built_in: grade_text(&quality),
            own: own_data.as_ref().map(grade_text),
        };
        let mut verdict = grades.verdict(
            "text",
            "it answers",
            "nonsense",
            self.advice(&grades, &diagnostics),
        );
        if let Some(source) = &self.artifact.manifest.provenance.imported_from {
            verdict += &format!(
                " The original here is the {source} model, so this is the cost of moving it to the HTP's grid."
            );
        }
        if quality.ref_ppl > SENSELESS_PERPLEXITY {
            verdict += " But the original itself predicts text no better than chance: check that the tokenizer is its own.";
        }
        let sample = sample(&self.evaluation(&windows, &show_first), tokenizer).await?;
        let figures = Figures::Text {
            quality,
            own_data: own_data.map(Box::new),
            sample,
        };
        Ok(Report {
            figures,
            diagnostics,
            grade: grades.worse(),
            verdict,
        })
    }

    fn evaluation<'b>(
        &'b self,
        windows: &'b [Passage],
        on_progress: &'b dyn Fn(f32),
    ) -> Evaluation<'b> {
        let Self {
            artifact,
            reference,
            ..
        } = self;
        Evaluation {
            backend: self.backend.clone(),
            artifact,
            reference,
            windows,
            on_progress,
        }
    }

    /// The likeliest cause of a poor grade, and what to try. It blames the user's text only if the figures point there.
    fn advice(&self, grades: &Grades, diagnostics: &Diagnostics) -> &'static str {
        let plan = &self.artifact.plan;
        let data = &self.job.data;
        let tokens = data.windows.len() * self.artifact.manifest.provenance.calibration_window_len;
        let is_own_alone = data.own_windows == data.windows.len();
        let suits_own_better = grades.own.is_some_and(|own| own < grades.built_in);
        if plan
            .choices
            .iter()
            .any(|choice| choice.kv.is_none() && choice.precision == Precision::Uint8)
        {
            "The likely cause is 8-bit activations, which can't hold a language model's outliers. Try the recipe \
             16a4w-block."
        } else if plan.recipe.rotation.residual == Some(false) {
            "The likely cause is that rotation is off. Turn it on, or try the recipe 16a8w."
        } else if is_own_alone
            && (tokens < FEW_TOKENS || suits_own_better || diagnostics.clipping.worst_ratio > 2.0)
        {
            "The likely cause is calibration on your text alone, which is too short or too narrow. Let the built-in \
             text be blended in."
        } else if tokens < FEW_TOKENS {
            "The likely causes are too few windows, and too few bits for this model. Try the standard effort with its \
             own number of windows, or the recipe 16a8w."
        } else {
            "The likely cause is that the weights have too few bits for this model. Try a larger budget, or the \
             recipe 16a8w."
        }
    }
}

/// On the built-in data, and on the user's.
struct Grades {
    built_in: Grade,
    own: Option<Grade>,
}

impl Grades {
    fn worse(&self) -> Grade {
        self.own.map_or(self.built_in, |own| own.max(self.built_in))
    }

    fn verdict(&self, data: &str, good: &str, ruined: &str, advice: &str) -> String {
        let on = match self.own {
            Some(own) if own > self.built_in => format!(" on your {data}"),
            Some(own) if own < self.built_in => format!(" on the built-in {data}"),
            _ => String::new(),
        };
        match self.worse() {
            Grade::Excellent => "Excellent: it is hard to tell from the original.".into(),
            Grade::Good => format!("Good{on}: {good} much as the original does."),
            Grade::Degraded => {
                format!("Degraded{on}: it is noticeably worse than the original. {advice}")
            }
            Grade::Ruined => format!("Ruined{on}: expect {ruined} from it. {advice}"),
        }
    }
}

fn grade_audio(quality: &AudioQuality) -> Grade {
    match (quality.sqnr_db, quality.first_code_agreement) {
        (32.0.., 0.97..) => Grade::Excellent,
        (20.0.., 0.85..) => Grade::Good,
        (10.0.., 0.6..) => Grade::Degraded,
        _ => Grade::Ruined,
    }
}

fn grade_text(quality: &Quality) -> Grade {
    match quality.kl {
        ..0.02 => Grade::Excellent,
        ..0.15 => Grade::Good,
        ..0.6 => Grade::Degraded,
        _ => Grade::Ruined,
    }
}

async fn sample(evaluation: &Evaluation<'_>, tokenizer: &Tokenizer) -> Result<Sample> {
    let chat = ChatOptions {
        opens_reply: true,
        no_think: true,
        ..ChatOptions::transcript()
    };
    let prompt = tokenizer.encode_chat(&[Message::new("user", SAMPLE_PROMPT)], &chat)?;
    // The likeliest answer shows what quantization did, and a drawn one would show luck too.
    let options = GenerationOptions {
        max_tokens: SAMPLE_TOKENS,
        temperature: Some(0.0),
        ..Default::default()
    };
    let mut generation = Generation::new(tokenizer, prompt, options)?;
    let context = generation.context_needed(evaluation.artifact.plan.config.max_positions())?;
    // A software adapter would spend a whole tile's work on each token.
    let backend = if evaluation.backend.info().software {
        Rc::new(Cpu)
    } else {
        evaluation.backend.clone()
    };
    let mut model = Simulator::within(SAMPLE_MEMORY, backend, evaluation.artifact, context).await?;
    let mut answer = String::new();
    while let Some(text) = generation.next(&mut model).await? {
        answer += &text;
    }
    // The report has a fixed room in the file, and a token may be any length.
    answer.truncate(answer.floor_char_boundary(400));
    Ok(Sample {
        prompt: SAMPLE_PROMPT.into(),
        answer,
    })
}
