//! The fifth stage: turns what an edge held during calibration into its static encoding.

use std::collections::HashMap;

use super::Context;
use crate::backend::HISTOGRAM_BINS;
use crate::graph::{Bounds, EdgeId, Network, Op, Span, WeightId};
use crate::interpreter::{Extremes, Monitor, Observation, Watched};
use crate::quant::{Affine, PackedWeight, Precision, StoredEncodings};
use crate::recipe::{Observer, Plan};
use crate::{Result, error};

/// An ELU makes all values below this alike, to within a 16-bit step. An edge that only feeds one needs no more range.
const ELU_FLOOR: f32 = -9.0;
/// Masked scores are pushed to the bottom of the range, which must be so far down that they get no weight.
const MASK_DEPTH: f32 = 20.0;
/// The share of the moving average that each window contributes, once there are enough of them.
const AVERAGING: f32 = 0.01;
/// A wider range than this would overflow once it had its headroom.
const WIDEST_RANGE: f32 = 1e30;

/// An edge whose encoding is drawn from data.
struct Calibrated {
    edge: EdgeId,
    max_code: u16,
    precision: Precision,
    observer: Observer,
}

fn calibrated(plan: &Plan, nodes: Span) -> Vec<Calibrated> {
    let mut edges = Vec::new();
    for (node, choice) in plan.nodes_in(nodes) {
        let precision = choice.precision;
        let Some(max_code) = precision.max_code() else {
            continue;
        };
        for edge in node.edges() {
            let observer = match plan.network[edge].bounds {
                Bounds::Observed | Bounds::Symmetric => choice.observer,
                // Clipping the top score would change which position is attended to.
                Bounds::Scores => Observer::MinMax,
                Bounds::Unit | Bounds::Within(_) | Bounds::Same(_) | Bounds::Codes => continue,
            };
            edges.push(Calibrated {
                edge,
                max_code,
                precision,
                observer,
            });
        }
    }
    edges
}

/// A monitor that records all that [`choose`] needs.
pub fn monitor(context: &Context, nodes: Span, windows: usize) -> Monitor {
    let watched =
        calibrated(context.plan, nodes)
            .into_iter()
            .map(|Calibrated { edge, observer, .. }| Watched {
                edge,
                // The other observers need only a median, for which one window is enough.
                counted_windows: if observer == Observer::Mse {
                    windows
                } else {
                    1
                },
            });
    Monitor::new(&**context.backend, &Vec::from_iter(watched), windows)
}

/// `weights` are those that have been solved among `nodes`.
pub fn choose(
    context: &Context,
    nodes: Span,
    observations: &HashMap<EdgeId, Observation>,
    weights: &[(WeightId, PackedWeight)],
) -> Result<StoredEncodings> {
    let network = &context.plan.network;
    let mut encodings = StoredEncodings::new();
    for Calibrated {
        edge: id,
        max_code,
        precision,
        observer,
    } in calibrated(context.plan, nodes)
    {
        let edge = &network[id];
        let observation = &observations[&id];
        let Some(seen) = observation
            .extremes()
            .filter(|seen| seen.high - seen.low < WIDEST_RANGE)
        else {
            return Err(error!(
                Input,
                "{} overflows on the calibration data, so the checkpoint is likely damaged",
                edge.name
            ));
        };
        let grid_for = |range: Extremes| match edge.bounds {
            Bounds::Symmetric => Affine::symmetric(range.magnitude(), max_code),
            Bounds::Scores => Affine::spanning(range.low - MASK_DEPTH, range.high, max_code),
            _ => Affine::spanning(range.low, range.high, max_code),
        };
        let mut range = match observer {
            Observer::MinMax => seen,
            Observer::MovingAverage => moving_average(observation),
            Observer::Mse => least_error_range(observation, seen, &grid_for),
        };
        // An 8-bit range gets no headroom, because each step counts. Attention's scores have no histogram, and so get
        // the least.
        if precision == Precision::Uint16 {
            let headroom = (context.tuning.headroom)(edge.role);
            let wanted =
                headroom.target_over_median * median_magnitude(observation) / range.magnitude();
            let factor = wanted.max(headroom.least).min(headroom.most);
            range = Extremes {
                low: range.low * factor,
                high: range.high * factor,
            };
        }
        if let Some(floor) = floor(network, id, weights) {
            range.low = range.low.max(floor);
        }
        let grid = grid_for(range);
        encodings.insert(edge.name.clone(), (grid.scale(), grid.zero_point()));
    }
    Ok(encodings)
}

/// The value below which all are alike to what reads an edge, if there is one.
fn floor(network: &Network, edge: EdgeId, weights: &[(WeightId, PackedWeight)]) -> Option<f32> {
    if !network.only_feeds_elu(edge) {
        return None;
    }
    let reader = network.nodes().iter().find(|node| node.inputs == [edge])?;
    // A bias on the way may lift a lower value above the ELU's floor.
    let bias = weights.iter().find(|&&(id, _)| reader.op == Op::Bias(id));
    let lift = bias.map_or(0.0, |(_, bias)| {
        bias.decode(0..1).into_iter().fold(0.0, f32::max)
    });
    Some(ELU_FLOOR - lift)
}

/// A value's bin is the top bits of its f32 form. Setting the next bit gives the bin's middle.
fn bin_middle(bin: usize) -> f32 {
    const LOWER_BITS: u32 = u32::BITS - HISTOGRAM_BINS.ilog2();
    f32::from_bits((bin as u32) << LOWER_BITS | 1 << (LOWER_BITS - 1))
}

fn median_magnitude(observation: &Observation) -> f32 {
    // The top bit of a bin's number is the sign.
    let (positive, negative) = observation.histogram.split_at(HISTOGRAM_BINS / 2);
    let mut counts = positive
        .iter()
        .zip(negative)
        .map(|(&positive, &negative)| i64::from(positive) + i64::from(negative));
    let mut remaining = counts.clone().sum::<i64>() / 2;
    let median = counts.position(|count| {
        remaining -= count;
        remaining <= 0
    });
    bin_middle(median.unwrap_or(0))
}

/// The average is a plain mean at first, so that the first of a few dozen windows does not decide the range.
fn moving_average(observation: &Observation) -> Extremes {
    let mut average = Extremes::default();
    for (count, window) in (1..).zip(&observation.by_window) {
        let share = AVERAGING.max(1.0 / count as f32);
        average.low += share * (window.low - average.low);
        average.high += share * (window.high - average.high);
    }
    average
}

/// Shrinks each end of the range for as long as finer steps gain more than clipping costs.
fn least_error_range(
    observation: &Observation,
    seen: Extremes,
    grid_for: &dyn Fn(Extremes) -> Affine,
) -> Extremes {
    /// Each end is tried at this many sizes, each `SHRINKING` times the last.
    const SIZES: i32 = 32;
    const SHRINKING: f32 = 0.9;

    let mut bins = Vec::new();
    for (bin, &count) in observation.histogram.iter().enumerate() {
        if count > 0 {
            bins.push((bin_middle(bin).clamp(seen.low, seen.high), f64::from(count)));
        }
    }
    let squared_error = |range| -> f64 {
        let grid = grid_for(range);
        let (lowest, highest) = grid.range();
        // Rounding leaves a mean squared error of a twelfth of the step's square.
        let rounding = f64::from(grid.scale()).powi(2) / 12.0;
        let clipping = |value: f32| f64::from(value - value.clamp(lowest, highest)).powi(2);
        bins.iter()
            .map(|&(value, count)| count * (rounding + clipping(value)))
            .sum()
    };
    let mut best = seen;
    let mut least_error = squared_error(seen);
    for below in 0..SIZES {
        for above in 0..SIZES {
            let range = Extremes {
                low: seen.low * SHRINKING.powi(below),
                high: seen.high * SHRINKING.powi(above),
            };
            let error = squared_error(range);
            if error < least_error {
                best = range;
                least_error = error;
            }
        }
    }
    best
}
