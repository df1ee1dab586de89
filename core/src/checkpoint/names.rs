//! Finds a language model's tensors under the names that training code leaves on them.

use super::Tensors;
use crate::models::Decoder;

pub(super) const TABLE: &str = "model.embed_tokens.weight";
pub(super) const HEAD: &str = "lm_head.weight";

/// Every family has this tensor, so what comes before it is the prefix of all.
const LANDMARK: &str = "layers.0.input_layernorm.weight";

/// Returns the tensors under the names that `transformers` gives a causal language model.
pub(super) fn standardized(tensors: Tensors, config: &Decoder) -> Tensors {
    let mut tensors = without_wrappers(tensors);
    // A tied table is saved once, under whichever of its names came first.
    if config.tie_word_embeddings
        && !tensors.contains_key(TABLE)
        && let Some(head) = tensors.remove(HEAD)
    {
        tensors.insert(TABLE.into(), head);
    }
    tensors
}

/// A bare model lacks the prefix `model.`, and wrappers such as `torch.compile` and PEFT add their own before it.
fn without_wrappers(tensors: Tensors) -> Tensors {
    let prefixes: Vec<&str> = tensors
        .keys()
        .filter_map(|name| name.strip_suffix(LANDMARK))
        .collect();
    let [prefix] = prefixes[..] else {
        return tensors;
    };
    let mut renamed = Tensors::new();
    for (name, tensor) in &tensors {
        renamed.insert(standard_name(name, prefix), tensor.clone());
    }
    // If two names became one, a tensor would be lost. Under their own names, they are refused.
    if renamed.len() == tensors.len() {
        renamed
    } else {
        tensors
    }
}

/// Returns a tensor's standard name, in a checkpoint whose layers all begin with `prefix`.
fn standard_name(name: &str, prefix: &str) -> String {
    // The head lies beside `model.`, so only the wrappers come before it.
    let wrappers = prefix.strip_suffix("model.").unwrap_or(prefix);
    if name.strip_prefix(wrappers) == Some(HEAD) {
        return HEAD.into();
    }
    match name.strip_prefix(prefix) {
        Some(inner) => format!("model.{inner}"),
        None => name.into(),
    }
}
