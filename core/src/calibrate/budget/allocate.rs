//! Works out what a budget allows, has formats chosen within that, and writes the choice as a recipe.

use std::collections::BTreeMap;

use super::greedy::{self, Allowance};
use crate::artifact::Extras;
use crate::graph::{BlockRole, Node, WeightId};
use crate::quant::{BlockSize, Precision, WeightBits, WeightFormat};
use crate::recipe::{Budget, Plan, QuantType, Rule};
use crate::{Result, ensure};

/// A format that a weight could have, and the error that it would cause.
#[derive(Clone, Copy)]
pub struct Candidate {
    pub format: WeightFormat,
    pub error: f32,
}

/// The candidates of each weight that a budget may change, in the order of [`formats`].
pub type Costs = BTreeMap<WeightId, Vec<Candidate>>;

pub type Allocation = BTreeMap<WeightId, WeightFormat>;

/// The formats that the HTP runs for this weight, smallest first.
pub fn formats(plan: &Plan, id: WeightId) -> Vec<WeightFormat> {
    let mut formats = vec![WeightFormat::PerChannel(WeightBits::Four)];
    if plan.weight_choice(id).precision == Precision::Uint16 {
        for size in [BlockSize::B64, BlockSize::B32, BlockSize::B16] {
            if plan.network[id].inputs.is_multiple_of(size as usize) {
                formats.push(WeightFormat::Lpbq(size));
            }
        }
    }
    formats.push(WeightFormat::PerChannel(WeightBits::Eight));
    formats
}

/// The plan in which each layer that the budget may change has its smallest format.
fn smallest(plan: &Plan) -> Result<Plan> {
    let mut allocation = Allocation::new();
    for (id, _, choice) in plan.weights().filter(|(.., choice)| choice.open) {
        ensure!(
            choice.precision != Precision::Fp16,
            Recipe,
            "a budget needs an integer type as the default, not fp16"
        );
        allocation.insert(id, formats(plan, id)[0]);
    }
    planned(plan, &allocation)
}

/// The bytes that the linear layers may take together. It fails if even the smallest formats don't fit.
pub fn linear_allowance(plan: &Plan, budget: Budget, extras: &Extras) -> Result<u64> {
    let smallest = smallest(plan)?;
    let least = smallest.linear_totals();
    match budget {
        Budget::Bytes(bytes) => {
            let least_file = extras.file_size(&smallest);
            // It is rounded up to hundredths, so that asking for the size that is shown works.
            let megabytes = (least_file as f64 / 1e4).ceil() / 100.0;
            ensure!(
                bytes >= least_file,
                Recipe,
                "a budget of {} is too small: the smallest file is {megabytes}MB. Allow at least that.",
                String::from(budget)
            );
            Ok(least.bytes + bytes - least_file)
        }
        // It is a mean to aim for, which the scales of a narrow model, or the user's rules, may already exceed.
        Budget::BitsPerWeight(bits) => {
            Ok(least.bytes.max((bits * least.count as f64 / 8.0) as u64))
        }
    }
}

/// The milliseconds that upgrades may add to a step. It fails if even the smallest formats take too long.
fn spare_ms(plan: &Plan) -> Result<Option<f64>> {
    let Some(limit) = plan.recipe.max_step_ms else {
        return Ok(None);
    };
    let least = smallest(plan)?.estimated_step_ms().unwrap_or_default();
    // It is rounded up to hundredths, so that asking for the time that is shown works.
    let shown = (100.0 * least).ceil() / 100.0;
    ensure!(
        limit >= least,
        Recipe,
        "a step of {limit} ms is too short: the smallest formats take an estimated {shown} ms. Allow at least that."
    );
    Ok(Some(limit - least))
}

pub fn allocate(plan: &Plan, budget: Budget, extras: &Extras, costs: &Costs) -> Result<Plan> {
    /// A choice that turns out too slow is made again, with this share of the time that its upgrades took.
    const RETRIED_SHARE: f64 = 0.99;

    let open_bytes: u64 = costs.keys().map(|&id| plan.weight_bytes(id)).sum();
    let fixed_bytes = plan.linear_totals().bytes - open_bytes;
    let mut allowance = Allowance {
        bytes: linear_allowance(plan, budget, extras)? - fixed_bytes,
        spare_ms: spare_ms(plan)?,
    };
    loop {
        let spending = greedy::spend(plan, costs, allowance);
        let chosen = planned(plan, &spending.allocation)?;
        // The choice itself takes room in the header, which is known only now.
        let excess = match budget {
            Budget::Bytes(bytes) => extras.file_size(&chosen).saturating_sub(bytes),
            Budget::BitsPerWeight(_) => 0,
        };
        // The head slows down too, once no layer is left at 4 bits.
        let is_too_slow = match (chosen.estimated_step_ms(), plan.recipe.max_step_ms) {
            (Some(step), Some(limit)) => step > limit,
            _ => false,
        };
        if excess > 0 {
            allowance.bytes = (chosen.linear_totals().bytes - fixed_bytes).saturating_sub(excess);
        } else if is_too_slow {
            allowance.spare_ms = Some(RETRIED_SHARE * spending.added_ms);
        } else {
            return Ok(chosen);
        }
    }
}

/// Spends a plan's budget as if all layers mattered alike, which needs no weights. It is for estimates.
pub fn spend_evenly(plan: &Plan) -> Result<Plan> {
    spend_evenly_beside(plan, &Extras::default())
}

/// Does the same for a file that also holds `extras`.
pub fn spend_evenly_beside(plan: &Plan, extras: &Extras) -> Result<Plan> {
    let Some(budget) = plan.recipe.budget else {
        return Ok(plan.clone());
    };
    let mut costs = Costs::new();
    for (id, ..) in plan.weights().filter(|(.., choice)| choice.open) {
        let weight = &plan.network[id];
        let elements = weight.elements() as f32;
        // Each bit more leaves a quarter of the squared error.
        let candidate = |format: WeightFormat| {
            let bits = 8.0 * format.bytes(weight.outputs, weight.inputs) as f32 / elements;
            Candidate {
                format,
                error: elements * 0.25_f32.powf(bits),
            }
        };
        costs.insert(id, formats(plan, id).into_iter().map(candidate).collect());
    }
    allocate(plan, budget, extras, &costs)
}

/// The linear layers that one rule can select. They have the same format, and their paths differ only in the number of
/// the transformer layer.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
struct RuleKey {
    before_number: String,
    after_number: String,
    format: WeightFormat,
    has_8_bit_inputs: bool,
}

/// The plan with a rule for each format of each kind of layer, and no budget.
fn planned(plan: &Plan, allocation: &Allocation) -> Result<Plan> {
    let mut numbers: BTreeMap<RuleKey, Vec<String>> = BTreeMap::new();
    for (id, node, choice) in plan.weights() {
        let Some(&format) = allocation.get(&id) else {
            continue;
        };
        let [before_number, number, after_number] = split_at_number(plan, node);
        let key = RuleKey {
            before_number,
            after_number,
            format,
            has_8_bit_inputs: choice.precision == Precision::Uint8,
        };
        numbers.entry(key).or_default().push(number);
    }
    let mut recipe = plan.recipe.clone();
    recipe.budget = None;
    recipe.max_step_ms = None;
    for (key, numbers) in numbers {
        recipe = recipe.with_rule(key.rule(&numbers)?);
    }
    Plan::new(&plan.config, &recipe)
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
            (true, 4) => QuantType::A8W4,
            (true, _) => QuantType::A8W8,
            (false, 4) => QuantType::A16W4,
            (false, _) => QuantType::A16W8,
        };
        let before = regex_lite::escape(&self.before_number);
        let after = regex_lite::escape(&self.after_number);
        let pattern = format!("^{before}({}){after}$", numbers.join("|"));
        let rule = Rule::default().path(&pattern)?.quant_type(quant_type);
        Ok(match self.format {
            WeightFormat::Lpbq(size) => rule.block(size),
            _ => rule,
        })
    }
}
