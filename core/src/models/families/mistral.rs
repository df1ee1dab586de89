//! Mistral, whose attention may have one sliding window for all layers.

use serde_json::{Value, json};

use super::{Family, default_key_heads, require_full_attention};
use crate::Result;
use crate::graph::Mask;
use crate::models::decoder::{Decoder, LayerSpec, Names};
use crate::models::settings::{fill, require};
use crate::quant::KvFormat;

pub static FAMILY: Family = Family {
    name: "Mistral",
    names: Names::LLAMA,
    default_kv: KvFormat::Int8,
    complete,
    own_keys: &[],
    layer,
};

fn complete(config: &mut Value) -> Result<()> {
    require(config, "attention_bias", json!(false))?;
    default_key_heads(config, 8);
    fill(config, "max_position_embeddings", json!(131_072));
    if config["layer_types"].is_array() {
        return require_full_attention(config, false);
    }
    // A null key means no window. An absent one means that of the first Mistral.
    if config.get("sliding_window").is_none() {
        config["sliding_window"] = json!(4096);
    }
    Ok(())
}

fn layer(config: &Decoder, _number: usize) -> Result<LayerSpec> {
    let mask = config.sliding_window.map_or(Mask::Causal, Mask::Sliding);
    Ok(LayerSpec {
        mask,
        ..config.usual_layer()
    })
}
