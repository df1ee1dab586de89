//! Turns what an edge held during calibration into its static encoding.

use std::ops::Range;

use crate::backend::{Backend, HISTOGRAM_BINS};
use crate::graph::{Bounds, EdgeId, Graph, Op, WeightId};
use crate::interpreter::{Monitor, Observation};
use crate::quant::{Affine, PackedWeight, Precision, StoredEncodings};
use crate::recipe::{Choice, Observer, Plan};
use crate::{Result, error};

/// Sixteen bits can spare some range for prompts unlike the calibration text: as much as keeps the range within
/// so many median magnitudes, between a least and a most factor.
struct Headroom {
    medians: f32,
    least: f32,
    most: f32,
}

/// The least also covers RoPE, which at later positions may make a value larger by the square root of two.
const HEADROOM: Headroom = Headroom {
    medians: 1000.0,
    least: 1.5,
    most: 3.0,
};
/// A residual stream is rounded again at every layer, so its step matters most. It gets the least where the
/// first token's outliers set the range; they vary little, and a norm hardly notices if they are clipped.
const STREAM_HEADROOM: Headroom = Headroom {
    medians: 300.0,
    least: 1.1,
    most: 2.0,
};
/// Calibration has seen full scale, and inside a codec's convolutions a quiet voice needs every step.
const WAVEFORM_HEADROOM: f32 = 1.1;
/// An ELU of this is within a 16-bit step of its limit.
const ELU_FLOOR: f32 = -9.0;
/// Masked scores are pushed to the bottom of the range, which must be so far down that they get no weight.
const MASK_DEPTH: f32 = 20.0;
/// The share of the moving average that each window contributes, once there are enough of them.
const AVERAGING: f32 = 0.01;

/// The edges of `nodes` whose encodings are drawn from data.
fn calibrated(
    plan: &Plan,
    nodes: Range<usize>,
) -> impl Iterator<Item = (EdgeId, &Choice, Observer)> {
    let nodes = plan
        .nodes()
        .take(nodes.end)
        .skip(nodes.start)
        .filter(|(_, choice)| choice.precision != Precision::Fp16);
    let edges =
        nodes.flat_map(|(node, choice)| node.edges().into_iter().map(move |edge| (edge, choice)));
    edges.filter_map(|(edge, choice)| match plan.graph.edges[edge].bounds {
        Bounds::Observed | Bounds::Symmetric => Some((edge, choice, choice.observer)),
        // Clipping the top score would change which position is attended to.
        Bounds::Scores => Some((edge, choice, Observer::MinMax)),
        Bounds::Unit | Bounds::Within(_) | Bounds::Same(_) | Bounds::Codes => None,
    })
}

fn is_stream(plan: &Plan, edge: EdgeId) -> bool {
    let width = plan.graph.edges[edge].width;
    plan.graph.nodes.iter().any(|node| {
        matches!(node.op, Op::RmsNorm { size, .. } if size == width) && node.inputs[0] == edge
    })
}

pub fn monitor(backend: &dyn Backend, plan: &Plan, nodes: Range<usize>, passes: usize) -> Monitor {
    let edges: Vec<_> = calibrated(plan, nodes.clone())
        .map(|(edge, ..)| edge)
        .collect();
    // One window is enough for a median.
    let counted = calibrated(plan, nodes)
        .map(|(edge, _, observer)| (edge, if observer == Observer::Mse { passes } else { 1 }));
    Monitor::new(backend, &edges, &Vec::from_iter(counted), passes)
}

pub async fn choose(
    backend: &dyn Backend,
    plan: &Plan,
    nodes: Range<usize>,
    monitor: Monitor,
    solved: &[(WeightId, PackedWeight)],
) -> Result<StoredEncodings> {
    let observations = monitor.finish(backend).await?;
    let encoding = |(id, choice, observer): (EdgeId, &Choice, Observer)| {
        let (edge, observation) = (&plan.graph.edges[id], &observations[&id]);
        let max_code = choice.precision.max_code().expect("fp16 needs no range");
        let grid = |(low, high): (f32, f32)| match edge.bounds {
            Bounds::Symmetric => Affine::symmetric(high.max(-low), max_code),
            Bounds::Scores => Affine::spanning(low - MASK_DEPTH, high, max_code),
            _ => Affine::spanning(low, high, max_code),
        };
        let extremes = observation
            .range()
            .filter(|(low, high)| high - low < 1e30)
            .ok_or_else(|| {
                error!(
                    Input,
                    "{} overflows on the calibration data, so the checkpoint is likely damaged",
                    edge.name
                )
            })?;
        let (low, high) = match observer {
            Observer::MinMax => extremes,
            Observer::MovingAverage => moving_average(observation),
            Observer::Mse => least_error_range(observation, extremes, grid),
        };

        let Headroom {
            medians,
            least,
            most,
        } = if is_stream(plan, id) {
            STREAM_HEADROOM
        } else {
            HEADROOM
        };
        let headroom = match choice.precision {
            Precision::Uint16 if plan.graph.is_codec() => {
                if plan.graph.edges[id].rate > 2 {
                    WAVEFORM_HEADROOM
                } else {
                    HEADROOM.least
                }
            }
            Precision::Uint16 => (medians * median_magnitude(observation) / high.max(-low))
                .max(least)
                .min(most),
            _ => 1.0,
        };
        let grid = grid((
            (low * headroom).max(floor(&plan.graph, id, solved)),
            high * headroom,
        ));
        Ok((edge.name.clone(), (grid.scale(), grid.zero_point())))
    };
    calibrated(plan, nodes).map(encoding).collect()
}

/// The lowest value that an edge needs to tell apart.
fn floor(graph: &Graph, edge: EdgeId, solved: &[(WeightId, PackedWeight)]) -> f32 {
    let biases = graph
        .nodes
        .iter()
        .filter(|node| node.inputs == [edge])
        .filter_map(|node| solved.iter().find(|(id, _)| node.op == Op::Bias(*id)));
    let lift = || {
        biases
            .flat_map(|(_, bias)| bias.decode(0..1))
            .fold(0.0, f32::max)
    };
    if graph.only_feeds_elu(edge) {
        ELU_FLOOR - lift()
    } else {
        f32::MIN
    }
}

fn bin_middle(bin: usize) -> f32 {
    f32::from_bits((bin as u32) << 20 | 1 << 19)
}

fn median_magnitude(observation: &Observation) -> f32 {
    let (positive, negative) = observation.histogram.split_at(HISTOGRAM_BINS / 2);
    let mut counts = positive
        .iter()
        .zip(negative)
        .map(|(&a, &b)| i64::from(a) + i64::from(b));
    let mut remaining = counts.clone().sum::<i64>() / 2;
    let median = counts.position(|count| {
        remaining -= count;
        remaining <= 0
    });
    bin_middle(median.unwrap_or(0))
}

/// A plain mean at first, so that the first of a few dozen windows does not decide the range.
fn moving_average(observation: &Observation) -> (f32, f32) {
    observation
        .extremes
        .iter()
        .zip(1..)
        .fold((0.0, 0.0), |(lows, highs), (&(low, high), count)| {
            let share = AVERAGING.max(1.0 / count as f32);
            (lows + share * (low - lows), highs + share * (high - highs))
        })
}

/// Shrinks each end for as long as finer steps gain more than clipping costs.
fn least_error_range(
    observation: &Observation,
    (low, high): (f32, f32),
    grid: impl Fn((f32, f32)) -> Affine,
) -> (f32, f32) {
    let filled = (0..HISTOGRAM_BINS).filter(|&bin| observation.histogram[bin] > 0);
    let bins: Vec<(f32, f64)> = filled
        .map(|bin| {
            (
                bin_middle(bin).clamp(low, high),
                observation.histogram[bin].into(),
            )
        })
        .collect();
    let error = |range| {
        let grid = grid(range);
        let ((lowest, highest), rounding) = (grid.range(), f64::from(grid.scale()).powi(2) / 12.0);
        let clipping = |value: f32| f64::from(value - value.clamp(lowest, highest)).powi(2);
        bins.iter()
            .map(|&(value, count)| count * (rounding + clipping(value)))
            .sum::<f64>()
    };
    let shares = || (0..32).map(|step| 0.9_f32.powi(step));
    let candidates =
        shares().flat_map(|below| shares().map(move |above| (low * below, high * above)));
    candidates
        .map(|range| (error(range), range))
        .min_by(|a, b| a.0.total_cmp(&b.0))
        .expect("there are candidates")
        .1
}
