//! How a model's makers ask for its tokens to be chosen, from `generation_config.json`.

use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use crate::{Result, ensure, error};

/// `transformers` keeps this many of the likeliest tokens when a model asks for sampling and names no number.
const DEFAULT_TOP_K: usize = 50;

/// The default always takes the likeliest token.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Sampling {
    /// Zero always takes the likeliest token.
    pub temperature: f32,
    /// Draws only from this many likeliest tokens, unless it is zero.
    pub top_k: usize,
    /// Draws only from the likeliest tokens that together have this probability.
    pub top_p: f32,
    /// Draws only from the tokens that are at least this share as likely as the likeliest.
    pub min_p: f32,
    /// Above one, it makes each token of the prompt and of the reply so far less likely.
    pub repetition_penalty: f32,
    /// No run of this many tokens may come twice, unless it is zero.
    pub no_repeat_ngram_size: usize,
    /// These are never chosen.
    pub suppress_tokens: Vec<u32>,
}

impl Default for Sampling {
    fn default() -> Self {
        Self {
            temperature: 0.0,
            top_k: 0,
            top_p: 1.0,
            min_p: 0.0,
            repetition_penalty: 1.0,
            no_repeat_ngram_size: 0,
            suppress_tokens: Vec::new(),
        }
    }
}

impl Sampling {
    pub(super) fn from_generation_config(config: &Value) -> Result<Self> {
        refuse_other_methods(config)?;
        let mut given = config.as_object().cloned().unwrap_or_default();
        given.retain(|_, value| !value.is_null());
        // Servers write -1 for no limit.
        if config["top_k"] == -1 {
            given.insert("top_k".into(), json!(0));
        }
        if config["do_sample"] == true {
            given.entry("temperature").or_insert(json!(1.0));
            given.entry("top_k").or_insert(json!(DEFAULT_TOP_K));
        } else {
            given.remove("temperature");
        }
        let sampling: Self =
            serde_json::from_value(given.into()).map_err(|cause| error!(Input, "{cause}"))?;
        sampling.validate()?;
        Ok(sampling)
    }

    /// Returns the `generation_config.json` that asks `transformers` for the same.
    pub fn to_generation_config(&self) -> Value {
        let mut config = json!(self);
        config["do_sample"] = json!(self.temperature > 0.0);
        if self.temperature == 0.0 {
            config["temperature"] = Value::Null;
        }
        config
    }

    pub fn validate(&self) -> Result<()> {
        ensure!(
            self.temperature >= 0.0 && self.temperature.is_finite(),
            Input,
            "the temperature must be 0 or more"
        );
        ensure!(
            self.top_p > 0.0 && self.top_p <= 1.0,
            Input,
            "top-p must be above 0, and at most 1"
        );
        ensure!(
            (0.0..=1.0).contains(&self.min_p),
            Input,
            "min-p must be from 0 to 1"
        );
        let penalty = self.repetition_penalty;
        ensure!(
            penalty > 0.0 && penalty.is_finite(),
            Input,
            "the repetition penalty must be above 0"
        );
        Ok(())
    }
}

/// Refuses each setting that would make `transformers` choose other tokens than we do.
fn refuse_other_methods(config: &Value) -> Result<()> {
    // Each key comes with the number that turns it off, if it has one.
    let always = [
        ("num_beams", Some(1.0)),
        ("guidance_scale", Some(1.0)),
        ("penalty_alpha", Some(0.0)),
        ("bad_words_ids", None),
        ("begin_suppress_tokens", None),
        ("sequence_bias", None),
        ("exponential_decay_length_penalty", None),
        ("watermarking_config", None),
    ];
    let when_sampling = [
        ("typical_p", Some(1.0)),
        ("epsilon_cutoff", Some(0.0)),
        ("eta_cutoff", Some(0.0)),
        ("top_h", None),
    ];
    for (key, off) in always {
        require_off(config, key, off)?;
    }
    if config["do_sample"] == true {
        for (key, off) in when_sampling {
            require_off(config, key, off)?;
        }
    }
    Ok(())
}

/// A setting is off if it is missing, is an empty list, or is the number `off`.
fn require_off(config: &Value, key: &str, off: Option<f64>) -> Result<()> {
    let value = &config[key];
    let is_unset = value.is_null() || *value == json!([]);
    let is_neutral = off.is_some() && value.as_f64() == off;
    ensure!(
        is_unset || is_neutral,
        Unsupported,
        "{key} = {value} is not supported. Remove that key from a copy of the model."
    );
    Ok(())
}
