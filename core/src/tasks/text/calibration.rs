//! The text that a language model is calibrated on, and how the method is tuned for it.

use std::collections::HashSet;

use async_trait::async_trait;

use super::report::{SAMPLE_MEMORY, TextExaminer};
use super::{Text, probe};
use crate::Result;
use crate::artifact::{Extras, compress_tokenizer};
use crate::backend::Accuracy;
use crate::calibrate::cost::Workload;
use crate::calibrate::{Effort, ErrorMeasure, Headroom, Tuning};
use crate::checkpoint::Checkpoint;
use crate::data::{Dataset, InputWindow};
use crate::graph::EdgeRole;
use crate::interpreter::Input;
use crate::recipe::Plan;
use crate::tasks::{DataRequest, Prepared, Quantizing};
use crate::text::successors::{Entry, Successors};
use crate::text::{ChatConfig, Corpus, DEFAULT_WINDOW_LEN, Tokenizer, Windows};

/// No window of a built-in text is longer than this. The held-out text has about 5,000 tokens.
const MAX_BUILT_IN_LEN: usize = 4096;

#[async_trait(?Send)]
impl Quantizing for Text<'_> {
    fn tuning(&self) -> Tuning {
        Tuning {
            accuracy: Accuracy::Rough,
            damping: 1.0,
            headroom,
            error_measure: ErrorMeasure::ByRow,
            trial_len: 128,
            outlier_len: Some(32),
        }
    }

    async fn extras(&self, checkpoint: &Checkpoint) -> Result<Extras> {
        let (definition, chat) = Tokenizer::read_files(checkpoint).await?;
        Ok(self.extras_with(&definition, chat))
    }

    fn workload(&self, request: &DataRequest) -> Workload {
        let mut windows = request.windows.count.unwrap_or(default_windows(request));
        if blends(request) {
            windows = windows.saturating_mul(2);
        }
        Workload::new(windows, request.windows.len.unwrap_or(DEFAULT_WINDOW_LEN))
    }

    fn report_window_len(&self) -> usize {
        DEFAULT_WINDOW_LEN
    }

    fn report_memory(&self, plan: &Plan) -> u64 {
        let all_weights: u64 = plan.weights().map(|(id, ..)| plan.weight_bytes(id)).sum();
        all_weights.min(SAMPLE_MEMORY)
    }

    async fn prepare(
        &self,
        checkpoint: &Checkpoint,
        request: &DataRequest<'_>,
    ) -> Result<Prepared> {
        let tokenizer = Tokenizer::read(checkpoint).await?;
        let built_in = Corpus::new(&[request.built_in.open("calibration.jsonl").await?]);
        let count = default_windows(request);
        let limit = self.0.max_position_embeddings;

        let mut fitted = Vec::new();
        let mut held_out = Vec::new();
        if !request.own.is_empty() {
            let own = Corpus::new(request.own);
            (fitted, held_out) = own
                .windows_and_held_out(
                    &tokenizer,
                    request.windows,
                    count,
                    request.held_out_windows,
                    limit,
                )
                .await?;
        }
        let own = fitted.len();
        let mut range_only = Vec::new();
        match fitted.first().map(|window| built_in_windows(window.len())) {
            None => {
                fitted = built_in
                    .windows(&tokenizer, request.windows, count, limit)
                    .await?;
            }
            // However little the user brings, chat gets what it needs, unless a number of windows was asked for.
            Some(as_long) if blends(request) => {
                let count = request.windows.count.unwrap_or(count);
                fitted.extend(built_in.windows(&tokenizer, as_long, count, limit).await?);
            }
            // The user's text may hold no chat, and ranges must hold for chat all the same.
            Some(as_long) => range_only = built_in.windows(&tokenizer, as_long, 1, limit).await?,
        }
        Ok(Prepared {
            dataset: dataset(fitted, range_only, own),
            extras: self.extras_with(&tokenizer.definition, tokenizer.chat.clone()),
            examiner: Box::new(TextExaminer {
                tokenizer,
                held_out,
            }),
        })
    }
}

impl Text<'_> {
    fn extras_with(&self, tokenizer_definition: &str, chat: ChatConfig) -> Extras {
        Extras {
            compressed_tokenizer: compress_tokenizer(tokenizer_definition),
            successors_bytes: Successors::capacity(self.0.vocab_size) * size_of::<Entry>(),
            chat,
            probe_bytes: probe::shape(self.0).bytes(),
            ..Extras::default()
        }
    }
}

fn headroom(role: EdgeRole) -> Headroom {
    match role {
        // The residual stream is rounded again at every layer, so its step matters most. It gets the least where the
        // first token's outliers set the range. They vary little, and a norm hardly notices if they are clipped.
        EdgeRole::Residual => Headroom {
            target_over_median: 300.0,
            least: 1.1,
            most: 2.0,
        },
        // The least also covers RoPE, which at later positions may make a value larger by the square root of two.
        _ => Headroom {
            target_over_median: 1000.0,
            least: 1.5,
            most: 3.0,
        },
    }
}

/// How many windows to take of each text, if it has them and the user names no number.
fn default_windows(request: &DataRequest) -> usize {
    match request.effort {
        Effort::Fast => 4,
        // The built-in text alone must stand for every kind of text, so more of it helps.
        Effort::Standard if request.own.is_empty() => 64,
        Effort::Standard => 32,
        Effort::Max => 128,
    }
}

/// Whether built-in text is added to the user's.
fn blends(request: &DataRequest) -> bool {
    !request.own.is_empty() && !request.own_only
}

/// Windows of a built-in text that are as long as the user's, as far as the text allows.
pub(super) fn built_in_windows(len: usize) -> Windows {
    Windows {
        count: None,
        len: Some(len.min(MAX_BUILT_IN_LEN)),
    }
}

fn dataset(fitted: Vec<Vec<u32>>, range_only: Vec<Vec<u32>>, own: usize) -> Dataset {
    /// A token tells the solver something new only if this many tokens up to it have not come together before.
    const PHRASE_LEN: usize = 3;
    let phrases: HashSet<&[u32]> = fitted
        .iter()
        .flat_map(|window| window.windows(PHRASE_LEN))
        .collect();
    Dataset {
        fitted_count: fitted.len(),
        own_count: own,
        distinct_rows: Some(phrases.len().max(1)),
        windows: fitted
            .into_iter()
            .chain(range_only)
            .map(Input::Tokens)
            .map(InputWindow::plain)
            .collect(),
    }
}
