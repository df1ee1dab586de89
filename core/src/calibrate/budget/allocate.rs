//! Works out what a budget allows, has formats chosen within that, and writes the choice as a recipe.

use std::collections::BTreeMap;

use super::greedy::{self, Allowance};
use crate::artifact::Extras;
use crate::calibrate::rules;
use crate::graph::{NodeId, WeightId};
use crate::quant::{BlockSize, Precision, WeightBits, WeightFormat};
use crate::recipe::{Budget, Plan};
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

/// Whether a weight is the embedding table or the head.
pub fn is_table(plan: &Plan, id: WeightId) -> bool {
    let graph = plan.network.first_graph();
    [graph.table(), plan.network.head_weight(graph)].contains(&Some(id))
}

/// The plan in which each weight that the budget may change has its smallest format.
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

/// What the weights that `open` lets a budget change take in `chosen`, which is the same plan with other formats.
fn open_bytes(open: &Plan, chosen: &Plan) -> u64 {
    let weights = open.weights().filter(|(.., choice)| choice.open);
    weights.map(|(id, ..)| chosen.weight_bytes(id)).sum()
}

/// The bytes that a budget leaves beyond the formats of `chosen`. It fails if those don't fit.
pub fn spare_bytes(chosen: &Plan, budget: Budget, extras: &Extras) -> Result<u64> {
    match budget {
        Budget::Bytes(bytes) => {
            let least_file = extras.file_size(chosen);
            // It is rounded up to hundredths, so that asking for the size that is shown works.
            let megabytes = (least_file as f64 / 1e4).ceil() / 100.0;
            ensure!(
                bytes >= least_file,
                Recipe,
                "a budget of {} is too small: the smallest file is {megabytes}MB. Allow at least that.",
                String::from(budget)
            );
            Ok(bytes - least_file)
        }
        // It is a mean to aim for, which the scales of a narrow model, or the user's rules, may already exceed.
        Budget::BitsPerWeight(bits) => {
            let linear = chosen.linear_totals();
            Ok(((bits * linear.count as f64 / 8.0) as u64).saturating_sub(linear.bytes))
        }
    }
}

/// The milliseconds that upgrades may add to a step. It fails if even the smallest formats take too long.
fn spare_ms(plan: &Plan, smallest: &Plan) -> Result<Option<f64>> {
    let Some(limit) = plan.recipe.max_step_ms else {
        return Ok(None);
    };
    let least = smallest.estimated_step_ms().unwrap_or_default();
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

    let smallest = smallest(plan)?;
    let mut allowance = Allowance {
        bytes: open_bytes(plan, &smallest) + spare_bytes(&smallest, budget, extras)?,
        spare_ms: spare_ms(plan, &smallest)?,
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
            allowance.bytes = open_bytes(plan, &chosen).saturating_sub(excess);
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
    /// With this, linear layers get groups before a table gets 8 bits, and 8 bits only after it.
    const TABLE_EMPHASIS: f32 = 4.0;
    let Some(budget) = plan.recipe.budget else {
        return Ok(plan.clone());
    };
    let mut costs = Costs::new();
    for (id, ..) in plan.weights().filter(|(.., choice)| choice.open) {
        let emphasis = if is_table(plan, id) {
            TABLE_EMPHASIS
        } else {
            1.0
        };
        let weight = &plan.network[id];
        let elements = weight.elements() as f32;
        // Each bit more leaves a quarter of the squared error.
        let candidate = |format: WeightFormat| {
            let bits = 8.0 * format.bytes(weight.outputs, weight.inputs) as f32 / elements;
            Candidate {
                format,
                error: emphasis * elements * 0.25_f32.powf(bits),
            }
        };
        costs.insert(id, formats(plan, id).into_iter().map(candidate).collect());
    }
    allocate(plan, budget, extras, &costs)
}

/// The plan with these formats, and no budget.
fn planned(plan: &Plan, allocation: &Allocation) -> Result<Plan> {
    let format_of = |node: NodeId| allocation.get(&plan.network[node].weight()?).copied();
    let mut recipe = rules::with_formats(plan, &format_of)?;
    recipe.budget = None;
    recipe.max_step_ms = None;
    Plan::new(&plan.config, &recipe)
}
