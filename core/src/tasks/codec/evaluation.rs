//! Scores a quantized codec against the original. Both encode the same audio, and both decode the original's codes.

use std::sync::Arc;

use crate::Result;
use crate::artifact::Artifact;
use crate::audio::AudioReader;
use crate::backend::Backend;
use crate::checkpoint::Checkpoint;
use crate::graph::Signal;
use crate::interpreter::Stream;
use crate::report::{AudioQuality, Diagnostics, Energies};
use crate::runtime::{CodecSimulator, CodecStep};
use crate::tasks::clipping;

pub struct CodecEvaluation {
    original: CodecSimulator,
    waveform: Energies,
    /// For each codebook, the frames on which the two encoders agree.
    agreements: Vec<usize>,
    frames: usize,
}

impl CodecEvaluation {
    /// `reference` is as [`crate::tasks::confirm_reference`] gives it.
    pub async fn new(
        backend: Arc<dyn Backend>,
        reference: &Checkpoint,
        codebooks: Option<usize>,
    ) -> Result<Self> {
        let original = CodecSimulator::original(backend, reference, codebooks).await?;
        Ok(Self {
            agreements: vec![0; original.codebooks()],
            original,
            waveform: Energies::default(),
            frames: 0,
        })
    }

    /// Scores a clip as one stream, which silence fills to a whole frame.
    pub async fn add(
        &mut self,
        model: &mut dyn CodecStep,
        mut clip: AudioReader,
        on_progress: &dyn Fn(f32),
    ) -> Result<()> {
        let frame_len = model.config().frame_len();
        let step_len = CodecSimulator::FRAMES_AT_ONCE * frame_len;
        let mut pending = Vec::new();
        for position in (0..).step_by(CodecSimulator::FRAMES_AT_ONCE) {
            pending.extend(clip.read(step_len.saturating_sub(pending.len()))?);
            if pending.is_empty() {
                break;
            }
            let mut samples: Vec<f32> = pending.drain(..pending.len().min(step_len)).collect();
            samples.resize(samples.len().next_multiple_of(frame_len), 0.0);
            self.add_frames(model, position, &samples).await?;
            on_progress(clip.fraction());
        }
        Ok(())
    }

    pub async fn add_frames(
        &mut self,
        model: &mut dyn CodecStep,
        position: usize,
        samples: &[f32],
    ) -> Result<()> {
        let codebooks = model.codebooks();
        let codes = self.original.encode(position, samples).await?;
        let found_codes = model.encode(position, samples).await?;
        for (index, (code, found)) in codes.iter().zip(&found_codes).enumerate() {
            self.agreements[index % codebooks] += usize::from(code == found);
        }
        self.frames += codes.len() / codebooks;
        let audio = self.original.decode(position, &codes).await?;
        let found_audio = model.decode(position, &codes).await?;
        self.waveform.add(&audio, &found_audio);
        Ok(())
    }

    pub fn quality(&self) -> AudioQuality {
        let config = self.original.config();
        let codebooks = self.agreements.len();
        let frames = self.frames as f64;
        let all_agreements: usize = self.agreements.iter().sum();
        AudioQuality {
            sqnr_db: self.waveform.decibels(),
            first_code_agreement: self.agreements[0] as f64 / frames,
            code_agreement: all_agreements as f64 / frames / codebooks as f64,
            codebooks,
            seconds: frames * config.frame_len() as f64 / config.sampling_rate as f64,
        }
    }

    /// Finds where the error arises, on whole frames of audio. A block's error is a share of its output's size.
    pub async fn diagnose(
        &mut self,
        model: &mut CodecSimulator,
        artifact: &Artifact,
        samples: &[f32],
    ) -> Result<Diagnostics> {
        let original = self.original.whole_program().await?;
        let simulated = model.whole_program().await?;
        let backend = simulated.backend();
        let network = simulated.network();
        let mut expected = original.start(
            original.network().first_graph(),
            0,
            vec![backend.upload(samples.into(), 1)],
        );
        let mut found = simulated.start(
            network.first_graph(),
            0,
            vec![backend.upload(samples.into(), 1)],
        );

        let mut diagnostics = Diagnostics::default();
        for (float_block, block) in original.network().blocks().iter().zip(network.blocks()) {
            original.run_block(&mut Stream::default(), &mut expected, float_block, None);
            clipping::run_and_note(
                artifact,
                simulated,
                block,
                std::slice::from_mut(&mut found),
                &mut diagnostics.clipping,
            )
            .await?;
            if network.output_of(block.nodes) == Some(Signal::Codes) {
                found = found.with_output(expected.output().clone());
            } else {
                let squared = backend
                    .pooled_error(found.output(), expected.output())
                    .await?;
                // JSON can hold only a finite number.
                diagnostics.layer_errors.push(squared.sqrt().min(f32::MAX));
            }
        }
        Ok(diagnostics)
    }
}
