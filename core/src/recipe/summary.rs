//! What a plan costs, worked out from shapes alone.

use std::collections::BTreeSet;

use serde::Serialize;

use super::{Choice, Plan};
use crate::graph::{Extent, Op, OpKind, Signal, WeightId};
use crate::quant::{KvFormat, Precision, ROUGH_FORMAT};

/// Memory on the device is stated for a context of this length.
const CONTEXT: usize = 4096;

#[derive(Debug, Serialize)]
#[cfg_attr(test, derive(ts_rs::TS))]
pub struct TensorSummary {
    pub name: String,
    pub shape: [usize; 2],
    pub format: String,
    pub activations: Precision,
    pub bytes: u64,
    pub bits_per_weight: f64,
    /// Where the rule that chose the format was written.
    pub rule: String,
}

#[derive(Debug, Serialize)]
#[cfg_attr(test, derive(ts_rs::TS))]
pub struct Summary {
    /// Whether the model is an audio codec. If so, a token or a position below is a frame.
    pub codec: bool,
    pub tensors: Vec<TensorSummary>,
    /// The mean over the linear layers, with their scales.
    pub bits_per_weight: f64,
    /// The file's size. With a budget, it is the most that the file will take.
    pub file_bytes: u64,
    /// The weights that the NPU reads for each token.
    pub bytes_per_token: u64,
    pub kv_formats: Vec<KvFormat>,
    pub kv_bytes_per_position: u64,
    pub context: usize,
    /// The NPU's weights, the host's embedding table, and a cache of `context` positions.
    pub device_memory_bytes: u64,
    /// A rough estimate of one step of a reply on a QCS9100's NPU, which gives at least one token. A codec has none.
    pub estimated_step_ms: Option<f64>,
}

/// The weights of all linear layers together.
#[derive(Clone, Copy, Default)]
pub struct LinearTotals {
    pub bytes: u64,
    pub count: u64,
}

impl Plan {
    pub fn linear_totals(&self) -> LinearTotals {
        let mut totals = LinearTotals::default();
        for (id, node, _) in self.weights() {
            if node.kind == Some(OpKind::Linear) {
                totals.bytes += self.weight_bytes(id);
                totals.count += self.network[id].elements();
            }
        }
        totals
    }

    pub fn weight_bytes(&self, id: WeightId) -> u64 {
        let weight = &self.network[id];
        self.format(id).bytes(weight.outputs, weight.inputs)
    }

    pub fn summary(&self, file_bytes: u64) -> Summary {
        let mut bytes_per_token = 0;
        let mut host_bytes = 0;
        let mut kv_bytes_per_position = 0;
        let mut kv_formats = BTreeSet::new();
        for (node, choice) in self.nodes() {
            if let Op::Embed(table) = node.op {
                host_bytes += self.weight_bytes(table);
            } else if let Some(weight) = node.weight() {
                bytes_per_token += self.weight_bytes(weight);
            }
            if let Op::Cache { head_size, .. } = node.op
                && let Some(kv) = choice.kv
            {
                let edge = &self.network[node.output];
                let heads = edge.rate * edge.width / head_size;
                kv_bytes_per_position += (heads * kv.head_bytes(head_size)) as u64;
                kv_formats.insert(kv);
            }
            if let Op::History { .. } = node.op
                && self.network.first_graph().extent == Extent::Context
            {
                // A step may go back to any position, so a convolution's rows are all kept, as keys are.
                let width = self.network[node.output].width;
                kv_bytes_per_position += (width * choice.precision.element_bytes()) as u64;
            }
        }
        if let Some(id) = self.rough_head() {
            let head = &self.network[id];
            bytes_per_token -= self.weight_bytes(id);
            bytes_per_token += ROUGH_FORMAT.bytes(head.outputs, head.inputs);
            if !self.network.is_tied(self.network.first_graph()) {
                host_bytes += self.weight_bytes(id);
            }
        }
        let linear = self.linear_totals();
        let context = self.stated_context();
        Summary {
            codec: self.network.first_graph().output.signal == Signal::Codes,
            tensors: self
                .weights()
                .map(|(id, _, choice)| self.tensor_summary(id, choice))
                .collect(),
            bits_per_weight: 8.0 * linear.bytes as f64 / linear.count as f64,
            file_bytes,
            bytes_per_token,
            kv_formats: kv_formats.into_iter().collect(),
            kv_bytes_per_position,
            context,
            device_memory_bytes: bytes_per_token
                + host_bytes
                + kv_bytes_per_position * context as u64,
            estimated_step_ms: self.estimated_step_ms(),
        }
    }

    fn tensor_summary(&self, id: WeightId, choice: &Choice) -> TensorSummary {
        let weight = &self.network[id];
        let bytes = self.weight_bytes(id);
        TensorSummary {
            name: weight.name.clone(),
            shape: [weight.outputs, weight.inputs],
            format: self.format(id).to_string(),
            activations: choice.precision,
            bytes,
            bits_per_weight: 8.0 * bytes as f64 / weight.elements() as f64,
            rule: choice.origin.clone(),
        }
    }

    /// A model with no limit on its positions keeps only those that its attention sees.
    fn stated_context(&self) -> usize {
        match self.config.max_positions() {
            Some(limit) => CONTEXT.min(limit),
            None => {
                let window = self.network.attention_window().unwrap_or(CONTEXT);
                window.div_ceil(self.network.attention_rate())
            }
        }
    }
}
