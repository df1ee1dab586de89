//! The families of language models. To add one, write a file like `smollm3.rs`, and list it in [`ALL`].

mod gemma;
mod glm;
mod granite;
mod lfm2;
mod llama;
mod ministral3;
mod mistral;
mod phi3;
mod qwen2;
mod qwen3;
mod smollm3;

use std::fmt;

use serde::{Deserialize, Deserializer, Serialize, Serializer, de};
use serde_json::{Value, json};

use super::decoder::{Activation, Decoder, LayerSpec, ModelSpec, Names};
use crate::{Result, ensure};

static ALL: &[&Family] = &[
    &llama::FAMILY,
    &mistral::FAMILY,
    &qwen2::FAMILY,
    &qwen3::FAMILY,
    &smollm3::FAMILY,
    &gemma::VERSION_2,
    &gemma::VERSION_3,
    &phi3::FAMILY,
    &granite::VERSION_3,
    &granite::VERSION_4,
    &glm::FAMILY,
    &ministral3::FAMILY,
    &lfm2::FAMILY,
];

/// How one family differs from the others.
pub struct Family {
    /// What its classes in `transformers` start with.
    pub name: &'static str,
    pub model_type: &'static str,
    pub names: Names,
    pub activation: Activation,
    /// Gives a `config.json` the family's defaults, and refuses the settings that we don't implement.
    pub complete: fn(&mut Value) -> Result<()>,
    /// The keys that [`Decoder`] has no field for, and that `layer` needs. Artifacts and exports keep them.
    pub own_keys: &'static [&'static str],
    /// Describes what is no part of any one layer.
    pub whole: fn(&Decoder) -> Result<ModelSpec>,
    /// Describes the layer of this number. Each layer is asked for once when a configuration is validated.
    pub layer: fn(&Decoder, usize) -> Result<LayerSpec>,
}

impl Family {
    /// A family starts from this, and changes what differs from Llama.
    const USUAL: Self = Self {
        name: "",
        model_type: "",
        names: Names::LLAMA,
        activation: Activation::Silu,
        complete: |_| Ok(()),
        own_keys: &[],
        whole: |_| Ok(ModelSpec::USUAL),
        layer: |config, _| config.usual_layer(),
    };

    pub fn find(model_type: &str) -> Option<&'static Self> {
        ALL.iter()
            .copied()
            .find(|family| family.model_type.eq_ignore_ascii_case(model_type))
    }

    pub fn names() -> Vec<&'static str> {
        ALL.iter().map(|family| family.name).collect()
    }

    pub fn class(&self) -> String {
        format!("{}ForCausalLM", self.name)
    }
}

/// Only an absent key gets the family's number. A null one means a key head for each query head.
fn default_key_heads(config: &mut Value, heads: usize) {
    if config.get("num_key_value_heads").is_none() {
        config["num_key_value_heads"] = json!(heads);
    }
}

/// Refuses a model in which any layer has a sliding window. A list of `layer_types` says which do. Without that list,
/// `slides` is the family's own reading of the other keys.
fn require_full_attention(config: &mut Value, slides: bool) -> Result<()> {
    let slides = match config["layer_types"].as_array() {
        Some(kinds) => kinds.iter().any(|kind| kind != "full_attention"),
        None => slides,
    };
    ensure!(
        !slides,
        Unsupported,
        "sliding_window and layer_types are not supported for this family, or not together. Bring a model without them."
    );
    config["sliding_window"] = Value::Null;
    Ok(())
}

// A configuration stores its family by its `model_type`. One that names none is Llama's.

impl Default for &'static Family {
    fn default() -> Self {
        &llama::FAMILY
    }
}

impl PartialEq for Family {
    fn eq(&self, other: &Self) -> bool {
        self.name == other.name
    }
}

impl fmt::Debug for Family {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str(self.name)
    }
}

impl Serialize for Family {
    fn serialize<S: Serializer>(&self, serializer: S) -> std::result::Result<S::Ok, S::Error> {
        serializer.serialize_str(self.model_type)
    }
}

impl<'de> Deserialize<'de> for &'static Family {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> std::result::Result<Self, D::Error> {
        let name = String::deserialize(deserializer)?;
        Family::find(&name)
            .ok_or_else(|| de::Error::custom(format!("the family {name:?} needs a newer hexquant")))
    }
}
