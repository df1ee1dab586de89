//! The quality of real models once they are quantized, at settings that are quick to run.
//!
//! Each recorded figure is what the CPU backend scores. If a change improves one, record the new figure.

use hexquant_core::calibrate::{Effort, Method};
use hexquant_core::job::Options;

use crate::mimi::audio_quality;
use crate::support::*;

/// An error may grow to this many times its recorded size. Another seed moves it by about 4%.
const TOLERANCE: f64 = 1.15;

#[track_caller]
fn assert_holds(name: &str, error: f64, recorded: f64) {
    let figures = format!("{name} is {error:.5}, and was recorded as {recorded:.5}");
    println!("{figures}");
    assert!(error < TOLERANCE * recorded, "{figures}");
}

#[test]
fn smollm2_keeps_its_kl() {
    const RECORDED_KL: f64 = 0.0697;
    // These are the default recipe and effort, so every part of the method runs.
    let options = Options {
        windows: windows_of(4, 128),
        ..quick("auto")
    };
    assert_holds("the KL", kl_of(&real_model(SMOLLM2), &options), RECORDED_KL);
}

/// The tiny trained model gains nothing from balancing, so this needs a real one. The gain is clearest on one short
/// window, where the solver knows too little to hide the error itself. There the ratio is about 0.83.
#[test]
fn balancing_beats_its_absence_on_smollm2() {
    let checkpoint = real_model(SMOLLM2);
    let kl_with = |method| {
        let options = Options {
            method: Some(method),
            windows: windows_of(1, 128),
            ..quick("16a4w")
        };
        kl_of(&checkpoint, &options)
    };
    let balanced = kl_with(Effort::Fast.method());
    let unbalanced = kl_with(Method {
        balances: false,
        ..Effort::Fast.method()
    });
    let figures = format!("KL {balanced:.4} against {unbalanced:.4}");
    println!("{figures}");
    assert!(balanced < 0.92 * unbalanced, "{figures}");
}

/// The power of the noise, as a share of the signal's.
fn noise_power(decibels: f64) -> f64 {
    10.0_f64.powf(-decibels / 10.0)
}

/// One test makes all of these checks, because quantizing takes most of its time.
#[test]
fn mimi_keeps_its_figures_and_holds_on_speech_that_is_quiet_clipped_or_offset() {
    const FRAME_LEN: usize = 1920;
    const RECORDED_DECIBELS: f64 = 27.7;
    const RECORDED_CODE_AGREEMENT: f64 = 0.815;
    const RECORDED_FIRST_CODE_AGREEMENT: f64 = 0.975;

    let checkpoint = real_model("mimi");
    let options = Options {
        effort: Effort::Fast,
        report: false,
        ..Options::new(recipe("auto"))
    };
    let artifact = quantized(&checkpoint, &options);
    let quality_on = |speech: &[f32]| audio_quality(cpu(), &artifact, &checkpoint, speech);

    let quality = quality_on(&held_out_speech(200 * FRAME_LEN));
    assert_holds(
        "the noise's power",
        noise_power(quality.sqnr_db),
        noise_power(RECORDED_DECIBELS),
    );
    assert_holds(
        "the share of codes that differ",
        1.0 - quality.code_agreement,
        1.0 - RECORDED_CODE_AGREEMENT,
    );
    // So few first codes differ that their count may double by chance. The share that agrees is held instead.
    let least_agreement = RECORDED_FIRST_CODE_AGREEMENT / TOLERANCE;
    assert!(
        quality.first_code_agreement > least_agreement,
        "{quality:?}"
    );

    // The standard effort gains about 2 dB here. Without calibration's care for such speech, the default has about 12 dB.
    let speech = held_out_speech(40 * FRAME_LEN);
    for (gain, offset) in [(0.01, 0.0), (10.0, 0.0), (1.0, -0.4)] {
        let spoil = |sample: &f32| (sample * gain + offset).clamp(-1.0, 1.0);
        let spoilt = Vec::from_iter(speech.iter().map(spoil));
        let decibels = quality_on(&spoilt).sqnr_db;
        assert!(
            decibels > 18.0,
            "a gain of {gain} and an offset of {offset}: {decibels:.1} dB"
        );
    }
}
