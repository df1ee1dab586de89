//! What a plan costs, worked out from shapes alone.

use std::collections::BTreeSet;

use serde::Serialize;

use super::Plan;
use crate::graph::{Op, OpKind};
use crate::quant::{KvFormat, Precision};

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
}

/// What the KV (key and value) caches of all the layers take.
#[derive(Default)]
struct Caches {
    formats: BTreeSet<KvFormat>,
    bytes_per_position: u64,
}

impl Plan {
    /// Returns the bytes and the count of the linear layers' weights.
    pub fn linear_totals(&self) -> (u64, u64) {
        let mut bytes = 0;
        let mut count = 0;
        for (id, node, _) in self.weights() {
            if self.graph.kind(node) == Some(OpKind::Linear) {
                let weight = &self.graph.weights[id];
                bytes += self.weight_bytes(id);
                count += weight.outputs as u64 * weight.inputs as u64;
            }
        }
        (bytes, count)
    }

    pub fn weight_bytes(&self, id: usize) -> u64 {
        let weight = &self.graph.weights[id];
        self.format(id).bytes(weight.outputs, weight.inputs)
    }

    pub fn summary(&self, file_bytes: u64) -> Summary {
        let (linear_bytes, linear_count) = self.linear_totals();
        let bytes_per_token = self.bytes_per_token();
        let caches = self.caches();
        let context = self.stated_context();
        let cache_bytes = caches.bytes_per_position * context as u64;
        Summary {
            codec: self.graph.is_codec(),
            tensors: self.tensor_summaries(),
            bits_per_weight: 8.0 * linear_bytes as f64 / linear_count as f64,
            file_bytes,
            bytes_per_token,
            kv_formats: caches.formats.into_iter().collect(),
            kv_bytes_per_position: caches.bytes_per_position,
            context,
            device_memory_bytes: bytes_per_token + self.host_table_bytes() + cache_bytes,
        }
    }

    fn tensor_summaries(&self) -> Vec<TensorSummary> {
        let mut tensors = Vec::new();
        for (id, _, choice) in self.weights() {
            let weight = &self.graph.weights[id];
            let bytes = self.weight_bytes(id);
            let count = weight.outputs as f64 * weight.inputs as f64;
            tensors.push(TensorSummary {
                name: weight.name.clone(),
                shape: [weight.outputs, weight.inputs],
                format: self.format(id).to_string(),
                activations: choice.precision,
                bytes,
                bits_per_weight: 8.0 * bytes as f64 / count,
                rule: choice.origin.clone(),
            });
        }
        tensors
    }

    /// Returns the bytes of the weights that the NPU reads whole for each token.
    fn bytes_per_token(&self) -> u64 {
        let mut bytes = 0;
        for (node, _) in self.nodes() {
            match node.op {
                Op::Linear(weight) | Op::Gain(weight) | Op::Bias(weight) => {
                    bytes += self.weight_bytes(weight);
                }
                Op::Search { table, .. } => bytes += self.weight_bytes(table),
                _ => {}
            }
        }
        bytes
    }

    fn caches(&self) -> Caches {
        let mut caches = Caches::default();
        for (node, choice) in self.nodes() {
            if let Op::Cache { head_size } = node.op
                && let Some(format) = choice.kv
            {
                let edge = &self.graph.edges[node.output];
                let heads = edge.rate * edge.width / head_size;
                caches.bytes_per_position += (heads * format.head_bytes(head_size)) as u64;
                caches.formats.insert(format);
            }
        }
        caches
    }

    /// Returns the number of positions that memory on the device is stated for.
    fn stated_context(&self) -> usize {
        match self.config.codec() {
            // Mimi's transformers take two steps for each frame.
            Ok(mimi) => mimi.sliding_window.div_ceil(2),
            Err(_) => CONTEXT.min(self.config.max_positions()),
        }
    }

    /// Returns the bytes of the embedding table, which the host keeps. A codec has none.
    fn host_table_bytes(&self) -> u64 {
        match self.config.codec() {
            Ok(_) => 0,
            Err(_) => self.weight_bytes(self.graph.embedding_weight()),
        }
    }
}
