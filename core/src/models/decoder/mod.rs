//! What every family of language models shares: a stack of layers, each with attention or a convolution, and a gated
//! network.

mod builder;
mod config;
mod placement;
mod rope;
mod spec;

use serde::{Deserialize, Serialize};
use serde_json::{Map, Value, json};

pub use placement::{Channel, Placement};
pub(super) use rope::{FIRST_CONTEXT, TURNED_SHARE};
pub(super) use spec::{Activation, ConvolutionSpec, LayerSpec, ModelSpec, Names};

use super::RecipeDefaults;
use super::families::Family;
use super::settings::within;
use crate::graph::Mask;
use crate::quant::KvFormat;
use crate::{Result, ensure, error};

/// The name of a language model's one graph, which goes from tokens to logits.
pub const TEXT_GRAPH: &str = "text";
pub(super) const MAX_LAYERS: usize = 256;

/// A language model's configuration. Field names follow Hugging Face's `config.json`.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Decoder {
    #[serde(rename = "architecture", default)]
    pub(super) family: &'static Family,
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
    pub rope_scaling: Option<Value>,
    /// How many positions a layer with a sliding window sees.
    pub sliding_window: Option<usize>,
    pub tie_word_embeddings: bool,
    /// The keys of `config.json` that only this family has. See [`Family::own_keys`].
    #[serde(default, skip_serializing_if = "Map::is_empty")]
    pub(super) own_keys: Map<String, Value>,
}

/// The two names that a checkpoint may have for a table that both embeds and makes logits.
pub struct TiedTensors {
    pub table: String,
    pub head: String,
}

impl Decoder {
    pub(super) fn to_hugging_face(&self) -> Value {
        let untied = Self {
            tie_word_embeddings: false,
            own_keys: Map::new(),
            ..self.clone()
        };
        let mut config = json!(untied);
        let keys = config.as_object_mut().expect("a struct is an object");
        keys.remove("architecture");
        keys.extend(self.own_keys.clone());
        if let Some(kind) = self.rope_kind() {
            config["rope_scaling"]["rope_type"] = json!(kind);
        }
        config["model_type"] = json!(self.family.model_type);
        config["architectures"] = json!([self.family.class()]);
        let (key, spellings) = self.family.activation.setting();
        config[key] = json!(spellings[0]);
        config["torch_dtype"] = json!("float32");
        config
    }

    pub(super) fn validate(&self) -> Result<()> {
        within("vocab_size", self.vocab_size, 1 << 20)?;
        within("hidden_size", self.hidden_size, 1 << 14)?;
        within("intermediate_size", self.intermediate_size, 1 << 15)?;
        within("num_hidden_layers", self.num_hidden_layers, MAX_LAYERS)?;
        within("num_attention_heads", self.num_attention_heads, 128)?;
        within(
            "num_key_value_heads",
            self.num_key_value_heads,
            self.num_attention_heads,
        )?;
        within("head_dim", self.head_dim, 256)?;
        within(
            "max_position_embeddings",
            self.max_position_embeddings,
            1 << 24,
        )?;
        if let Some(window) = self.sliding_window {
            within("sliding_window", window, 1 << 24)?;
        }
        ensure!(
            self.head_dim.is_multiple_of(4),
            Unsupported,
            "head_dim must be a multiple of 4"
        );
        ensure!(
            self.num_attention_heads
                .is_multiple_of(self.num_key_value_heads),
            Input,
            "num_attention_heads must be a multiple of num_key_value_heads"
        );
        ensure!(
            self.rms_norm_eps > 0.0,
            Input,
            "rms_norm_eps must be positive"
        );
        (self.family.whole)(self)?;
        for layer in 0..self.num_hidden_layers {
            (self.family.layer)(self, layer)?;
        }
        Ok(())
    }

    pub(super) fn recipe_defaults(&self) -> RecipeDefaults {
        let mut wide_caches = Vec::new();
        for layer in 0..self.num_hidden_layers {
            if (self.family.layer)(self, layer).is_ok_and(|spec| spec.needs_wide_keys) {
                let stack = self.family.names.layers;
                wide_caches.push(format!("{stack}.{layer}.self_attn.k_cache"));
            }
        }
        RecipeDefaults {
            kv: KvFormat::Int8,
            can_fold_gains: self.family.names.output_norms.is_none(),
            wide_caches,
            instead_of_budget: None,
        }
    }

    pub fn tied_tensors(&self) -> Option<TiedTensors> {
        let names = &self.family.names;
        self.tie_word_embeddings.then(|| TiedTensors {
            table: format!("{}.weight", names.embedding),
            head: format!("{}.weight", names.head),
        })
    }

    /// The name of a tensor that every checkpoint of the family has, without the `model.` before it.
    pub fn landmark(&self) -> String {
        format!("layers.0.{}.weight", self.family.names.attention_norm)
    }

    pub(super) fn is_redundant_tensor(&self, name: &str) -> bool {
        let is_tied_head = self.tied_tensors().is_some_and(|tied| tied.head == name);
        is_tied_head || name.ends_with(".rotary_emb.inv_freq")
    }

    /// One of the family's own keys, or null if a damaged file lacks it.
    pub(super) fn own_key(&self, key: &str) -> &Value {
        self.own_keys.get(key).unwrap_or(&Value::Null)
    }

    /// One of the family's own keys that must be a positive number.
    pub(super) fn own_factor(&self, key: &str) -> Result<f32> {
        let factor = self.own_key(key).as_f64().map(|factor| factor as f32);
        let factor = factor.filter(|factor| factor.is_normal() && *factor > 0.0);
        factor.ok_or_else(|| error!(Input, "{key} must be a positive number"))
    }

    fn spec(&self) -> ModelSpec {
        (self.family.whole)(self).expect("the configuration was validated")
    }

    /// The layer that Llama has. A family changes what differs.
    pub(super) fn usual_layer(&self) -> Result<LayerSpec> {
        let scaled = self.scaled_rope()?;
        Ok(LayerSpec {
            convolution: None,
            rope: Some(scaled.rope),
            rope_amplitude: scaled.amplitude,
            mask: Mask::Causal,
            score_factor: (self.head_dim as f32).sqrt().recip(),
            score_cap: None,
            has_biases: false,
            has_head_norms: false,
            needs_wide_keys: false,
        })
    }
}
