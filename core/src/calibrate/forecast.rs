//! What a run will make and need, from headers alone.

use serde::Serialize;

use super::{Options, allocate};
use crate::Result;
use crate::artifact::{Extras, Provenance, compress_tokenizer};
use crate::checkpoint::Checkpoint;
use crate::graph::Node;
use crate::recipe::{Budget, Plan, Summary};
use crate::text::{DEFAULT_WINDOW_LEN, Tokenizer};

/// The most that a measured format adds to the header and trailer: a rule, and a tensor of multipliers.
const CHOICE_BYTES: u64 = 320;

#[derive(Debug, Serialize)]
pub struct Forecast {
    #[serde(flatten)]
    pub summary: Summary,
    /// If there is one, measurement will choose some formats, and the sizes are ceilings.
    pub budget: Option<Budget>,
    /// Roughly the peak, on the CPU backend.
    pub quantize_memory_bytes: u64,
}

pub async fn forecast(checkpoint: &Checkpoint, options: &Options) -> Result<Forecast> {
    let plan = Plan::new(&checkpoint.config, &options.recipe)?;
    let (definition, chat) = Tokenizer::read_files(checkpoint).await?;
    let extras =
        Extras { compressed_tokenizer: compress_tokenizer(&definition), chat, provenance: Provenance::default() };
    let mut summary = plan.summary(extras.file_size(&plan));
    if let Some(budget) = plan.recipe.budget {
        let measured = plan.weights().zip(&mut summary.tensors).filter(|((.., choice), _)| choice.open);
        measured.for_each(|(_, tensor)| tensor.rule = "budget: to be measured".into());
        let ((planned, count), allowed) = (plan.linear_totals(), allocate::linear_allowance(&plan, budget, &extras)?);
        for total in [&mut summary.file_bytes, &mut summary.bytes_per_token, &mut summary.device_memory_bytes] {
            *total = *total - planned + allowed;
        }
        summary.file_bytes = match budget {
            Budget::Bytes(bytes) => bytes,
            Budget::BitsPerWeight(_) => summary.file_bytes + CHOICE_BYTES * summary.tensors.len() as u64,
        };
        summary.bits_per_weight = 8.0 * allowed as f64 / count as f64;
    }
    let quantize_memory_bytes = 40 * definition.len() as u64 + working_memory(&plan, options, summary.file_bytes);
    Ok(Forecast { summary, budget: plan.recipe.budget, quantize_memory_bytes })
}

/// The larger of solving the widest layer, and the report's sample answer, which holds the whole artifact.
fn working_memory(plan: &Plan, options: &Options, file_bytes: u64) -> u64 {
    let (graph, method) = (&plan.graph, options.effort.method());
    let tokens = options.windows.count.unwrap_or(method.default_windows) as u64
        * options.windows.len.unwrap_or(DEFAULT_WINDOW_LEN) as u64;
    let block = graph.nodes[graph.blocks()[0].clone()].iter().filter_map(Node::weight).map(|id| &graph.weights[id]);
    let (widest, block_weights) = block.fold((0, 0), |(widest, total), weight| {
        (widest.max(weight.inputs as u64), total + weight.inputs as u64 * weight.outputs as u64)
    });
    let stream = graph.edges[graph.nodes[0].output].width as u64;
    let streams = if method.drift_correction > 0.0 { 3 } else { 1 };
    let solving = 4 * (tokens * (streams * stream + widest) + 3 * widest * widest + 3 * block_weights);
    let reporting = file_bytes + plan.weight_bytes(graph.embedding_weight());
    if options.report { solving.max(reporting) } else { solving }
}
