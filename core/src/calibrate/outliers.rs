//! Moves to fp16 the nodes where one huge token would leave all others too few steps of a 16-bit grid.
//!
//! Most language models make their first token far larger than the rest, in one early feed-forward network, and carry it
//! down the residual stream. A grid has one step for all tokens, but fp16 has one that suits each. It costs time and
//! bytes on the NPU, so only models with extreme outliers get it.

use super::{Context, rules};
use crate::Result;
use crate::graph::{Block, EdgeId, EdgeRole, Network, NodeId, Op};
use crate::interpreter::{Activations, Program, Stream};
use crate::quant::{Precision, WeightFormat};
use crate::recipe::Plan;
use crate::simd::dot;

/// At this spread, each of the residual stream's sums gets a usual token wrong by about 1%.
const STREAM_SPREAD: f32 = 1024.0;
/// An edge inside a branch is rounded only once, and any weights that read it grow in fp16, so it may spread further.
const BRANCH_SPREAD: f32 = 8192.0;
/// At this spread a usual value is less than a step, so such an edge calls for fp16 even if the stream does not.
const EXTREME_SPREAD: f32 = 65_536.0;
/// Nothing can rescale the stream, so it gets fp16 only if it stays below this, which is a quarter of fp16's range.
const LARGEST_STREAM: f32 = 16_384.0;
/// Outliers arise early. A model that has none after one in this many of its blocks is not followed further.
const EARLY_SHARE: usize = 4;
const LEAST_EARLY_BLOCKS: usize = 4;

/// What an edge held.
struct Sizes {
    edge: EdgeId,
    is_stream: bool,
    peak: f32,
    /// The peak, as a multiple of a usual row's root mean square.
    spread: f32,
}

/// Returns the plan with fp16 for the nodes that need it, unless the user chose their types.
pub async fn widen(context: &Context<'_>) -> Result<Plan> {
    let plan = context.plan;
    let network = &plan.network;
    let sizes = survey(context).await?;
    let (stream, branches): (Vec<_>, Vec<_>) = sizes.iter().partition(|sizes| sizes.is_stream);
    let would_overflow = stream.iter().any(|sizes| sizes.peak > LARGEST_STREAM);
    if would_overflow || !sizes.iter().any(Sizes::calls_for_fp16) {
        return Ok(plan.clone());
    }

    // The huge token stays in the stream to the end, though the others slowly catch up with it.
    let from_onset = stream.iter().skip_while(|sizes| !sizes.is_starved());
    let starved_branches = branches.iter().filter(|sizes| sizes.is_starved());
    let mut wide = Vec::new();
    for sizes in from_onset.chain(starved_branches) {
        wide.extend(nodes_around(network, sizes.edge));
    }
    // QNN fails to compile an integer Hadamard straight after fp16.
    for id in network.all_nodes().ids() {
        let node = &network[id];
        if let Op::Hadamard { .. } = node.op
            && wide.contains(&network.producer(node.inputs[0]))
        {
            wide.push(id);
        }
    }
    let recipe = rules::with_formats(plan, &|node| {
        let choice = plan.choice(node);
        let may_change = choice.is_preset && choice.precision == Precision::Uint16;
        (may_change && wide.contains(&node)).then_some(WeightFormat::Half)
    })?;
    Plan::new(&plan.config, &recipe)
}

impl Sizes {
    fn new(network: &Network, edge: EdgeId, values: &[f32]) -> Self {
        let width = network[edge].width;
        let peak = values.iter().fold(0.0, |peak, value| value.abs().max(peak));
        let mut energies = Vec::from_iter(values.chunks(width).map(|row| dot(row, row)));
        energies.sort_by(f32::total_cmp);
        let usual = (energies[energies.len() / 2] / width as f32).sqrt();
        Self {
            edge,
            is_stream: network[edge].role == EdgeRole::Residual,
            peak,
            spread: peak / usual,
        }
    }

    fn is_starved(&self) -> bool {
        let limit = if self.is_stream {
            STREAM_SPREAD
        } else {
            BRANCH_SPREAD
        };
        self.spread > limit
    }

    /// Whether this edge alone is reason enough to change the model's formats.
    fn calls_for_fp16(&self) -> bool {
        self.is_starved() && (self.is_stream || self.spread > EXTREME_SPREAD)
    }
}

/// Takes the start of one window through the float model.
async fn survey(context: &Context<'_>) -> Result<Vec<Sizes>> {
    let mut sizes: Vec<Sizes> = Vec::new();
    let Some(len) = context.tuning.outlier_len else {
        return Ok(sizes);
    };
    let network = &context.plan.network;
    let graph = network.first_graph();
    let empty = context.empty_program();
    let input = context.dataset.windows[0].input.first(network, len);
    let mut window = input.start(&empty, context.loader, graph, 0).await?;

    let early_blocks = LEAST_EARLY_BLOCKS.max(graph.blocks.len() / EARLY_SHARE);
    for (index, &block) in graph.blocks.iter().enumerate() {
        if index == early_blocks && !sizes.iter().any(Sizes::calls_for_fp16) {
            break;
        }
        let block = &network[block];
        let program = empty.loaded(context.loader, block.nodes).await?;
        sizes.extend(survey_block(&program, block, &mut window).await?);
    }
    Ok(sizes)
}

/// Measures the residual stream, and each edge that balancing can scale down to fit fp16.
async fn survey_block(
    program: &Program,
    block: &Block,
    window: &mut Activations,
) -> Result<Vec<Sizes>> {
    let network = program.network();
    let mut stream = Stream::default();
    let mut outputs = Vec::new();
    let is_balanced = |edge| network.balances.iter().any(|balance| balance.edge == edge);
    for id in block.nodes.ids() {
        program.run(&mut stream, window, id.next(), None);
        let node = &network[id];
        let mixes_balanced = matches!(node.op, Op::Hadamard { .. }) && is_balanced(node.inputs[0]);
        let is_stream = network[node.output].role == EdgeRole::Residual && node.op != Op::Convert;
        if is_stream || is_balanced(node.output) || mixes_balanced {
            outputs.push((node.output, window.output().clone()));
        }
    }
    let matrices = Vec::from_iter(outputs.iter().map(|(_, output)| &**output));
    let values = program.backend().read_each(&matrices).await?;
    let mut sizes = Vec::new();
    for (&(edge, _), values) in outputs.iter().zip(values) {
        sizes.push(Sizes::new(network, edge, &values));
    }
    Ok(sizes)
}

/// The nodes that must be fp16 if an edge is to keep its precision: its maker, and whatever reads it.
fn nodes_around(network: &Network, edge: EdgeId) -> impl Iterator<Item = NodeId> {
    network.all_nodes().ids().filter(move |&id| {
        let node = &network[id];
        node.op != Op::Convert && (node.output == edge || node.inputs.contains(&edge))
    })
}
