//! The task of a language model: to predict the next token.

#[cfg(feature = "quantizer")]
mod calibration;
mod evaluation;
mod head;
mod probe;
#[cfg(feature = "quantizer")]
mod report;

use std::rc::Rc;

use async_trait::async_trait;

pub use self::evaluation::Evaluation;
pub use self::probe::check_probe;
use super::{DataKind, Runner, Score, Scorer, Scoring, ScoringOptions, Setting, Task};
use crate::Result;
use crate::artifact::Artifact;
use crate::interpreter::Input;
use crate::io::Source;
use crate::models::Decoder;
use crate::report::Diagnostics;
use crate::text::{Corpus, Passage, has_text_extension};

pub(super) struct Text<'a>(pub &'a Decoder);

#[async_trait(?Send)]
impl Task for Text<'_> {
    fn data_kind(&self) -> DataKind {
        DataKind {
            name: "text",
            formats: "text, Markdown or JSON",
            has_extension: has_text_extension,
        }
    }

    fn position_name(&self) -> &'static str {
        "token"
    }

    fn default_command(&self) -> &'static str {
        "chat"
    }

    fn allow(&self, _setting: Setting) -> Result<()> {
        Ok(())
    }

    fn probe_input(&self, artifact: &Artifact) -> Result<Input> {
        probe::shape(self.0).check(artifact)?;
        Ok(Input::Tokens(artifact.probe.symbols.clone()))
    }

    fn load_on(&self, runner: &dyn Runner) -> Result<()> {
        runner.language(0).map(drop)
    }

    async fn scorer(
        &self,
        artifact: &Artifact,
        data: Vec<Rc<dyn Source>>,
        options: ScoringOptions,
    ) -> Result<Box<dyn Scorer>> {
        artifact.plan.config.codebooks(options.codebooks)?;
        let tokenizer = artifact.tokenizer().await?;
        let corpus = Corpus::new(&data);
        let limit = self.0.max_position_embeddings;
        let windows = corpus
            .passages(
                &tokenizer,
                options.windows,
                Evaluation::DEFAULT_WINDOWS,
                limit,
            )
            .await?;
        Ok(Box::new(TextScorer { windows }))
    }

    #[cfg(feature = "quantizer")]
    fn quantizing(&self) -> &dyn super::Quantizing {
        self
    }
}

struct TextScorer {
    windows: Vec<Passage>,
}

#[async_trait(?Send)]
impl Scorer for TextScorer {
    async fn score(&self, scoring: Scoring<'_>) -> Result<Score> {
        let evaluation = Evaluation::new(scoring, &self.windows);
        if let Some(runner) = scoring.runner {
            let mut model = runner.language(evaluation.context())?;
            let quality = evaluation.run_on(&mut *model).await?;
            return Ok(Score::Text {
                quality,
                diagnostics: None,
            });
        }
        let mut diagnostics = scoring.diagnoses.then(Diagnostics::default);
        let quality = evaluation.simulate(diagnostics.as_mut()).await?;
        Ok(Score::Text {
            quality,
            diagnostics,
        })
    }
}
