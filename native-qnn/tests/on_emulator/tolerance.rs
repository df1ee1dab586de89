//! How closely the HTP must agree with the simulator, as follows from the formats of a model's activations.
//!
//! The two round to the same grids, but their arithmetic differs slightly, so some values round the other way. Each
//! node adds that noise to the signal, and the powers of independent noises add up. Every size here is relative to
//! the signal's standard deviation. Weights add nothing, since both sides have the same ones.

use hexquant_core::artifact::Artifact;
use hexquant_core::graph::Op;
use hexquant_core::quant::Precision;
use hexquant_core::recipe::Choice;

/// An 8-bit range ends about here on each side, where it clips one value in 10,000 of a bell curve.
const PEAK: f64 = 3.9;
/// A 16-bit range keeps outliers of twice that peak, and has headroom of up to three times on top.
const STRETCH_OF_16_BITS: f64 = 2.0 * 3.0;
const FP16_FRACTION_BITS: i32 = 10;

/// The distance between two neighbouring values of a node's output.
fn step(choice: &Choice) -> f64 {
    let bits = match (choice.kv, choice.precision) {
        (Some(cache), _) => cache.code_bits(),
        (None, Precision::Uint8) => 8,
        (None, Precision::Uint16) => 16,
        (None, Precision::Fp16) => return 0.5_f64.powi(FP16_FRACTION_BITS),
    };
    let stretch = if bits == 16 { STRETCH_OF_16_BITS } else { 1.0 };
    2.0 * PEAK * stretch / f64::from(1 << bits)
}

/// This is the power of an error that is spread evenly over one step.
fn rounding_noise(step: f64) -> f64 {
    step * step / 12.0
}

/// A cache or a conversion only moves values to another grid. Its two inputs lie a quarter of their own step apart on
/// average, so they straddle a boundary with a chance of `gap / step`, and then come out a whole step apart.
fn conversion_noise(input_step: f64, step: f64) -> f64 {
    let gap = input_step / 4.0;
    (gap * step).min(rounding_noise(step))
}

/// The least signal to noise, in decibels, that rounding can explain.
///
/// For the small Llama that is about 55 dB with 16 bits throughout, 46 dB with an 8-bit cache, and 23 dB with
/// 8 bits throughout.
pub fn least_decibels(artifact: &Artifact) -> f64 {
    let steps = artifact.plan.nodes().map(|(_, choice)| step(choice));
    let finest_step = steps.reduce(f64::min).expect("a model has nodes");
    let mut noise = 0.0;
    for (node, choice) in artifact.plan.nodes() {
        let only_converts = choice.kv.is_some() || matches!(node.op, Op::Convert);
        noise += if only_converts {
            conversion_noise(finest_step, step(choice))
        } else {
            rounding_noise(step(choice))
        };
    }
    -10.0 * noise.log10()
}
