//! Gives each node inputs of its own precision, by putting a conversion wherever two precisions meet.

use std::collections::HashMap;

use super::Choice;
use crate::graph::{BlockId, Bounds, EdgeId, Network, Node};
use crate::quant::Precision;

/// Returns a choice for each node of the changed network.
pub(super) fn insert(network: &mut Network, choices: Vec<Choice>) -> Vec<Choice> {
    let mut rewrite = Rewrite::default();
    for (mut node, choice) in network.nodes().to_vec().into_iter().zip(choices) {
        // A cache converts what it stores by itself, and attention reads it as it is.
        if choice.kv.is_none() {
            for input in &mut node.inputs {
                *input = rewrite.converted(network, *input, node.block, &choice);
            }
            rewrite.made.insert(
                node.output,
                Origin {
                    precision: choice.precision,
                    block: node.block,
                },
            );
        }
        match &mut network.edge_mut(node.output).bounds {
            Bounds::Within(input) | Bounds::Same(input) => *input = node.inputs[0],
            bounds @ Bounds::Observed if choice.symmetric => *bounds = Bounds::Symmetric,
            _ => {}
        }
        rewrite.nodes.push(node);
        rewrite.choices.push(choice);
    }
    network.set_nodes(rewrite.nodes);
    rewrite.choices
}

#[derive(Default)]
struct Rewrite {
    nodes: Vec<Node>,
    choices: Vec<Choice>,
    made: HashMap<EdgeId, Origin>,
    /// Each block converts an edge for itself, so that no conversion has to be kept from one block to the next.
    conversions: HashMap<(EdgeId, Precision, BlockId), EdgeId>,
}

#[derive(Clone, Copy)]
struct Origin {
    precision: Precision,
    block: BlockId,
}

impl Rewrite {
    /// The edge that holds `input` in the precision of a reader in `block`.
    fn converted(
        &mut self,
        network: &mut Network,
        input: EdgeId,
        block: BlockId,
        reader: &Choice,
    ) -> EdgeId {
        let origin = match self.made.get(&input) {
            Some(&origin) if origin.precision != reader.precision => origin,
            _ => return input,
        };
        *self
            .conversions
            .entry((input, reader.precision, block))
            .or_insert_with(|| {
                // Files store encodings under these names, so they never change.
                let mut path =
                    format!("{}.as_{:?}", network[input].name, reader.precision).to_lowercase();
                if origin.block != block {
                    path += ".next";
                }
                let conversion = network.conversion(path, input, block);
                let output = conversion.output;
                self.nodes.push(conversion);
                self.choices.push(Choice {
                    format: None,
                    open: false,
                    ..reader.clone()
                });
                output
            })
    }
}
