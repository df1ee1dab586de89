//! Finds a language model's tensors under the names that training code leaves on them.

use super::Tensors;
use super::tensor::Tensor;
use crate::models::{Decoder, ModelConfig};
use crate::{Result, ensure, error};

pub(super) const TABLE: &str = "model.embed_tokens.weight";
pub(super) const HEAD: &str = "lm_head.weight";

/// Returns the tensors under the names that `transformers` gives a causal language model.
pub(super) fn standardized(tensors: Tensors, config: &Decoder) -> Tensors {
    let mut tensors = without_wrappers(tensors, &config.landmark());
    // A tied table is saved once, under whichever of its names came first.
    if config.tie_word_embeddings
        && !tensors.contains_key(TABLE)
        && let Some(head) = tensors.remove(HEAD)
    {
        tensors.insert(TABLE.into(), head);
    }
    tensors
}

/// Tells whether a tensor belongs to the part of a model that sees.
pub(super) fn is_for_vision(tensor: &str) -> bool {
    let mut steps = tensor.split('.');
    steps.any(|step| step == "vision_tower" || step == "multi_modal_projector")
}

/// The standard name of a module, whatever model it was part of in training.
pub(super) fn of_module(module: &str) -> String {
    let is_outer = |step: &&str| ["model", "language_model", "_orig_mod"].contains(step);
    let inner = Vec::from_iter(module.split('.').skip_while(is_outer)).join(".");
    if HEAD.strip_suffix(".weight") == Some(&inner) {
        inner
    } else {
        format!("model.{inner}")
    }
}

/// Takes each of our tensors out of the stored one that holds it.
pub(super) fn placed(mut tensors: Tensors, config: &ModelConfig) -> Result<Tensors> {
    let mut placed = Tensors::new();
    let placements = config.placements();
    for (name, placement) in &placements {
        let stored = &placement.stored;
        let Some(tensor) = tensors.get(stored) else {
            return Err(error!(
                Input,
                "the weights lack {stored}. Is config.json this model's own?"
            ));
        };
        let rows = placement.stored_rows as u64;
        ensure!(
            tensor.stored.shape.first() == Some(&rows),
            Input,
            "{stored} has shape {:?}, but config.json implies {rows} rows. Bring the matching files.",
            tensor.stored.shape
        );
        let part = Tensor {
            part: Some(placement.rows.clone()),
            head: placement.head.clone(),
            offset: placement.offset,
            ..tensor.clone()
        };
        placed.insert(name.clone(), part);
    }
    for placement in placements.values() {
        tensors.remove(&placement.stored);
    }
    tensors.extend(placed);
    Ok(tensors)
}

/// A bare model lacks the prefix `model.`, and wrappers such as `torch.compile` and PEFT add their own before it.
/// Whatever comes before the `landmark` is the prefix of all.
fn without_wrappers(tensors: Tensors, landmark: &str) -> Tensors {
    let prefixes: Vec<&str> = tensors
        .keys()
        .filter_map(|name| name.strip_suffix(landmark))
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
