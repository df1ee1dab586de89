//! What a family tells the builder: how each layer is made, and what its parts are called.

use crate::graph::{Mask, Rope};

pub struct LayerSpec {
    /// A layer with none tells positions apart only by its mask.
    pub rope: Option<Rope>,
    pub mask: Mask,
    /// Whether queries, keys and values have biases.
    pub has_biases: bool,
    /// Whether each head's queries and keys have a norm.
    pub has_head_norms: bool,
    /// Whether the keys get a 16-bit cache, unless the recipe names a format.
    pub needs_wide_keys: bool,
}

/// The path of each part in a checkpoint, without `.weight`. The map works both ways: the builder reads tensors by
/// these names, and `export --to hf` writes them under the same ones.
pub struct Names {
    pub embedding: &'static str,
    pub final_norm: &'static str,
    pub head: &'static str,
    /// A dot and a layer's number follow this. All the paths below are inside a layer.
    pub layers: &'static str,
    pub attention_norm: &'static str,
    pub query: &'static str,
    pub key: &'static str,
    pub value: &'static str,
    pub query_norm: &'static str,
    pub key_norm: &'static str,
    pub attention_output: &'static str,
    pub feed_forward_norm: &'static str,
    pub gate: &'static str,
    pub up: &'static str,
    pub down: &'static str,
}

impl Names {
    /// Most families have kept the names that `transformers` gave Llama.
    pub const LLAMA: Self = Self {
        embedding: "model.embed_tokens",
        final_norm: "model.norm",
        head: "lm_head",
        layers: "model.layers",
        attention_norm: "input_layernorm",
        query: "self_attn.q_proj",
        key: "self_attn.k_proj",
        value: "self_attn.v_proj",
        query_norm: "self_attn.q_norm",
        key_norm: "self_attn.k_norm",
        attention_output: "self_attn.o_proj",
        feed_forward_norm: "post_attention_layernorm",
        gate: "mlp.gate_proj",
        up: "mlp.up_proj",
        down: "mlp.down_proj",
    };
}
