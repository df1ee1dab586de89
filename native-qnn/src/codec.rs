//! A codec on the HTP: an encoder and a decoder that take one frame a step.

use async_trait::async_trait;
use hexquant_core::Result;
use hexquant_core::artifact::Artifact;
use hexquant_core::models::Mimi;
use hexquant_core::runtime::CodecStep;

use crate::shard::Shard;
use crate::{Compiled, Runtime};

/// The places of the two halves among a compiled codec's shards.
const ENCODER_SHARD: usize = 0;
const DECODER_SHARD: usize = 1;

pub struct HtpCodec {
    config: Mimi,
    codebooks: usize,
    /// The decoder is loaded second, and so must be dropped first. Fields are dropped in this order.
    decoder: Shard,
    encoder: Shard,
}

impl HtpCodec {
    pub fn load(
        runtime: &'static Runtime,
        artifact: &Artifact,
        compiled: &Compiled,
    ) -> Result<Self> {
        Ok(Self {
            config: artifact.codec()?.clone(),
            codebooks: compiled.shape().codebooks,
            encoder: compiled.load(runtime, artifact, ENCODER_SHARD)?,
            decoder: compiled.load(runtime, artifact, DECODER_SHARD)?,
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
        let frame_len = self.config.frame_len();
        let mut codes = Vec::new();
        for (position, samples) in (position..).zip(samples.chunks(frame_len)) {
            // The graph's shape is fixed, so a short last frame is filled with silence.
            let mut frame = samples.to_vec();
            frame.resize(frame_len, 0.0);
            let frame_codes = self.encoder.run(position, 1, &frame)?;
            codes.extend(frame_codes.into_iter().map(|code| code as u16));
        }
        Ok(codes)
    }

    async fn decode(&mut self, position: usize, codes: &[u16]) -> Result<Vec<f32>> {
        let mut samples = Vec::new();
        for (position, frame) in (position..).zip(codes.chunks(self.codebooks)) {
            let frame: Vec<f32> = frame.iter().map(|&code| f32::from(code)).collect();
            samples.extend(self.decoder.run(position, 1, &frame)?);
        }
        Ok(samples)
    }
}
