//! Llama, and the families that differ from it in a detail: their configurations.

mod config;
mod graph;

use std::f32::consts::TAU;

use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use crate::{Result, ensure};

/// By its `model_type`.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Architecture {
    #[default]
    Llama,
    /// Attention may have a sliding window.
    Mistral,
    /// Queries, keys and values have biases.
    Qwen2,
    /// Each head's queries and keys have a norm.
    Qwen3,
}

impl Architecture {
    fn class(self) -> String {
        format!("{self:?}ForCausalLM")
    }
}

/// Field names follow Hugging Face's `config.json`.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Llama {
    #[serde(default)]
    pub architecture: Architecture,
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
    /// How many positions attention sees, if not all.
    pub sliding_window: Option<usize>,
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
    pub(super) fn to_hugging_face(&self) -> Value {
        let mut config = json!(Self {
            tie_word_embeddings: false,
            ..self.clone()
        });
        if self.rope_scaling.is_some() {
            config["rope_scaling"]["rope_type"] = json!("llama3");
        }
        config["model_type"] = config
            .as_object_mut()
            .and_then(|keys| keys.remove("architecture"))
            .into();
        config["architectures"] = json!([self.architecture.class()]);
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
            (
                "num_key_value_heads",
                self.num_key_value_heads,
                self.num_attention_heads,
            ),
            ("head_dim", self.head_dim, 256),
            (
                "max_position_embeddings",
                self.max_position_embeddings,
                1 << 24,
            ),
            ("sliding_window", self.sliding_window.unwrap_or(1), 1 << 24),
        ] {
            super::within(key, value, limit)?;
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
        let sound = self
            .rotary_frequencies()
            .iter()
            .all(|frequency| frequency.is_finite() && *frequency > 0.0);
        ensure!(
            sound,
            Input,
            "rope_theta and rope_scaling must give positive frequencies"
        );
        Ok(())
    }

    pub(super) fn is_redundant_tensor(&self, name: &str) -> bool {
        name.ends_with(".rotary_emb.inv_freq")
            || (self.tie_word_embeddings && name == "lm_head.weight")
    }

    fn rotary_frequencies(&self) -> Vec<f32> {
        let scaled = |frequency: f32| {
            let Some(scaling) = &self.rope_scaling else {
                return frequency;
            };
            let turns = scaling.original_max_position_embeddings as f32 * frequency / TAU;
            let kept = (turns - scaling.low_freq_factor)
                / (scaling.high_freq_factor - scaling.low_freq_factor);
            let kept = kept.clamp(0.0, 1.0);
            (1.0 - kept) * frequency / scaling.factor + kept * frequency
        };
        super::rotary_frequencies(self.rope_theta, self.head_dim)
            .map(scaled)
            .collect()
    }
}
