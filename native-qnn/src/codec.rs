//! A codec on the HTP: an encoder and a decoder that take one frame a step.

use async_trait::async_trait;
use hexquant_core::Result;
use hexquant_core::artifact::Artifact;
use hexquant_core::models::Mimi;
use hexquant_core::runtime::CodecStep;

use crate::shard::Shard;
use crate::{Compiled, Runtime};

pub struct HtpCodec {
    config: Mimi,
    codebooks: usize,
    /// It is loaded second, and so must be dropped first.
    decoder: Shard,
    encoder: Shard,
}

impl HtpCodec {
    pub fn load(
        runtime: &'static Runtime,
        artifact: &Artifact,
        compiled: &Compiled,
    ) -> Result<Self> {
        let (config, codebooks) = (artifact.codec()?.clone(), compiled.shape().codebooks);
        Ok(Self {
            config,
            codebooks,
            encoder: compiled.load(runtime, artifact, 0)?,
            decoder: compiled.load(runtime, artifact, 1)?,
        })
    }
}

#[async_trait(?Send)]
impl CodecStep for HtpCodec {
    fn config(&self) -> &Mimi {
        &self.config
    }

    fn codebooks(&self) -> usize {
        self.codebooks
    }

    fn rest(&mut self) {
        self.encoder.rest();
        self.decoder.rest();
    }

    async fn encode(&mut self, position: usize, samples: &[f32]) -> Result<Vec<u16>> {
        let (len, mut codes) = (self.config.frame_len(), Vec::new());
        for (position, samples) in (position..).zip(samples.chunks(len)) {
            // The graph's shape is fixed, so a short last frame is filled with silence.
            let mut frame = samples.to_vec();
            frame.resize(len, 0.0);
            codes.extend(
                self.encoder
                    .run(position, 1, &frame, 0..1)?
                    .into_iter()
                    .map(|code| code as u16),
            );
        }
        Ok(codes)
    }

    async fn decode(&mut self, position: usize, codes: &[u16]) -> Result<Vec<f32>> {
        let mut samples = Vec::new();
        for (position, frame) in (position..).zip(codes.chunks(self.codebooks)) {
            samples.extend(self.decoder.run(
                position,
                1,
                &Vec::from_iter(frame.iter().map(|&code| f32::from(code))),
                0..1,
            )?);
        }
        Ok(samples)
    }
}
