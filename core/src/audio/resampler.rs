//! Changes a mono stream's rate as it arrives, with no shift in time.

use rubato::audioadapter_buffers::direct::InterleavedSlice;
use rubato::{
    Async, FixedAsync, Resampler as _, SincInterpolationParameters, SincInterpolationType,
    WindowFunction,
};

use crate::{Result, ensure};

/// The filter takes this many samples at a time.
const CHUNK: usize = 256;
const CHANNELS: usize = 1;
/// The filter spans this many samples of the lower of the two rates, so that it is as sharp whichever that is.
const TAPS: usize = 128;
/// The filter is tabulated at this many places between two samples.
const OVERSAMPLING: usize = 256;
const RATES: std::ops::RangeInclusive<usize> = 1000..=768_000;

pub struct Resampler {
    /// Equal rates need no filter.
    filter: Option<Async<f32>>,
    from_rate: u64,
    to_rate: u64,
    /// The samples that do not yet fill a chunk.
    pending: Vec<f32>,
    /// The filter's delay, as far as it has yet to be dropped.
    skip: usize,
    read: u64,
    written: u64,
}

impl Resampler {
    pub fn new(from: usize, to: usize) -> Result<Self> {
        ensure!(
            RATES.contains(&from),
            Input,
            "a sample rate of {from} Hz is not within {RATES:?}"
        );
        let filter = (from != to).then(|| sinc_filter(from, to));
        let skip = filter.as_ref().map_or(0, |filter| filter.output_delay());
        Ok(Self {
            filter,
            from_rate: from as u64,
            to_rate: to as u64,
            pending: Vec::new(),
            skip,
            read: 0,
            written: 0,
        })
    }

    pub fn push(&mut self, samples: &[f32]) -> Vec<f32> {
        let Some(filter) = &mut self.filter else {
            return samples.to_vec();
        };
        self.read += samples.len() as u64;
        self.pending.extend(samples);
        let mut output = Vec::new();
        let (chunks, rest) = self.pending.as_chunks::<CHUNK>();
        for chunk in chunks {
            let input = InterleavedSlice::new(chunk, CHANNELS, CHUNK).expect("it is one chunk");
            let resampled = filter.process(&input, None).expect("it is one chunk");
            output.extend(resampled.take_data());
        }
        self.pending = rest.to_vec();
        let skipped = self.skip.min(output.len());
        output.drain(..skipped);
        self.skip -= skipped;
        self.written += output.len() as u64;
        output
    }

    /// Returns what the filter still holds, by pushing silence through it.
    pub fn finish(&mut self) -> Vec<f32> {
        let total = (self.read * self.to_rate).div_ceil(self.from_rate);
        let owed = total.saturating_sub(self.written) as usize;
        let mut output = Vec::new();
        while output.len() < owed {
            output.extend(self.push(&[0.0; CHUNK]));
        }
        output.truncate(owed);
        self.read = 0;
        self.written = 0;
        output
    }
}

fn sinc_filter(from: usize, to: usize) -> Async<f32> {
    /// The ratio of the rates never changes, so it may vary by a factor of one.
    const MAX_RATIO_CHANGE: f64 = 1.0;

    let taps = TAPS * from.div_ceil(to);
    let shape = SincInterpolationParameters::new(taps, WindowFunction::Blackman2)
        .interpolation(SincInterpolationType::Linear)
        .oversampling_factor(OVERSAMPLING);
    let ratio = to as f64 / from as f64;
    Async::new_sinc(
        ratio,
        MAX_RATIO_CHANGE,
        &shape,
        CHUNK,
        CHANNELS,
        FixedAsync::Input,
    )
    .expect("rates are positive")
}
