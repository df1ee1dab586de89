//! A codec's probe: the codes of a tone in every codebook, and the audio that each number of codebooks gives back.

use std::f32::consts::TAU;

use crate::artifact::{Artifact, Probe};
use crate::models::Mimi;
use crate::runtime::CodecStep;
use crate::tasks::probe::{ProbeShape, check_output};
use crate::{Result, ensure};

const FRAMES: usize = 6;
/// A near tie may give a frame another code on a sound device. A faulty one gets next to none right.
const LEAST_AGREEING_FRAMES: usize = 2;

pub(super) fn shape(config: &Mimi) -> ProbeShape {
    ProbeShape {
        symbols: FRAMES * config.num_quantizers,
        alphabet: config.codebook_size,
        outputs: config.num_quantizers,
    }
}

/// A gliding buzz, roughly like a vowel. Files hold what it gives, so it never changes.
pub(super) fn tone(config: &Mimi) -> Vec<f32> {
    const HARMONICS: usize = 11;
    const HERTZ: f32 = 130.0;
    const GLIDE: f32 = 90.0;
    const LEVEL: f32 = 0.1;
    let sample = |index: usize| {
        let time = index as f32 / config.sampling_rate as f32;
        let partial = |harmonic: usize| {
            let phase = TAU * harmonic as f32 * (HERTZ + GLIDE * time) * time;
            phase.sin() * LEVEL / harmonic as f32
        };
        (1..=HARMONICS).map(partial).sum()
    };
    (0..FRAMES * config.frame_len()).map(sample).collect()
}

#[cfg(feature = "quantizer")]
pub(super) async fn make(artifact: &Artifact) -> Result<Probe> {
    use std::sync::Arc;

    use crate::backend::cpu::Cpu;
    use crate::runtime::CodecSimulator;
    use crate::tasks::probe::sampled;

    let config = artifact.codec()?;
    let mut model = CodecSimulator::new(Arc::new(Cpu), artifact, Some(config.num_quantizers))?;
    let codes = model.encode(0, &tone(config)).await?;
    let mut probe = Probe {
        symbols: codes.into_iter().map(u32::from).collect(),
        expected: Vec::new(),
    };
    for codebooks in 1..=config.num_quantizers {
        let audio = model
            .decode_with(codebooks, 0, &first_codes(&probe, codebooks))
            .await?;
        probe.expected.push(sampled(&audio));
    }
    Ok(probe)
}

/// Runs the artifact's probe through `model`'s encoder and decoder.
pub async fn check_probe(artifact: &Artifact, model: &mut dyn CodecStep) -> Result<()> {
    let config = artifact.codec()?;
    shape(config).check(artifact)?;
    let codebooks = model.codebooks();
    let expected = first_codes(&artifact.probe, codebooks);
    let found = model.encode(0, &tone(config)).await?;
    let first_of_each_frame = expected.iter().zip(&found).step_by(codebooks);
    let agreeing = first_of_each_frame
        .filter(|(expected, found)| expected == found)
        .count();
    ensure!(
        agreeing >= LEAST_AGREEING_FRAMES,
        Device,
        "only {agreeing} of the probe's {FRAMES} frames got their expected code"
    );
    check_output(
        &artifact.probe.expected[codebooks - 1],
        &model.decode(0, &expected).await?,
    )
}

/// The probe's codes in its first few codebooks, frame by frame.
fn first_codes(probe: &Probe, codebooks: usize) -> Vec<u16> {
    let frames = probe.symbols.chunks(probe.symbols.len() / FRAMES);
    frames
        .flat_map(|frame| &frame[..codebooks])
        .map(|&code| code as u16)
        .collect()
}
