//! Llama: pre-norm blocks of grouped-query attention with RoPE, and a gated SiLU feed-forward network.

use std::f32::consts::TAU;

use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use super::Transforms;
use crate::graph::{Basis, Bounds, EdgeId, Graph, Op, Phase, Weight};
use crate::interpreter::rotation::hadamard_size;
use crate::{Result, ensure, error};

const EMBEDDING: &str = "model.embed_tokens";
const HEAD: &str = "lm_head";
/// Wide enough to spread an outlier, and small beside the projection that follows it.
const MAX_HADAMARD: usize = 64;
/// The first token's residual has outliers thousands of times the usual size, and they set its 16-bit step.
const MAX_RESIDUAL_HADAMARD: usize = 256;
/// A narrower one spreads too little, so a width with fewer factors of two gets a dense rotation and folded gains.
const MIN_RESIDUAL_HADAMARD: usize = 16;

/// Field names follow Hugging Face's `config.json`.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Llama {
    pub vocab_size: usize,
    pub hidden_size: usize,
    pub intermediate_size: usize,
    pub num_hidden_layers: usize,
    pub num_attention_heads: usize,
    pub num_key_value_heads: usize,
    pub head_dim: usize,
    pub max_position_embeddings: usize,
    pub rms_norm_eps: f64,
    pub rope_theta: f64,
    pub rope_scaling: Option<Llama3Scaling>,
    pub tie_word_embeddings: bool,
}

/// Slows the rotations whose period is long, to reach past the context that was first trained.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Llama3Scaling {
    pub factor: f32,
    pub low_freq_factor: f32,
    pub high_freq_factor: f32,
    pub original_max_position_embeddings: u32,
}

impl Llama {
    pub(super) fn from_hugging_face(mut config: Value) -> Result<Self> {
        // `transformers` 5 moved the base into `rope_parameters`; before that, `type` became `rope_type`.
        let rope = if config["rope_scaling"].is_null() { &config["rope_parameters"] } else { &config["rope_scaling"] };
        let rope = rope.clone();
        for (key, found, supported) in [
            ("hidden_act", &config["hidden_act"], json!("silu")),
            ("attention_bias", &config["attention_bias"], json!(false)),
            ("mlp_bias", &config["mlp_bias"], json!(false)),
            ("rope_interleaved", &config["rope_interleaved"], json!(false)),
            ("partial_rotary_factor", &config["partial_rotary_factor"], json!(1.0)),
            ("partial_rotary_factor", &rope["partial_rotary_factor"], json!(1.0)),
            ("sliding_window", &config["sliding_window"], Value::Null),
        ] {
            let fine = found.is_null()
                || *found == supported
                || (found.is_u64() && supported == found.as_f64().unwrap_or(0.0));
            ensure!(fine, Unsupported, "{key} = {found} is not supported. Bring a model with {key} = {supported}.");
        }
        for architecture in config["architectures"].as_array().into_iter().flatten() {
            let causal = architecture.as_str().is_some_and(|name| name.eq_ignore_ascii_case("LlamaForCausalLM"));
            ensure!(causal, Unsupported, "the {architecture} architecture is not supported. Bring a LlamaForCausalLM.");
        }
        config["rope_scaling"] = match rope["rope_type"].as_str().or(rope["type"].as_str()) {
            None | Some("default") => Value::Null,
            Some("llama3") => rope.clone(),
            Some(other) => {
                return Err(error!(Unsupported, "{other:?} RoPE scaling is not supported, only \"llama3\"."));
            }
        };
        if !rope["rope_theta"].is_null() {
            config["rope_theta"] = rope["rope_theta"].clone();
        }
        let (hidden, heads) = (config["hidden_size"].as_u64().unwrap_or(0), config["num_attention_heads"].as_u64());
        for (key, default) in [
            ("num_key_value_heads", json!(heads)),
            ("head_dim", json!(hidden / heads.unwrap_or(1).max(1))),
            ("max_position_embeddings", json!(2048)),
            ("rms_norm_eps", json!(1e-6)),
            ("rope_theta", json!(10_000.0)),
            ("tie_word_embeddings", json!(false)),
        ] {
            if config[key].is_null() && !default.is_null() {
                config[key] = default;
            }
        }
        let llama: Self = serde_json::from_value(config)
            .map_err(|cause| error!(Input, "{cause}. Bring the config.json that came with the model."))?;
        llama.validate()?;
        Ok(llama)
    }

    pub(super) fn to_hugging_face(&self) -> Value {
        let mut config = json!(Self { tie_word_embeddings: false, ..self.clone() });
        if self.rope_scaling.is_some() {
            config["rope_scaling"]["rope_type"] = json!("llama3");
        }
        config["model_type"] = json!("llama");
        config["architectures"] = json!(["LlamaForCausalLM"]);
        config["hidden_act"] = json!("silu");
        config["torch_dtype"] = json!("float32");
        config
    }

    pub(super) fn validate(&self) -> Result<()> {
        for (key, value, limit) in [
            ("vocab_size", self.vocab_size, 1 << 20),
            ("hidden_size", self.hidden_size, 1 << 14),
            ("intermediate_size", self.intermediate_size, 1 << 15),
            ("num_hidden_layers", self.num_hidden_layers, 256),
            ("num_attention_heads", self.num_attention_heads, 128),
            ("num_key_value_heads", self.num_key_value_heads, self.num_attention_heads),
            ("head_dim", self.head_dim, 256),
            ("max_position_embeddings", self.max_position_embeddings, 1 << 24),
        ] {
            ensure!((1..=limit).contains(&value), Unsupported, "{key} is {value}, but must be from 1 to {limit}");
        }
        ensure!(self.head_dim.is_multiple_of(4), Unsupported, "head_dim must be a multiple of 4");
        ensure!(
            self.num_attention_heads.is_multiple_of(self.num_key_value_heads),
            Input,
            "num_attention_heads must be a multiple of num_key_value_heads"
        );
        ensure!(self.rms_norm_eps > 0.0, Input, "rms_norm_eps must be positive");
        let sound = self.rotary_frequencies().iter().all(|frequency| frequency.is_finite() && *frequency > 0.0);
        ensure!(sound, Input, "rope_theta and rope_scaling must give positive frequencies");
        Ok(())
    }

    pub(super) fn is_redundant_tensor(&self, name: &str) -> bool {
        name.ends_with(".rotary_emb.inv_freq") || (self.tie_word_embeddings && name == "lm_head.weight")
    }

    fn rotary_frequencies(&self) -> Vec<f32> {
        let plain = |pair| 1.0 / (self.rope_theta as f32).powf((2 * pair) as f32 / self.head_dim as f32);
        let scaled = |frequency: f32| {
            let Some(scaling) = &self.rope_scaling else { return frequency };
            let turns = scaling.original_max_position_embeddings as f32 * frequency / TAU;
            let kept = (turns - scaling.low_freq_factor) / (scaling.high_freq_factor - scaling.low_freq_factor);
            let kept = kept.clamp(0.0, 1.0);
            (1.0 - kept) * frequency / scaling.factor + kept * frequency
        };
        (0..self.head_dim / 2).map(plain).map(scaled).collect()
    }

    pub(super) fn graph(&self, transforms: Transforms) -> Graph {
        let graph = Graph { rotary_frequencies: self.rotary_frequencies(), ..Graph::default() };
        let residual =
            transforms.rotate_residual.then_some(match hadamard_size(self.hidden_size, MAX_RESIDUAL_HADAMARD) {
                size @ MIN_RESIDUAL_HADAMARD.. if transforms.separate_gains => Basis::Hadamard { size },
                _ => Basis::Random { id: 0, size: self.hidden_size },
            });
        let mut builder = Builder { config: self, transforms, residual, graph, block: 0, prefix: String::new() };
        builder.model();
        builder.graph
    }
}

struct Builder<'a> {
    config: &'a Llama,
    transforms: Transforms,
    /// The basis of the residual stream.
    residual: Option<Basis>,
    graph: Graph,
    block: usize,
    prefix: String,
}

impl Builder<'_> {
    fn model(&mut self) {
        let Llama { vocab_size, hidden_size, num_hidden_layers, tie_word_embeddings, .. } = *self.config;
        let table = Weight { input_basis: self.residual, ..Weight::stored(EMBEDDING, vocab_size, hidden_size) };
        let table_id = self.graph.add_weight(table.clone());
        let mut stream = self.node(EMBEDDING, Op::Embed(table_id), &[]);
        for layer in 0..num_hidden_layers {
            (self.block, self.prefix) = (layer, format!("model.layers.{layer}."));
            stream = self.attention(stream);
            stream = self.feed_forward(stream);
        }
        (self.block, self.prefix) = (num_hidden_layers, String::new());
        let normed = self.norm("model.norm", stream);
        let head = self.reader(HEAD, "model.norm", vocab_size);
        let shared = tie_word_embeddings && self.transforms.share_table;
        if shared && head.gain.is_none() {
            self.node(HEAD, Op::Linear(table_id), &[normed]);
        } else if shared {
            // The gain can't be folded into a table that also embeds, so it becomes a small matrix of its own.
            let gain = self.reader("model.norm_gain", "model.norm", hidden_size);
            let gained = self.linear(Weight { source: None, output_basis: self.residual, ..gain }, normed);
            self.node(HEAD, Op::Linear(table_id), &[gained]);
        } else {
            let source = if tie_word_embeddings { table.source } else { head.source.clone() };
            self.linear(Weight { source, ..head }, normed);
        }
    }

    fn attention(&mut self, stream: EdgeId) -> EdgeId {
        let Llama { hidden_size, head_dim: head_size, num_attention_heads, num_key_value_heads, .. } = *self.config;
        let (query_width, key_width) = (num_attention_heads * head_size, num_key_value_heads * head_size);
        let value_basis = self.residual.map(|_| Basis::Random { id: 1 + self.block, size: head_size });
        let normed = self.norm("input_layernorm", stream);
        let query = self.reader("self_attn.q_proj", "input_layernorm", query_width);
        let key = self.reader("self_attn.k_proj", "input_layernorm", key_width);
        let value = self.reader("self_attn.v_proj", "input_layernorm", key_width);
        // Attention's 1 / sqrt(head size) costs nothing here, and would be a pass over the scores later.
        let query = self.linear(Weight { factor: (head_size as f32).sqrt().recip(), ..query }, normed);
        let key = self.linear(key, normed);
        let value = self.linear(Weight { output_basis: value_basis, ..value }, normed);
        let query = self.rope("self_attn.q_rope", query);
        let key = self.rope("self_attn.k_rope", key);
        let keys = self.node("self_attn.k_cache", Op::Cache { head_size }, &[key]);
        let values = self.node("self_attn.v_cache", Op::Cache { head_size }, &[value]);
        let scores = self.graph.add_edge(format!("{}self_attn.scores", self.prefix), 0, Bounds::Scores);
        let probabilities = self.graph.add_edge(format!("{}self_attn.probabilities", self.prefix), 0, Bounds::Unit);
        let op = Op::Attention { head_size, scores, probabilities };
        let mixed = self.node("self_attn.attention", op, &[query, keys, values]);
        let output = Weight::stored(&format!("{}self_attn.o_proj", self.prefix), hidden_size, query_width);
        let update = self.linear(Weight { input_basis: value_basis, output_basis: self.residual, ..output }, mixed);
        self.node("self_attn.residual", Op::Add, &[stream, update])
    }

    fn rope(&mut self, path: &str, input: EdgeId) -> EdgeId {
        let cosine = self.node(&format!("{path}.cos"), Op::Rotary(Phase::Cosine), &[input]);
        let sine = self.node(&format!("{path}.sin"), Op::Rotary(Phase::Sine), &[input]);
        let sum = self.node(&format!("{path}.sum"), Op::Add, &[cosine, sine]);
        let size = hadamard_size(self.config.head_dim, MAX_HADAMARD);
        match self.transforms.rotate_keys {
            true => self.node(&format!("{path}.hadamard"), Op::Hadamard { size }, &[sum]),
            false => sum,
        }
    }

    fn feed_forward(&mut self, stream: EdgeId) -> EdgeId {
        let Llama { hidden_size, intermediate_size, .. } = *self.config;
        let normed = self.norm("post_attention_layernorm", stream);
        let gate = self.linear(self.reader("mlp.gate_proj", "post_attention_layernorm", intermediate_size), normed);
        let up = self.linear(self.reader("mlp.up_proj", "post_attention_layernorm", intermediate_size), normed);
        let sigmoid = self.node("mlp.sigmoid", Op::Sigmoid, &[gate]);
        let silu = self.node("mlp.silu", Op::Mul, &[gate, sigmoid]);
        let mut hidden = self.node("mlp.product", Op::Mul, &[silu, up]);
        let mut down = Weight::stored(&format!("{}mlp.down_proj", self.prefix), hidden_size, intermediate_size);
        let size = hadamard_size(intermediate_size, MAX_HADAMARD);
        if self.transforms.rotate_feed_forward && size > 1 {
            hidden = self.node("mlp.hadamard", Op::Hadamard { size }, &[hidden]);
            down.input_basis = Some(Basis::Hadamard { size });
        }
        let update = self.linear(Weight { output_basis: self.residual, ..down }, hidden);
        self.node("mlp.residual", Op::Add, &[stream, update])
    }

    /// A weight that reads the residual stream through the norm at `norm`.
    fn reader(&self, path: &str, norm: &str, outputs: usize) -> Weight {
        let stored = Weight::stored(&format!("{}{path}", self.prefix), outputs, self.config.hidden_size);
        match self.hadamards() {
            Some((_, size)) => Weight { input_basis: Some(Basis::Hadamard { size }), ..stored },
            None => {
                Weight { gain: Some(format!("{}{norm}.weight", self.prefix)), input_basis: self.residual, ..stored }
            }
        }
    }

    fn linear(&mut self, weight: Weight, input: EdgeId) -> EdgeId {
        let path = weight.name.clone();
        let weight = self.graph.add_weight(weight);
        self.graph.add_node(self.block, path, Op::Linear(weight), &[input])
    }

    fn norm(&mut self, path: &str, input: EdgeId) -> EdgeId {
        let normed = self.node(path, Op::RmsNorm { epsilon: self.config.rms_norm_eps as f32 }, &[input]);
        let Some((before, after)) = self.hadamards() else { return normed };
        // The gain belongs to the original basis, and a Hadamard is its own inverse.
        let original = self.node(&format!("{path}.unrotate"), Op::Hadamard { size: before }, &[normed]);
        let gain = Weight::stored(&format!("{}{path}", self.prefix), 1, self.config.hidden_size);
        let gain = self.graph.add_weight(Weight { source: None, gain: gain.source.clone(), ..gain });
        let gained = self.node(&format!("{path}.gain"), Op::Gain(gain), &[original]);
        // Here one outlier channel sets the range, and late layers cancel it so nearly that it may take either sign.
        [original, gained].into_iter().for_each(|edge| self.graph.edges[edge].bounds = Bounds::Symmetric);
        self.node(&format!("{path}.rotate"), Op::Hadamard { size: after }, &[gained])
    }

    /// The sizes of the Hadamards before and after a gain, unless gains are folded.
    fn hadamards(&self) -> Option<(usize, usize)> {
        let Some(Basis::Hadamard { size }) = self.residual else { return None };
        // The head may share the embedding's table, and so must share its basis.
        let before_head = self.block == self.config.num_hidden_layers;
        Some((size, if before_head { size } else { hadamard_size(self.config.hidden_size, MAX_HADAMARD) }))
    }

    fn node(&mut self, path: &str, op: Op, inputs: &[EdgeId]) -> EdgeId {
        self.graph.add_node(self.block, format!("{}{path}", self.prefix), op, inputs)
    }
}
