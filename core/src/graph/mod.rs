//! The static graph that describes a model once, for calibration, simulation and the HTP alike.
//!
//! Every edge is a matrix whose rows are time, and has an encoding on the HTP. A position is a token, or a
//! frame of audio.

mod mask;
mod node;
mod weight;

use std::collections::BTreeMap;
use std::ops::Range;

pub use mask::Mask;
pub use node::{Function, Node, Op, OpKind, Phase};
pub use weight::{Basis, Form, Weight, codebook_tensors};

pub type EdgeId = usize;
pub type WeightId = usize;

const ROUNDED_ANGLES: usize = 1 << 15;

#[derive(Clone, Debug, Default)]
pub struct Graph {
    pub edges: Vec<Edge>,
    pub weights: Vec<Weight>,
    /// In execution order. A language model's first embeds tokens, and its last is the head. A codec's go from
    /// audio to codes and back.
    pub nodes: Vec<Node>,
    /// Radians a position, for each pair of a head's dimensions.
    pub rotary_frequencies: Vec<f32>,
    /// In execution order.
    pub balances: Vec<Balance>,
}

/// An edge whose channels may be rescaled without changing the model: `makers` divide them by what the
/// columns of `readers` are multiplied by.
#[derive(Clone, Debug)]
pub struct Balance {
    pub edge: EdgeId,
    /// A matrix with a row for each channel, or a gain and its bias.
    pub makers: Vec<WeightId>,
    pub readers: Vec<WeightId>,
}

#[derive(Clone, Debug)]
pub struct Edge {
    pub name: String,
    pub width: usize,
    /// Rows for each position.
    pub rate: usize,
    pub bounds: Bounds,
}

/// Where an edge's static range comes from.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Bounds {
    Observed,
    /// Observed, and centred on zero.
    Symmetric,
    /// Zero to one.
    Unit,
    /// Never larger in magnitude than this other edge, at any position.
    Within(EdgeId),
    /// That of this other edge, whose values it holds.
    Same(EdgeId),
    /// Whole numbers, which are never rounded.
    Codes,
    /// Attention scores, which need room underneath for masked positions.
    Scores,
}

impl Graph {
    pub fn add_edge(&mut self, name: String, width: usize, bounds: Bounds) -> EdgeId {
        self.edges.push(Edge {
            name,
            width,
            rate: 1,
            bounds,
        });
        self.edges.len() - 1
    }

    pub fn add_weight(&mut self, weight: Weight) -> WeightId {
        self.weights.push(weight);
        self.weights.len() - 1
    }

    /// Adds a node, and returns its output, which takes the node's path as its name.
    pub fn add_node(&mut self, block: usize, path: String, op: Op, inputs: &[EdgeId]) -> EdgeId {
        let (width, bounds) = match op {
            Op::Embed(weight) => (self.weights[weight].inputs, Bounds::Observed),
            Op::Audio => (1, Bounds::Symmetric),
            Op::Linear(weight) => (
                self.weights[weight].outputs / self.weights[weight].strides().1,
                Bounds::Observed,
            ),
            Op::History { .. } => (self.edges[inputs[0]].width, Bounds::Same(inputs[0])),
            Op::Search { codebooks, .. } => (codebooks, Bounds::Codes),
            Op::Lookup { table, .. } => (self.weights[table].inputs, Bounds::Observed),
            Op::Activation(Function::Sigmoid) => (self.edges[inputs[0]].width, Bounds::Unit),
            Op::Rotary(_) => (self.edges[inputs[0]].width, Bounds::Within(inputs[0])),
            Op::Cache { .. } => (self.edges[inputs[0]].width, Bounds::Symmetric),
            _ => (self.edges[inputs[0]].width, Bounds::Observed),
        };
        let output = self.add_edge(path.clone(), width, bounds);
        let (stride, spread) = if let Op::Linear(weight) = op {
            self.weights[weight].strides()
        } else {
            (1, 1)
        };
        self.edges[output].rate =
            inputs.first().map_or(1, |&input| self.edges[input].rate) / stride * spread;
        self.nodes.push(Node {
            path,
            op,
            inputs: inputs.into(),
            output,
            block,
        });
        output
    }

    /// RoPE, as two products and their sum.
    pub fn add_rope(&mut self, block: usize, path: &str, input: EdgeId) -> EdgeId {
        let cosine = self.add_node(
            block,
            format!("{path}.cos"),
            Op::Rotary(Phase::Cosine),
            &[input],
        );
        let sine = self.add_node(
            block,
            format!("{path}.sin"),
            Op::Rotary(Phase::Sine),
            &[input],
        );
        self.add_node(block, format!("{path}.sum"), Op::Add, &[cosine, sine])
    }

    /// Attention with its caches. `prefix` ends in a dot.
    pub fn add_attention(
        &mut self,
        block: usize,
        prefix: &str,
        [query, key, value]: [EdgeId; 3],
        window: usize,
    ) -> EdgeId {
        let head_size = 2 * self.rotary_frequencies.len();
        let keys = self.add_node(
            block,
            format!("{prefix}k_cache"),
            Op::Cache { head_size },
            &[key],
        );
        let values = self.add_node(
            block,
            format!("{prefix}v_cache"),
            Op::Cache { head_size },
            &[value],
        );
        let scores = self.add_edge(format!("{prefix}scores"), 0, Bounds::Scores);
        let probabilities = self.add_edge(format!("{prefix}probabilities"), 0, Bounds::Unit);
        let op = Op::Attention {
            head_size,
            window,
            scores,
            probabilities,
        };
        self.add_node(
            block,
            format!("{prefix}attention"),
            op,
            &[query, keys, values],
        )
    }

    /// Adds a weight with the node that applies it, which takes its name.
    pub fn add_weighted(
        &mut self,
        block: usize,
        op: fn(WeightId) -> Op,
        weight: Weight,
        input: EdgeId,
    ) -> EdgeId {
        let (path, weight) = (weight.name.clone(), self.add_weight(weight));
        self.add_node(block, path, op(weight), &[input])
    }

    /// Lets calibration rescale `edge`. The makers and the readers are given by their outputs.
    pub fn add_balance(&mut self, edge: EdgeId, makers: &[EdgeId], readers: &[EdgeId]) {
        let [makers, readers] =
            [makers, readers].map(|edges| edges.iter().map(|&edge| self.weight_of(edge)).collect());
        self.balances.push(Balance {
            edge,
            makers,
            readers,
        });
    }

    pub fn weight_of(&self, output: EdgeId) -> WeightId {
        self.producer(output)
            .weight()
            .expect("its node has a weight")
    }

    pub fn is_codec(&self) -> bool {
        self.nodes[0].op == Op::Audio
    }

    /// The rows of the input for each position: one token, or a frame's samples.
    pub fn input_rate(&self) -> usize {
        self.edges[self.nodes[0].output].rate
    }

    /// A codec's first node that decodes.
    pub fn decoder_start(&self) -> usize {
        self.nodes
            .iter()
            .position(|node| matches!(node.op, Op::Lookup { .. }))
            .expect("a codec has a decoder")
    }

    /// Whether the embedding's table is the head's too.
    pub fn is_tied(&self) -> bool {
        !self.is_codec() && self.embedding_weight() == self.head_weight()
    }

    pub fn head(&self) -> &Node {
        self.nodes.last().expect("a graph has a head")
    }

    pub fn head_weight(&self) -> WeightId {
        self.head().weight().expect("the head is linear")
    }

    pub fn embedding_weight(&self) -> WeightId {
        self.nodes[0].weight().expect("the first node embeds")
    }

    /// The node ranges of the blocks between the input and any head.
    pub fn blocks(&self) -> Vec<Range<usize>> {
        let mut end = 1;
        let inner = self.nodes[1..self.nodes.len() - usize::from(!self.is_codec())]
            .chunk_by(|a, b| a.block == b.block);
        inner
            .map(|nodes| {
                end += nodes.len();
                end - nodes.len()..end
            })
            .collect()
    }

    /// The same, with the input in the first and any head in the last: the pieces that a runner may cut the graph into.
    pub fn stages(&self) -> Vec<Range<usize>> {
        let mut stages = self.blocks();
        stages[0].start = 0;
        stages.last_mut().expect("there are blocks").end = self.nodes.len();
        stages
    }

    /// How many positions to take through a block at once, so that no edge passes `elements` by much.
    /// `None` if the block must see them all together.
    pub fn piece_len(&self, block: &Range<usize>, elements: usize) -> Option<usize> {
        let nodes = &self.nodes[block.clone()];
        let widest = nodes
            .iter()
            .map(|node| self.edges[node.output].width * self.edges[node.output].rate)
            .max()?;
        let local = self.is_codec()
            && !nodes
                .iter()
                .any(|node| matches!(node.op, Op::Attention { .. }));
        local.then_some((elements / widest).max(1))
    }

    /// The node whose output is `edge`.
    pub fn producer(&self, edge: EdgeId) -> &Node {
        self.nodes
            .iter()
            .find(|node| node.output == edge)
            .expect("every input has a producer")
    }

    /// Whether an edge reaches nothing but an ELU, perhaps by way of a bias, so that its lowest values are all alike.
    pub fn only_feeds_elu(&self, edge: EdgeId) -> bool {
        let mut readers = self.nodes.iter().filter(|node| node.inputs.contains(&edge));
        match (readers.next(), readers.next()) {
            (
                Some(Node {
                    op: Op::Bias(_),
                    output,
                    ..
                }),
                None,
            ) => self.only_feeds_elu(*output),
            (Some(reader), None) => reader.op == Op::Activation(Function::Elu),
            _ => false,
        }
    }

    /// `edge` as it was before any [`Op::Convert`].
    pub fn unconverted(&self, edge: EdgeId) -> EdgeId {
        let producer = self.producer(edge);
        if producer.op == Op::Convert {
            producer.inputs[0]
        } else {
            edge
        }
    }

    pub fn kind(&self, node: &Node) -> Option<OpKind> {
        Some(match node.op {
            Op::Embed(_) => OpKind::Embedding,
            Op::Audio | Op::History { .. } => OpKind::Convolution,
            Op::Linear(weight) if self.weights[weight].form != Form::Matrix => OpKind::Convolution,
            Op::Search { .. } | Op::Lookup { .. } => OpKind::Codebook,
            Op::Linear(_) if node.output == self.head().output => OpKind::Head,
            Op::Linear(weight) if self.weights[weight].source.is_some() => OpKind::Linear,
            Op::Linear(_) | Op::Hadamard { .. } => OpKind::Rotation,
            Op::RmsNorm { .. } | Op::LayerNorm { .. } | Op::Gain(_) => OpKind::Norm,
            Op::Add | Op::Bias(_) => OpKind::Add,
            Op::Mul => OpKind::Mul,
            Op::Activation(Function::Sigmoid) => OpKind::Sigmoid,
            Op::Activation(_) => OpKind::Activation,
            Op::Rotary(_) => OpKind::Rope,
            Op::Attention { .. } => OpKind::Attention,
            Op::Cache { .. } => OpKind::KvCache,
            Op::Convert => return None,
        })
    }

    /// How many rows attention sees. It is the same in every layer, so that they can share a mask.
    pub fn attention_window(&self) -> usize {
        let window = |node: &Node| {
            if let Op::Attention { window, .. } = node.op {
                Some(window)
            } else {
                None
            }
        };
        self.nodes.iter().find_map(window).unwrap_or(usize::MAX)
    }

    /// The name and shape of every checkpoint tensor that the weights are made from.
    pub fn checkpoint_tensors(&self) -> BTreeMap<String, Vec<u64>> {
        let tensors = self.weights.iter().flat_map(Weight::tensors);
        tensors
            .map(|(name, shape)| (name, shape.into_iter().map(|size| size as u64).collect()))
            .collect()
    }

    /// RoPE's factors for `positions`, one row of a head's size for each.
    pub fn rotary_table(&self, phase: Phase, positions: Range<usize>) -> Vec<f32> {
        let mut table = Vec::with_capacity(positions.len() * 2 * self.rotary_frequencies.len());
        for position in positions {
            // The angle is rounded to f32 first, as it was in training, until an endless stream would drift that way.
            let angles = self
                .rotary_frequencies
                .iter()
                .map(|&frequency| match position {
                    ..ROUNDED_ANGLES => position as f32 * frequency,
                    _ => (position as f64 * f64::from(frequency) % std::f64::consts::TAU) as f32,
                });
            match phase {
                Phase::Cosine => table.extend(angles.clone().chain(angles).map(f32::cos)),
                Phase::Sine => table.extend(
                    angles
                        .clone()
                        .map(|angle| -angle)
                        .chain(angles)
                        .map(f32::sin),
                ),
            }
        }
        table
    }
}
