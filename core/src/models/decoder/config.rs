//! Reads the keys of `config.json` that all families share, as `transformers` does.

use serde_json::{Value, json};

use super::Decoder;
use crate::models::families::Family;
use crate::models::settings::{fill, parse, refuse_exotic_attention, require};
use crate::{Result, ensure, error};

/// The context that a model was first trained for, which Llama 3's RoPE scaling needs.
const FIRST_CONTEXT: &str = "original_max_position_embeddings";

impl Decoder {
    pub(in crate::models) fn from_hugging_face(
        family: &'static Family,
        mut config: Value,
    ) -> Result<Self> {
        refuse_other_layers(&config)?;
        refuse_other_classes(family, &config)?;
        (family.complete)(&mut config)?;
        fill_usual_defaults(&mut config);
        read_rope(&mut config)?;

        let own_keys = family
            .own_keys
            .iter()
            .map(|&key| (key, config[key].clone()));
        config["own_keys"] = own_keys.collect();
        config["architecture"] = json!(family);
        let decoder: Self = parse(config)?;
        decoder.validate()?;
        Ok(decoder)
    }
}

fn refuse_other_layers(config: &Value) -> Result<()> {
    refuse_exotic_attention(config)?;
    // Swish is another name for SiLU.
    if config["hidden_act"] != "swish" {
        require(config, "hidden_act", json!("silu"))?;
    }
    require(config, "mlp_bias", json!(false))?;
    require(config, "rope_interleaved", json!(false))?;
    require(config, "use_mrope", json!(false))?;
    require(config, "dual_chunk_attention_config", Value::Null)
}

/// Refuses a classifier or the like. A model that was saved without its head is whole if the head is tied.
fn refuse_other_classes(family: &Family, config: &Value) -> Result<()> {
    let causal = family.class();
    let headless = format!("{}Model", family.name);
    for class in config["architectures"].as_array().into_iter().flatten() {
        let name = class.as_str().unwrap_or_default();
        let is_known = name.eq_ignore_ascii_case(&causal) || name.eq_ignore_ascii_case(&headless);
        ensure!(
            is_known,
            Unsupported,
            "the {class} architecture is not supported. Bring a {causal}."
        );
    }
    Ok(())
}

/// Fills in what neither the file nor its family has given.
fn fill_usual_defaults(config: &mut Value) {
    let heads = config["num_attention_heads"].as_u64();
    let hidden_size = config["hidden_size"].as_u64();
    let head_size = hidden_size
        .zip(heads)
        .and_then(|(size, heads)| size.checked_div(heads));
    fill(config, "num_key_value_heads", json!(heads));
    fill(config, "head_dim", json!(head_size.unwrap_or_default()));
    fill(config, "rms_norm_eps", json!(1e-6));
    fill(config, "rope_theta", json!(10_000.0));
    fill(config, "tie_word_embeddings", json!(false));
}

/// Leaves the base in `rope_theta` and any scaling in `rope_scaling`, whichever of their spellings the file has.
fn read_rope(config: &mut Value) -> Result<()> {
    let has_old_spelling = config["rope_scaling"]
        .as_object()
        .is_some_and(|keys| !keys.is_empty());
    let key = if has_old_spelling {
        "rope_scaling"
    } else {
        "rope_parameters"
    };
    let mut rope = config[key].clone();
    let is_flat = rope
        .as_object()
        .is_some_and(|keys| !keys.values().any(Value::is_object));
    ensure!(
        is_flat || rope.is_null(),
        Unsupported,
        "{key} = {rope} is not supported. Bring a model with one RoPE for all of its layers."
    );
    require(&rope, "partial_rotary_factor", json!(1.0))?;
    if !rope["rope_theta"].is_null() {
        config["rope_theta"] = rope["rope_theta"].clone();
    }
    config["rope_scaling"] = match rope["rope_type"].as_str().or(rope["type"].as_str()) {
        None | Some("default") => Value::Null,
        Some("llama3") => {
            // The key at the top of the file overrules the one among RoPE's own.
            let places = [
                &config[FIRST_CONTEXT],
                &rope[FIRST_CONTEXT],
                &config["max_position_embeddings"],
            ];
            let first_context = json!(places.into_iter().find(|value| !value.is_null()));
            rope[FIRST_CONTEXT] = first_context;
            rope
        }
        Some(other) => {
            return Err(error!(
                Unsupported,
                "{key}: {other:?} RoPE scaling is not supported, only \"llama3\"."
            ));
        }
    };
    Ok(())
}
