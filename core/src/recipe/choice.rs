//! Applies a recipe's rules to one node.

use super::{Budget, Observer, Rule};
use crate::graph::{Network, Node, OpKind};
use crate::quant::{KvFormat, Precision, WeightBits, WeightFormat};
use crate::{Result, error};

/// What the rules settled on for one node.
#[derive(Clone, Debug)]
pub struct Choice {
    /// The precision of the node's inputs and outputs.
    pub precision: Precision,
    pub observer: Observer,
    pub symmetric: bool,
    /// Only a cache has this format.
    pub kv: Option<KvFormat>,
    /// Only a node with a weight has this format.
    pub format: Option<WeightFormat>,
    /// Where the rule was written that chose the type or, for a cache, its format.
    pub origin: String,
    /// Whether a preset chose the type, and not the user.
    pub is_preset: bool,
    /// Whether a budget may change the format. It may for a linear layer whose format no rule set, and a budget in
    /// bytes may for an embedding or a head whose format no rule of the user's set.
    pub open: bool,
}

/// `rules` are in the order of their priority, so a later one overrules an earlier one.
pub(super) fn choose(
    network: &Network,
    node: &Node,
    default: &Rule,
    rules: &[&Rule],
    budget: Option<Budget>,
) -> Result<Choice> {
    let kind = node.kind.expect("conversions are inserted later");
    let rules = Vec::from_iter(rules.iter().filter(|rule| rule.selects(kind, &node.path)));
    let settings = rules
        .iter()
        .fold(default.clone(), |settings, rule| rule.over(&settings));
    let Some(mut quant_type) = settings.quant_type else {
        return Err(error!(
            Recipe,
            "{}: a recipe needs `extends = \"PRESET\"`, or a [default] with a type", default.origin
        ));
    };
    if kind == OpKind::Codebook {
        // Eight bits can't tell a codebook's best entries apart.
        quant_type = quant_type.with_16_bit_activations();
    }
    let mut formatting = rules.iter().filter(|rule| rule.sets_format());
    let open = match (kind, budget) {
        (OpKind::Linear, _) => formatting.next().is_none(),
        (OpKind::Embedding | OpKind::Head, Some(Budget::Bytes(_))) => {
            formatting.all(|rule| rule.from_preset)
        }
        _ => false,
    };
    let mut choice = Choice {
        precision: quant_type.precision(),
        observer: settings.observer.unwrap_or_default(),
        symmetric: settings.symmetric.unwrap_or(false),
        kv: None,
        format: None,
        origin: settings.origin.clone(),
        is_preset: settings.from_preset,
        open,
    };
    if kind == OpKind::KvCache {
        let kv = settings.kv.expect("the default names a cache");
        choice.kv = Some(kv);
        choice.precision = kv.precision();
        let rule = rules.iter().rfind(|rule| rule.kv.is_some());
        choice.origin = rule.map_or(&default.origin, |rule| &rule.origin).clone();
    }
    if let Some(weight) = node.weight() {
        let format = if is_trained(network, node) {
            let format = settings.weight_format(quant_type, network[weight].inputs);
            format.map_err(|error| error.at(&node.path).at(&settings.origin))?
        } else {
            finest_format(choice.precision)
        };
        choice.format = Some(format);
    }
    Ok(choice)
}

/// Whether the node has a matrix that comes from the checkpoint.
pub(super) fn is_trained(network: &Network, node: &Node) -> bool {
    node.weight()
        .is_some_and(|weight| network[weight].source.is_some())
}

/// Gains and rotations are small, so they are as precise as the activations allow.
fn finest_format(precision: Precision) -> WeightFormat {
    match precision {
        Precision::Uint8 => WeightFormat::PerChannel(WeightBits::Eight),
        Precision::Uint16 => WeightFormat::PerChannel(WeightBits::Sixteen),
        Precision::Fp16 => WeightFormat::Half,
    }
}
