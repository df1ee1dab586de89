//! What a plan costs, worked out from shapes alone.

use std::collections::BTreeSet;

use serde::Serialize;

use super::Plan;
use crate::graph::{Op, OpKind};
use crate::quant::{KvFormat, Precision};

/// The context length that memory on the device is stated for.
const CONTEXT: usize = 4096;

#[derive(Debug, Serialize)]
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
pub struct Summary {
    /// Whether it is an audio codec. If so, a token or a position below is a frame.
    pub codec: bool,
    pub tensors: Vec<TensorSummary>,
    /// Over the linear layers, scales included.
    pub bits_per_weight: f64,
    /// With a budget, the most that the file will take.
    pub file_bytes: u64,
    /// The weights that the NPU reads for each token.
    pub bytes_per_token: u64,
    pub kv_formats: Vec<KvFormat>,
    pub kv_bytes_per_position: u64,
    pub context: usize,
    /// The NPU's weights, the host's embedding table, and a cache of `context` positions.
    pub device_memory_bytes: u64,
}

impl Plan {
    /// The bytes and the count of the linear layers' weights.
    pub fn linear_totals(&self) -> (u64, u64) {
        let linears = self
            .weights()
            .filter(|(_, node, _)| self.graph.kind(node) == Some(OpKind::Linear));
        linears.fold((0, 0), |(bytes, count), (id, ..)| {
            let weight = &self.graph.weights[id];
            (
                bytes + self.weight_bytes(id),
                count + weight.outputs as u64 * weight.inputs as u64,
            )
        })
    }

    pub fn weight_bytes(&self, id: usize) -> u64 {
        self.format(id).bytes(
            self.graph.weights[id].outputs,
            self.graph.weights[id].inputs,
        )
    }

    pub fn summary(&self, file_bytes: u64) -> Summary {
        let tensors = self.weights().map(|(id, _, choice)| {
            let (weight, bytes) = (&self.graph.weights[id], self.weight_bytes(id));
            TensorSummary {
                name: weight.name.clone(),
                shape: [weight.outputs, weight.inputs],
                format: self.format(id).to_string(),
                activations: choice.precision,
                bytes,
                bits_per_weight: 8.0 * bytes as f64
                    / (weight.outputs as f64 * weight.inputs as f64),
                rule: choice.origin.clone(),
            }
        });
        let (mut bytes_per_token, mut kv_bytes_per_position, mut kv_formats) =
            (0, 0, BTreeSet::new());
        for (node, choice) in self.nodes() {
            match (node.op, choice.kv) {
                (
                    Op::Linear(weight)
                    | Op::Gain(weight)
                    | Op::Bias(weight)
                    | Op::Search { table: weight, .. },
                    _,
                ) => {
                    bytes_per_token += self.weight_bytes(weight);
                }
                (Op::Cache { head_size }, Some(kv)) => {
                    let edge = &self.graph.edges[node.output];
                    kv_bytes_per_position +=
                        (edge.rate * edge.width / head_size * kv.head_bytes(head_size)) as u64;
                    kv_formats.insert(kv);
                }
                _ => {}
            }
        }
        let (linear_bytes, linear_count) = self.linear_totals();
        let (table, context) = match self.config.codec() {
            Ok(mimi) => (0, mimi.sliding_window.div_ceil(2)),
            Err(_) => (
                self.weight_bytes(self.graph.embedding_weight()),
                CONTEXT.min(self.config.max_positions()),
            ),
        };
        Summary {
            codec: self.graph.is_codec(),
            tensors: tensors.collect(),
            bits_per_weight: 8.0 * linear_bytes as f64 / linear_count as f64,
            file_bytes,
            bytes_per_token,
            kv_formats: kv_formats.into_iter().collect(),
            kv_bytes_per_position,
            context,
            device_memory_bytes: bytes_per_token + table + kv_bytes_per_position * context as u64,
        }
    }
}
