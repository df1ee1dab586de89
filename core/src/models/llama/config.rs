//! Reads a `config.json` as `transformers` does. Each key that changes the logits is honoured, or refused by name.

use serde_json::{Value, json};

use super::{Architecture, Llama};
use crate::models::{refuse_exotic_attention, require};
use crate::{Result, ensure, error};

impl Llama {
    pub(in crate::models) fn from_hugging_face(
        architecture: Architecture,
        mut config: Value,
    ) -> Result<Self> {
        refuse_other_layers(architecture, &config)?;
        fill_defaults(architecture, &mut config);
        config["sliding_window"] = sliding_window(architecture, &config)?;
        config["architecture"] = json!(architecture);
        read_rope(&mut config)?;
        let llama: Self = serde_json::from_value(config).map_err(|cause| {
            error!(
                Input,
                "{cause}. Bring the config.json that came with the model."
            )
        })?;
        llama.validate()?;
        Ok(llama)
    }
}

fn refuse_other_layers(architecture: Architecture, config: &Value) -> Result<()> {
    refuse_exotic_attention(config)?;
    if config["hidden_act"] != "swish" {
        require("hidden_act", &config["hidden_act"], &json!("silu"))?;
    }
    for (key, supported) in [
        ("attention_bias", json!(architecture == Architecture::Qwen2)),
        ("mlp_bias", json!(false)),
        ("rope_interleaved", json!(false)),
        ("use_mrope", json!(false)),
        ("dual_chunk_attention_config", Value::Null),
    ] {
        require(key, &config[key], &supported)?;
    }
    // A model that was saved without its head is whole if the head is tied.
    let causal = architecture.class();
    let headless = format!("{architecture:?}Model");
    for class in config["architectures"].as_array().into_iter().flatten() {
        let name = class.as_str().unwrap_or_default();
        let known = name.eq_ignore_ascii_case(&causal) || name.eq_ignore_ascii_case(&headless);
        ensure!(
            known,
            Unsupported,
            "the {class} architecture is not supported. Bring a {causal}."
        );
    }
    Ok(())
}

/// Gives each key that the file leaves out the value that `transformers` gives it for this family.
fn fill_defaults(architecture: Architecture, config: &mut Value) {
    let (key_heads, max_positions) = match architecture {
        Architecture::Llama => (None, 2048),
        Architecture::Mistral => (Some(8), 131_072),
        Architecture::Qwen2 | Architecture::Qwen3 => (Some(32), 32_768),
    };
    // Only an absent key gets the family's number. A null one means a key head for each query head.
    if config.get("num_key_value_heads").is_none() {
        config["num_key_value_heads"] = json!(key_heads);
    }
    let heads = config["num_attention_heads"].as_u64();
    let hidden = config["hidden_size"].as_u64().unwrap_or(0);
    let head_size = match architecture {
        Architecture::Qwen3 => 128,
        _ => hidden / heads.unwrap_or(1).max(1),
    };
    for (key, default) in [
        ("num_key_value_heads", json!(heads)),
        ("head_dim", json!(head_size)),
        ("max_position_embeddings", json!(max_positions)),
        ("rms_norm_eps", json!(1e-6)),
        ("rope_theta", json!(10_000.0)),
        ("tie_word_embeddings", json!(false)),
    ] {
        if config[key].is_null() {
            config[key] = default;
        }
    }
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
    require(
        "partial_rotary_factor",
        &rope["partial_rotary_factor"],
        &json!(1.0),
    )?;
    if !rope["rope_theta"].is_null() {
        config["rope_theta"] = rope["rope_theta"].clone();
    }
    config["rope_scaling"] = match rope["rope_type"].as_str().or(rope["type"].as_str()) {
        None | Some("default") => Value::Null,
        Some("llama3") => {
            const TRAINED: &str = "original_max_position_embeddings";
            // The key at the top of the file overrules the one among RoPE's own.
            let places = [
                &config[TRAINED],
                &rope[TRAINED],
                &config["max_position_embeddings"],
            ];
            let trained = json!(places.into_iter().find(|value| !value.is_null()));
            rope[TRAINED] = trained;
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

/// The window that every layer has. One that only some layers have is refused.
fn sliding_window(architecture: Architecture, config: &Value) -> Result<Value> {
    let window = config.get("sliding_window");
    let slides = match (architecture, config["layer_types"].as_array()) {
        // Where the key is absent, `transformers` gives Mistral its first model's window.
        (Architecture::Mistral, None) => return Ok(window.cloned().unwrap_or(json!(4096))),
        (_, Some(kinds)) => kinds.iter().any(|kind| kind != "full_attention"),
        (Architecture::Llama, None) => window.is_some_and(|window| !window.is_null()),
        (Architecture::Qwen2 | Architecture::Qwen3, None) => {
            let first_sliding = config["max_window_layers"].as_u64().or(Some(28));
            let is_used = config["use_sliding_window"] == true && window != Some(&Value::Null);
            is_used && first_sliding < config["num_hidden_layers"].as_u64()
        }
    };
    ensure!(
        !slides,
        Unsupported,
        "sliding_window and layer_types are not supported, except for one window on all of Mistral's layers"
    );
    Ok(Value::Null)
}
