//! Rescales a layer's input channels, so that large weights meet small activations less often.
//!
//! Rotation gives every weight of a row the same rounding error, and every input the same size. Their product
//! is least if each channel's weights and activations were equally large before they were mixed.

use std::ops::Range;

use rayon::prelude::*;

use crate::Result;
use crate::graph::{Balance, Graph};
use crate::interpreter::{Frame, Interpreter, Loader};
use crate::simd::{dot, vectorized};

/// A quarter each is the optimum for plain rounding. The solver hides part of the error that meets large
/// activations, so they count for less.
const ACTIVATION_POWER: f32 = 0.18;
const WEIGHT_POWER: f32 = 0.5 - ACTIVATION_POWER;
/// A channel that the text hardly touched may wake later, so no channel moves further than this.
const MAX_SCALE: f32 = 4.0;

/// Loads a block's float weights, balanced for what `frames` bring to it.
pub async fn load_balanced(
    interpreter: &mut Interpreter,
    loader: &Loader<'_>,
    block: Range<usize>,
    frames: Vec<Frame>,
) -> Result<()> {
    let (backend, graph) = (&*interpreter.backend.clone(), interpreter.graph.clone());
    let node_of = |balance: &Balance| {
        block
            .clone()
            .find(|&node| graph.nodes[node].output == balance.edge)
    };
    let balances = Vec::from_iter(
        graph
            .balances
            .iter()
            .filter_map(|balance| Some((balance, node_of(balance)?))),
    );
    if let Some(&(_, last)) = balances.last() {
        interpreter
            .load_float(loader, block.start..last + 1)
            .await?;
        let mut activities = Vec::from_iter(
            balances
                .iter()
                .map(|(balance, _)| vec![0.0; graph.edges[balance.edge].width]),
        );
        for mut frame in frames {
            let outputs = Vec::from_iter(balances.iter().map(|&(_, node)| {
                interpreter.run(&mut frame, node + 1, None);
                backend.copy(frame.output(&graph).view())
            }));
            for (activity, rows) in activities
                .iter_mut()
                .zip(backend.read_each(&Vec::from_iter(&outputs)).await?)
            {
                add_shares(activity, &rows);
            }
        }
        for ((balance, _), activity) in balances.iter().zip(activities) {
            loader.rescale(
                &graph,
                balance,
                &scales(&graph, loader, balance, &activity).await?,
            );
        }
    }
    interpreter.load_float(loader, block).await?;
    loader.forget_scales();
    Ok(())
}

/// Adds each column's share of each row's energy, so that no one row decides.
fn add_shares(totals: &mut [f32], rows: &[f32]) {
    let width = totals.len();
    let shares = |rows: &[f32]| {
        let mut own = vec![0.0; width];
        vectorized!(for row in rows.chunks(width) {
            let share = dot(row, row).max(1e-30).recip();
            own.iter_mut()
                .zip(row)
                .for_each(|(total, value)| *total += value * value * share);
        });
        own
    };
    for own in rows.par_chunks(64 * width).map(shares).collect::<Vec<_>>() {
        totals
            .iter_mut()
            .zip(own)
            .for_each(|(total, own)| *total += own);
    }
}

async fn scales(
    graph: &Graph,
    loader: &Loader<'_>,
    balance: &Balance,
    activity: &[f32],
) -> Result<Vec<f32>> {
    let mut strength = vec![0.0; activity.len()];
    for weight in balance.readers.iter().map(|&id| &graph.weights[id]) {
        for rows in weight.slices() {
            add_shares(&mut strength, &loader.unrotated(weight, rows).await?);
        }
    }
    let log = |value: f32| value.max(1e-12).ln();
    let logs: Vec<f32> = (activity.iter().zip(&strength))
        .map(|(&activity, &strength)| {
            ACTIVATION_POWER * log(activity) - WEIGHT_POWER * log(strength)
        })
        .collect();
    let mut sorted = logs.clone();
    sorted.sort_by(f32::total_cmp);
    Ok(logs
        .iter()
        .map(|log| {
            (log - sorted[sorted.len() / 2])
                .exp()
                .max(MAX_SCALE.recip())
                .min(MAX_SCALE)
        })
        .collect())
}
