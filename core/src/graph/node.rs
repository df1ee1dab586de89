//! The operators.

use serde::{Deserialize, Serialize};

use super::{BlockId, EdgeId, Mask, Phase, RopeId, WeightId};

#[derive(Clone, Debug)]
pub struct Node {
    /// The dotted path that recipes select by.
    pub path: String,
    pub op: Op,
    /// The kind that recipes select by. A conversion has none, since no rule applies to it.
    pub kind: Option<OpKind>,
    pub role: NodeRole,
    pub inputs: Vec<EdgeId>,
    pub output: EdgeId,
    pub block: BlockId,
}

/// What a node is to the model. The model's builder declares it, so that nothing has to guess.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum NodeRole {
    Inner,
    /// It stands for an input of its graph, whose values the host supplies.
    Entry,
    /// It is a linear layer whose output is added to the residual stream.
    Writer,
    /// It is a linear layer whose output is normalised, and then added to the residual stream.
    NormedWriter,
    /// It is the linear layer that makes logits. It is too large to treat as part of a block.
    Head,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Op {
    /// Looks rows up on the host, because the HTP's Gather refuses a scale for each row.
    Embed(WeightId),
    /// Takes audio from the host, with one sample in each row.
    Audio,
    /// Multiplies by a matrix. A convolution is such a product too; see [`super::Form`].
    Linear(WeightId),
    /// Puts the stream's last `rows` rows before the new ones, for a causal convolution to read.
    History {
        rows: usize,
        padding: Padding,
    },
    /// Takes from a history the row that lies `distance` positions before each new one.
    Earlier {
        distance: usize,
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
    /// Computes one of RoPE's two products.
    Rotary {
        rope: RopeId,
        phase: Phase,
    },
    /// Mixes each run of `size` channels with a normalised Hadamard matrix.
    Hadamard {
        size: usize,
    },
    /// Appends keys or values to a cache, and yields those of the positions that `mask` may still see.
    Cache {
        head_size: usize,
        holds: CacheKind,
        mask: Mask,
    },
    /// Attends with its three inputs: queries, which arrive already scaled, keys and values.
    Attention {
        head_size: usize,
        mask: Mask,
        /// The scores are squeezed by tanh to within this of zero.
        cap: Option<f32>,
        scores: EdgeId,
        probabilities: EdgeId,
    },
    /// Finds the nearest entry of each codebook in use, and yields a column of codes for each. The first codebook
    /// codes the first input. Each of the others codes what those before it left of the second input.
    Search(Search),
    /// Sums the entries that codes name. The table belongs to a search.
    Lookup {
        table: WeightId,
        codebooks: Codebooks,
    },
    /// Encodes an edge again for a node of another precision. The plan inserts these.
    Convert,
}

/// What lies beyond the ends of a stream.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Padding {
    Zeros,
    NearestRow,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum CacheKind {
    Keys,
    Values,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Function {
    Sigmoid,
    Elu,
    Gelu,
    /// The approximation of GELU that Gemma was trained with.
    TanhGelu,
}

/// Which of the codebooks in use a lookup reads.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Codebooks {
    First,
    Others,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Search {
    pub table: WeightId,
    pub codebooks: usize,
    /// The edges inside the search are numbered from here.
    pub(super) first_edge: EdgeId,
}

/// The two edges that a search has for each codebook.
#[derive(Clone, Copy)]
pub struct SearchEdges {
    pub scores: EdgeId,
    /// What is left once the chosen entry has been taken away.
    pub residual: EdgeId,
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

impl Codebooks {
    /// The codebooks that this stands for, when `in_use` of them are in use.
    pub fn among(self, in_use: usize) -> std::ops::Range<usize> {
        match self {
            Self::First => 0..1,
            Self::Others => 1..in_use,
        }
    }
}

impl Search {
    pub fn edges(self, codebook: usize) -> SearchEdges {
        let first = self.first_edge.0 + 2 * codebook;
        SearchEdges {
            scores: EdgeId(first),
            residual: EdgeId(first + 1),
        }
    }
}

impl Node {
    /// The weight that belongs to this node.
    pub fn weight(&self) -> Option<WeightId> {
        match self.op {
            Op::Embed(weight) | Op::Linear(weight) | Op::Gain(weight) | Op::Bias(weight) => {
                Some(weight)
            }
            Op::Search(search) => Some(search.table),
            _ => None,
        }
    }

    /// The weight that this node needs in order to run: its own, or one that it borrows.
    pub fn reads(&self) -> Option<WeightId> {
        match self.op {
            Op::Lookup { table, .. } => Some(table),
            // The host looks the rows up before the graph runs.
            Op::Embed(_) => None,
            _ => self.weight(),
        }
    }

    /// The edges that this node makes: those inside it, and then its output.
    pub fn edges(&self) -> Vec<EdgeId> {
        let mut edges = match self.op {
            Op::Attention {
                scores,
                probabilities,
                ..
            } => vec![scores, probabilities],
            Op::Search(search) => (0..search.codebooks)
                .map(|codebook| search.edges(codebook))
                .flat_map(|edges| [edges.scores, edges.residual])
                .collect(),
            _ => Vec::new(),
        };
        edges.push(self.output);
        edges
    }
}
