//! What a run will make and need, from headers alone.

use serde::Serialize;

use super::group::groups;
use super::{Options, allocate};
use crate::Result;
use crate::artifact::{Extras, compress_tokenizer};
use crate::checkpoint::Checkpoint;
use crate::graph::{Form, Node};
use crate::models::ModelConfig;
use crate::recipe::{Budget, Plan, Summary};
use crate::text::{DEFAULT_WINDOW_LEN, Tokenizer};

/// The most that a measured format adds to the header and trailer: a rule, and a tensor of multipliers.
const CHOICE_BYTES: u64 = 320;

#[derive(Debug, Serialize)]
#[cfg_attr(test, derive(ts_rs::TS), ts(rename = "Plan"))]
pub struct Forecast {
    #[serde(flatten)]
    pub summary: Summary,
    /// If there is one, measurement will choose some formats, and the sizes are ceilings.
    pub budget: Option<Budget>,
    /// Roughly the peak, on the CPU backend.
    pub quantize_memory_bytes: u64,
    /// The file, any download, and the activations that are kept for resuming or don't fit in memory.
    pub quantize_disk_bytes: u64,
    /// Roughly the arithmetic of the matrix products, which take most of the time.
    pub quantize_flops: f64,
    #[cfg_attr(test, ts(type = "ModelConfig"))]
    pub model: ModelConfig,
}

pub async fn forecast(checkpoint: &Checkpoint, options: &Options) -> Result<Forecast> {
    let plan = options.plan(checkpoint)?;
    let (mut extras, mut len) = (
        Extras {
            licence: checkpoint.licence().await?,
            ..Extras::default()
        },
        super::speech::DEFAULT_WINDOW_LEN,
    );
    if !plan.graph.is_codec() {
        let (definition, chat) = Tokenizer::read_files(checkpoint).await?;
        (extras.compressed_tokenizer, extras.chat, len) =
            (compress_tokenizer(&definition), chat, DEFAULT_WINDOW_LEN);
    }
    let own = options
        .windows
        .count
        .unwrap_or(options.default_windows(&plan)) as u64;
    let windows = if options.blends(&plan) {
        own.saturating_mul(2)
    } else {
        own
    };
    let tokens = windows.saturating_mul(options.windows.len.unwrap_or(len) as u64);
    Forecast::new(checkpoint, &plan, &extras, options, tokens.min(1 << 32))
}

impl Forecast {
    pub(super) fn new(
        checkpoint: &Checkpoint,
        plan: &Plan,
        extras: &Extras,
        options: &Options,
        tokens: u64,
    ) -> Result<Self> {
        let summary = ceilings(plan, extras)?;
        let graph = &plan.graph;
        let (mut widest, mut block_weights, mut stream) = (0, 0, 0);
        for block in graph.blocks() {
            let weights = graph.nodes[block.clone()]
                .iter()
                .filter_map(Node::weight)
                .map(|id| &graph.weights[id]);
            widest = weights
                .clone()
                .map(|weight| weight.inputs as u64)
                .fold(widest, u64::max);
            block_weights = weights
                .map(|weight| weight.inputs as u64 * weight.outputs as u64)
                .sum::<u64>()
                .max(block_weights);
            let edge = &graph.edges[graph.nodes[block.start - 1].output];
            stream = stream.max(4 * tokens * (edge.rate * edge.width) as u64);
        }
        // Between blocks each model has one residual stream. Inside one, each has a layer's input too.

        let models = if options.effort.method().drift_correction > 0.0 {
            2
        } else {
            1
        };
        let activations = (2 * models - 1) * stream + 4 * tokens * widest;
        let held = activations.min(options.activation_memory);
        // A Hessian and its factor, and a block both in float and quantized.
        let solving = held + 8 * widest * widest + 8 * block_weights;
        // A codec's report holds the whole original.
        let head = if graph.is_codec() {
            8 * plan.linear_totals().1
        } else {
            2 * plan.weight_bytes(graph.head_weight())
        };
        let reporting = if options.report {
            head + summary.file_bytes.min(super::assess::SAMPLE_MEMORY)
        } else {
            0
        };
        let quantize_memory_bytes =
            120 * extras.compressed_tokenizer.len() as u64 + solving.max(head).max(reporting);
        let working = 2 * models * stream + 2 * (activations - held);
        let quantize_disk_bytes =
            (summary.file_bytes + working).saturating_add(checkpoint.folder.remote_bytes());
        Ok(Self {
            summary,
            budget: plan.recipe.budget,
            quantize_memory_bytes,
            quantize_disk_bytes,
            quantize_flops: flops(plan, options, tokens as f64),
            model: plan.config.clone(),
        })
    }
}

fn flops(plan: &Plan, options: &Options, positions: f64) -> f64 {
    let (graph, method) = (&plan.graph, options.effort.method());
    let (drift, mut total) = (f64::from(method.drift_correction > 0.0), 0.0);
    let scored = if options.report {
        2.0 * (method.report_windows * DEFAULT_WINDOW_LEN) as f64 / graph.input_rate().min(4) as f64
    } else {
        0.0
    };
    for group in groups(graph, 1..graph.nodes.len()) {
        let weights = graph.nodes[group.nodes.clone()]
            .iter()
            .filter_map(Node::weight)
            .map(|id| &graph.weights[id]);
        let (first, outputs) = (
            &graph.weights[group.first_weight(graph)],
            weights.map(|weight| weight.outputs as f64).sum::<f64>(),
        );
        let (inputs, rate) = (
            first.inputs as f64,
            (graph.edges[group.input].rate / first.strides().0) as f64,
        );
        let is_head = !graph.is_codec() && group.nodes.end == graph.nodes.len();
        let passes = if is_head {
            0.0
        } else {
            positions * (1.2 + drift)
        };
        let gathered = if first.form == Form::Matrix {
            positions * rate
        } else {
            (positions * rate).min(64.0 * inputs)
        };
        total += 2.0 * (passes + scored) * rate * inputs * outputs;
        total += gathered * inputs * (inputs + 2.0 * drift * inputs.min(outputs));
        total += inputs
            * inputs
            * (inputs / 3.0
                + outputs
                    * if is_head {
                        1.0
                    } else {
                        method.attempts as f64 + 3.0 * drift
                    });
    }
    total
}

/// The plan's sizes or, with a budget, the most that they will be.
fn ceilings(plan: &Plan, extras: &Extras) -> Result<Summary> {
    let mut summary = plan.summary(extras.file_size(plan));
    let Some(budget) = plan.recipe.budget else {
        return Ok(summary);
    };
    let measured = plan
        .weights()
        .zip(&mut summary.tensors)
        .filter(|((.., choice), _)| choice.open);
    measured.for_each(|(_, tensor)| tensor.rule = "budget: to be measured".into());
    let (planned, count) = plan.linear_totals();
    // No format that a budget chooses takes two bytes a weight.
    let allowed = allocate::linear_allowance(plan, budget, extras)?.min(planned + 2 * count);
    for total in [
        &mut summary.file_bytes,
        &mut summary.bytes_per_token,
        &mut summary.device_memory_bytes,
    ] {
        *total = *total - planned + allowed;
    }
    summary.file_bytes += CHOICE_BYTES * summary.tensors.len() as u64;
    if let Budget::Bytes(bytes) = budget {
        summary.file_bytes = summary.file_bytes.min(bytes);
    }
    summary.bits_per_weight = 8.0 * allowed as f64 / count as f64;
    Ok(summary)
}
