//! The first stage: rescales a layer's input channels, so that large weights meet small activations less often.
//!
//! Rotation gives every weight of a row the same rounding error, and every input the same size. Their product
//! is least if each channel's weights and activations were equally large before they were mixed.

use super::windows::WindowSet;
use super::{Context, key_balance};
use crate::Result;
use crate::graph::{Balance, Block, NodeId, Span};
use crate::interpreter::{Activations, BalanceFactors, Program, Stream};
use crate::parallel::*;
use crate::quant::Precision;
use crate::simd::{dot, vectorized};

/// These are powers of squared sizes, and so are half of those in docs/quality.md. A quarter each is best for plain
/// rounding. The solver hides part of the error that meets large activations, so they count for less.
const ACTIVATION_POWER: f32 = 0.18;
const WEIGHT_POWER: f32 = 0.5 - ACTIVATION_POWER;
/// A channel that the data hardly touched may wake later, so no channel moves further than this.
const MAX_SCALE: f32 = 4.0;
/// Balancing needs only each channel's rough size, so it looks at no more windows than this.
const MOST_WINDOWS: usize = 4;
/// Nor does it look at more than one window in this many.
const LEAST_SPACING: usize = 8;

/// The indices of the windows that balancing looks at, among those that weights are fitted to.
pub fn sampled_windows(fitted: usize) -> impl Iterator<Item = usize> {
    (0..fitted).step_by(fitted.div_ceil(MOST_WINDOWS).max(LEAST_SPACING))
}

/// The parts of the windows that balancing looks at. The first is from the start of the first window.
pub async fn samples(context: &Context<'_>, windows: &WindowSet<'_>) -> Result<Vec<Activations>> {
    let mut samples = Vec::new();
    for index in sampled_windows(context.dataset.fitted_count) {
        let window = windows.quantized(index).await?;
        samples.push(match context.method.balance_len {
            Some(len) => window.part(&**context.backend, 0..len),
            None => window,
        });
    }
    Ok(samples)
}

/// Loads a block's float weights, balanced for what `samples` bring to it.
pub async fn load_balanced(
    context: &Context<'_>,
    empty: &Program,
    block: &Block,
    samples: &[Activations],
) -> Result<Program> {
    let network = &context.plan.network;
    let is_due = |edge| context.method.balances && block.nodes.contains(network.producer(edge));
    let mut balances = Vec::from_iter(&network.balances);
    balances.retain(|balance| is_due(balance.edge));
    let ends = Vec::from_iter(
        balances
            .iter()
            .map(|balance| network.producer(balance.edge).next()),
    );

    let mut key_balances = Vec::from_iter(&network.key_balances);
    key_balances.retain(|balance| is_due(balance.keys.edge));
    let key_ends = key_balances
        .iter()
        .flat_map(|balance| [balance.queries.edge, balance.keys.edge])
        .map(|edge| network.producer(edge).next());

    let mut scales = BalanceFactors::default();
    if let Some(end) = key_ends.chain(ends.last().copied()).max() {
        let unbalanced = empty
            .loaded(context.loader, Span::new(block.nodes.start, end))
            .await?;
        let activation_energies = channel_energies(&unbalanced, &ends, samples, add_shares).await?;
        for (balance, activation_energy) in balances.into_iter().zip(activation_energies) {
            let weight_energy = weight_energy(context, balance).await?;
            let mut factors = factors(&activation_energy, &weight_energy);
            let maker = network.producer(balance.edge);
            if context.plan.choice(maker).precision == Precision::Fp16 {
                let peaks =
                    channel_energies(&unbalanced, &[maker.next()], samples, keep_peaks).await?;
                fit_into_fp16(&mut factors, &peaks[0]);
            }
            scales.add(network, balance, &factors);
        }
        for balance in key_balances {
            key_balance::add_factors(&mut scales, context.plan, balance, &unbalanced, samples)
                .await?;
        }
    }
    empty
        .loaded(&context.loader.with_scales(scales), block.nodes)
        .await
}

/// Updates a figure for each channel with some more rows.
pub type ChannelMeasure = fn(&mut [f32], &[f32]);

/// How large each channel is, in the output of the node before each of `ends`.
pub async fn channel_energies(
    program: &Program,
    ends: &[NodeId],
    samples: &[Activations],
    measure: ChannelMeasure,
) -> Result<Vec<Vec<f32>>> {
    let backend = program.backend();
    let outputs = backend.side_by_side(samples.iter().cloned(), |mut sample| {
        let mut stream = Stream::default();
        let mut outputs = Vec::new();
        for &end in ends {
            program.run(&mut stream, &mut sample, end, None);
            outputs.push(sample.output().clone());
        }
        outputs
    });
    let mut activation_energies =
        Vec::from_iter(outputs[0].iter().map(|output| vec![0.0; output.cols]));
    for outputs in outputs {
        let values = backend
            .read_each(&Vec::from_iter(outputs.iter().map(|output| &**output)))
            .await?;
        for (activation_energy, rows) in activation_energies.iter_mut().zip(values) {
            measure(activation_energy, &rows);
        }
    }
    Ok(activation_energies)
}

/// How large the weights are that read each channel.
async fn weight_energy(context: &Context<'_>, balance: &Balance) -> Result<Vec<f32>> {
    let network = &context.plan.network;
    let mut weight_energy = vec![0.0; network[balance.edge].width];
    for &reader in &balance.readers {
        for rows in network[reader].slices() {
            add_shares(
                &mut weight_energy,
                &context.loader.unrotated(reader, rows).await?,
            );
        }
    }
    Ok(weight_energy)
}

/// Adds each column's share of each row's energy, so that no one row decides.
pub fn add_shares(totals: &mut [f32], rows: &[f32]) {
    /// Rows are summed in batches of a fixed size, so that the number of threads changes no bit.
    const BATCH_ROWS: usize = 64;
    /// This keeps the shares finite for a row of zeros.
    const LEAST_ENERGY: f32 = 1e-30;
    let width = totals.len();
    let sum_batch = |rows: &[f32]| {
        let mut sums = vec![0.0; width];
        vectorized!(for row in rows.chunks(width) {
            let share = dot(row, row).max(LEAST_ENERGY).recip();
            for (sum, value) in sums.iter_mut().zip(row) {
                *sum += value * value * share;
            }
        });
        sums
    };
    let batches: Vec<Vec<f32>> = rows.par_chunks(BATCH_ROWS * width).map(sum_batch).collect();
    for sums in batches {
        for (total, sum) in totals.iter_mut().zip(sums) {
            *total += sum;
        }
    }
}

/// Keeps each column's largest square.
pub fn keep_peaks(peaks: &mut [f32], rows: &[f32]) {
    for row in rows.chunks(peaks.len()) {
        for (peak, value) in peaks.iter_mut().zip(row) {
            *peak = peak.max(value * value);
        }
    }
}

/// Raises all factors alike, if the edge that they divide would otherwise come near the end of fp16's range.
fn fit_into_fp16(factors: &mut [f32], squared_peaks: &[f32]) {
    /// This is an eighth of that range, since other texts may reach further.
    const LARGEST: f32 = 8192.0;
    let mut excess = 1.0_f32;
    for (factor, squared_peak) in factors.iter().zip(squared_peaks) {
        excess = excess.max(squared_peak.sqrt() / factor / LARGEST);
    }
    for factor in factors {
        *factor *= excess;
    }
}

/// What to multiply each channel's weights by. The median channel stays as it is.
fn factors(activation_energy: &[f32], weight_energy: &[f32]) -> Vec<f32> {
    /// This keeps the logarithm finite for a channel that is never used.
    const LEAST_SIZE: f32 = 1e-12;
    let log = |size: f32| size.max(LEAST_SIZE).ln();
    let mut logs = Vec::new();
    for (&activation_energy, &weight_energy) in activation_energy.iter().zip(weight_energy) {
        logs.push(ACTIVATION_POWER * log(activation_energy) - WEIGHT_POWER * log(weight_energy));
    }
    let mut sorted = logs.clone();
    sorted.sort_by(f32::total_cmp);
    let median = sorted[sorted.len() / 2];
    // Unlike `clamp`, these two turn a NaN into a number, and the solver then names the layer that overflowed.
    let limited = |factor: f32| factor.max(MAX_SCALE.recip()).min(MAX_SCALE);
    logs.iter()
        .map(|log| limited((log - median).exp()))
        .collect()
}
