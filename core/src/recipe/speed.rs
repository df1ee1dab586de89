//! A rough estimate of the time of a reply's step on the NPU, from a plan alone.
//!
//! The constants are a least-squares fit to `hexquant estimate` on the QCS9100, with its default prompt and context.
//! docs/performance.md gives the method and the error.

use super::Plan;
use crate::graph::{Op, Weight, WeightId};
use crate::quant::{KvFormat, ROUGH_FORMAT, WeightFormat};

const CONTEXT: usize = 2048;
/// A step waits on memory, so most of its time goes on reading the weights' codes.
const MS_A_GIGABYTE: f64 = 20.0;
/// Weights in groups take this much more for each output, whatever the size of a group.
const MS_A_GROUPED_OUTPUT: f64 = 6.6e-6;
/// This covers the small operators around each attention or convolution, and its feed-forward network.
const MS_A_LAYER: f64 = 0.046;
/// These are for the keys or the values of one head. The head's size matters too little to fit.
const MS_AN_8_BIT_HEAD: f64 = 0.009;
const MS_A_16_BIT_HEAD: f64 = 0.016;
/// A per-token cache is rounded inside the graph, by many small operators.
const MS_A_PER_TOKEN_CACHE: f64 = 0.24;

fn matrix_ms(weight: &Weight, format: WeightFormat) -> f64 {
    let gigabytes = weight.elements() as f64 * format.bits() as f64 / 8e9;
    let reading = MS_A_GIGABYTE * gigabytes;
    match format {
        WeightFormat::Lpbq(_) => reading + MS_A_GROUPED_OUTPUT * weight.outputs as f64,
        _ => reading,
    }
}

/// A head whose cache is shorter than the context counts as that share of one.
fn cache_ms(format: KvFormat, heads: f64) -> f64 {
    match format {
        KvFormat::Int8 => MS_AN_8_BIT_HEAD * heads,
        KvFormat::Int8PerToken => MS_AN_8_BIT_HEAD * heads + MS_A_PER_TOKEN_CACHE,
        KvFormat::Int16 => MS_A_16_BIT_HEAD * heads,
    }
}

impl Plan {
    /// What a weight would add to a step in this format, in milliseconds.
    pub fn weight_ms(&self, id: WeightId, format: WeightFormat) -> f64 {
        let graph = self.network.first_graph();
        let weight = &self.network[id];
        if self.network.head_weight(graph) != Some(id) {
            // The host looks up the embeddings.
            let is_table = graph.table() == Some(id);
            return if is_table {
                0.0
            } else {
                matrix_ms(weight, format)
            };
        }
        let is_rough = format.bits() == 8 && self.rough_head().is_some();
        matrix_ms(weight, if is_rough { ROUGH_FORMAT } else { format })
    }

    /// The estimate in milliseconds. A model that makes no logits has no reply, and so has none.
    pub fn estimated_step_ms(&self) -> Option<f64> {
        let network = &self.network;
        network.first_graph().head?;
        let mut total = 0.0;
        for (node, choice) in self.nodes() {
            total += match (node.op, choice.format, choice.kv) {
                (Op::Linear(id), Some(format), _) => self.weight_ms(id, format),
                (
                    Op::Cache {
                        head_size, mask, ..
                    },
                    _,
                    Some(kv),
                ) => {
                    let positions = mask.window().map_or(CONTEXT, |window| window.min(CONTEXT));
                    let heads = network[node.output].width / head_size;
                    cache_ms(kv, (heads * positions) as f64 / CONTEXT as f64)
                }
                (Op::Attention { .. } | Op::History { .. }, ..) => MS_A_LAYER,
                _ => 0.0,
            };
        }
        Some(total)
    }
}
