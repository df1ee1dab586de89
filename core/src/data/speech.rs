//! Turns recordings into calibration windows of varied level, noise and pitch.

use std::f32::consts::TAU;
use std::ops::Range;
use std::rc::Rc;

use rand::rngs::ChaCha8Rng;
use rand::{RngExt, SeedableRng};

use super::Emphasis;
use crate::audio::{AudioReader, Resampler};
use crate::io::Source;
use crate::models::Mimi;
use crate::simd::dot;
use crate::text::Windows;
use crate::{Result, ensure};

/// A window has this many frames by default, which is more than the 125 that the transformers attend to.
pub const DEFAULT_WINDOW_LEN: usize = 160;
const MAX_WINDOW_LEN: usize = 1024;
const MAX_SAMPLES: usize = 1 << 27;
const MIN_SECONDS: usize = 3;
/// A peak below this is no sound.
const SILENCE: f32 = 1e-4;
/// The windows take these peaks in turn. Static ranges must hold at full scale, and weights must suit a quiet voice too.
const PEAKS: [f32; 8] = [0.5, 1.0, 0.05, 0.005, 0.35, 0.12, 0.25, 0.015];
/// Of each eight windows, one is recorded far too loud, and one by a microphone that adds a constant.
const OVERDRIVEN: usize = 1;
const OFFSET: usize = 4;
const MAX_OVERDRIVE: f32 = 30.0;
const MAX_OFFSET: f32 = 0.5;
/// The windows' noise lies this many decibels below the speech, in turn.
const NOISE: [f32; 5] = [80.0, 35.0, 50.0, 18.0, 60.0];
/// Where there is too little speech, it is used again at these speeds, which makes other voices of it.
const SPEEDS: [f32; 7] = [1.0, 0.88, 1.12, 0.94, 1.06, 0.8, 1.2];
/// A recording that is too short for all that is asked of it still has one part in this many held out.
const HELD_OUT_SHARE: usize = 5;

/// A microphone adds this multiple of the bass, which is what lies below a cutoff in hertz.
const BASS_GAIN: Range<f32> = -0.7..2.5;
const BASS_CUTOFF: Range<f32> = 80.0..900.0;
/// A room adds this many echoes, each with a delay in seconds and a gain.
const ECHOES: usize = 24;
const ECHO_DELAY: Range<f32> = 0.002..0.12;
const ECHO_GAIN: Range<f32> = -0.4..0.4;
/// An echo's gain falls exponentially with its delay, at this rate for each second.
const ECHO_DECAY: f32 = 25.0;

/// The faults of a recording: a gain that may clip it, and a constant that is added to it.
#[derive(Clone, Copy)]
struct Fault {
    overdrive: f32,
    offset: f32,
}

impl Fault {
    const NONE: Self = Self {
        overdrive: 1.0,
        offset: 0.0,
    };

    fn overdriven(overdrive: f32) -> Self {
        Self {
            overdrive,
            ..Self::NONE
        }
    }

    fn offset(offset: f32) -> Self {
        Self {
            offset,
            ..Self::NONE
        }
    }

    fn apply(self, sample: f32) -> f32 {
        (sample * self.overdrive + self.offset).clamp(-1.0, 1.0)
    }
}

/// The windows to make.
#[derive(Clone, Copy)]
pub struct Shape {
    count: usize,
    /// The length of a window, in samples.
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

/// Returns the speech to calibrate on, and up to `held_out` windows of what follows it, in whole frames.
pub async fn read(
    sources: &[Rc<dyn Source>],
    shape: Shape,
    held_out: usize,
) -> Result<(Vec<f32>, Vec<f32>)> {
    let least = MIN_SECONDS * shape.rate;
    let for_calibration = (shape.count * shape.len).max(least);
    let for_scoring = held_out * shape.len;
    let mut speech = read_samples(sources, shape.rate, for_calibration + for_scoring).await?;
    let name = sources[0].name();
    ensure!(
        speech.len() >= least,
        Input,
        "{name}: calibration needs at least {MIN_SECONDS} seconds of audio. Bring minutes of speech."
    );

    let surplus = speech.len().saturating_sub(for_calibration);
    let spare = surplus.max(speech.len() / HELD_OUT_SHARE);
    let kept_back = spare.min(for_scoring).min(speech.len() - least);
    let frames_kept_back = kept_back / shape.frame_len;
    let mut rest = speech.split_off(speech.len() - frames_kept_back * shape.frame_len);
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

/// Reads the recordings one after another, until there are `needed` samples or no more recordings.
async fn read_samples(sources: &[Rc<dyn Source>], rate: usize, needed: usize) -> Result<Vec<f32>> {
    let mut speech = Vec::new();
    for source in sources {
        if speech.len() >= needed {
            break;
        }
        let mut reader = AudioReader::from_source(&**source, rate).await?;
        speech.extend(reader.read(needed - speech.len())?);
    }
    Ok(speech)
}

/// Cuts the speech into windows, each of which sounds as though it was recorded in another way.
pub fn windows(speech: &[f32], shape: Shape, seed: u64) -> Result<Vec<Vec<f32>>> {
    let samples = repeated(speech, shape.count * shape.len, shape.rate)?;
    let mut random = ChaCha8Rng::seed_from_u64(seed);
    let mut windows = Vec::with_capacity(shape.count);
    for (index, clean) in samples.chunks(shape.len).take(shape.count).enumerate() {
        let mut window = coloured(clean, shape.rate, &mut random);
        add_noise(&mut window, NOISE[index % NOISE.len()], &mut random);
        set_level(&mut window, index, &mut random);
        windows.push(window);
    }
    Ok(windows)
}

/// Plays the speech at each of [`SPEEDS`] in turn, until there are at least `needed` samples.
fn repeated(speech: &[f32], needed: usize, rate: usize) -> Result<Vec<f32>> {
    let mut samples = Vec::new();
    for speed in SPEEDS.iter().cycle() {
        if samples.len() >= needed {
            break;
        }
        // Twice what is missing is enough at any speed, and a second more covers what the resampler holds back.
        let enough = 2 * (needed - samples.len()) + rate;
        let mut resampler = Resampler::new((rate as f32 * speed) as usize, rate)?;
        samples.extend(resampler.push(&speech[..speech.len().min(enough)]));
    }
    Ok(samples)
}

/// Returns the speech as another microphone in another room would have it.
fn coloured(speech: &[f32], rate: usize, random: &mut ChaCha8Rng) -> Vec<f32> {
    let dry = tilted(speech, rate, random);
    with_echoes(&dry, rate, random)
}

/// Tilts the spectrum, by adding a multiple of what a low-pass filter lets through.
fn tilted(speech: &[f32], rate: usize, random: &mut ChaCha8Rng) -> Vec<f32> {
    let bass_gain = random.random_range(BASS_GAIN);
    let cutoff = random.random_range(BASS_CUTOFF);
    let memory = 1.0 - TAU * cutoff / rate as f32;
    let mut bass = 0.0;
    let mut tilted = Vec::with_capacity(speech.len());
    for &sample in speech {
        bass = memory * bass + (1.0 - memory) * sample;
        tilted.push(sample + bass_gain * bass);
    }
    tilted
}

fn with_echoes(dry: &[f32], rate: usize, random: &mut ChaCha8Rng) -> Vec<f32> {
    // Squaring makes most rooms quiet ones.
    let liveness = random.random::<f32>().powi(2);
    let mut wet = dry.to_vec();
    for _ in 0..ECHOES {
        let delay = random.random_range(ECHO_DELAY);
        let fading = (-ECHO_DECAY * delay).exp();
        let gain = liveness * random.random_range(ECHO_GAIN) * fading;
        let delay_samples = (delay * rate as f32) as usize;
        for (wet, dry) in wet.iter_mut().skip(delay_samples).zip(dry) {
            *wet += gain * dry;
        }
    }
    wet
}

/// Adds noise, anything from a hiss to a rumble, at `decibels` below the speech.
fn add_noise(window: &mut [f32], decibels: f32, random: &mut ChaCha8Rng) {
    /// Each sample of noise forgets at least this share of the one before.
    const MIN_FORGETTING: f32 = 0.01;

    let speech_level = (dot(window, window) / window.len() as f32).sqrt();
    let level = speech_level * 10.0_f32.powf(-decibels / 20.0);
    let memory = 1.0 - random.random::<f32>().powi(3).max(MIN_FORGETTING);
    // A draw from -1 to 1 has a variance of a third, so this gain gives the noise a variance of one.
    let draw_gain = (3.0 * (1.0 - memory * memory)).sqrt();
    let mut noise = 0.0;
    for sample in window {
        noise = memory * noise + draw_gain * random.random_range(-1.0..1.0);
        *sample += level * noise;
    }
}

/// Gives the window the peak, and the fault if any, whose turn it is.
fn set_level(window: &mut [f32], index: usize, random: &mut ChaCha8Rng) {
    let turn = index % PEAKS.len();
    let gain = PEAKS[turn] / peak(window).max(SILENCE);
    let fault = match turn {
        OVERDRIVEN => Fault::overdriven(MAX_OVERDRIVE.powf(random.random())),
        OFFSET => Fault::offset(random.random_range(-MAX_OFFSET..MAX_OFFSET)),
        _ => Fault::NONE,
    };
    for sample in window {
        *sample = fault.apply(*sample * gain);
    }
}

/// Returns what a window counts for, so that loud ones don't decide every weight. A transformer's inputs are normalised,
/// and follow the level less than a convolution's.
pub fn emphasis(window: usize) -> Emphasis {
    const MATRIX_POWER: f32 = -0.5;
    const CONVOLUTION_POWER: f32 = -0.75;
    let peak = PEAKS[window % PEAKS.len()];
    Emphasis {
        matrices: peak.powf(MATRIX_POWER),
        convolutions: peak.powf(CONVOLUTION_POWER),
    }
}

fn peak(samples: &[f32]) -> f32 {
    samples
        .iter()
        .fold(0.0, |peak, sample| sample.abs().max(peak))
}

/// Returns the gain that brings the peak to one.
fn full_scale_gain(samples: &[f32]) -> f32 {
    peak(samples).max(SILENCE).recip()
}

/// Adds what speech lacks and ranges must hold all the same: silence, full-scale noise, and a rumble, which reaches
/// channels of the decoder that clean speech never does.
pub fn extremes(speech: &[f32]) -> Vec<f32> {
    /// Of this many parts, one is silence, one is noise, two are speech over a rumble, and the rest are speech alone.
    const PARTS: usize = 8;
    /// The rumble is a tone whose pitch rises through a part, in which it averages this many cycles for each sample.
    const RUMBLE_PITCH: f32 = 0.003;
    const RUMBLE_PEAK: f32 = 0.15;
    const SPEECH_PEAK_OVER_RUMBLE: f32 = 0.6;

    let part_len = speech.len() / PARTS;
    let gain = full_scale_gain(speech);
    let mut random = ChaCha8Rng::seed_from_u64(0);
    let mut samples = Vec::with_capacity(speech.len());
    for (index, &spoken) in speech.iter().enumerate() {
        let sample = match index / part_len {
            0 => 0.0,
            1 => random.random_range(-1.0..1.0),
            2 | 3 => {
                let time = (index % part_len) as f32;
                let phase = TAU * RUMBLE_PITCH * time * time / part_len as f32;
                RUMBLE_PEAK * phase.sin() + SPEECH_PEAK_OVER_RUMBLE * gain * spoken
            }
            _ => gain * spoken,
        };
        samples.push(sample);
    }
    samples
}

/// Returns the same speech with the worst faults of a recording: clipped a little and a lot, and offset each way.
pub fn faults(speech: &[f32]) -> Vec<f32> {
    let faults = [
        Fault::overdriven(MAX_OVERDRIVE.sqrt()),
        Fault::overdriven(MAX_OVERDRIVE),
        Fault::offset(MAX_OFFSET),
        Fault::offset(-MAX_OFFSET),
    ];
    let gain = full_scale_gain(speech);
    let part_len = speech.len().div_ceil(faults.len());
    let mut spoilt = Vec::with_capacity(speech.len());
    for (part, fault) in speech.chunks(part_len).zip(faults) {
        spoilt.extend(part.iter().map(|sample| fault.apply(sample * gain)));
    }
    spoilt
}
