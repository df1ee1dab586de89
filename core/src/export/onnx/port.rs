//! A graph's inputs and outputs, and what the host must do with each.

use serde::{Deserialize, Serialize};

use crate::graph::Phase;
use crate::quant::Encoding;

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Role {
    /// The tokens' rows of the embedding table.
    Embeddings,
    Logits,
    /// What a 4-bit head multiplied. The host multiplies it by the 8-bit rows of the likely tokens.
    #[serde(rename = "head-input")]
    HeadInput,
    /// The residual stream, from one shard to the next.
    Hidden,
    Audio,
    /// One codebook's codes, as 32-bit integers.
    Codes {
        codebook: usize,
    },
    Rotary(Phase),
    /// Zero where a row may attend, and the lowest value elsewhere. Row `r` belongs to the step's row `r % rows`.
    /// Columns are the cache's places, then this step's rows.
    Mask,
    /// The nth cache output is written into the nth cache input. That is a ring, which starts as zeros, and in which
    /// a row's place is its position modulo the ring's length.
    Cache {
        position_axis: usize,
    },
    /// For each row of the step, where the row is that lies `distance` positions before it, as a 32-bit integer. The
    /// count starts at a convolution's cache, which has this many `places`, and goes on through the step's own rows.
    Earlier {
        distance: usize,
        places: usize,
    },
    /// The nth history output is the next step's nth history input. A stream starts from zeros.
    History,
    /// One in a stream's first step, and then zero.
    Start,
    /// Zeros, always.
    Zeros,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Port {
    pub name: String,
    pub role: Role,
    /// For a RoPE table or a mask, this says which of the network's it is.
    #[serde(default, skip_serializing_if = "is_first")]
    pub index: usize,
    pub shape: Vec<usize>,
    /// Integers have none.
    pub encoding: Option<Encoding>,
}

fn is_first(index: &usize) -> bool {
    *index == 0
}

impl Port {
    pub fn element_bytes(&self) -> usize {
        self.encoding
            .map_or(size_of::<i32>(), Encoding::element_bytes)
    }

    pub fn elements(&self) -> usize {
        self.shape.iter().product()
    }

    pub fn encode(&self, values: &[f32]) -> Vec<u8> {
        match self.encoding {
            Some(encoding) => encoding.to_bytes(values),
            None => values
                .iter()
                .flat_map(|&code| (code as i32).to_le_bytes())
                .collect(),
        }
    }

    pub fn decode(&self, bytes: &[u8]) -> Vec<f32> {
        match self.encoding {
            Some(encoding) => encoding.decode_bytes(bytes),
            None => bytes
                .as_chunks()
                .0
                .iter()
                .map(|&code| i32::from_le_bytes(code) as f32)
                .collect(),
        }
    }
}
