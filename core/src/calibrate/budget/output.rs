//! Measures how far each trial has strayed from the float model, at the model's output.

use super::allocate::{Candidate, Costs, formats};
use super::rounding::coarsen;
use crate::Result;
use crate::backend::{Backend, Matrix};
use crate::calibrate::Context;
use crate::graph::{Graph, WeightId};
use crate::interpreter::Activations;
use crate::report::Tally;
use crate::text::Passage;

/// The head's inputs are the most correlated of all, so the solver helps it more than it does a linear layer.
const HEAD_EMPHASIS: f32 = 0.75;

/// The windows, on their way to the output from where some weights were rounded.
pub struct Trial {
    pub windows: Vec<Activations>,
    pub weights: Vec<WeightId>,
    /// The error that it had at first, in the unit of its weights' costs.
    pub first_error: f32,
}

impl Trial {
    /// Turns its weights' costs into errors at the model's output.
    fn weigh(&self, output_error: f32, costs: &mut Costs) {
        let factor = output_error.max(0.0) / self.first_error.max(f32::MIN_POSITIVE);
        for id in &self.weights {
            for candidate in costs.get_mut(id).expect("the weight was tried") {
                candidate.error *= factor;
            }
        }
    }
}

pub async fn weigh_by_distance(
    backend: &dyn Backend,
    trials: &[Trial],
    float: &[Activations],
    costs: &mut Costs,
) -> Result<()> {
    for trial in trials {
        let mut output_error = 0.0;
        for (found, expected) in trial.windows.iter().zip(float) {
            output_error += backend
                .pooled_error(found.output(), expected.output())
                .await?;
        }
        trial.weigh(output_error, costs);
    }
    Ok(())
}

/// Weighs each trial by its KL from the float model, and makes one of the head, if the budget may change that. The head
/// is read a slice at a time.
pub async fn weigh_by_kl(
    context: &Context<'_>,
    graph: &Graph,
    trials: &[Trial],
    float: &[Activations],
    costs: &mut Costs,
) -> Result<()> {
    let backend = &**context.backend;
    let network = &context.plan.network;
    let head = network.head_weight(graph).expect("a head makes the logits");
    let tries_head = context.plan.weight_choice(head).open;
    if trials.is_empty() && !tries_head {
        return Ok(());
    }
    // A KL does not depend on which tokens really came next.
    let empty_tally =
        |window: &Activations| Tally::new(&Passage::whole(vec![0; window.positions().len()]));
    let trial_count = trials.len() + usize::from(tries_head);
    let mut tallies = vec![Vec::from_iter(float.iter().map(empty_tally)); trial_count];
    let mut head_candidates = Vec::new();
    for tokens in network[head].slices() {
        let slice = context.loader.slice(head, tokens.clone()).await?;
        let mut contenders =
            Vec::from_iter(trials.iter().map(|trial| (&trial.windows[..], &slice)));
        let coarse;
        if tries_head {
            let values = vec![backend.read(&slice).await?];
            let formats = formats(context.plan, head);
            coarse = coarsen(backend, std::slice::from_ref(&slice), values, &formats);
            contenders.push((float, &coarse.weight.floats()[0]));
            // A rotation makes all rows round alike, so any one slice can stand for the head.
            head_candidates.clone_from(&coarse.candidates);
        }
        let logits = async |window: &Activations, slice: &Matrix| {
            backend
                .read(&backend.product(window.output().view(), slice.view()))
                .await
        };
        for (index, window) in float.iter().enumerate() {
            let expected = logits(window, &slice).await?;
            for ((windows, slice), tallies) in contenders.iter().zip(&mut tallies) {
                let found = logits(&windows[index], slice).await?;
                tallies[index].add(window.positions(), tokens.clone(), &expected, &found);
            }
        }
    }
    let total = |tallies: &[Tally]| tallies.iter().map(Tally::kl).sum::<f64>() as f32;
    for (trial, tallies) in trials.iter().zip(&tallies) {
        trial.weigh(total(tallies), costs);
    }
    if tries_head {
        let kl = total(&tallies[trials.len()]);
        add_costs(costs, head, &head_candidates, HEAD_EMPHASIS * kl);
    }
    Ok(())
}

/// Adds to any costs that a weight has already, as a tied table has from its other end.
pub fn add_costs(costs: &mut Costs, id: WeightId, candidates: &[Candidate], factor: f32) {
    let free = |&candidate: &Candidate| Candidate {
        error: 0.0,
        ..candidate
    };
    let totals = costs
        .entry(id)
        .or_insert_with(|| candidates.iter().map(free).collect());
    for (total, candidate) in totals.iter_mut().zip(candidates) {
        total.error += factor.max(0.0) * candidate.error;
    }
}
