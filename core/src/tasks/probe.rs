//! A short input that an artifact carries with its expected output, so that a device that computes wrongly is
//! caught before it answers anyone.

use std::f32::consts::TAU;
use std::rc::Rc;

use serde::{Deserialize, Serialize};

use super::{CodecSimulator, CodecStep, Logits, Simulator, Step};
use crate::artifact::Artifact;
use crate::backend::Backend;
use crate::backend::cpu::Cpu;
use crate::interpreter::Interpreter;
use crate::models::{Mimi, ModelConfig};
use crate::text::Tokenizer;
use crate::{Result, ensure};

/// Our own words, so that nothing of a user's calibration text is in the file.
const TEXT: &str = "Seven boats left the harbour before dawn, and six came back.";
const TOKENS: usize = 9;
const FRAMES: usize = 6;
/// The values kept of each output.
const SAMPLES: usize = 48;
/// Rounding the other way leaves 20 dB or more, even with 8-bit activations. A fault leaves about none.
const LEAST_DECIBELS: f64 = 10.0;

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Probe {
    /// Tokens or, for a codec, the codes of a tone in every codebook.
    symbols: Vec<u32>,
    /// Samples of the logits after all but one token and after that one, or of the waveform from each number of codebooks.
    expected: Vec<Vec<f32>>,
}

/// Signal to noise, in decibels.
pub fn decibels(expected: &[f32], found: &[f32]) -> f64 {
    let signal: f64 = expected.iter().map(|&value| f64::from(value).powi(2)).sum();
    let noise: f64 = expected
        .iter()
        .zip(found)
        .map(|(a, b)| f64::from(a - b).powi(2))
        .sum();
    10.0 * (signal.max(1e-30) / noise.max(1e-30)).log10()
}

/// Centred, since a shift means nothing in logits and would pass for agreement.
fn sampled(values: &[f32]) -> Vec<f32> {
    let kept: Vec<f32> = values
        .iter()
        .step_by(values.len().div_ceil(SAMPLES) | 1)
        .copied()
        .collect();
    let mean = kept.iter().sum::<f32>() / kept.len() as f32;
    kept.into_iter().map(|value| value - mean).collect()
}

/// A gliding buzz, roughly like a vowel.
fn tone(config: &Mimi) -> Vec<f32> {
    let sample = |index: usize| {
        let time = index as f32 / config.sampling_rate as f32;
        (1..12)
            .map(|harmonic| {
                (TAU * harmonic as f32 * (130.0 + 90.0 * time) * time).sin() * 0.1 / harmonic as f32
            })
            .sum()
    };
    (0..FRAMES * config.frame_len()).map(sample).collect()
}

impl Probe {
    /// The most that it takes in the trailer.
    pub fn room(config: &ModelConfig) -> usize {
        let outputs = config.codec().map_or(2, |mimi| mimi.num_quantizers);
        128 + outputs * (17 * SAMPLES + 6 * FRAMES + 4)
    }

    pub async fn new(artifact: &Artifact, tokenizer: Option<&Tokenizer>) -> Result<Self> {
        let mut probe = Self::default();
        if let Some(tokenizer) = tokenizer {
            probe.symbols = tokenizer
                .encode_document(TEXT)?
                .into_iter()
                .chain([0; TOKENS])
                .take(TOKENS)
                .collect();
            probe.expected = probe
                .logits(
                    &mut Simulator::within(0, Rc::new(Cpu), artifact, TOKENS).await?,
                    true,
                )
                .await?;
            return Ok(probe);
        }
        let config = artifact.codec()?;
        let mut model = CodecSimulator::new(Rc::new(Cpu), artifact, Some(config.num_quantizers))?;
        probe.symbols = model
            .encode(0, &tone(config))
            .await?
            .into_iter()
            .map(Into::into)
            .collect();
        for codebooks in (1..=config.num_quantizers).rev() {
            model.interpreter.codebooks = codebooks;
            probe
                .expected
                .insert(0, sampled(&model.decode(0, &probe.codes(codebooks)).await?));
        }
        Ok(probe)
    }

    /// Whether a file's probe is one that its model could have.
    pub fn fits(&self, config: &ModelConfig) -> bool {
        let sizes = config.codec().map_or((TOKENS, 2), |mimi| {
            (FRAMES * mimi.num_quantizers, mimi.num_quantizers)
        });
        (self.symbols.len(), self.expected.len()) == sizes
            && self
                .symbols
                .iter()
                .all(|&symbol| (symbol as usize) < config.vocabulary_size())
    }

    /// Runs both the prefill and the decode graph. It overwrites the start of the cache.
    pub async fn check_language(&self, model: &mut dyn Step) -> Result<()> {
        self.expected
            .iter()
            .zip(self.logits(model, false).await?)
            .try_for_each(|(expected, found)| check(expected, &found))
    }

    pub async fn check_codec(&self, model: &mut dyn CodecStep) -> Result<()> {
        let (codebooks, audio) = (model.codebooks(), tone(model.config()));
        let (expected, found) = (self.codes(codebooks), model.encode(0, &audio).await?);
        let agreeing = expected
            .iter()
            .zip(&found)
            .step_by(codebooks)
            .filter(|(a, b)| a == b)
            .count();
        ensure!(
            3 * agreeing >= FRAMES,
            Device,
            "only {agreeing} of the probe's {FRAMES} frames got their expected code"
        );
        check(
            &self.expected[codebooks - 1],
            &sampled(&model.decode(0, &expected).await?),
        )
    }

    /// What the simulator makes of the probe's input: the input, then what leaves each of [`crate::graph::Graph::stages`].
    pub async fn trace(
        &self,
        artifact: &Artifact,
        codebooks: usize,
    ) -> Result<(usize, Vec<Vec<f32>>)> {
        let graph = &artifact.plan.graph;
        let (positions, input) = match artifact.codec() {
            Ok(config) => (FRAMES, tone(config)),
            Err(_) => (
                TOKENS,
                artifact
                    .rows(graph.embedding_weight(), &self.symbols)
                    .await?,
            ),
        };
        let mut interpreter = Interpreter::simulating(
            Rc::new(Cpu),
            graph.clone(),
            artifact.encodings.clone(),
            positions,
        );
        interpreter.codebooks = codebooks;
        let mut frame = interpreter.start(
            0,
            Cpu.upload(input.clone(), graph.edges[graph.nodes[0].output].width),
        );
        let mut signals = vec![input];
        for stage in graph.stages() {
            for node in &graph.nodes[stage.start.max(1)..stage.end] {
                let Some(id) = node.reads() else { continue };
                interpreter.load_packed(node, &artifact.weight(id).await?);
            }
            interpreter.run(&mut frame, stage.end, None);
            interpreter.unload();
            signals.push(Cpu.read(frame.output(graph)).await?);
        }
        Ok((positions, signals))
    }

    async fn logits(&self, model: &mut dyn Step, at_once: bool) -> Result<Vec<Vec<f32>>> {
        if at_once {
            let all = model.step(0, &self.symbols, Logits::All).await?;
            return Ok(all
                .chunks(all.len() / TOKENS)
                .skip(TOKENS - 2)
                .map(sampled)
                .collect());
        }
        let prefill = model
            .step(0, &self.symbols[..TOKENS - 1], Logits::Last)
            .await?;
        Ok(vec![
            sampled(&prefill),
            sampled(
                &model
                    .step(TOKENS - 1, &self.symbols[TOKENS - 1..], Logits::Last)
                    .await?,
            ),
        ])
    }

    fn codes(&self, codebooks: usize) -> Vec<u16> {
        self.symbols
            .chunks(self.symbols.len() / FRAMES)
            .flat_map(|frame| &frame[..codebooks])
            .map(|&code| code as u16)
            .collect()
    }
}

fn check(expected: &[f32], found: &[f32]) -> Result<()> {
    let agreement = decibels(expected, found);
    ensure!(
        agreement >= LEAST_DECIBELS,
        Device,
        "the probe agrees with its expected output to only {agreement:.0} dB"
    );
    Ok(())
}
