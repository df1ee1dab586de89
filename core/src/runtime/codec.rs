//! Streams of audio into codes and back, in pieces of any length.

use async_trait::async_trait;

use crate::Result;
use crate::audio::{Codes, Resampler, check_samples};
use crate::models::Mimi;

/// A codec with its streaming state, on whatever device. Positions count frames, and zero starts a new stream.
#[async_trait(?Send)]
pub trait CodecStep {
    fn config(&self) -> &Mimi;
    fn codebooks(&self) -> usize;
    /// Says that no frame will follow soon, so that the device may slow down and stay cool.
    fn rest(&mut self) {}
    /// Returns the codes, frame by frame. Only a stream's last frame may be short.
    async fn encode(&mut self, position: usize, samples: &[f32]) -> Result<Vec<u16>>;
    /// The codes are whole frames, and within their codebooks.
    async fn decode(&mut self, position: usize, codes: &[u16]) -> Result<Vec<f32>>;
}

pub struct Encoder {
    resampler: Resampler,
    /// These samples do not fill a frame yet.
    pending: Vec<f32>,
    position: usize,
}

#[derive(Default)]
pub struct Decoder {
    position: usize,
}

impl Encoder {
    /// Starts a stream of mono samples at `rate`, which it resamples to the codec's own.
    pub fn new(config: &Mimi, rate: usize) -> Result<Self> {
        Ok(Self {
            resampler: Resampler::new(rate, config.sampling_rate)?,
            pending: Vec::new(),
            position: 0,
        })
    }

    /// The codes of every frame that these samples complete.
    pub async fn push(&mut self, model: &mut dyn CodecStep, samples: &[f32]) -> Result<Vec<u16>> {
        check_samples(samples)?;
        self.pending.extend(self.resampler.push(samples));
        let frame_len = model.config().frame_len();
        let frames = self.pending.len() / frame_len;
        let whole_frames: Vec<f32> = self.pending.drain(..frames * frame_len).collect();
        let start = self.position;
        self.position += frames;
        model.encode(start, &whole_frames).await
    }

    /// Ends the stream, and returns the codes of the samples that were still pending.
    pub async fn finish(mut self, model: &mut dyn CodecStep) -> Result<Vec<u16>> {
        self.pending.extend(self.resampler.finish());
        model.encode(self.position, &self.pending).await
    }
}

impl Decoder {
    /// The samples of these codes, which must be whole frames.
    pub async fn push(
        &mut self,
        model: &mut dyn CodecStep,
        codes: impl ExactSizeIterator<Item = i64>,
    ) -> Result<Vec<f32>> {
        let codes = Codes::new(model.config(), model.codebooks(), codes)?;
        let start = self.position;
        self.position += codes.frames();
        model.decode(start, &codes.values).await
    }
}
