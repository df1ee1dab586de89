//! Decides what to compile: where the model is cut into shards, and which lengths of step get a graph.

use hexquant_core::export::onnx::{DECODE_TOKENS, HEAD_TOKENS, PREFILL_TOKENS, Quantized, Shape};
use hexquant_core::graph::{Extent, Node, Span};
use hexquant_core::recipe::Plan;
use hexquant_core::runtime::longest_context;
use hexquant_core::tasks::{self, Setting};
use hexquant_core::text::MAX_WINDOW_LEN;
use hexquant_core::{Result, ensure};

pub(crate) const DEFAULT_CONTEXT: usize = 2048;
const LEAST_CONTEXT: usize = 32;
/// Attention costs as much for the empty places of a cache as for the full ones. So the start of a text gets graphs of
/// its own, with a cache of this many tokens. With a prefill step, they attend to 512.
const SHORT_CONTEXT: usize = 384;
/// A shorter context gains too little from them to repay compiling them.
const LEAST_CONTEXT_WITH_SHORT: usize = 1024;
/// A graph that must serve both for prompts and for replies takes this many tokens.
const LONE_STEP_TOKENS: usize = 32;
const LEAST_PREFILL: usize = 2;
const MAX_PREFILL: usize = 256;

const MEGABYTE: u64 = 1_000_000;
/// QNN takes about ten times a graph's weights in memory to compile it.
const SHARD_BYTES: u64 = 420 * MEGABYTE;
/// A phone has far less memory to compile in.
const DEVICE_SHARD_BYTES: u64 = 120 * MEGABYTE;
/// The time to compile a graph grows faster than its layers do.
const SHARD_LAYERS: usize = 6;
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
    /// The tokens of a prefill step. The default is 128.
    pub prefill: Option<usize>,
    /// How many shards to cut the model into. The default keeps each under about 420 MB.
    pub shards: Option<usize>,
    /// How many codebooks a codec uses. The default is 8.
    pub codebooks: Option<usize>,
}

pub(crate) struct Layout {
    pub shards: Vec<ShardLayout>,
}

/// Some nodes, which get a graph for each shape.
#[derive(Debug)]
pub(crate) struct ShardLayout {
    pub nodes: Span,
    /// The longest context comes first and, within a context, the longest step.
    pub shapes: Vec<Shape>,
}

/// The place among `shapes` of the fastest graph that can take `count` positions from `position` on.
pub(crate) fn fastest_fit(shapes: &[Shape], position: usize, count: usize) -> usize {
    // The longest cache always has all that a step needs, even when it is a ring that has gone round.
    let has_past = |shape: &Shape| position <= shape.past || shape.past == shapes[0].past;
    let fitting = shapes
        .iter()
        .enumerate()
        .filter(|(_, shape)| shape.tokens >= count && has_past(shape));
    let (index, _) = fitting
        .min_by_key(|(_, shape)| (shape.tokens, shape.past))
        .expect("the longest step fits");
    index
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
    pub(crate) fn resolve(&self, model: &dyn Quantized) -> Result<Layout> {
        let plan = model.plan();
        if self.context.is_some() || self.prefill.is_some() || self.shards.is_some() {
            tasks::of(&plan.config).allow(Setting::Steps)?;
        }
        let codebooks = plan.config.codebooks(self.codebooks)?;
        let shards = match plan.network.first_graph().extent {
            Extent::Context => self.shards_in_context(model)?,
            // Each graph is one shard, which takes a position at a time.
            Extent::Endless => {
                let shapes = vec![Shape::endless(&plan.network, codebooks)];
                let graphs = plan.network.graphs.iter();
                graphs
                    .map(|graph| ShardLayout {
                        nodes: graph.nodes,
                        shapes: shapes.clone(),
                    })
                    .collect()
            }
        };
        Ok(Layout { shards })
    }

    fn shards_in_context(&self, model: &dyn Quantized) -> Result<Vec<ShardLayout>> {
        let plan = model.plan();
        let limit = max_context(plan);
        let context = self.context.unwrap_or(DEFAULT_CONTEXT.min(limit));
        ensure!(
            (LEAST_CONTEXT..=limit).contains(&context),
            Input,
            "the context must be from {LEAST_CONTEXT} to {limit} tokens, not {context}"
        );
        let blocks = blocks(plan);
        let steps = self
            .steps(context, total_bytes(&blocks))
            .map_err(|error| error.at(model.name()))?;
        let mut contexts = vec![context];
        // A device can't share weights between graphs, so it can't afford more of them.
        if context >= LEAST_CONTEXT_WITH_SHORT && !self.is_on_device() {
            contexts.push(SHORT_CONTEXT);
        }
        let mut shapes = Vec::new();
        for past in contexts {
            shapes.extend(steps.iter().map(|&tokens| Shape::in_context(tokens, past)));
        }

        // The head gets a shard of its own, since most rows of a prompt need no logits.
        let head = plan.network.head_segment(plan.network.first_graph());
        let mut shards = Vec::new();
        for mut nodes in split(&blocks, self.shard_count(&blocks))? {
            if let Some(head) = head {
                nodes.end = nodes.end.min(head.start);
            }
            if nodes.start < nodes.end {
                shards.push(ShardLayout {
                    nodes,
                    shapes: shapes.clone(),
                });
            }
        }
        let shapes = vec![Shape::in_context(HEAD_TOKENS, context)];
        shards.extend(head.map(|nodes| ShardLayout { nodes, shapes }));
        Ok(shards)
    }

    /// The lengths of step to compile for, the longest first.
    fn steps(&self, context: usize, weight_bytes: u64) -> Result<Vec<usize>> {
        let prefill = self.prefill.unwrap_or(PREFILL_TOKENS.min(context));
        ensure!(
            (LEAST_PREFILL..=MAX_PREFILL).contains(&prefill),
            Input,
            "a prefill step must be from {LEAST_PREFILL} to {MAX_PREFILL} tokens, not {prefill}"
        );
        let has_room_for_two = !self.is_on_device() || copies_that_fit(weight_bytes)? >= 2;
        if has_room_for_two && prefill > DECODE_TOKENS {
            Ok(vec![prefill, DECODE_TOKENS])
        } else {
            Ok(vec![self.prefill.unwrap_or(LONE_STEP_TOKENS)])
        }
    }

    fn shard_count(&self, blocks: &[Part]) -> usize {
        let shard_bytes = if self.is_on_device() {
            DEVICE_SHARD_BYTES
        } else {
            SHARD_BYTES
        };
        let needed = total_bytes(blocks).div_ceil(shard_bytes) as usize;
        let needed = needed.max(blocks.len().div_ceil(SHARD_LAYERS));
        self.shards.unwrap_or(needed.min(blocks.len()))
    }
}

pub(crate) fn max_context(plan: &Plan) -> usize {
    let limit = plan.config.max_positions().unwrap_or(MAX_WINDOW_LEN);
    longest_context(limit).max(LEAST_CONTEXT)
}

/// How many graphs the NPU can hold, when each takes its own copy of the weights.
fn copies_that_fit(weight_bytes: u64) -> Result<u64> {
    ensure!(
        weight_bytes <= NPU_WEIGHT_BYTES,
        Unsupported,
        "its {} MB of weights are more than one process can hold on the NPU. Quantize it with a smaller budget.",
        weight_bytes / MEGABYTE
    );
    Ok(NPU_WEIGHT_BYTES / weight_bytes)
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

fn blocks(plan: &Plan) -> Vec<Part> {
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
    use super::{CompileOptions, MEGABYTE};

    #[test]
    fn a_device_compiles_no_more_copies_than_its_npu_can_hold() {
        let options = CompileOptions {
            on_device: true,
            ..Default::default()
        };
        let steps = |megabytes: u64| options.steps(2048, megabytes * MEGABYTE);
        assert_eq!(steps(900).unwrap(), [128, 4]);
        assert_eq!(steps(1800).unwrap(), [32]);
        let error = steps(4200).unwrap_err();
        assert!(error.message.contains("4200 MB"));
    }
}
