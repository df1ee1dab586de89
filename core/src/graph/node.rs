//! The operators.

use serde::{Deserialize, Serialize};

use super::{EdgeId, WeightId};

#[derive(Clone, Debug)]
pub struct Node {
    /// The dotted path that recipes select by.
    pub path: String,
    pub op: Op,
    pub inputs: Vec<EdgeId>,
    pub output: EdgeId,
    /// Nodes of one block are read, solved and dropped together. One edge leaves a block.
    pub block: usize,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Op {
    /// Looks rows up on the host, because the HTP's Gather refuses per-row scales.
    Embed(WeightId),
    /// A codec's input: one sample a row.
    Audio,
    /// Also a convolution: in rows of time, that is a product with overlapping runs of rows. See [`super::Form`].
    Linear(WeightId),
    /// Puts the stream's last `rows` rows before the new ones, for a causal convolution to read. Beyond a
    /// stream's ends are zeros or, with `repeat`, copies of the nearest row.
    History {
        rows: usize,
        repeat: bool,
    },
    /// Multiplies by a weight of one row, which repeats if it is as narrow as a head.
    Gain(WeightId),
    /// Adds a weight of one row.
    Bias(WeightId),
    /// Normalises each run of `size` channels. The gain is a node of its own, or is folded into later weights.
    RmsNorm {
        epsilon: f32,
        size: usize,
    },
    /// Centres each row, and normalises it.
    LayerNorm {
        epsilon: f32,
    },
    Add,
    Mul,
    Activation(Function),
    /// One of RoPE's two products.
    Rotary(Phase),
    /// Mixes each run of `size` channels with a normalised Hadamard matrix.
    Hadamard {
        size: usize,
    },
    /// Appends keys or values to the cache, and yields those of every position so far.
    Cache {
        head_size: usize,
    },
    /// Causal attention over queries, keys and values. Queries arrive already scaled.
    Attention {
        head_size: usize,
        /// How many positions a query sees, its own included.
        window: usize,
        scores: EdgeId,
        probabilities: EdgeId,
    },
    /// Residual vector quantization, with a column of codes for each codebook in use. The first codebook codes
    /// the first input, and the rest the second.
    Search {
        table: WeightId,
        codebooks: usize,
        /// From here on, each codebook has two edges: its scores, and the residual that it leaves.
        first_edge: EdgeId,
    },
    /// Sums the entries that codes name, in the first codebook or in all the others. The table is a search's.
    Lookup {
        table: WeightId,
        first: bool,
    },
    /// Re-encodes an edge for a node of another precision. The plan inserts these.
    Convert,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Function {
    Sigmoid,
    Elu,
    Gelu,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Phase {
    /// `x * cos`
    Cosine,
    /// `x`, with each head's halves swapped, times a sine whose first half is negated.
    Sine,
}

/// The operator kinds that a recipe's rules select by.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
#[cfg_attr(test, derive(ts_rs::TS))]
pub enum OpKind {
    Embedding,
    Linear,
    Head,
    Convolution,
    Codebook,
    /// A change of basis that rotation adds to the model.
    Rotation,
    Norm,
    Add,
    Mul,
    Sigmoid,
    /// ELU and GELU.
    Activation,
    Rope,
    Attention,
    KvCache,
}

impl Node {
    pub fn weight(&self) -> Option<WeightId> {
        match self.op {
            Op::Embed(weight) | Op::Linear(weight) | Op::Gain(weight) | Op::Bias(weight) => {
                Some(weight)
            }
            Op::Search { table, .. } => Some(table),
            _ => None,
        }
    }

    /// Its own weight, or the one that it borrows.
    pub fn reads(&self) -> Option<WeightId> {
        if let Op::Lookup { table, .. } = self.op {
            Some(table)
        } else {
            self.weight()
        }
    }

    /// The edges that this node makes: those inside it, then its output.
    pub fn edges(&self) -> Vec<EdgeId> {
        match self.op {
            Op::Attention {
                scores,
                probabilities,
                ..
            } => vec![scores, probabilities, self.output],
            Op::Search {
                codebooks,
                first_edge,
                ..
            } => (first_edge..first_edge + 2 * codebooks)
                .chain([self.output])
                .collect(),
            _ => vec![self.output],
        }
    }
}
