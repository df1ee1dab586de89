//! Part of the first stage: takes large biases and gains out of the keys before an 8-bit cache rounds them.
//!
//! The Hadamard before the cache gives each of a head's channels the same rounding error, which grows with the size of
//! the keys. A score's error is that times the size of the query. The product is least if each channel is as large in
//! the keys as in the queries.
//!
//! No constant is subtracted from the keys. RoPE turns a bias slowly away from any constant, so what was left would
//! outgrow its range at later positions.

use super::balance::{ChannelMeasure, add_shares, channel_energies, keep_peaks};
use crate::Result;
use crate::graph::{KeyBalance, Scalable};
use crate::interpreter::{Activations, BalanceFactors, Program};
use crate::quant::{Precision, WeightFormat};
use crate::recipe::Plan;

/// No channel moves further than this, so that 16-bit edges keep enough steps for the others.
const MAX_FACTOR: f32 = 32.0;
/// A pair counts as at least this share of its head's mean energy, since one that the data hardly touched may wake.
const LEAST_SHARE: f32 = 1e-6;

/// Adds the factors for one attention. `unbalanced` has the weights up to its queries and keys.
pub async fn add_factors(
    scales: &mut BalanceFactors,
    plan: &Plan,
    balance: &KeyBalance,
    unbalanced: &Program,
    samples: &[Activations],
) -> Result<()> {
    if has_coarse_projection(plan, balance) {
        return Ok(());
    }
    let network = &plan.network;
    let KeyBalance { queries, keys, .. } = balance;
    let energies = async |side: &Scalable, measure: ChannelMeasure| -> Result<Vec<f32>> {
        let end = network.producer(side.edge).next();
        let mut energies = channel_energies(unbalanced, &[end], samples, measure).await?;
        Ok(energies.remove(0))
    };
    // Every query meets the error, but the largest key alone sets the cache's step.
    let query_energy = energies(queries, add_shares).await?;
    let key_energy = energies(keys, keep_peaks).await?;

    let head_size = balance.head_size;
    let key_heads = key_energy.len() / head_size;
    // A norm's gain serves all heads, which must then share their factors.
    let sets = if balance.heads_share_makers {
        1
    } else {
        key_heads
    };
    let query_sets = query_energy.chunks(query_energy.len() / sets);
    let key_sets = key_energy.chunks(key_energy.len() / sets);
    let mut heads = Vec::new();
    for (queries, keys) in query_sets.zip(key_sets) {
        let queries = by_pair(queries, head_size);
        let keys = by_pair(keys, head_size);
        heads.push(Head::new(&queries, &keys));
    }

    // All heads share the cache's one scale, so each is made to fill it.
    let log_energies = heads.iter().map(|head| head.energy.ln());
    let usual_energy = (log_energies.sum::<f32>() / sets as f32).exp();
    let query_heads_a_set = if balance.heads_share_makers {
        1
    } else {
        query_energy.len() / key_energy.len()
    };
    let mut key_divisors = Vec::new();
    let mut query_divisors = Vec::new();
    for head in heads {
        let level = (head.energy / usual_energy).sqrt();
        // The two channels of a pair are half a head apart. They get one factor, so that it commutes with RoPE.
        for _ in 0..2 {
            let divisors = head.divisors.iter();
            key_divisors.extend(divisors.map(|divisor| limited(divisor * level)));
        }
        let own = &key_divisors[key_divisors.len() - head_size..];
        for _ in 0..query_heads_a_set {
            query_divisors.extend(own.iter().map(|divisor| divisor.recip()));
        }
    }
    scales.divide(network, &keys.makers, &key_divisors);
    scales.divide(network, &queries.makers, &query_divisors);
    Ok(())
}

/// What to divide each pair of one head's keys by, and the energy that the keys then have.
struct Head {
    divisors: Vec<f32>,
    energy: f32,
}

impl Head {
    /// Takes the energy of each pair. The usual pair stays as it is.
    fn new(queries: &[f32], keys: &[f32]) -> Self {
        let mut logs = Vec::new();
        for (query, key) in queries.iter().zip(keys) {
            // An energy is a square, and the keys and the queries each go half of the way.
            logs.push((key.ln() - query.ln()) / 4.0);
        }
        let usual = logs.iter().sum::<f32>() / logs.len() as f32;
        let mut divisors = Vec::new();
        let mut energy = 0.0;
        for (log, key) in logs.iter().zip(keys) {
            let divisor = limited((log - usual).exp());
            energy += key / (divisor * divisor);
            divisors.push(divisor);
        }
        Self { divisors, energy }
    }
}

/// Sums some heads' energies into one for each pair of channels that RoPE turns together.
fn by_pair(energies: &[f32], head_size: usize) -> Vec<f32> {
    let pairs = head_size / 2;
    let mean = energies.iter().sum::<f32>() / pairs as f32;
    let mut sums = vec![LEAST_SHARE * mean + f32::MIN_POSITIVE; pairs];
    for (channel, energy) in energies.iter().enumerate() {
        sums[channel % pairs] += energy;
    }
    sums
}

/// Whether a projection's channels share a grid that has no steps to spare, as 8-bit outputs and per-tensor weights do.
/// Its product has none of the bias's outliers, so scaling would add some, and cost more than it gained.
fn has_coarse_projection(plan: &Plan, balance: &KeyBalance) -> bool {
    let mut makers = balance.queries.makers.iter().chain(&balance.keys.makers);
    makers.any(|&maker| {
        let choice = plan.weight_choice(maker);
        let is_matrix = plan.network[maker].source.is_some();
        let is_per_tensor = matches!(choice.format, Some(WeightFormat::PerTensor(_)));
        is_matrix && (choice.precision == Precision::Uint8 || is_per_tensor)
    })
}

/// Unlike `clamp`, this turns a NaN into a number, and the solver then names the layer that overflowed.
fn limited(factor: f32) -> f32 {
    factor.max(MAX_FACTOR.recip()).min(MAX_FACTOR)
}
