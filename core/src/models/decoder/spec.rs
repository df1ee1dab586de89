//! What a family tells the builder: how each layer is made, and what its parts are called.

use crate::graph::{Mask, Rope};

/// What gates a feed-forward network.
#[derive(Clone, Copy, PartialEq)]
pub enum Activation {
    Silu,
    /// The form of GELU that is written with tanh.
    Gelu,
}

impl Activation {
    /// The key of `config.json` that names it, and its names there.
    pub fn setting(self) -> (&'static str, [&'static str; 2]) {
        match self {
            Self::Silu => ("hidden_act", ["silu", "swish"]),
            Self::Gelu => ("hidden_activation", ["gelu_pytorch_tanh", "gelu_new"]),
        }
    }
}

pub struct ModelSpec {
    /// These multiply the embeddings, whatever a branch adds to the residual stream, and the logits.
    pub embedding_factor: f32,
    pub update_factor: f32,
    pub logit_factor: f32,
    /// The logits are squeezed by tanh to within this of zero.
    pub logit_cap: Option<f32>,
    /// A checkpoint stores each norm's gain less this.
    pub gain_offset: f32,
    /// Whether RoPE pairs a head's neighbouring channels, in place of one from each half.
    pub turns_neighbours: bool,
    /// Each of these modules of a layer holds some of ours, one under another.
    pub stored_modules: &'static [(&'static str, &'static [&'static str])],
}

impl ModelSpec {
    pub const USUAL: Self = Self {
        embedding_factor: 1.0,
        update_factor: 1.0,
        logit_factor: 1.0,
        logit_cap: None,
        gain_offset: 0.0,
        turns_neighbours: false,
        stored_modules: &[],
    };
}

pub struct LayerSpec {
    /// A layer that has this has no attention, and makes no use of the other fields.
    pub convolution: Option<ConvolutionSpec>,
    /// A layer with none tells positions apart only by its mask.
    pub rope: Option<Rope>,
    /// RoPE multiplies the queries and the keys by this.
    pub rope_amplitude: f32,
    pub mask: Mask,
    /// Attention's scores are multiplied by this, and then squeezed by tanh to within any cap.
    pub score_factor: f32,
    pub score_cap: Option<f32>,
    /// Whether queries, keys and values have biases.
    pub has_biases: bool,
    /// Whether each head's queries and keys have a norm.
    pub has_head_norms: bool,
    /// Whether the keys get a 16-bit cache, unless the recipe names a format.
    pub needs_wide_keys: bool,
}

/// A causal convolution of each channel by itself, with a gate before it and one after it.
pub struct ConvolutionSpec {
    /// How many positions it reads, its own included.
    pub taps: usize,
    /// The paths of the linear layers that make the first gate, the second gate and the values.
    pub projections: [&'static str; 3],
    pub kernel: &'static str,
    pub output: &'static str,
}

/// The path of each part, without `.weight`. A checkpoint has it under the same name, unless it is among the
/// [`ModelSpec::stored_modules`].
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
    /// The norms that end attention and the feed-forward network, if the family has them.
    pub output_norms: Option<[&'static str; 2]>,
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
        output_norms: None,
    };
}
