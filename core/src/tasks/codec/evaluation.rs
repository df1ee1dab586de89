//! Scores a quantized codec against the original: both encode the same audio, and both decode the original's codes.

use std::rc::Rc;

use super::codec_simulator::CHUNK;
use super::evaluate::note_clipping;
use super::{CodecSimulator, CodecStep};
use crate::Result;
use crate::artifact::Artifact;
use crate::audio::AudioReader;
use crate::backend::Backend;
use crate::checkpoint::Checkpoint;
use crate::graph::Node;
use crate::interpreter::{Frame, Monitor};
use crate::report::{AudioQuality, Diagnostics};

pub struct CodecEvaluation {
    original: CodecSimulator,
    /// The waveform's energy, and that of its error.
    signal: f64,
    noise: f64,
    /// For each codebook, the frames on which the two encoders agree.
    agreements: Vec<usize>,
    frames: usize,
}

impl CodecEvaluation {
    /// `reference` is as [`super::confirm_reference`] gives it.
    pub async fn new(
        backend: Rc<dyn Backend>,
        reference: &Checkpoint,
        codebooks: Option<usize>,
    ) -> Result<Self> {
        let original = CodecSimulator::original(backend, reference, codebooks).await?;
        Ok(Self {
            agreements: vec![0; original.codebooks()],
            original,
            signal: 0.0,
            noise: 0.0,
            frames: 0,
        })
    }

    /// Scores a clip as one stream, filled with silence to a whole frame.
    pub async fn add(
        &mut self,
        model: &mut dyn CodecStep,
        mut clip: AudioReader,
        on_progress: &dyn Fn(f32),
    ) -> Result<()> {
        let (len, mut pending, mut position) = (model.config().frame_len(), Vec::new(), 0);
        loop {
            pending.extend(clip.read((CHUNK * len).saturating_sub(pending.len()))?);
            if pending.is_empty() {
                return Ok(());
            }
            let mut samples: Vec<f32> = pending.drain(..pending.len().min(CHUNK * len)).collect();
            samples.resize(samples.len().next_multiple_of(len), 0.0);
            self.add_frames(model, position, &samples).await?;
            position += CHUNK;
            on_progress(clip.fraction());
        }
    }

    pub async fn add_frames(
        &mut self,
        model: &mut dyn CodecStep,
        position: usize,
        samples: &[f32],
    ) -> Result<()> {
        let (codes, found) = (
            self.original.encode(position, samples).await?,
            model.encode(position, samples).await?,
        );
        for (index, (code, found)) in codes.iter().zip(&found).enumerate() {
            self.agreements[index % model.codebooks()] += usize::from(code == found);
        }
        self.frames += codes.len() / model.codebooks();
        let (expected, found) = (
            self.original.decode(position, &codes).await?,
            model.decode(position, &codes).await?,
        );
        for (expected, found) in expected.into_iter().zip(found) {
            self.signal += f64::from(expected).powi(2);
            self.noise += f64::from(expected - found).powi(2);
        }
        Ok(())
    }

    pub fn quality(&self) -> AudioQuality {
        let (config, codebooks, frames) = (
            self.original.config(),
            self.agreements.len(),
            self.frames as f64,
        );
        AudioQuality {
            sqnr_db: 10.0 * (self.signal.max(1e-30) / self.noise.max(1e-30)).log10(),
            first_code_agreement: self.agreements[0] as f64 / frames,
            code_agreement: self.agreements.iter().sum::<usize>() as f64
                / frames
                / codebooks as f64,
            codebooks,
            seconds: frames * config.frame_len() as f64 / config.sampling_rate as f64,
        }
    }

    /// Where the error arises, on whole frames of audio. Blocks' errors are shares of the signal's size.
    pub async fn diagnose(
        &mut self,
        model: &mut CodecSimulator,
        artifact: &Artifact,
        samples: &[f32],
    ) -> Result<Diagnostics> {
        let (graph, float_graph) = (
            &artifact.plan.graph,
            self.original.interpreter.graph.clone(),
        );
        model.load(0..graph.nodes.len()).await?;
        let (original, simulated) = (&mut self.original.interpreter, &mut model.interpreter);
        let (backend, mut diagnostics) = (&*simulated.backend.clone(), Diagnostics::default());
        let [mut expected, mut found] = [&*original, &*simulated]
            .map(|model| model.start(0, backend.upload(samples.to_vec(), 1)));
        for (float_block, block) in float_graph.blocks().iter().zip(graph.blocks()) {
            let edges: Vec<_> = graph.nodes[block.clone()]
                .iter()
                .flat_map(Node::edges)
                .collect();
            let mut monitor = Monitor::new(backend, &edges, &[], 1);
            original.run_block(&mut expected, float_block, backend.batch_elements(), None);
            simulated.run_block(
                &mut found,
                &block,
                backend.batch_elements(),
                Some(&mut monitor),
            );
            note_clipping(
                backend,
                artifact,
                monitor,
                &edges,
                &mut diagnostics.clipping,
            )
            .await?;
            let expected = expected.output(&float_graph);
            if block.end == graph.decoder_start() {
                found = Frame::before(graph, block.end, 0, backend.copy(expected.view()));
            } else {
                diagnostics.layer_errors.push(
                    backend
                        .pooled_error(found.output(graph), expected)
                        .await?
                        .sqrt()
                        .min(f32::MAX),
                );
            }
        }
        Ok(diagnostics)
    }
}
