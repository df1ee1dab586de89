//! Solves the head, which is too large to load whole, and finds the range of its logits.

use super::calibrator::Solved;
use super::shared_input::shared_inputs;
use super::solve::Solver;
use super::statistics::{Rows, Statistics};
use super::windows::{Window, WindowSet};
use super::{Context, ranges, successors};
use crate::Result;
use crate::backend::{Backend, Matrix};
use crate::graph::{NodeId, Span};
use crate::interpreter::{Monitor, Program};

/// The logits of this many positions give their range. Those of all would cost as much as several blocks.
const SAMPLED_POSITIONS: usize = 256;

/// The windows are used up, which leaves their room to the head.
pub async fn solve(
    context: &Context<'_>,
    empty: &Program,
    head: NodeId,
    windows: &mut WindowSet<'_>,
) -> Result<Solved> {
    let backend = &**context.backend;
    let network = &context.plan.network;
    let nodes = Span::single(head);
    let shared = shared_inputs(network, nodes).remove(0);
    let weight = &network[shared.first_weight(network)];

    let successors = successors::table(context, shared.first_weight(network), windows).await?;

    let mut statistics = Statistics::new(backend, weight.inputs);
    let mut samples = Vec::new();
    let samples_a_window = SAMPLED_POSITIONS.div_ceil(context.dataset.windows.len());
    let mut gather = |index: usize, batch: &mut [Window]| {
        let inputs = batch[0].quantized.output().clone();
        samples.push(spread_rows(backend, &inputs, samples_a_window));
        if index < context.dataset.fitted_count {
            statistics.add(
                backend,
                &[Rows {
                    inputs,
                    drift: None,
                    emphasis: 1.0,
                }],
            );
        }
    };
    windows.each_batch(1, &mut gather).await?;
    windows.clear();
    statistics.finish(backend).await?;
    let weights = Solver::new(context, empty)
        .solve_layers(&shared, &statistics)
        .await?;

    let (_, packed) = &weights[0];
    let samples = backend.stack(&Vec::from_iter(samples.iter().map(Matrix::view)));
    let mut monitor = ranges::monitor(context, nodes, 1);
    for tokens in weight.slices() {
        let mut logits = backend.zeros(samples.rows, tokens.len());
        backend.project(
            logits.view_mut(),
            samples.view(),
            &backend.upload_packed(packed, tokens),
        );
        monitor.watch(backend, network[head].output, &logits);
    }
    let observations = Monitor::finish(backend, &[monitor]).await?;
    let encodings = ranges::choose(context, nodes, &observations, &[])?;
    Ok(Solved {
        weights,
        encodings,
        successors: Some(successors),
        error: None,
    })
}

/// At most `count` rows, evenly spaced.
fn spread_rows(backend: &dyn Backend, matrix: &Matrix, count: usize) -> Matrix {
    let rows = (0..matrix.rows as u32).step_by(matrix.rows.div_ceil(count));
    backend.gather_rows(matrix.view(), &Vec::from_iter(rows))
}
