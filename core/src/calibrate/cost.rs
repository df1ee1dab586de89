//! What calibration will take, from the plan alone. It asks the stages' own functions what they will do.

use super::shared_input::{LayerKind, SharedInput, shared_inputs};
use super::{Method, balance};
use crate::data::Dataset;
use crate::graph::{Network, Node, NodeRole};
use crate::recipe::Plan;

const FLOAT_BYTES: u64 = size_of::<f32>() as u64;

/// How much calibration data there is.
#[derive(Clone, Copy)]
pub struct Workload {
    pub windows: usize,
    /// The positions of all the windows together.
    pub positions: u64,
}

impl Workload {
    pub fn of(dataset: &Dataset, network: &Network) -> Self {
        let positions = dataset
            .windows
            .iter()
            .map(|window| window.input.positions(network) as u64);
        Self {
            windows: dataset.windows.len(),
            positions: positions.sum(),
        }
    }

    pub fn new(windows: usize, window_len: usize) -> Self {
        /// No run takes this many positions. The limit keeps a forecast of an absurd one from overflowing.
        const MOST_POSITIONS: u64 = 1 << 32;
        let positions = (windows as u64).saturating_mul(window_len as u64);
        Self {
            windows,
            positions: positions.min(MOST_POSITIONS),
        }
    }
}

/// The bytes that each part of calibration holds.
pub struct Memory {
    /// All windows between two blocks, which is what a journal holds.
    pub between_blocks: u64,
    /// All windows at their largest, which is just before the widest layer.
    pub activations: u64,
    /// A Hessian and its factor, and a block both in float and quantized.
    pub solving: u64,
    /// The largest head, which is held twice while its slices are joined.
    pub head: u64,
}

pub fn memory(plan: &Plan, method: &Method, workload: Workload) -> Memory {
    let network = &plan.network;
    let mut widest = 0;
    let mut block_elements = 0;
    let mut stream_width = 0;
    for block in network.blocks() {
        let weights = Vec::from_iter(
            network[block.nodes]
                .iter()
                .filter_map(Node::weight)
                .map(|id| &network[id]),
        );
        widest = weights
            .iter()
            .map(|weight| weight.inputs as u64)
            .fold(widest, u64::max);
        block_elements = block_elements.max(weights.iter().map(|weight| weight.elements()).sum());
        let live = network.live_before(block.nodes.start);
        stream_width = stream_width.max(
            live.iter()
                .map(|&edge| (network[edge].rate * network[edge].width) as u64)
                .sum(),
        );
    }
    let models = if method.corrects_drift() { 2 } else { 1 };
    let stream = FLOAT_BYTES * workload.positions * stream_width;
    let heads = network
        .graphs
        .iter()
        .filter_map(|graph| network.head_weight(graph));
    Memory {
        head: 2 * heads.map(|head| plan.weight_bytes(head)).max().unwrap_or(0),
        between_blocks: models * stream,
        // The float model has the input of the layer before too, which is as wide as the stream.
        activations: (2 * models - 1) * stream + FLOAT_BYTES * workload.positions * widest,
        solving: 2 * FLOAT_BYTES * (widest * widest + block_elements),
    }
}

/// The arithmetic of taking some positions through all linear layers once.
pub fn forward_flops(network: &Network, positions: f64) -> f64 {
    let all = shared_inputs(network, network.all_nodes());
    all.iter()
        .map(|shared| Sizes::of(network, shared).forward_flops(positions))
        .sum()
}

/// The arithmetic of calibration's matrix products, which take most of its time.
pub fn flops(plan: &Plan, method: &Method, workload: Workload) -> f64 {
    let network = &plan.network;
    let positions = workload.positions as f64;
    let balanced_share =
        balance::sampled_windows(workload.windows).count() as f64 / workload.windows.max(1) as f64;
    let mut total = 0.0;
    for shared in shared_inputs(network, network.all_nodes()) {
        let sizes = Sizes::of(network, &shared);
        let Sizes {
            inputs,
            outputs,
            rate,
        } = sizes;
        let is_head = network[shared.nodes.start].role == NodeRole::Head;
        let drift = f64::from(method.corrects_drift() && !is_head);
        if !is_head {
            total += (1.0 + drift + balanced_share) * sizes.forward_flops(positions);
        }

        let mut rows = positions * rate;
        if let Some(enough) = shared.enough_rows(network) {
            rows = rows.min(enough as f64);
        }
        let drift_width = if let LayerKind::Plain = shared.kind {
            inputs
        } else {
            outputs
        };
        // Only half of the Hessian is summed.
        total += rows * inputs * (inputs + 2.0 * drift * drift_width);

        let cholesky = inputs.powi(3) / 3.0;
        let sweep = inputs * inputs * outputs;
        let attempts = method.attempts_for(plan.format(shared.first_weight(network))) as f64;
        // The drift's term costs as much as two sweeps, and substituting it costs one more.
        total += cholesky + sweep * (attempts + 3.0 * drift);
    }
    total
}

/// The linear layers that share an input, seen as one matrix.
#[derive(Clone, Copy)]
struct Sizes {
    inputs: f64,
    outputs: f64,
    /// The rows that it multiplies for each position.
    rate: f64,
}

impl Sizes {
    fn of(network: &Network, shared: &SharedInput) -> Self {
        let first = &network[shared.first_weight(network)];
        Self {
            inputs: first.inputs as f64,
            outputs: shared
                .weights(network)
                .map(|id| network[id].outputs as f64)
                .sum(),
            rate: (network[shared.input].rate / first.strides().input) as f64,
        }
    }

    fn forward_flops(self, positions: f64) -> f64 {
        2.0 * positions * self.rate * self.inputs * self.outputs
    }
}
