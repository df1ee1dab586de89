//! Turns recordings into calibration windows of varied level, noise and pitch.

use std::f32::consts::TAU;
use std::rc::Rc;

use rand::rngs::ChaCha8Rng;
use rand::{RngExt, SeedableRng};

use crate::audio::{AudioReader, Resampler};
use crate::graph::Form;
use crate::io::Source;
use crate::models::Mimi;
use crate::simd::dot;
use crate::text::Windows;
use crate::{Result, ensure};

/// In frames. It passes the transformers' window of 125.
pub const DEFAULT_WINDOW_LEN: usize = 160;
const MAX_WINDOW_LEN: usize = 1024;
const MAX_SAMPLES: usize = 1 << 27;
const MIN_SECONDS: usize = 3;
/// A peak below this is no sound.
const SILENCE: f32 = 1e-4;
/// Each window's peak, in turn. Static ranges must hold at full scale, and weights must suit a quiet voice too.
const PEAKS: [f32; 8] = [0.5, 1.0, 0.05, 0.005, 0.35, 0.12, 0.25, 0.015];
/// Of each eight windows, one is recorded far too loud, and one by a microphone that adds a constant.
const OVERDRIVEN: usize = 1;
const OFFSET: usize = 4;
const MAX_OVERDRIVE: f32 = 30.0;
const MAX_OFFSET: f32 = 0.5;
/// How far below the speech each window's noise lies, in decibels.
const NOISE: [f32; 5] = [80.0, 35.0, 50.0, 18.0, 60.0];
/// Where there is too little speech, it is used again at these speeds, which makes other voices of it.
const SPEEDS: [f32; 7] = [1.0, 0.88, 1.12, 0.94, 1.06, 0.8, 1.2];
/// A recording that is too short for all that is asked of it still has one part in this many held out.
const HELD_OUT_SHARE: usize = 5;

/// The windows to make.
#[derive(Clone, Copy)]
pub struct Shape {
    count: usize,
    /// In samples.
    len: usize,
    frame_len: usize,
    rate: usize,
}

impl Shape {
    pub fn new(config: &Mimi, wanted: Windows, default_count: usize) -> Result<Self> {
        let count = wanted.count.unwrap_or(default_count);
        let frames = wanted.len.unwrap_or(DEFAULT_WINDOW_LEN);
        ensure!(
            (2..=MAX_WINDOW_LEN).contains(&frames),
            Input,
            "a window must be from 2 to {MAX_WINDOW_LEN} frames long, not {frames}"
        );
        let len = frames * config.frame_len();
        let most = MAX_SAMPLES / len;
        ensure!(
            (1..=most).contains(&count),
            Input,
            "there must be from 1 to {most} windows of {frames} frames, not {count}"
        );
        Ok(Self {
            count,
            len,
            frame_len: config.frame_len(),
            rate: config.sampling_rate,
        })
    }
}

/// The speech to calibrate on, and up to `held_out` windows of what follows it, in whole frames.
pub async fn read(
    sources: &[Rc<dyn Source>],
    shape: Shape,
    held_out: usize,
) -> Result<(Vec<f32>, Vec<f32>)> {
    let least = MIN_SECONDS * shape.rate;
    let for_calibration = (shape.count * shape.len).max(least);
    let needed = for_calibration + held_out * shape.len;
    let mut speech = Vec::new();
    for source in sources {
        if speech.len() < needed {
            speech.extend(
                AudioReader::from_source(&**source, shape.rate)
                    .await?
                    .read(needed - speech.len())?,
            );
        }
    }
    let name = sources[0].name();
    ensure!(
        speech.len() >= least,
        Input,
        "{name}: calibration needs at least {MIN_SECONDS} seconds of audio. Bring minutes of speech."
    );
    let spare = speech
        .len()
        .saturating_sub(for_calibration)
        .max(speech.len() / HELD_OUT_SHARE);
    let kept_back = spare.min(held_out * shape.len).min(speech.len() - least);
    let mut rest = speech.split_off(speech.len() - kept_back / shape.frame_len * shape.frame_len);
    ensure!(
        peak(&speech) > SILENCE,
        Input,
        "{name}: the audio is silent. Bring speech."
    );
    if peak(&rest) <= SILENCE {
        rest.clear();
    }
    Ok((speech, rest))
}

pub fn windows(speech: &[f32], shape: Shape, seed: u64) -> Result<Vec<Vec<f32>>> {
    let Shape {
        count, len, rate, ..
    } = shape;
    let (mut all, mut random) = (Vec::new(), ChaCha8Rng::seed_from_u64(seed));
    for speed in SPEEDS.iter().cycle() {
        if all.len() >= count * len {
            break;
        }
        let mut resampler = Resampler::new((rate as f32 * speed) as usize, rate)?;
        all.extend(
            resampler.push(&speech[..speech.len().min(2 * (count * len - all.len()) + rate)]),
        );
    }
    let vary = |(index, window): (usize, &[f32])| {
        let window = &coloured(window, rate, &mut random)[..];
        let level = (dot(window, window) / len as f32).sqrt()
            * 10.0_f32.powf(-NOISE[index % NOISE.len()] / 20.0);
        let mut window: Vec<f32> = window
            .iter()
            .zip(noise(&mut random))
            .map(|(speech, noise)| speech + level * noise)
            .collect();
        let gain = PEAKS[index % PEAKS.len()] / peak(&window).max(SILENCE);
        let (overdrive, offset) = match index % PEAKS.len() {
            OVERDRIVEN => (MAX_OVERDRIVE.powf(random.random()), 0.0),
            OFFSET => (1.0, random.random_range(-MAX_OFFSET..MAX_OFFSET)),
            _ => (1.0, 0.0),
        };
        window
            .iter_mut()
            .for_each(|sample| *sample = (*sample * gain * overdrive + offset).clamp(-1.0, 1.0));
        window
    };
    Ok(all.chunks(len).take(count).enumerate().map(vary).collect())
}

/// As another microphone in another room would have it: a tilt of the spectrum, and a few echoes.
fn coloured(speech: &[f32], rate: usize, random: &mut ChaCha8Rng) -> Vec<f32> {
    let (bass, mut low): (f32, _) = (random.random_range(-0.7..2.5), 0.0);
    let memory = 1.0 - TAU * random.random_range(80.0..900.0) / rate as f32;
    let tilt = |&sample: &f32| {
        low = memory * low + (1.0 - memory) * sample;
        sample + bass * low
    };
    let dry: Vec<f32> = speech.iter().map(tilt).collect();
    let (mut wet, liveness) = (dry.clone(), random.random::<f32>().powi(2));
    for _ in 0..24 {
        let delay: f32 = random.random_range(0.002..0.12);
        let gain = liveness * random.random_range(-0.4..0.4) * (-25.0 * delay).exp();
        wet.iter_mut()
            .skip((delay * rate as f32) as usize)
            .zip(&dry)
            .for_each(|(wet, dry)| *wet += gain * dry);
    }
    wet
}

/// What a window counts for, so that loud ones don't decide every weight. A transformer's inputs are normalised, and
/// follow the level less than a convolution's.
pub fn weight(window: usize, form: &Form) -> f32 {
    PEAKS[window % PEAKS.len()].powf(if *form == Form::Matrix { -0.5 } else { -0.75 })
}

fn peak(samples: &[f32]) -> f32 {
    samples
        .iter()
        .fold(0.0, |peak, sample| sample.abs().max(peak))
}

/// Of unit variance, and anything from a hiss to a rumble.
fn noise(random: &mut ChaCha8Rng) -> impl Iterator<Item = f32> {
    let (memory, mut last): (f32, _) = (1.0 - random.random::<f32>().powi(3).max(0.01), 0.0);
    std::iter::repeat_with(move || {
        last =
            memory * last + (3.0 * (1.0 - memory * memory)).sqrt() * random.random_range(-1.0..1.0);
        last
    })
}

/// What speech lacks and ranges must hold all the same: silence, full-scale noise, and a rumble, which reaches
/// channels of the decoder that clean speech never does.
pub fn extremes(speech: &[f32]) -> Vec<f32> {
    let (part, mut random, gain) = (
        speech.len() / 8,
        ChaCha8Rng::seed_from_u64(0),
        peak(speech).max(SILENCE).recip(),
    );
    let sample = |index: usize| match (index / part, (index % part) as f32) {
        (0, _) => 0.0,
        (1, _) => random.random_range(-1.0..1.0),
        (2 | 3, time) => {
            0.15 * (TAU * 0.003 * time * time / part as f32).sin() + 0.6 * gain * speech[index]
        }
        _ => gain * speech[index],
    };
    (0..speech.len()).map(sample).collect()
}

/// The same speech with the worst faults of a recording: clipped a little and a lot, and offset each way.
pub fn faults(speech: &[f32]) -> Vec<f32> {
    let settings = [
        (MAX_OVERDRIVE.sqrt(), 0.0),
        (MAX_OVERDRIVE, 0.0),
        (1.0, MAX_OFFSET),
        (1.0, -MAX_OFFSET),
    ];
    let gain = peak(speech).max(SILENCE).recip();
    let parts = speech
        .chunks(speech.len().div_ceil(settings.len()))
        .zip(settings);
    let spoilt = parts.flat_map(|(part, (overdrive, offset))| {
        part.iter()
            .map(move |sample| sample * gain * overdrive + offset)
    });
    spoilt.map(|sample| sample.clamp(-1.0, 1.0)).collect()
}
