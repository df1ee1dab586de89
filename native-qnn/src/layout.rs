//! Decides what to compile: where the model is cut into shards, and which lengths of step get a graph.

use hexquant_core::artifact::Artifact;
use hexquant_core::export::onnx::{PREFILL_TOKENS, Shape};
use hexquant_core::graph::{Extent, Node, Span};
use hexquant_core::runtime::longest_context;
use hexquant_core::tasks::{self, Setting};
use hexquant_core::text::MAX_WINDOW_LEN;
use hexquant_core::{Result, ensure};

pub(crate) const DEFAULT_CONTEXT: usize = 2048;
const LEAST_CONTEXT: usize = 32;
/// A step of one token is decode's.
const LEAST_PREFILL: usize = 2;
const MAX_PREFILL: usize = 256;

const MEGABYTE: u64 = 1_000_000;
/// QNN takes about ten times a graph's weights in memory to compile it.
const SHARD_BYTES: u64 = 420 * MEGABYTE;
/// A phone has far less memory to compile in.
const DEVICE_SHARD_BYTES: u64 = 120 * MEGABYTE;
/// Weights may take this much of the 3.5 GB that one process can address on the NPU.
const NPU_WEIGHT_BYTES: u64 = 3000 * MEGABYTE;
/// The search for the smallest shards raises its limit by one part in this many at each try.
const LIMIT_GROWTH_DIVISOR: u64 = 64;

#[derive(Clone, Copy, Debug, Default)]
pub struct CompileOptions {
    /// Keeps prefill's and decode's weights apart, as the emulator needs.
    pub emulator: bool,
    /// Compiles as a Snapdragon must, in small shards and with no weights shared. On one, that is always so.
    pub on_device: bool,
    /// The tokens that the cache holds. The default is 2,048, or the model's limit.
    pub context: Option<usize>,
    /// The tokens of a prefill step. The default is 32.
    pub prefill: Option<usize>,
    /// How many shards to cut the model into. The default keeps each under about 420 MB.
    pub shards: Option<usize>,
    /// How many codebooks a codec uses. The default is 8.
    pub codebooks: Option<usize>,
}

/// The graphs to compile: one for each shard and each shape.
pub(crate) struct Layout {
    /// Each shard's nodes.
    pub shards: Vec<Span>,
    /// The steps that every shard is compiled for, the longest first.
    pub shapes: Vec<Shape>,
}

impl CompileOptions {
    fn is_on_device(&self) -> bool {
        self.on_device || cfg!(target_arch = "aarch64")
    }

    /// On ARM, QNN's provider only logs a warning when it is asked to share, and gives each graph a copy.
    pub(crate) fn shares_weights(&self) -> bool {
        !self.emulator && !self.is_on_device()
    }

    /// Fills in the defaults, and refuses any option that does not suit the model.
    pub(crate) fn resolve(&self, artifact: &Artifact) -> Result<Layout> {
        let plan = &artifact.plan;
        if self.context.is_some() || self.prefill.is_some() || self.shards.is_some() {
            tasks::of(&plan.config).allow(Setting::Steps)?;
        }
        let codebooks = plan.config.codebooks(self.codebooks)?;
        match plan.network.first_graph().extent {
            Extent::Context => self.layout_in_context(artifact),
            // Each graph is one shard, which takes a position at a time.
            Extent::Endless => Ok(Layout {
                shards: plan
                    .network
                    .graphs
                    .iter()
                    .map(|graph| graph.nodes)
                    .collect(),
                shapes: vec![Shape::endless(&plan.network, codebooks)],
            }),
        }
    }

    fn layout_in_context(&self, artifact: &Artifact) -> Result<Layout> {
        let limit = max_context(artifact);
        let context = self.context.unwrap_or(DEFAULT_CONTEXT.min(limit));
        ensure!(
            (LEAST_CONTEXT..=limit).contains(&context),
            Input,
            "the context must be from {LEAST_CONTEXT} to {limit} tokens, not {context}"
        );
        let prefill = self.prefill.unwrap_or(PREFILL_TOKENS);
        ensure!(
            (LEAST_PREFILL..=MAX_PREFILL).contains(&prefill),
            Input,
            "a prefill step must be from {LEAST_PREFILL} to {MAX_PREFILL} tokens, not {prefill}"
        );

        let blocks = blocks(artifact);
        let steps = if self.is_on_device() {
            unshared_steps(total_bytes(&blocks), prefill)
                .map_err(|error| error.at(artifact.name()))?
        } else {
            vec![prefill, 1]
        };
        let shapes = steps
            .into_iter()
            .map(|tokens| Shape::in_context(tokens, context));
        Ok(Layout {
            shards: split(&blocks, self.shard_count(&blocks))?,
            shapes: shapes.collect(),
        })
    }

    fn shard_count(&self, blocks: &[Part]) -> usize {
        let shard_bytes = if self.is_on_device() {
            DEVICE_SHARD_BYTES
        } else {
            SHARD_BYTES
        };
        let needed = total_bytes(blocks).div_ceil(shard_bytes) as usize;
        self.shards.unwrap_or(needed.min(blocks.len()))
    }
}

pub(crate) fn max_context(artifact: &Artifact) -> usize {
    let limit = artifact
        .plan
        .config
        .max_positions()
        .unwrap_or(MAX_WINDOW_LEN);
    longest_context(limit).max(LEAST_CONTEXT)
}

/// The lengths of step to compile for, when each takes its own copy of the weights. Prefill's graph can decode too.
fn unshared_steps(weight_bytes: u64, prefill: usize) -> Result<Vec<usize>> {
    ensure!(
        weight_bytes <= NPU_WEIGHT_BYTES,
        Unsupported,
        "its {} MB of weights are more than one process can hold on the NPU. Quantize it with a smaller budget.",
        weight_bytes / MEGABYTE
    );
    if 2 * weight_bytes <= NPU_WEIGHT_BYTES {
        Ok(vec![prefill, 1])
    } else {
        Ok(vec![prefill])
    }
}

/// Consecutive nodes, and the size of the weights that they put on the NPU.
#[derive(Clone)]
struct Part {
    nodes: Span,
    bytes: u64,
}

fn total_bytes(parts: &[Part]) -> u64 {
    parts.iter().map(|part| part.bytes).sum()
}

fn blocks(artifact: &Artifact) -> Vec<Part> {
    let plan = &artifact.plan;
    let mut blocks = Vec::new();
    for nodes in plan.network.all_segments() {
        // An embedding table stays on the host, and so no node reads it.
        let weights = plan.network[nodes].iter().filter_map(Node::reads);
        let bytes = weights.map(|weight| plan.weight_bytes(weight)).sum();
        blocks.push(Part { nodes, bytes });
    }
    blocks
}

/// Cuts the model between blocks, so that the largest shard is as small as it can be.
fn split(blocks: &[Part], count: usize) -> Result<Vec<Span>> {
    ensure!(
        (1..=blocks.len()).contains(&count),
        Input,
        "this model splits into 1 to {} shards, not {count}",
        blocks.len()
    );
    // The search starts from even shares. It ends at the latest when the limit holds the whole model.
    let mut limit = total_bytes(blocks) / count as u64;
    loop {
        let shards = pack(blocks, count, limit);
        if shards.len() == count {
            return Ok(shards.into_iter().map(|shard| shard.nodes).collect());
        }
        limit += limit / LIMIT_GROWTH_DIVISOR + 1;
    }
}

/// Fills each shard up to `limit` bytes, but leaves enough blocks to make at least `count` shards.
fn pack(blocks: &[Part], count: usize, limit: u64) -> Vec<Part> {
    let mut shards: Vec<Part> = Vec::new();
    for (index, block) in blocks.iter().enumerate() {
        let blocks_left = blocks.len() - index;
        let shards_left = count.saturating_sub(shards.len());
        if let Some(shard) = shards.last_mut()
            && shard.bytes + block.bytes <= limit
            && blocks_left > shards_left
        {
            shard.nodes.end = block.nodes.end;
            shard.bytes += block.bytes;
        } else {
            shards.push(block.clone());
        }
    }
    shards
}

#[cfg(test)]
mod tests {
    use super::{MEGABYTE, unshared_steps};

    #[test]
    fn a_device_compiles_no_more_copies_than_its_npu_can_hold() {
        assert_eq!(unshared_steps(900 * MEGABYTE, 32).unwrap(), [32, 1]);
        assert_eq!(unshared_steps(1800 * MEGABYTE, 32).unwrap(), [32]);
        let error = unshared_steps(4200 * MEGABYTE, 32).unwrap_err();
        assert!(error.message.contains("4200 MB"));
    }
}
