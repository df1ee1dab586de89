//! Changes a mono stream's rate as it arrives, with no shift in time.

use rubato::audioadapter_buffers::direct::InterleavedSlice;
use rubato::{
    Async, FixedAsync, Resampler as _, SincInterpolationParameters, SincInterpolationType,
    WindowFunction,
};

use crate::{Result, ensure};

const CHUNK: usize = 256;
const RATES: std::ops::RangeInclusive<usize> = 1000..=768_000;

pub struct Resampler {
    /// `None` if the rates are equal.
    filter: Option<Async<f32>>,
    rates: (u64, u64),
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
        // The filter is as sharp at the lower rate whichever that is.
        let taps =
            SincInterpolationParameters::new(128 * from.div_ceil(to), WindowFunction::Blackman2);
        let taps = taps
            .interpolation(SincInterpolationType::Linear)
            .oversampling_factor(256);
        let filter = (from != to).then(|| {
            Async::new_sinc(
                to as f64 / from as f64,
                1.0,
                &taps,
                CHUNK,
                1,
                FixedAsync::Input,
            )
            .expect("rates are positive")
        });
        let skip = filter.as_ref().map_or(0, |filter| filter.output_delay());
        Ok(Self {
            filter,
            rates: (from as u64, to as u64),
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
        let (mut output, (chunks, rest)) = (Vec::new(), self.pending.as_chunks::<CHUNK>());
        for chunk in chunks {
            let input = InterleavedSlice::new(chunk, 1, CHUNK).expect("it is one chunk");
            output.extend(
                filter
                    .process(&input, None)
                    .expect("it is one chunk")
                    .take_data(),
            );
        }
        self.pending = rest.to_vec();
        self.skip -= output.drain(..self.skip.min(output.len())).len();
        self.written += output.len() as u64;
        output
    }

    /// What the filter still holds.
    pub fn finish(&mut self) -> Vec<f32> {
        let owed = ((self.read * self.rates.1)
            .div_ceil(self.rates.0)
            .saturating_sub(self.written)) as usize;
        let mut output = Vec::new();
        while output.len() < owed {
            output.extend(self.push(&[0.0; CHUNK]));
        }
        output.truncate(owed);
        (self.read, self.written) = (0, 0);
        output
    }
}
