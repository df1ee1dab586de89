//! The quantizer. [`quantize`] is the whole pipeline; docs/quality.md explains the method.

mod allocate;
mod assess;
mod calibrator;
mod forecast;
mod ranges;
mod sensitivity;
pub mod solver;
mod statistics;

use std::rc::Rc;

use serde::{Deserialize, Serialize};

pub use forecast::{Forecast, forecast};

use self::calibrator::Calibrator;
use crate::artifact::{Extras, Provenance, Writer, checksum, compress_tokenizer};
use crate::backend::Backend;
use crate::checkpoint::Checkpoint;
use crate::interpreter::Loader;
use crate::io::Store;
use crate::recipe::{Plan, Recipe};
use crate::runtime::Evaluation;
use crate::text::{Corpus, Tokenizer, Windows};
use crate::{Error, Result};

/// The longest window taken from the built-in texts beside the user's. The held-out one has about 5,000 tokens.
const MAX_BUILT_IN_LEN: usize = 4096;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Effort {
    Fast,
    #[default]
    Standard,
    Max,
}

pub struct Options {
    pub recipe: Recipe,
    pub effort: Effort,
    /// The user's own text, in place of the built-in one.
    pub calibration: Option<Corpus>,
    pub windows: Windows,
    /// Chooses the rotations.
    pub seed: u64,
    pub report: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Stage {
    /// Finding which layers need the most bits. Only a budget has this stage.
    Measure,
    Quantize,
    Report,
}

#[derive(Clone, Copy, Debug, Serialize)]
pub struct Progress {
    pub stage: Stage,
    /// The share of this stage that is done.
    pub fraction: f32,
}

/// The settings that an effort stands for.
#[derive(Clone, Copy)]
struct Method {
    default_windows: usize,
    /// How much of the error so far each layer tries to undo. At zero the float model is not run.
    drift_correction: f32,
    /// How many times each 4-bit matrix is rounded. See [`solver::Scaling`].
    attempts: usize,
    /// The short windows on which a budget measures each layer.
    probe_windows: usize,
    /// Whether that follows each block's error to the logits, or takes all blocks to matter alike.
    probe_to_logits: bool,
    report_windows: usize,
}

impl Effort {
    fn method(self) -> Method {
        match self {
            Self::Fast => Method {
                default_windows: 4,
                drift_correction: 0.0,
                attempts: 1,
                probe_windows: 1,
                probe_to_logits: false,
                report_windows: 2,
            },
            Self::Standard => Method {
                default_windows: 32,
                drift_correction: 0.5,
                attempts: 4,
                probe_windows: 2,
                probe_to_logits: true,
                report_windows: 4,
            },
            Self::Max => Method {
                default_windows: 128,
                drift_correction: 0.5,
                attempts: 16,
                probe_windows: 8,
                probe_to_logits: true,
                report_windows: 8,
            },
        }
    }
}

impl Options {
    pub fn new(recipe: Recipe) -> Self {
        Self {
            recipe,
            effort: Effort::default(),
            calibration: None,
            windows: Windows::default(),
            seed: 0,
            report: true,
        }
    }
}

/// Quantizes a checkpoint into an empty store.
///
/// A report that fails never costs the artifact: the file is finished without one, and the failure is returned.
pub async fn quantize(
    backend: Rc<dyn Backend>,
    checkpoint: &Checkpoint,
    options: &Options,
    store: Rc<dyn Store>,
    on_progress: &dyn Fn(Progress),
) -> Result<Option<Error>> {
    let progress = |stage| move |fraction| on_progress(Progress { stage, fraction });
    let (method, max_positions) = (options.effort.method(), checkpoint.config.max_positions());
    let mut plan = Plan::new(&checkpoint.config, &options.recipe)?;
    let tokenizer = Tokenizer::read(checkpoint).await?;
    let built_in = Corpus::built_in();
    let corpus = options.calibration.as_ref().unwrap_or(&built_in);
    let windows = corpus.windows(&tokenizer, options.windows, method.default_windows, max_positions)?;
    let few = |corpus: &Corpus, count| {
        corpus.windows(
            &tokenizer,
            Windows { count: None, len: Some(windows[0].len().min(MAX_BUILT_IN_LEN)) },
            count,
            max_positions,
        )
    };
    // The user's text may hold no chat, and ranges must hold for chat all the same.
    let range_only = if options.calibration.is_some() { few(&built_in, 1)? } else { Vec::new() };
    let extras = Extras {
        compressed_tokenizer: compress_tokenizer(&tokenizer.definition),
        chat: tokenizer.chat.clone(),
        provenance: Provenance {
            hexquant_version: env!("CARGO_PKG_VERSION").into(),
            device: backend.info(),
            seed: options.seed,
            effort: format!("{:?}", options.effort).to_lowercase(),
            calibration_windows: windows.len(),
            calibration_window_len: windows[0].len(),
            calibration_checksum: checksum(bytemuck::cast_slice(&windows.concat())),
        },
    };

    let loader = Loader::new(&*backend, checkpoint, options.seed);
    if let Some(budget) = plan.recipe.budget {
        allocate::linear_allowance(&plan, budget, &extras)?;
        let costs = sensitivity::measure(&backend, &plan, &loader, method, &windows, &progress(Stage::Measure)).await?;
        plan = allocate::allocate(&plan, budget, &extras, &costs)?;
    }

    progress(Stage::Quantize)(0.0);
    let (graph, blocks) = (&plan.graph, plan.graph.blocks());
    let mut writer = Writer::start(store, &plan, extras).await?;
    let mut calibrator = Calibrator::start(&backend, &plan, &loader, method, &windows, &range_only).await?;
    if graph.embedding_weight() != graph.head_weight() {
        writer.add_weight(graph.embedding_weight(), &calibrator.round(graph.embedding_weight()).await?).await?;
    }
    for (index, block) in blocks.iter().enumerate() {
        for (id, packed) in calibrator.solve_block(block.clone()).await? {
            writer.add_weight(id, &packed).await?;
        }
        progress(Stage::Quantize)((index + 1) as f32 / (blocks.len() + 1) as f32);
    }
    let (head, encodings) = calibrator.solve_head().await?;
    writer.add_weight(graph.head_weight(), &head).await?;
    drop(head);
    let artifact = writer.end_weights(encodings).await?;
    progress(Stage::Quantize)(1.0);

    let report = async {
        let windows = &few(&Corpus::held_out(), method.report_windows.min(windows.len()))?;
        let (backend, on_progress) = (backend.clone(), &progress(Stage::Report));
        assess::assess(
            Evaluation { backend, artifact: &artifact, reference: checkpoint, windows, on_progress },
            &tokenizer,
        )
        .await
    };
    let report = if options.report { Some(report.await) } else { None };
    writer.finish(report.clone().and_then(Result::ok)).await?;
    Ok(report.and_then(Result::err))
}
