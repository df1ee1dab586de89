//! LFM2, in which most layers have a gated short convolution in place of attention.

use serde_json::{Value, json};

use super::{Family, default_key_heads};
use crate::models::decoder::{ConvolutionSpec, Decoder, LayerSpec, MAX_LAYERS, ModelSpec, Names};
use crate::models::settings::{fill, number, parse, require, within};
use crate::{Result, ensure, error};

const LAYER_TYPES: &str = "layer_types";
const ATTENTION: &str = "full_attention";
const CONVOLUTION: &str = "conv";
const TAPS: &str = "conv_L_cache";
const MAX_TAPS: usize = 16;
const EPSILON: &str = "norm_eps";
const ADJUSTS_WIDTH: &str = "block_auto_adjust_ff_dim";
const PROJECTIONS: [&str; 3] = ["conv.b_proj", "conv.c_proj", "conv.x_proj"];

const NAMES: Names = Names {
    final_norm: "model.embedding_norm",
    attention_norm: "operator_norm",
    query_norm: "self_attn.q_layernorm",
    key_norm: "self_attn.k_layernorm",
    feed_forward_norm: "ffn_norm",
    ..Names::LLAMA
};

pub static FAMILY: Family = Family {
    name: "Lfm2",
    model_type: "lfm2",
    names: NAMES,
    complete,
    // Our graph needs only the first two. `transformers` needs the others to read an export.
    own_keys: &[LAYER_TYPES, TAPS, EPSILON, ADJUSTS_WIDTH],
    whole,
    layer,
    ..Family::USUAL
};

fn complete(config: &mut Value) -> Result<()> {
    require(config, "conv_bias", json!(false))?;
    require(config, "block_use_swiglu", json!(true))?;
    require(config, "use_pos_enc", json!(true))?;
    // Early checkpoints have other names for these two, which `transformers` prefers.
    for (early, key) in [
        ("tie_embedding", "tie_word_embeddings"),
        ("block_ff_dim", "intermediate_size"),
    ] {
        if !config[early].is_null() {
            config[key] = config[early].clone();
        }
    }
    default_key_heads(config, 8);
    fill(config, "tie_word_embeddings", json!(true));
    fill(config, "max_position_embeddings", json!(128_000));
    fill(config, "rope_theta", json!(1_000_000.0));
    fill(config, TAPS, json!(3));
    fill(config, EPSILON, json!(1e-5));
    config["rms_norm_eps"] = config[EPSILON].clone();
    config["sliding_window"] = Value::Null;
    adjust_feed_forward_width(config)?;
    list_layers(config)
}

/// The stated width is that of a network with no gate. A gated one of the same size is two thirds as wide.
fn adjust_feed_forward_width(config: &mut Value) -> Result<()> {
    const MULTIPLIER: &str = "block_ffn_dim_multiplier";
    const MULTIPLE: &str = "block_multiple_of";
    if config[ADJUSTS_WIDTH] == false {
        return Ok(());
    }
    let stated = f64::from(number(config, "intermediate_size")?);
    let mut width = (2.0 * stated / 3.0).floor();
    // Only an absent multiplier is one. A null one leaves out the rounding too.
    if let Some(multiplier) = config.get(MULTIPLIER).map_or(Some(1.0), Value::as_f64) {
        fill(config, MULTIPLE, json!(256));
        let multiple = f64::from(number(config, MULTIPLE)?);
        width = ((multiplier * width).floor() / multiple).ceil() * multiple;
    }
    config["intermediate_size"] = json!(width as u64);
    config[ADJUSTS_WIDTH] = json!(false);
    Ok(())
}

/// Early checkpoints list only the numbers of the layers that have attention.
fn list_layers(config: &mut Value) -> Result<()> {
    let layers = parse(config["num_hidden_layers"].clone())
        .map_err(|error| error.at("num_hidden_layers"))?;
    within("num_hidden_layers", layers, MAX_LAYERS)?;
    let kind = |layer: usize| match config["full_attn_idxs"].as_array() {
        Some(numbers) if !numbers.contains(&json!(layer)) => CONVOLUTION,
        _ => ATTENTION,
    };
    let kinds = (0..layers).map(kind).collect();
    fill(config, LAYER_TYPES, kinds);
    Ok(())
}

fn whole(_config: &Decoder) -> Result<ModelSpec> {
    Ok(ModelSpec {
        stored_modules: &[
            ("conv.in_proj", &PROJECTIONS),
            ("self_attn.out_proj", &[NAMES.attention_output]),
            ("feed_forward.w1", &[NAMES.gate]),
            ("feed_forward.w3", &[NAMES.up]),
            ("feed_forward.w2", &[NAMES.down]),
        ],
        ..ModelSpec::USUAL
    })
}

fn layer(config: &Decoder, number: usize) -> Result<LayerSpec> {
    let convolution = match config.own_key(LAYER_TYPES)[number].as_str() {
        Some(ATTENTION) => None,
        Some(CONVOLUTION) => Some(convolution(config)?),
        _ => {
            return Err(error!(
                Unsupported,
                "{LAYER_TYPES} must have {ATTENTION:?} or {CONVOLUTION:?} for each layer"
            ));
        }
    };
    Ok(LayerSpec {
        convolution,
        has_head_norms: true,
        ..config.usual_layer()?
    })
}

fn convolution(config: &Decoder) -> Result<ConvolutionSpec> {
    let taps = config.own_key(TAPS).as_u64().unwrap_or_default();
    ensure!(
        (2..=MAX_TAPS as u64).contains(&taps),
        Unsupported,
        "{TAPS} must be from 2 to {MAX_TAPS}"
    );
    Ok(ConvolutionSpec {
        taps: taps as usize,
        projections: PROJECTIONS,
        kernel: "conv.conv",
        output: "conv.out_proj",
    })
}
