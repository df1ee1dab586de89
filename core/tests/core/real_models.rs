//! The quality of real models once they are quantized.

use hexquant_core::calibrate::Effort;
use hexquant_core::job::Options;

use crate::mimi::audio_quality;
use crate::support::*;

/// A frame of the real Mimi has this many samples.
const FRAME_LEN: usize = 1920;

/// The standard effort gains about 2 dB on this one. Without its care for such speech, the default has about 12 dB.
#[test]
fn the_real_mimi_holds_on_speech_that_is_quiet_clipped_or_offset() {
    let checkpoint = real_model("mimi");
    let options = Options {
        effort: Effort::Fast,
        report: false,
        ..Options::new(recipe("auto"))
    };
    let artifact = quantized(&checkpoint, &options);
    let speech = held_out_speech(40 * FRAME_LEN);
    for (gain, offset) in [(0.01, 0.0), (10.0, 0.0), (1.0, -0.4)] {
        let spoil = |sample: &f32| (sample * gain + offset).clamp(-1.0, 1.0);
        let spoilt = Vec::from_iter(speech.iter().map(spoil));
        let decibels = audio_quality(cpu(), &artifact, &checkpoint, &spoilt).sqnr_db;
        assert!(
            decibels > 18.0,
            "a gain of {gain} and an offset of {offset}: {decibels:.1} dB"
        );
    }
}
