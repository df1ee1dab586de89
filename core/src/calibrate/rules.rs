//! Writes the formats that measurement chose as ordinary rules, so that a file's recipe is all that it needs.

use std::collections::BTreeMap;

use crate::Result;
use crate::graph::{BlockRole, Node, NodeId};
use crate::quant::{Precision, WeightFormat};
use crate::recipe::{Plan, QuantType, Recipe, Rule};

/// The nodes that one rule can select. They have the same format, and their paths differ only in the number of the
/// transformer layer.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
struct RuleKey {
    before_number: String,
    after_number: String,
    format: WeightFormat,
    has_8_bit_inputs: bool,
}

/// The plan's recipe, with a rule for each format of each kind of node. [`WeightFormat::Half`] makes any node fp16.
pub fn with_formats(
    plan: &Plan,
    format_of: &dyn Fn(NodeId) -> Option<WeightFormat>,
) -> Result<Recipe> {
    let mut numbers: BTreeMap<RuleKey, Vec<String>> = BTreeMap::new();
    for id in plan.network.all_nodes().ids() {
        let Some(format) = format_of(id) else {
            continue;
        };
        let [before_number, number, after_number] = split_at_number(plan, &plan.network[id]);
        let key = RuleKey {
            before_number,
            after_number,
            format,
            has_8_bit_inputs: plan.choice(id).precision == Precision::Uint8,
        };
        numbers.entry(key).or_default().push(number);
    }
    let mut recipe = plan.recipe.clone();
    for (key, numbers) in numbers {
        recipe = recipe.with_rule(key.rule(&numbers)?);
    }
    Ok(recipe)
}

/// A node's path, as what comes before its layer's number, that number, and what follows it.
fn split_at_number(plan: &Plan, node: &Node) -> [String; 3] {
    if let BlockRole::Layer { stack, number } = &plan.network[node.block].role
        && let Some(rest) = node.path.strip_prefix(&format!("{stack}.{number}"))
    {
        return [format!("{stack}."), number.to_string(), rest.into()];
    }
    [node.path.clone(), String::new(), String::new()]
}

impl RuleKey {
    fn rule(&self, numbers: &[String]) -> Result<Rule> {
        let quant_type = match (self.has_8_bit_inputs, self.format.bits()) {
            _ if self.format == WeightFormat::Half => QuantType::Fp16,
            (true, 4) => QuantType::A8W4,
            (true, _) => QuantType::A8W8,
            (false, 4) => QuantType::A16W4,
            (false, _) => QuantType::A16W8,
        };
        let before = regex_lite::escape(&self.before_number);
        let after = regex_lite::escape(&self.after_number);
        let pattern = match numbers.join("|").as_str() {
            "" => format!("^{before}$"),
            numbers => format!("^{before}({numbers}){after}$"),
        };
        let rule = Rule::default().path(&pattern)?.quant_type(quant_type);
        Ok(match self.format {
            WeightFormat::Lpbq(size) => rule.block(size),
            _ => rule,
        })
    }
}
