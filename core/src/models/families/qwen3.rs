//! Qwen3, in which each head's queries and keys have a norm.

use serde_json::{Value, json};

use super::{Family, qwen2};
use crate::Result;
use crate::models::decoder::{Decoder, LayerSpec, Names};
use crate::models::settings::{fill, require};
use crate::quant::KvFormat;

pub static FAMILY: Family = Family {
    name: "Qwen3",
    names: Names::LLAMA,
    default_kv: KvFormat::Int8,
    complete,
    own_keys: &[],
    layer,
};

fn complete(config: &mut Value) -> Result<()> {
    require(config, "attention_bias", json!(false))?;
    fill(config, "head_dim", json!(128));
    qwen2::complete_any_qwen(config)
}

fn layer(config: &Decoder, _number: usize) -> Result<LayerSpec> {
    Ok(LayerSpec {
        has_head_norms: true,
        ..config.usual_layer()
    })
}
