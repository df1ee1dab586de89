//! Chooses the formats that remove the most error for their price, in bytes and in time.

use super::allocate::{Allocation, Candidate, Costs, is_table};
use crate::graph::{Weight, WeightId};
use crate::order::map_of;
use crate::recipe::Plan;

/// With two limits, it is not known which will bind. So each of these is tried as the price of all the spare time, as
/// a multiple of the price of all the spare bytes.
const TIME_PRICES: [f64; 5] = [0.25, 1.0, 4.0, 16.0, 1000.0];

#[derive(Clone, Copy)]
pub struct Allowance {
    /// What the weights may take together.
    pub bytes: u64,
    /// What they may add to a step that has the smallest formats, if that is limited.
    pub spare_ms: Option<f64>,
}

pub struct Spending {
    pub allocation: Allocation,
    /// What the upgrades add to a step.
    pub added_ms: f64,
    error: f32,
}

struct Upgrade {
    /// The place of the weight among the costs.
    place: usize,
    to: Candidate,
    ms: f64,
    gain_for_price: f32,
}

pub fn spend(plan: &Plan, costs: &Costs, allowance: Allowance) -> Spending {
    let smallest = smallest(costs);
    let mut prices = vec![0.0];
    if let Some(spare_ms) = allowance.spare_ms.filter(|&spare_ms| spare_ms > 0.0) {
        let spare_bytes = allowance
            .bytes
            .saturating_sub(total_bytes(plan, costs, &smallest));
        prices.extend(TIME_PRICES.map(|price| price * spare_bytes as f64 / spare_ms));
    }
    // A table is so large that small upgrades could use up its room before its turn came. So it also gets to go first.
    let mut starts = vec![smallest];
    if costs.keys().any(|&id| is_table(plan, id)) {
        let tables_first = with_largest_tables(plan, costs);
        let has_room = total_bytes(plan, costs, &tables_first) <= allowance.bytes;
        let ms = added_ms(plan, costs, &tables_first);
        if has_room && allowance.spare_ms.is_none_or(|spare| ms <= spare) {
            starts.push(tables_first);
        }
    }

    let mut best: Option<Spending> = None;
    for start in starts {
        for &bytes_a_ms in &prices {
            let spending = upgrade_greedily(plan, costs, start.clone(), allowance, bytes_a_ms);
            if best.as_ref().is_none_or(|best| spending.error < best.error) {
                best = Some(spending);
            }
        }
    }
    best.expect("there is a start and a price")
}

fn bytes(weight: &Weight, candidate: Candidate) -> u64 {
    candidate.format.bytes(weight.outputs, weight.inputs)
}

fn smallest(costs: &Costs) -> Vec<Candidate> {
    costs.values().map(|candidates| candidates[0]).collect()
}

fn with_largest_tables(plan: &Plan, costs: &Costs) -> Vec<Candidate> {
    let start = |(&id, candidates): (&WeightId, &Vec<Candidate>)| {
        let place = if is_table(plan, id) {
            candidates.len() - 1
        } else {
            0
        };
        candidates[place]
    };
    costs.iter().map(start).collect()
}

/// What the weights of `costs` take, when each has its format from `chosen`.
fn total_bytes(plan: &Plan, costs: &Costs, chosen: &[Candidate]) -> u64 {
    let weights = costs.keys().map(|&id| &plan.network[id]);
    weights
        .zip(chosen)
        .map(|(weight, &candidate)| bytes(weight, candidate))
        .sum()
}

/// What those formats add to a step that has the smallest.
fn added_ms(plan: &Plan, costs: &Costs, chosen: &[Candidate]) -> f64 {
    let mut added = 0.0;
    for ((&id, candidates), candidate) in costs.iter().zip(chosen) {
        added += plan.weight_ms(id, candidate.format) - plan.weight_ms(id, candidates[0].format);
    }
    added
}

/// Starts from the formats `chosen`, and takes the upgrade that gains most for its price until none fits. A price is in
/// bytes, and a millisecond counts as `bytes_a_ms` of them.
fn upgrade_greedily(
    plan: &Plan,
    costs: &Costs,
    mut chosen: Vec<Candidate>,
    allowance: Allowance,
    bytes_a_ms: f64,
) -> Spending {
    let mut added_ms = added_ms(plan, costs, &chosen);
    loop {
        let bytes_left = allowance
            .bytes
            .saturating_sub(total_bytes(plan, costs, &chosen));
        let mut best: Option<Upgrade> = None;
        for (place, (&id, candidates)) in costs.iter().enumerate() {
            let weight = &plan.network[id];
            let current = chosen[place];
            for &to in candidates {
                let extra_bytes = bytes(weight, to).saturating_sub(bytes(weight, current));
                let ms = plan.weight_ms(id, to.format) - plan.weight_ms(id, current.format);
                let price = extra_bytes as f64 + bytes_a_ms * ms.max(0.0);
                let gain_for_price = (current.error - to.error) / price as f32;
                let has_room = bytes_left > 0 && extra_bytes <= bytes_left;
                let has_time = allowance
                    .spare_ms
                    .is_none_or(|spare| added_ms + ms <= spare);
                let is_best = best
                    .as_ref()
                    .is_none_or(|best| gain_for_price >= best.gain_for_price);
                if has_room && has_time && to.error < current.error && is_best {
                    best = Some(Upgrade {
                        place,
                        to,
                        ms,
                        gain_for_price,
                    });
                }
            }
        }
        let Some(upgrade) = best else { break };
        chosen[upgrade.place] = upgrade.to;
        added_ms += upgrade.ms;
    }
    let formats = chosen.iter().map(|candidate| candidate.format);
    Spending {
        allocation: map_of(costs.keys().copied().zip(formats)),
        added_ms,
        error: chosen.iter().map(|candidate| candidate.error).sum(),
    }
}
