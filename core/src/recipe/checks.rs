//! Refuses a recipe that can't mean what its author wanted, or that the HTP can't run.

use super::choice::{Choice, is_trained};
use super::{Plan, Recipe, Rule, nearest};
use crate::graph::{Network, Node, Op};
use crate::quant::{KvFormat, Precision};
use crate::{Result, ensure, error};

pub(super) fn rules_are_well_formed(recipe: &Recipe) -> Result<()> {
    let default = &recipe.default;
    ensure!(
        default.op.is_empty() && default.path.is_none() && default.priority == 0,
        Recipe,
        "{}: the default applies to everything. Put op, path and priority in a [[rule]].",
        default.origin
    );
    for rule in &recipe.rules {
        let origin = &rule.origin;
        ensure!(
            !rule.op.is_empty() || rule.path.is_some(),
            Recipe,
            "{origin}: a rule needs `op` or `path`"
        );
        ensure!(
            rule.sets_something(),
            Recipe,
            "{origin}: this rule sets nothing. Give it a type, or remove it."
        );
    }
    Ok(())
}

pub(super) fn selected<'a>(rule: &Rule, network: &'a Network) -> Vec<&'a Node> {
    let is_selected = |node: &&Node| node.kind.is_some_and(|kind| rule.selects(kind, &node.path));
    network.nodes().iter().filter(is_selected).collect()
}

/// A preset serves many models, so only the user's own rules must each do something.
pub(super) fn rules_have_effect(recipe: &Recipe, network: &Network) -> Result<()> {
    for rule in recipe.rules.iter().filter(|rule| !rule.from_preset) {
        let origin = &rule.origin;
        let nodes = selected(rule, network);
        if nodes.is_empty() {
            let wanted = rule.path.clone().map(String::from).unwrap_or_default();
            let nearest = nearest(
                &wanted,
                network.nodes().iter().map(|node| node.path.as_str()),
            );
            return Err(error!(
                Recipe,
                "{origin}: this rule matches nothing. The nearest paths are {nearest}."
            ));
        }
        let caches = nodes
            .iter()
            .filter(|node| matches!(node.op, Op::Cache { .. }))
            .count();
        ensure!(
            rule.kv.is_none() || caches > 0,
            Recipe,
            "{origin}: this rule sets `kv` but selects no cache. Use op = \"kv-cache\"."
        );
        ensure!(
            !rule.sets_format() || caches < nodes.len(),
            Recipe,
            "{origin}: a cache has no type. Set kv = \"int8\", \"int8-per-token\" or \"int16\"."
        );
        let sets_granularity = rule.granularity.is_some() || rule.block.is_some();
        ensure!(
            !sets_granularity || nodes.iter().any(|node| is_trained(network, node)),
            Recipe,
            "{origin}: this rule sets a granularity but selects none of the model's weights"
        );
    }
    Ok(())
}

pub(super) fn step_limit_has_effect(plan: &Plan) -> Result<()> {
    let Some(limit) = plan.recipe.max_step_ms else {
        return Ok(());
    };
    ensure!(
        limit.is_finite() && limit > 0.0,
        Recipe,
        "max_step_ms must be a positive number"
    );
    ensure!(
        plan.estimated_step_ms().is_some(),
        Recipe,
        "max_step_ms is only for language models"
    );
    ensure!(
        plan.recipe.budget.is_some(),
        Recipe,
        "max_step_ms limits what a budget chooses. Give a budget too, such as 8bits."
    );
    Ok(())
}

pub(super) fn attention_reads_its_caches(network: &Network, choices: &[Choice]) -> Result<()> {
    for (node, choice) in network.nodes().iter().zip(choices) {
        let Op::Attention { .. } = node.op else {
            continue;
        };
        for &input in &node.inputs {
            let Some(kv) = choices[network.producer(input).index()].kv else {
                continue;
            };
            let can_read = match choice.precision {
                Precision::Uint16 => true,
                Precision::Uint8 => kv == KvFormat::Int8,
                Precision::Fp16 => kv != KvFormat::Int8PerToken,
            };
            ensure!(
                can_read,
                Recipe,
                "{}: {}: the HTP needs 16-bit attention for this cache. Add a rule with op = \"attention\" and \
                 type = \"16a8w\", or use kv = \"int8\".",
                choice.origin,
                node.path
            );
        }
    }
    Ok(())
}
