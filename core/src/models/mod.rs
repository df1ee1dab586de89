//! Model families. Each is one module that turns a configuration into a [`Graph`].

mod llama;
mod mimi;
mod transforms;

use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

pub use llama::{Architecture, Llama};
pub use mimi::Mimi;
pub use transforms::{Hadamards, Transforms};

use crate::graph::{Basis, Graph};
use crate::quant::KvFormat;
use crate::{Result, ensure, error};

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(tag = "family", rename_all = "kebab-case")]
pub enum ModelConfig {
    Llama(Llama),
    Mimi(Mimi),
}

impl ModelConfig {
    pub fn from_hugging_face(config: Value) -> Result<Self> {
        let Some(name) = config["model_type"].as_str() else {
            return Err(error!(
                Input,
                "there is no model_type. Bring the config.json of a Hugging Face model."
            ));
        };
        if name.eq_ignore_ascii_case("mimi") {
            return Mimi::from_hugging_face(config).map(Self::Mimi);
        }
        let architecture = serde_json::from_value(name.to_lowercase().into()).map_err(|_| {
            error!(
                Unsupported,
                "the {name:?} architecture is not supported. Bring Llama, Mistral, Qwen2, Qwen3 or Mimi."
            )
        })?;
        Llama::from_hugging_face(architecture, config).map(Self::Llama)
    }

    /// The `config.json` of the Hugging Face export, which is float32 and has its own head.
    pub fn to_hugging_face(&self) -> Value {
        match self {
            Self::Llama(llama) => llama.to_hugging_face(),
            Self::Mimi(mimi) => mimi.to_hugging_face(),
        }
    }

    /// Checks sizes against hexquant's limits. Artifacts carry a configuration too, so both are checked.
    pub fn validate(&self) -> Result<()> {
        match self {
            Self::Llama(llama) => llama.validate(),
            Self::Mimi(mimi) => mimi.validate(),
        }
    }

    pub fn graph(&self, transforms: &Transforms) -> Graph {
        match self {
            Self::Llama(llama) => llama.graph(transforms),
            Self::Mimi(mimi) => mimi.graph(transforms),
        }
    }

    /// The model as it was trained, which every quality figure is measured against.
    pub fn float_graph(&self) -> Graph {
        self.graph(&Transforms::default())
    }

    /// Whether a checkpoint may hold this tensor although the graph does not read it.
    pub fn is_redundant_tensor(&self, name: &str) -> bool {
        match self {
            Self::Llama(llama) => llama.is_redundant_tensor(name),
            Self::Mimi(_) => name.ends_with(".initialized"),
        }
    }

    /// The bases that a learned rotation replaces, by their keys in its file.
    pub fn learned_bases(&self) -> Result<Vec<(String, Basis)>> {
        Ok(self.language()?.learned_bases())
    }

    /// The cache that a recipe gets if it names none.
    pub fn default_kv(&self) -> KvFormat {
        let Self::Llama(llama) = self else {
            return KvFormat::Int16;
        };
        match llama.architecture {
            // Their keys carry large biases or gains, which leave one static 8-bit scale too few steps.
            Architecture::Qwen2 | Architecture::Qwen3 => KvFormat::Int16,
            Architecture::Llama | Architecture::Mistral => KvFormat::Int8,
        }
    }

    pub fn language(&self) -> Result<&Llama> {
        let Self::Llama(llama) = self else {
            return Err(error!(
                Unsupported,
                "this is an audio codec, not a language model. Use encode and decode."
            ));
        };
        Ok(llama)
    }

    pub fn codec(&self) -> Result<&Mimi> {
        let Self::Mimi(mimi) = self else {
            return Err(error!(
                Unsupported,
                "this is a language model, not an audio codec. Give it a prompt."
            ));
        };
        Ok(mimi)
    }

    /// The tokens, or the entries of one codebook.
    pub fn vocabulary_size(&self) -> usize {
        match self {
            Self::Llama(llama) => llama.vocab_size,
            Self::Mimi(mimi) => mimi.codebook_size,
        }
    }

    pub fn max_positions(&self) -> usize {
        self.language()
            .map_or(usize::MAX, |llama| llama.max_position_embeddings)
    }
}

fn rotary_frequencies(theta: f64, head_size: usize) -> impl Iterator<Item = f32> {
    (0..head_size / 2)
        .map(move |pair| 1.0 / (theta as f32).powf((2 * pair) as f32 / head_size as f32))
}

/// Refuses a setting that is present, and is not the one that we implement.
fn require(key: &str, found: &Value, supported: &Value) -> Result<()> {
    let fine = found.is_null()
        || found == supported
        || (found.is_number() && supported.as_f64() == found.as_f64());
    ensure!(
        fine,
        Unsupported,
        "{key} = {found} is not supported. Bring a model with {key} = {supported}."
    );
    Ok(())
}

/// Refuses the keys that `transformers` lets change attention in a model of any family.
fn refuse_exotic_attention(config: &Value) -> Result<()> {
    for (key, supported) in [
        ("is_causal", json!(true)),
        ("partial_rotary_factor", json!(1.0)),
        ("attention_chunk_size", Value::Null),
        ("kv_sharing_modes", Value::Null),
        ("num_kv_shared_layers", json!(0)),
        ("per_layer_config", json!({})),
    ] {
        require(key, &config[key], &supported)?;
    }
    Ok(())
}

fn within(key: &str, value: usize, limit: usize) -> Result<()> {
    ensure!(
        (1..=limit).contains(&value),
        Unsupported,
        "{key} is {value}, but must be from 1 to {limit}"
    );
    Ok(())
}
