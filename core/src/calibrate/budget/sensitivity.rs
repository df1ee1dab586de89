//! Measures what each format would cost each weight, for a budget to choose among.
//!
//! A *trial* runs a few short windows with some weights plainly rounded. A format's cost is the product of three things:
//!
//! - its rounding error, as a multiple of the trial's;
//! - the error at the block's end, in a trial of that one linear layer;
//! - the error at the model's output for each unit of that, in one trial of the whole block. This takes the rest of the
//!   model, which would be too slow for each linear layer.
//!
//! The embedding and the head each get one trial that goes straight to the model's output.

use std::sync::Arc;

use super::allocate::{Candidate, Costs, formats, is_table};
use super::output::{Trial, add_costs, weigh_by_distance, weigh_by_kl};
use super::rounding::coarsen;
use crate::Result;
use crate::backend::{Backend, Matrix};
use crate::calibrate::{Context, balance};
use crate::graph::{Block, Graph, NodeId, NodeRole, Signal, WeightId};
use crate::interpreter::{Activations, Input, Program, Resident, Stream};
use crate::recipe::Plan;

/// A trial rounds plainly. The solver improves on that less for the layers that write to the residual stream, whose
/// inputs are less correlated than the stream itself, so their errors count for more.
const WRITER_EMPHASIS: f32 = 1.5;

/// The solver does nothing for an embedding, but takes away about three fifths of a linear layer's error.
const EMBEDDING_EMPHASIS: f32 = 2.5;
/// The middle block matters less than most, and the quick method that relies on it leaves linear layers more error.
const MIDDLE_EMPHASIS: f32 = 2.0;

/// A layer that the budget may change, rounded for a trial.
struct BudgetedLinear {
    node: NodeId,
    id: WeightId,
    coarse: Arc<Resident>,
    candidates: Vec<Candidate>,
}

pub async fn measure(context: &Context<'_>, on_progress: &dyn Fn(f32)) -> Result<Costs> {
    let network = &context.plan.network;
    let empty = context
        .empty_program()
        .with_codebooks(context.plan.config.codebooks(None)?);
    let inputs = trial_inputs(context);
    let mut float = Vec::new();
    for input in &inputs {
        float.push(
            input
                .start(&empty, context.loader, network.first_graph(), 0)
                .await?,
        );
    }

    let mut costs = Costs::new();
    for graph in &network.graphs {
        let mut trials = Vec::from_iter(try_embedding(context, graph, &float, &mut costs).await?);
        let has_open_table = context
            .plan
            .weights()
            .any(|(id, _, choice)| choice.open && is_table(context.plan, id));
        // If blocks are taken to matter alike, the middle one says how much that is beside a table.
        let middle_block = has_open_table.then(|| graph.blocks[graph.blocks.len() / 2 - 1]);
        for &id in &graph.blocks {
            let block = &network[id];
            if network.output_of(block.nodes) == Some(Signal::Codes) {
                // A codec's codes are either right or wrong, so the error is measured in what they are made from.
                weigh_by_distance(
                    &**context.backend,
                    &std::mem::take(&mut trials),
                    &float,
                    &mut costs,
                )
                .await?;
            }
            let program = balance::load_balanced(context, &empty, block, &float).await?;
            program.run_block_for_all(
                trials.iter_mut().flat_map(|trial| &mut trial.windows),
                block,
            );
            let trial = try_block(context, &program, block, &mut float, &mut costs).await?;
            if context.method.follows_trials {
                trials.extend(trial);
            } else if middle_block == Some(id) {
                trials.extend(trial.map(|trial| Trial {
                    windows: trial.windows,
                    weights: open_linears(context.plan),
                    first_error: trial.first_error / MIDDLE_EMPHASIS,
                }));
            }
            // Every earlier block's trial goes through each block, so the work grows with the square.
            let share = (id.index() + 1) as f32 / (network.blocks().len() + 1) as f32;
            on_progress(share * share);
        }
        match graph.output.signal {
            Signal::Logits => weigh_by_kl(context, graph, &trials, &float, &mut costs).await?,
            _ => weigh_by_distance(&**context.backend, &trials, &float, &mut costs).await?,
        }
    }
    Ok(costs)
}

/// The starts of a few windows, spread over the data.
fn trial_inputs(context: &Context) -> Vec<Input> {
    let windows = context.dataset.fitted_windows();
    let spread = windows
        .iter()
        .step_by(windows.len().div_ceil(context.method.trial_windows));
    spread
        .map(|window| {
            window
                .input
                .first(&context.plan.network, context.tuning.trial_len)
        })
        .collect()
}

fn open_linears(plan: &Plan) -> Vec<WeightId> {
    let open = plan.weights().filter(|(.., choice)| choice.open);
    open.map(|(id, ..)| id)
        .filter(|&id| !is_table(plan, id))
        .collect()
}

/// Rounds the rows that the windows start with, if the budget may change their table.
async fn try_embedding(
    context: &Context<'_>,
    graph: &Graph,
    float: &[Activations],
    costs: &mut Costs,
) -> Result<Option<Trial>> {
    let backend = &**context.backend;
    let Some(table) = graph
        .table()
        .filter(|&id| context.plan.weight_choice(id).open)
    else {
        return Ok(None);
    };
    let mut windows = Vec::new();
    for window in float {
        let by_token = backend.copy(window.output().view().transposed());
        let values = vec![backend.read(&by_token).await?];
        let coarse = coarsen(backend, &[by_token], values, &formats(context.plan, table));
        let share = EMBEDDING_EMPHASIS / float.len() as f32;
        add_costs(costs, table, &coarse.candidates, share);
        let rounded = backend.copy(coarse.weight.floats()[0].view().transposed());
        windows.push(window.with_output(rounded));
    }
    Ok(Some(Trial {
        windows,
        weights: vec![table],
        first_error: 1.0,
    }))
}

/// Takes `float` through a block, and notes the error that each of its budgeted linear layers would leave at the end.
async fn try_block(
    context: &Context<'_>,
    program: &Program,
    block: &Block,
    float: &mut [Activations],
    costs: &mut Costs,
) -> Result<Option<Trial>> {
    let backend = program.backend();
    let layers = budgeted_linears(context, program, block).await?;
    let mut all_rounded = program.clone();
    for layer in &layers {
        all_rounded = all_rounded.with_weight(layer.id, layer.coarse.clone());
    }
    // Each layer's trial branches off from the float model just before that layer.
    let branches = backend.side_by_side(&mut *float, |window| {
        let mut stream = Stream::default();
        let at_start = window.clone();
        let mut branches = Vec::new();
        for layer in &layers {
            program.run(&mut stream, window, layer.node, None);
            branches.push((
                program.clone().with_weight(layer.id, layer.coarse.clone()),
                window.clone(),
            ));
        }
        program.run(&mut stream, window, block.nodes.end, None);
        if !layers.is_empty() {
            branches.push((all_rounded.clone(), at_start));
        }
        backend.side_by_side(branches, |(rounded, mut branch)| {
            rounded.run(&mut Stream::default(), &mut branch, block.nodes.end, None);
            with_first_row_of(backend, &branch, window.output())
        })
    });
    if layers.is_empty() {
        return Ok(None);
    }

    let mut errors = summed_errors(backend, &branches, float).await?;
    let block_error = errors
        .pop()
        .expect("the last branch has all layers rounded");
    let weights = layers.iter().map(|layer| layer.id).collect();
    for (mut layer, mut error) in layers.into_iter().zip(errors) {
        let role = program.network()[layer.node].role;
        if matches!(role, NodeRole::Writer | NodeRole::NormedWriter) {
            error *= WRITER_EMPHASIS;
        }
        for candidate in &mut layer.candidates {
            candidate.error *= error;
        }
        costs.insert(layer.id, layer.candidates);
    }
    let windows = branches
        .into_iter()
        .filter_map(|mut branches| branches.pop())
        .collect();
    Ok(Some(Trial {
        windows,
        weights,
        first_error: block_error,
    }))
}

async fn budgeted_linears(
    context: &Context<'_>,
    program: &Program,
    block: &Block,
) -> Result<Vec<BudgetedLinear>> {
    let backend = program.backend();
    let plan = context.plan;
    let mut open = Vec::new();
    for node in block.nodes.ids().filter(|&node| plan.choice(node).open) {
        let id = plan.network[node].weight().expect("an open node is linear");
        let slices = program.weight(id).expect("the block is loaded").floats();
        let values = backend.read_each(&Vec::from_iter(slices)).await?;
        open.push((node, id, slices, values, formats(plan, id)));
    }
    Ok(
        backend.side_by_side(open, |(node, id, slices, values, formats)| {
            let coarse = coarsen(backend, slices, values, &formats);
            BudgetedLinear {
                node,
                id,
                coarse: Arc::new(coarse.weight),
                candidates: coarse.candidates,
            }
        }),
    )
}

/// Plain rounding makes a huge error on the first token, and the solver does not. So a trial copies that token's row
/// from the float model.
fn with_first_row_of(backend: &dyn Backend, found: &Activations, expected: &Matrix) -> Activations {
    let mut output = backend.copy(found.output().view());
    backend.copy_into(
        output.part_mut(0..1, 0..expected.cols),
        expected.view().rows(0..1),
    );
    found.with_output(output)
}

/// The error of each branch, summed over the windows. `branches` has a list for each window.
async fn summed_errors(
    backend: &dyn Backend,
    branches: &[Vec<Activations>],
    float: &[Activations],
) -> Result<Vec<f32>> {
    let mut pairs = Vec::new();
    for index in 0..branches[0].len() {
        for (branches, expected) in branches.iter().zip(float) {
            pairs.push([&**branches[index].output(), &**expected.output()]);
        }
    }
    let errors = backend.relative_errors(&pairs).await?;
    Ok(errors
        .chunks(float.len())
        .map(|errors| errors.iter().sum())
        .collect())
}
