//! Linear layers that read one edge, and so share their statistics.

use crate::graph::{EdgeId, Form, Network, Node, NodeId, NodeRole, Op, Span, Weight, WeightId};

/// More rows than this for each of a convolution's inputs teach nothing new.
const ROWS_AN_INPUT: usize = 64;

pub struct Group {
    pub nodes: Span,
    pub input: EdgeId,
    pub kind: GroupKind,
}

/// This decides in which form a group's drift is cheapest to sum. See [`super::statistics::DriftForm`].
#[derive(Clone, Copy)]
pub enum GroupKind {
    Plain,
    /// One convolution, which has no more outputs than inputs.
    NarrowConvolution,
    /// One layer, whose output the node `add` adds to the residual stream, which is `stream` before that.
    Writer {
        add: NodeId,
        stream: EdgeId,
    },
}

/// The groups among `nodes`, in order.
pub fn groups(network: &Network, nodes: Span) -> Vec<Group> {
    let mut groups: Vec<Group> = Vec::new();
    for id in nodes.ids() {
        let node = &network[id];
        let Op::Linear(weight) = node.op else {
            continue;
        };
        let kind = kind_of(network, id, &network[weight]);
        let is_writer = |kind| matches!(kind, GroupKind::Writer { .. });
        match groups.last_mut() {
            Some(last)
                if last.nodes.end == id
                    && last.input == node.inputs[0]
                    && !is_writer(last.kind)
                    && !is_writer(kind) =>
            {
                last.nodes.end = id.next();
                last.kind = GroupKind::Plain;
            }
            _ => groups.push(Group {
                nodes: Span::single(id),
                input: node.inputs[0],
                kind,
            }),
        }
    }
    groups
}

fn kind_of(network: &Network, id: NodeId, weight: &Weight) -> GroupKind {
    let node = &network[id];
    if node.role != NodeRole::Writer {
        let is_narrow_convolution = weight.form != Form::Matrix && weight.outputs <= weight.inputs;
        return if is_narrow_convolution {
            GroupKind::NarrowConvolution
        } else {
            GroupKind::Plain
        };
    }
    let adds_it =
        |later: &Node| later.op == Op::Add && network.unconverted(later.inputs[1]) == node.output;
    let mut later_nodes = Span::new(id, network[node.block].nodes.end).ids();
    let add = later_nodes
        .find(|&later| adds_it(&network[later]))
        .expect("a writer's output is added");
    let mut stream = network[add].inputs[0];
    // A conversion of the stream may have yet to run when the layer does.
    if network.producer(stream) > id {
        stream = network.unconverted(stream);
    }
    GroupKind::Writer { add, stream }
}

impl Group {
    pub fn weights<'a>(&self, network: &'a Network) -> impl Iterator<Item = WeightId> + use<'a> {
        network[self.nodes].iter().filter_map(Node::weight)
    }

    /// All of the group's weights have the same inputs and form as this one.
    pub fn first_weight(&self, network: &Network) -> WeightId {
        self.weights(network).next().expect("a group has a layer")
    }

    /// How many rows are enough for the group's statistics, if it should not get all that the data has.
    pub fn enough_rows(&self, network: &Network) -> Option<usize> {
        let weight = &network[self.first_weight(network)];
        (weight.form != Form::Matrix).then_some(ROWS_AN_INPUT * weight.inputs)
    }
}
