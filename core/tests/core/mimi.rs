//! The codec: in float against `transformers`, and then quantized. `fixtures/mimi.py` made the golden files.

use std::sync::Arc;

use hexquant_core::artifact::Artifact;
use hexquant_core::backend::Backend;
use hexquant_core::backend::gpu::Tiling;
use hexquant_core::checkpoint::Checkpoint;
use hexquant_core::export::hugging_face;
use hexquant_core::io::MemoryFile;
use hexquant_core::job::{Options, forecast};
use hexquant_core::recipe::{Budget, Summary};
use hexquant_core::report::{AudioQuality, Figures};
use hexquant_core::runtime::{CodecSimulator, CodecStep, Decoder, Encoder, Simulator};
use hexquant_core::tasks::codec::CodecEvaluation;
use pollster::block_on;
use serde_json::json;

use crate::support::*;

/// A frame of the tiny Mimi has this many samples.
const FRAME_LEN: usize = 48;
/// This many codebooks are in use unless a user says otherwise.
const CODEBOOKS: usize = 8;

fn original(
    backend: Arc<dyn Backend>,
    checkpoint: &Checkpoint,
    codebooks: usize,
) -> CodecSimulator {
    let loading = CodecSimulator::original(backend, checkpoint, Some(codebooks));
    block_on(loading).unwrap()
}

fn simulator(backend: Arc<dyn Backend>, artifact: &Artifact) -> CodecSimulator {
    CodecSimulator::new(backend, artifact, None).unwrap()
}

fn encode_whole(model: &mut dyn CodecStep, samples: &[f32]) -> Vec<u16> {
    block_on(model.encode(0, samples)).unwrap()
}

fn encode_in_pieces(model: &mut dyn CodecStep, samples: &[f32], piece_len: usize) -> Vec<u16> {
    let mut encoder = Encoder::new(model.config(), SAMPLING_RATE).unwrap();
    let mut codes = Vec::new();
    for piece in samples.chunks(piece_len) {
        codes.extend(block_on(encoder.push(model, piece)).unwrap());
    }
    codes.extend(block_on(encoder.finish(model)).unwrap());
    codes
}

fn decode_whole(model: &mut dyn CodecStep, codes: &[u16]) -> Vec<f32> {
    block_on(model.decode(0, codes)).unwrap()
}

fn decode_by_frame(model: &mut dyn CodecStep, codes: &[u16]) -> Vec<f32> {
    let mut decoder = Decoder::default();
    let mut samples = Vec::new();
    for frame in codes.chunks(CODEBOOKS) {
        let frame = frame.iter().map(|&code| code.into());
        samples.extend(block_on(decoder.push(model, frame)).unwrap());
    }
    samples
}

/// What `transformers` made of a clip.
struct Golden {
    speech: Vec<f32>,
    /// These are the speech's codes in every codebook.
    codes: Vec<u16>,
    /// This is the audio of those codes, repeated for [`Golden::DECODED_FRAMES`].
    audio: Vec<f32>,
    /// The file keeps one sample of that audio in this many.
    stride: usize,
}

impl Golden {
    /// So many frames are more than the attention window holds.
    const DECODED_FRAMES: usize = 140;

    fn read(name: &str, stride: usize) -> Self {
        const FULL_SCALE: f32 = 32768.0;
        let mut file = std::fs::read(fixture(&format!("{name}.golden.safetensors"))).unwrap();
        let speech: Vec<i16> = bytemuck::pod_collect_to_vec(tensor_bytes(&mut file, "speech"));
        let to_float = |sample| f32::from(sample) / FULL_SCALE;
        Self {
            speech: speech.into_iter().map(to_float).collect(),
            codes: bytemuck::pod_collect_to_vec(tensor_bytes(&mut file, "codes")),
            audio: bytemuck::pod_collect_to_vec(tensor_bytes(&mut file, "audio")),
            stride,
        }
    }
}

#[track_caller]
fn assert_matches(golden: &Golden, checkpoint: &Checkpoint, backend: Arc<dyn Backend>) {
    const PIECE_LEN: usize = 777;
    const LEAST_DECIBELS: f64 = 70.0;
    let all_codebooks = checkpoint.config.codec().unwrap().num_quantizers;
    let mut model = original(backend.clone(), checkpoint, all_codebooks);
    assert_eq!(encode_whole(&mut model, &golden.speech), golden.codes);
    let streamed = encode_in_pieces(&mut model, &golden.speech, PIECE_LEN);
    assert_eq!(streamed, golden.codes, "streamed");
    // Two copies of the real model would take twice the memory.
    drop(model);

    let frames = golden.codes.chunks(all_codebooks).cycle();
    let mut repeated = Vec::new();
    for frame in frames.take(Golden::DECODED_FRAMES) {
        repeated.extend_from_slice(&frame[..CODEBOOKS]);
    }
    let mut model = original(backend, checkpoint, CODEBOOKS);
    let whole = decode_whole(&mut model, &repeated);
    let kept = Vec::from_iter(whole.iter().step_by(golden.stride).copied());
    let matched = sqnr(&golden.audio, &kept);
    let streamed = sqnr(&whole, &decode_by_frame(&mut model, &repeated));
    let figures = format!("{matched:.0} dB against transformers, and {streamed:.0} dB streamed");
    println!("{figures}");
    assert!(matched > LEAST_DECIBELS, "{figures}");
    assert!(streamed > LEAST_DECIBELS, "{figures}");
}

#[test]
fn a_tiny_mimi_matches_transformers_in_both_layouts_and_on_both_backends() {
    let golden = Golden::read("mimi", 1);
    assert_matches(&golden, &tiny("mimi"), cpu());
    assert_matches(&golden, &tiny("kyutai"), cpu());
    assert_matches(&golden, &tiny("mimi"), gpu(Tiling::Registers));
}

#[test]
fn the_real_mimi_matches_transformers() {
    let golden = Golden::read("kyutai-mimi", 61);
    assert_matches(&golden, &real_model("mimi"), cpu());
}

/// Scores a quantized codec on whole frames of speech.
pub fn audio_quality(
    backend: Arc<dyn Backend>,
    artifact: &Artifact,
    reference: &Checkpoint,
    speech: &[f32],
) -> AudioQuality {
    let mut evaluation = block_on(CodecEvaluation::new(cpu(), reference, None)).unwrap();
    let mut model = simulator(backend, artifact);
    block_on(evaluation.add_frames(&mut model, 0, speech)).unwrap();
    evaluation.quality()
}

/// The tiny Mimi's frames are short, so a window needs many of them to hold much speech.
fn with_long_windows(recipe: &str) -> Options {
    let mut options = quick(recipe);
    options.windows.len = Some(400);
    options
}

#[test]
fn more_bits_give_less_error_and_the_backends_agree() {
    let checkpoint = tiny("mimi");
    let speech = held_out_speech(500 * FRAME_LEN);
    let quality_of = |recipe| {
        let artifact = quantized(&checkpoint, &with_long_windows(recipe));
        audio_quality(cpu(), &artifact, &checkpoint, &speech)
    };
    let four = quality_of("auto");
    let eight = quality_of("16a8w");
    let sixteen = quality_of("16a16w");
    println!("{four:?}\n{eight:?}\n{sixteen:?}");
    assert!(four.sqnr_db > 25.0);
    assert!(eight.sqnr_db > four.sqnr_db + 6.0);
    assert!(sixteen.sqnr_db > eight.sqnr_db + 6.0);
    assert!(four.first_code_agreement > 0.8);
    assert!(sixteen.first_code_agreement > 0.97);

    let options = with_long_windows("auto");
    let artifact = quantized_on(gpu(Tiling::Registers), &checkpoint, &options);
    let on_gpu = audio_quality(gpu(Tiling::Workgroup), &artifact, &checkpoint, &speech);
    assert!((on_gpu.sqnr_db - four.sqnr_db).abs() < 2.0, "{on_gpu:?}");
}

/// Each tensor's name and format, in order.
fn formats(summary: &Summary) -> Vec<(&str, &str)> {
    let tensors = summary.tensors.iter();
    tensors
        .map(|tensor| (tensor.name.as_str(), tensor.format.as_str()))
        .collect()
}

#[test]
fn auto_is_the_codecs_preset_and_its_size_is_forecast() {
    let checkpoint = tiny("mimi");
    let auto = quantized(&checkpoint, &quick("auto")).summary();
    let named = quantized(&checkpoint, &quick("mimi-w4-conv8")).summary();
    assert_eq!(formats(&auto), formats(&named));
    for expected in [
        ("decoder_transformer.layers.1.mlp.fc2", "int4 block 16"),
        ("decoder.layers.2.conv", "int8 per channel"),
    ] {
        assert!(formats(&auto).contains(&expected), "{expected:?}");
    }
    let predicted = block_on(forecast(&checkpoint, &quick("auto"))).unwrap();
    assert!(predicted.summary.file_bytes.abs_diff(auto.file_bytes) < 500);
}

#[test]
fn a_codecs_budget_is_kept() {
    let checkpoint = tiny("mimi");
    let usual = quantized(&checkpoint, &quick("auto")).summary().file_bytes;
    let budget = usual + 6000;
    let options = Options {
        recipe: recipe("auto").with_budget(Budget::Bytes(budget)),
        report: true,
        ..quick("auto")
    };
    let artifact = quantized(&checkpoint, &options);
    let bytes = artifact.summary().file_bytes;
    assert!((usual + 2000..=budget).contains(&bytes), "{bytes}");
    let Figures::Audio { quality, .. } = artifact.report.unwrap().figures else {
        panic!("it is a codec")
    };
    assert!(quality.sqnr_db > 20.0, "{quality:?}");
}

#[test]
fn the_report_scores_the_users_own_speech_too() {
    let options = Options {
        calibration: vec![built_in_file("held-out.ogg")],
        ..quick("16a8w")
    };
    let Figures::Audio {
        own_data: Some(own),
        ..
    } = report_of(&tiny("mimi"), options).figures
    else {
        panic!("the user's speech has no figures")
    };
    assert!(own.sqnr_db > 20.0, "{own:?}");
    assert!(own.seconds > 1.0, "{own:?}");
}

#[test]
fn a_quantized_stream_matches_the_whole_clip_and_starts_afresh() {
    const WHOLE_FRAMES: usize = 100;
    let artifact = quantized(&tiny("mimi"), &with_long_windows("auto"));
    let mut model = simulator(cpu(), &artifact);
    // A few more samples begin a last frame, which is padded.
    let speech = held_out_speech(WHOLE_FRAMES * FRAME_LEN + 5);
    let whole = encode_whole(&mut model, &speech);
    let streamed = encode_in_pieces(&mut model, &speech, FRAME_LEN);
    assert_eq!(whole.len(), (WHOLE_FRAMES + 1) * CODEBOOKS);
    assert_eq!(streamed.len(), whole.len());
    let differing = whole.iter().zip(&streamed).filter(|(a, b)| a != b);
    assert!(differing.count() < 16);

    let audio = decode_whole(&mut model, &whole);
    assert!(sqnr(&audio, &decode_by_frame(&mut model, &whole)) > 55.0);
    assert_eq!(encode_whole(&mut model, &speech), whole);

    let silence = vec![0.0; 500];
    let one_sample = vec![0.3];
    let full_scale_noise = noise(1, 500).into_iter().map(f32::signum).collect();
    for clip in [silence, one_sample, full_scale_noise] {
        let codes = encode_in_pieces(&mut model, &clip, 100);
        assert_eq!(codes.len(), CODEBOOKS * clip.len().div_ceil(FRAME_LEN));
        let audio = decode_by_frame(&mut model, &codes);
        assert!(audio.iter().all(|sample| sample.is_finite()));
    }
}

#[test]
fn the_export_is_a_checkpoint_that_computes_what_the_artifact_does() {
    let artifact = quantized(&tiny("mimi"), &with_long_windows("auto"));
    let files = files_written_by(async |create| hugging_face::export(&artifact, create).await);
    let mut exported = original(cpu(), &open_files(files).unwrap(), CODEBOOKS);
    let mut simulated = simulator(cpu(), &artifact);

    let speech = held_out_speech(100 * FRAME_LEN);
    let codes = encode_whole(&mut exported, &speech);
    let simulated_codes = encode_whole(&mut simulated, &speech);
    let first_codes = codes.iter().zip(&simulated_codes).step_by(CODEBOOKS);
    assert!(first_codes.filter(|(a, b)| a != b).count() < 4);

    let audio = decode_whole(&mut exported, &codes);
    let simulated_audio = decode_whole(&mut simulated, &codes);
    assert!(sqnr(&audio, &simulated_audio) > 50.0);
}

#[test]
fn what_is_not_implemented_is_refused_by_name() {
    for (key, value) in [
        ("use_causal_conv", json!(false)),
        ("num_residual_layers", json!(2)),
        ("pad_mode", json!("reflect")),
        ("audio_channels", json!(2)),
    ] {
        let mut files = read_files(&fixture("mimi"));
        edit_json(&mut files, "config.json", |config| config[key] = value);
        assert_refused(open_files(files), &[key, "not supported"]);
    }
}

#[test]
fn what_suits_another_model_is_refused() {
    let codec = quantized(&tiny("mimi"), &quick("auto"));
    let language = quantized(&tiny("tied"), &quick("16a8w"));
    assert_refused(
        block_on(Simulator::new(cpu(), &codec, 32)),
        &["test.hexq", "audio codec"],
    );
    assert_refused(
        CodecSimulator::new(cpu(), &language, None),
        &["test.hexq", "language model"],
    );
    assert_refused(
        CodecSimulator::new(cpu(), &codec, Some(9)),
        &["1 to 8 codebooks"],
    );
    let on_text = Options {
        calibration: vec![MemoryFile::new("notes.txt", "Not audio. ".repeat(99))],
        ..quick("auto")
    };
    assert_refused(
        quantized_bytes(cpu(), &tiny("mimi"), &on_text),
        &["notes.txt", "WAV"],
    );
}
