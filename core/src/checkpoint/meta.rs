//! Meta's own layout: `params.json` and `consolidated.00.pth`, in floats or already quantized.

use std::collections::BTreeMap;

use serde::Deserialize;
use serde_json::{Value, json};

use super::tensor::{Adapter, Stored, Tensor};
use super::{Layout, Tensors, require, torch};
use crate::io::{Folder, read_json};
use crate::models::ModelConfig;
use crate::{Result, ensure};

const PARAMS: &str = "params.json";
const WEIGHTS: &str = "consolidated.00.pth";
/// Keys that change nothing here, or that the tensors' shapes repeat.
const IDLE_KEYS: [&str; 5] = [
    "vocab_size",
    "multiple_of",
    "ffn_dim_multiplier",
    "max_batch_size",
    "max_seq_len",
];
/// Meta's names for modules, and Hugging Face's.
const MODULES: [(&str, &str); 12] = [
    ("tok_embeddings", "model.embed_tokens"),
    ("norm", "model.norm"),
    ("output", "lm_head"),
    ("attention_norm", "input_layernorm"),
    ("attention.wq", "self_attn.q_proj"),
    ("attention.wk", "self_attn.k_proj"),
    ("attention.wv", "self_attn.v_proj"),
    ("attention.wo", "self_attn.o_proj"),
    ("ffn_norm", "post_attention_layernorm"),
    ("feed_forward.w1", "mlp.gate_proj"),
    ("feed_forward.w2", "mlp.down_proj"),
    ("feed_forward.w3", "mlp.up_proj"),
];

#[derive(Deserialize)]
struct Params {
    dim: usize,
    n_layers: usize,
    n_heads: usize,
    n_kv_heads: Option<usize>,
    head_dim: Option<usize>,
    norm_eps: Option<f64>,
    rope_theta: Option<f64>,
    use_scaled_rope: Option<bool>,
    rope_scale_factor: Option<f64>,
    quantization_args: Option<Value>,
    lora_args: Option<LoraArguments>,
    #[serde(flatten)]
    others: BTreeMap<String, Value>,
}

#[derive(Deserialize)]
struct LoraArguments {
    scale: f32,
}

pub async fn is_in(folder: &dyn Folder) -> Result<bool> {
    Ok(folder.open(PARAMS).await?.is_some() || folder.open(WEIGHTS).await?.is_some())
}

pub async fn read(folder: &dyn Folder) -> Result<(ModelConfig, Layout, Tensors)> {
    let params_file = require(folder, PARAMS).await?;
    let params: Params = read_json(&*params_file).await?;
    ensure!(
        folder.open("consolidated.01.pth").await?.is_none(),
        Unsupported,
        "{}: its weights are split for several GPUs (consolidated.01.pth). Bring the Hugging Face layout.",
        folder.name()
    );
    let stored = torch::read(require(folder, WEIGHTS).await?).await?;
    let has = |suffix: &str| stored.keys().any(|name| name.ends_with(suffix));
    // Meta's SpinQuant files may not say that they are, and its only other quantized ones have adapters.
    let declared = params
        .quantization_args
        .as_ref()
        .and_then(|arguments| arguments["spinquant"].as_bool());
    let adapted = has(".adaptor.A.weight");
    let spun = has(".w2.scales") && declared.unwrap_or(!adapted);
    let layout = match (spun, adapted) {
        (true, _) => Layout::SpinQuant,
        (false, true) => Layout::QLora,
        (false, false) => Layout::Meta,
    };
    let tensors = rename(stored, &params, spun);
    let config = params
        .config(&tensors)
        .map_err(|error| error.at(params_file.name()))?;
    Ok((config, layout, tensors))
}

/// Gives each weight its Hugging Face name, and the tensors that belong to it. Any other keeps its own name.
fn rename(mut stored: BTreeMap<String, Stored>, params: &Params, spun: bool) -> Tensors {
    let mut tensors = Tensors::new();
    let modules: Vec<String> = stored
        .keys()
        .filter_map(|name| Some(name.strip_suffix(".weight")?.into()))
        .collect();
    for module in modules {
        let (prefix, own) = match module
            .strip_prefix("layers.")
            .and_then(|rest| rest.split_once('.'))
        {
            Some((layer, own)) => (format!("model.layers.{layer}."), own),
            None => (String::new(), module.as_str()),
        };
        let Some((_, renamed)) = MODULES.iter().find(|(name, _)| *name == own) else {
            continue;
        };
        let has_adapter = ["A", "B"]
            .iter()
            .all(|half| stored.contains_key(&format!("{module}.adaptor.{half}.weight")));
        let mut take = |part: &str| stored.remove(&format!("{module}.{part}"));
        let tensor = Tensor {
            stored: take("weight").expect("it was listed"),
            scales: take("scales"),
            zeros: take("zeros"),
            adapter: has_adapter.then(|| Adapter {
                down: take("adaptor.A.weight").expect("it is there"),
                up: take("adaptor.B.weight").expect("it is there"),
                scale: params
                    .lora_args
                    .as_ref()
                    .map_or(2.0, |arguments| arguments.scale),
            }),
            mixed_inputs: spun && own == "feed_forward.w2",
            interleaved: matches!(own, "attention.wq" | "attention.wk").then(|| params.head_size()),
        };
        tensors.insert(format!("{prefix}{renamed}.weight"), tensor);
    }
    stored.remove("rope.freqs");
    tensors.extend(
        stored
            .into_iter()
            .map(|(name, stored)| (format!("{name} (in Meta's naming)"), Tensor::plain(stored))),
    );
    tensors
}

impl Params {
    fn head_size(&self) -> usize {
        self.head_dim.unwrap_or(self.dim / self.n_heads.max(1))
    }

    fn config(&self, tensors: &Tensors) -> Result<ModelConfig> {
        for (key, value) in &self.others {
            let idle = IDLE_KEYS.contains(&key.as_str())
                || value.is_null()
                || *value == false
                || *value == -1;
            // A vision tower would show among the tensors.
            ensure!(
                idle || key.starts_with("vision_"),
                Unsupported,
                "{key} = {value} is not supported"
            );
        }
        let rows = |name: &str| {
            tensors
                .get(name)
                .and_then(|tensor| tensor.stored.shape.first().copied())
                .unwrap_or(1)
        };
        let tied = tensors
            .get("model.embed_tokens.weight")
            .is_some_and(|table| {
                tensors
                    .get("lm_head.weight")
                    .is_none_or(|head| same_values(table, head))
            });
        let scaled = self.use_scaled_rope == Some(true);
        // The file does not give the factor. Llama 3.2 1B and 3B use 32, and the wider Llama 3.1 models 8.
        let factor = self
            .rope_scale_factor
            .unwrap_or(if self.dim < 4096 { 32.0 } else { 8.0 });
        let rope_scaling = json!({
            "rope_type": "llama3",
            "factor": factor,
            "low_freq_factor": 1.0,
            "high_freq_factor": 4.0,
            "original_max_position_embeddings": 8192,
        });
        ModelConfig::from_hugging_face(json!({
            "model_type": "llama",
            "vocab_size": rows("model.embed_tokens.weight"),
            "hidden_size": self.dim,
            "intermediate_size": rows("model.layers.0.mlp.up_proj.weight"),
            "num_hidden_layers": self.n_layers,
            "num_attention_heads": self.n_heads,
            "num_key_value_heads": self.n_kv_heads,
            "head_dim": self.head_size(),
            "max_position_embeddings": if scaled { 131_072 } else { 8192 },
            "rms_norm_eps": self.norm_eps.unwrap_or(1e-5),
            "rope_theta": self.rope_theta,
            "rope_scaling": scaled.then_some(rope_scaling),
            "tie_word_embeddings": tied,
        }))
    }
}

/// Meta saves a tied table twice.
fn same_values(table: &Tensor, head: &Tensor) -> bool {
    let same = |a: &Option<Stored>, b: &Option<Stored>| match (a, b) {
        (Some(a), Some(b)) => a.equals(b),
        _ => a.is_none() && b.is_none(),
    };
    let plain = table.adapter.is_none() && head.adapter.is_none();
    plain
        && table.stored.equals(&head.stored)
        && same(&table.scales, &head.scales)
        && same(&table.zeros, &head.zeros)
}
