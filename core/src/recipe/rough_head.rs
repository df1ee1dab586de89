//! Decides whether the NPU runs a model's head at four bits. `quant::rough_head` says how it does.

use super::Plan;
use crate::graph::{Op, WeightId};
use crate::quant::{PackedWeight, Precision, WeightFormat, roughened};

/// In a smaller vocabulary, the host would score much of it again.
const LEAST_VOCABULARY: usize = 4096;

impl Plan {
    /// The head's weight, if the NPU runs it at four bits and the host scores its likely tokens again.
    pub fn rough_head(&self) -> Option<WeightId> {
        let graph = self.network.first_graph();
        let id = self.network.head_weight(graph)?;
        let choice = self.choice(graph.head?);
        let is_suited = self.format(id).bits() == 8
            && choice.precision == Precision::Uint16
            && self.network[id].outputs >= LEAST_VOCABULARY
            // Without rotation, a few large weights in each row would leave four bits no steps for the others.
            && self.transforms.rotate_residual;
        // The error that it adds is small only beside that of other 4-bit weights.
        let has_4_bit_layer = self.nodes().any(|(node, choice)| {
            matches!(node.op, Op::Linear(_)) && choice.format.map(WeightFormat::bits) == Some(4)
        });
        (is_suited && has_4_bit_layer).then_some(id)
    }

    /// A weight of the file, as the NPU gets it.
    pub fn for_npu(&self, id: WeightId, weight: PackedWeight) -> PackedWeight {
        if self.rough_head() == Some(id) {
            roughened(&weight)
        } else {
            weight
        }
    }
}
