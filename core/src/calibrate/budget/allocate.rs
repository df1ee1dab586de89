//! Spends a budget on the formats that remove the most error for each byte, and writes the choice as a recipe.

use std::collections::BTreeMap;

use crate::artifact::Extras;
use crate::graph::WeightId;
use crate::quant::{BlockSize, Precision, WeightBits, WeightFormat};
use crate::recipe::{Budget, Plan, QuantType, Recipe, Rule};
use crate::{Result, ensure};

/// For each weight that a budget may change, what each of its [`candidates`] would cost in error.
pub type Costs = BTreeMap<WeightId, Vec<(WeightFormat, f32)>>;

type Allocation = BTreeMap<WeightId, WeightFormat>;

/// The formats that the HTP runs for this weight, smallest first.
pub fn candidates(plan: &Plan, id: WeightId) -> Vec<WeightFormat> {
    let fits = |size: &BlockSize| {
        plan.weight_choice(id).precision == Precision::Uint16
            && plan.graph.weights[id].inputs.is_multiple_of(*size as usize)
    };
    let blocks = [BlockSize::B64, BlockSize::B32, BlockSize::B16]
        .into_iter()
        .filter(fits)
        .map(WeightFormat::Lpbq);
    [WeightFormat::PerChannel(WeightBits::Four)]
        .into_iter()
        .chain(blocks)
        .chain([WeightFormat::PerChannel(WeightBits::Eight)])
        .collect()
}

/// The bytes that the linear layers may take together. It fails if even the smallest formats don't fit.
pub fn linear_allowance(plan: &Plan, budget: Budget, extras: &Extras) -> Result<u64> {
    let open = || plan.weights().filter(|(.., choice)| choice.open);
    ensure!(
        open().all(|(.., choice)| choice.precision != Precision::Fp16),
        Recipe,
        "a budget needs an integer type as the default, not fp16"
    );
    let smallest = planned(
        plan,
        &open()
            .map(|(id, ..)| (id, candidates(plan, id)[0]))
            .collect(),
    )?;
    let ((least, count), least_file) = (smallest.linear_totals(), extras.file_size(&smallest));
    match budget {
        Budget::Bytes(bytes) => {
            let (asked, needed) = (
                String::from(budget),
                (least_file as f64 / 1e4).ceil() / 100.0,
            );
            ensure!(
                bytes >= least_file,
                Recipe,
                "a budget of {asked} is too small: the smallest file is {needed}MB. Allow at least that."
            );
            Ok(least + bytes - least_file)
        }
        // It is a mean to aim for, which the scales of a narrow model, or the user's rules, may already exceed.
        Budget::BitsPerWeight(bits) => Ok(least.max((bits * count as f64 / 8.0) as u64)),
    }
}

pub fn allocate(plan: &Plan, budget: Budget, extras: &Extras, costs: &Costs) -> Result<Plan> {
    let fixed = plan.linear_totals().0 - costs.keys().map(|&id| plan.weight_bytes(id)).sum::<u64>();
    let mut allowance = linear_allowance(plan, budget, extras)? - fixed;
    loop {
        let chosen = planned(plan, &spend(plan, costs, allowance))?;
        // The choice itself takes room in the header, which is known only now.
        match (budget, extras.file_size(&chosen)) {
            (Budget::Bytes(bytes), size) if size > bytes => {
                allowance = (chosen.linear_totals().0 - fixed).saturating_sub(size - bytes);
            }
            _ => return Ok(chosen),
        }
    }
}

/// Starts from the smallest formats, and takes the best upgrade that fits until none does.
fn spend(plan: &Plan, costs: &Costs, allowance: u64) -> Allocation {
    let bytes = |id: WeightId, format: WeightFormat| {
        format.bytes(
            plan.graph.weights[id].outputs,
            plan.graph.weights[id].inputs,
        )
    };
    let mut chosen: BTreeMap<_, _> = costs
        .iter()
        .map(|(&id, formats)| (id, formats[0]))
        .collect();
    loop {
        let left = allowance.saturating_sub(
            chosen
                .iter()
                .map(|(&id, &(format, _))| bytes(id, format))
                .sum(),
        );
        let upgrades = chosen.iter().flat_map(|(&id, &(current, error))| {
            costs[&id].iter().filter_map(move |&(format, cost)| {
                let extra = bytes(id, format).saturating_sub(bytes(id, current));
                (left > 0 && extra <= left && cost < error)
                    .then(|| ((error - cost) / extra as f32, id, (format, cost)))
            })
        });
        match upgrades.max_by(|a, b| a.0.total_cmp(&b.0)) {
            Some((_, id, upgrade)) => chosen.insert(id, upgrade),
            None => {
                return chosen
                    .into_iter()
                    .map(|(id, (format, _))| (id, format))
                    .collect();
            }
        };
    }
}

/// The plan with a rule for each format of each kind of layer, and no budget.
fn planned(plan: &Plan, allocation: &Allocation) -> Result<Plan> {
    let mut layers: BTreeMap<_, Vec<&str>> = BTreeMap::new();
    for (&id, &format) in allocation {
        let name = &plan.graph.weights[id].name;
        let (before, rest) = name.split_at(
            name.find(|c: char| c.is_ascii_digit())
                .unwrap_or(name.len()),
        );
        let (number, after) = rest.split_at(rest.find('.').unwrap_or(rest.len()));
        layers
            .entry((
                before,
                after,
                format,
                plan.weight_choice(id).precision == Precision::Uint8,
            ))
            .or_default()
            .push(number);
    }
    let mut recipe: Recipe = plan.recipe.clone();
    recipe.budget = None;
    for ((before, after, format, narrow), numbers) in layers {
        let quant_type = match (narrow, format.bits()) {
            (true, 4) => QuantType::A8W4,
            (true, _) => QuantType::A8W8,
            (false, 4) => QuantType::A16W4,
            (false, _) => QuantType::A16W8,
        };
        let pattern = format!(
            "^{}({}){}$",
            regex_lite::escape(before),
            numbers.join("|"),
            regex_lite::escape(after)
        );
        let rule = Rule::default().path(&pattern)?.quant_type(quant_type);
        recipe = recipe.with_rule(if let WeightFormat::Lpbq(size) = format {
            rule.block(size)
        } else {
            rule
        });
    }
    Plan::new(&plan.config, &recipe)
}
