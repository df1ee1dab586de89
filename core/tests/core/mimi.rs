//! The codec: in float against `transformers`, and then quantized. `fixtures/mimi.py` made the golden files.

use std::collections::BTreeMap;
use std::rc::Rc;

use hexquant_core::artifact::Artifact;
use hexquant_core::backend::Backend;
use hexquant_core::backend::gpu::Tiling;
use hexquant_core::calibrate::{Effort, Options, forecast};
use hexquant_core::checkpoint::Checkpoint;
use hexquant_core::export::hugging_face;
use hexquant_core::io::{MemoryFile, Sink};
use hexquant_core::recipe::Budget;
use hexquant_core::report::{AudioQuality, Figures};
use hexquant_core::runtime::{
    CodecEvaluation, CodecSimulator, CodecStep, Decoder, Encoder, Simulator,
};
use pollster::block_on;
use serde_json::json;

use crate::support::*;

const FRAMES: usize = 140;

fn original(
    backend: Arc<dyn Backend>,
    checkpoint: &Checkpoint,
    codebooks: usize,
) -> CodecSimulator {
    block_on(CodecSimulator::original(
        backend,
        checkpoint,
        Some(codebooks),
    ))
    .unwrap()
}

fn encode_in_pieces(model: &mut dyn CodecStep, samples: &[f32], len: usize) -> Vec<u16> {
    let mut encoder = Encoder::new(model.config(), 24_000).unwrap();
    let mut codes: Vec<_> = samples
        .chunks(len)
        .flat_map(|piece| block_on(encoder.push(model, piece)).unwrap())
        .collect();
    codes.extend(block_on(encoder.finish(model)).unwrap());
    codes
}

fn decode_by_frame(model: &mut dyn CodecStep, codes: &[u16]) -> Vec<f32> {
    let mut decoder = Decoder::default();
    codes
        .chunks(8)
        .flat_map(|frame| {
            block_on(decoder.push(model, frame.iter().map(|&code| code.into()))).unwrap()
        })
        .collect()
}

fn check(name: &str, checkpoint: &Checkpoint, backend: Arc<dyn Backend>, stride: usize) {
    let mut file = std::fs::read(fixture(&format!("{name}.golden.safetensors"))).unwrap();
    let speech: Vec<i16> = bytemuck::pod_collect_to_vec(tensor_bytes(&mut file, "speech"));
    let speech: Vec<f32> = speech
        .into_iter()
        .map(|sample| f32::from(sample) / 32768.0)
        .collect();
    let codes: Vec<u16> = bytemuck::pod_collect_to_vec(tensor_bytes(&mut file, "codes"));
    let audio: Vec<f32> = bytemuck::pod_collect_to_vec(tensor_bytes(&mut file, "audio"));
    let all = checkpoint.config.codec().unwrap().num_quantizers;

    let mut model = original(backend.clone(), checkpoint, all);
    assert_eq!(block_on(model.encode(0, &speech)).unwrap(), codes, "{name}");
    assert_eq!(
        encode_in_pieces(&mut model, &speech, 777),
        codes,
        "{name}, streamed"
    );
    drop(model);
    let repeated: Vec<u16> = codes
        .chunks(all)
        .cycle()
        .take(FRAMES)
        .flat_map(|frame| &frame[..8])
        .copied()
        .collect();
    let mut model = original(backend, checkpoint, 8);
    let (whole, streamed) = (
        block_on(model.decode(0, &repeated)).unwrap(),
        decode_by_frame(&mut model, &repeated),
    );
    let (matched, streaming) = (
        sqnr(
            &audio,
            &Vec::from_iter(whole.iter().step_by(stride).copied()),
        ),
        sqnr(&whole, &streamed),
    );
    println!("{name}: {matched:.0} dB against transformers, and {streaming:.0} dB streamed");
    assert!(
        matched > 70.0 && streaming > 70.0,
        "{name}: {matched} and {streaming} dB"
    );
}

#[test]
fn a_tiny_mimi_matches_transformers_in_both_layouts_and_on_both_backends() {
    check("mimi", &tiny("mimi"), cpu(), 1);
    check("mimi", &tiny("kyutai"), cpu(), 1);
    check("mimi", &tiny("mimi"), gpu(Tiling::Registers), 1);
}

#[test]
fn the_real_mimi_matches_transformers() {
    check("kyutai-mimi", &real_model("mimi"), cpu(), 61);
}

fn scored(backend: Arc<dyn Backend>, artifact: &Artifact, checkpoint: &Checkpoint) -> AudioQuality {
    let mut evaluation = block_on(CodecEvaluation::new(cpu(), checkpoint, None)).unwrap();
    let mut model = CodecSimulator::new(backend, artifact, None).unwrap();
    block_on(evaluation.add_frames(&mut model, 0, &held_out_speech(48 * 500))).unwrap();
    evaluation.quality()
}

fn calibrated(recipe: &str) -> Options {
    let mut options = quick(recipe);
    options.windows.len = Some(400);
    options
}

#[test]
fn more_bits_give_less_error_and_the_backends_agree() {
    let checkpoint = tiny("mimi");
    let artifacts =
        ["auto", "16a8w", "16a16w"].map(|recipe| quantized(&checkpoint, &calibrated(recipe)));
    let [four, eight, sixteen] = artifacts
        .each_ref()
        .map(|artifact| scored(cpu(), artifact, &checkpoint));
    println!("{four:?}\n{eight:?}\n{sixteen:?}");
    assert!(
        four.sqnr_db > 25.0
            && eight.sqnr_db > four.sqnr_db + 6.0
            && sixteen.sqnr_db > eight.sqnr_db + 6.0
    );
    assert!(four.first_code_agreement > 0.8 && sixteen.first_code_agreement > 0.97);
    let on_gpu = open_artifact(
        quantized_bytes(gpu(Tiling::Registers), &checkpoint, &calibrated("auto")).unwrap(),
    )
    .unwrap();
    assert!(
        (scored(gpu(Tiling::Workgroup), &on_gpu, &checkpoint).sqnr_db - four.sqnr_db).abs() < 2.0
    );
}

#[test]
fn auto_is_the_codecs_preset_and_a_budget_is_kept() {
    let checkpoint = tiny("mimi");
    let [auto, named] =
        ["auto", "mimi-w4-conv8"].map(|recipe| quantized(&checkpoint, &quick(recipe)).summary());
    let formats = |summary: &hexquant_core::recipe::Summary| {
        Vec::from_iter(
            summary
                .tensors
                .iter()
                .map(|tensor| (tensor.name.clone(), tensor.format.clone())),
        )
    };
    assert_eq!(formats(&auto), formats(&named));
    let formats = BTreeMap::from_iter(formats(&auto));
    assert_eq!(
        formats["decoder_transformer.layers.1.mlp.fc2"],
        "int4 block 16"
    );
    assert_eq!(formats["decoder.layers.2.conv"], "int8 per channel");
    assert!(
        block_on(forecast(&checkpoint, &quick("auto")))
            .unwrap()
            .summary
            .file_bytes
            .abs_diff(auto.file_bytes)
            < 500
    );

    let mut options = Options {
        report: true,
        ..quick("auto")
    };
    options.recipe = options
        .recipe
        .with_budget(Budget::Bytes(auto.file_bytes + 6000));
    let artifact = quantized(&checkpoint, &options);
    assert!(
        (auto.file_bytes + 2000..=auto.file_bytes + 6000).contains(&artifact.summary().file_bytes)
    );
    assert!(
        matches!(artifact.report.unwrap().figures, Figures::Audio { quality, .. } if quality.sqnr_db > 20.0)
    );
}

/// The standard effort gains about 2 dB on this one. Without its care for such speech, the default has about 12 dB.
#[test]
fn the_real_mimi_holds_on_speech_that_is_quiet_clipped_or_offset() {
    let checkpoint = real_model("mimi");
    let artifact = quantized(
        &checkpoint,
        &Options {
            effort: Effort::Fast,
            report: false,
            ..Options::new(recipe("auto"))
        },
    );
    let speech = held_out_speech(40 * 1920);
    for (gain, offset) in [(0.01, 0.0), (10.0, 0.0), (1.0, -0.4)] {
        let spoilt = Vec::from_iter(
            speech
                .iter()
                .map(|sample| (sample * gain + offset).clamp(-1.0, 1.0)),
        );
        let mut evaluation = block_on(CodecEvaluation::new(cpu(), &checkpoint, None)).unwrap();
        block_on(evaluation.add_frames(
            &mut CodecSimulator::new(cpu(), &artifact, None).unwrap(),
            0,
            &spoilt,
        ))
        .unwrap();
        let decibels = evaluation.quality().sqnr_db;
        assert!(
            decibels > 18.0,
            "a gain of {gain} and an offset of {offset}: {decibels:.1} dB"
        );
    }
}

#[test]
fn the_report_scores_the_users_own_speech_too() {
    let calibration =
        vec![MemoryFile::new("a.ogg", &include_bytes!("../../data/held-out.ogg")[..]) as _];
    let report = quantized(
        &tiny("mimi"),
        &Options {
            calibration,
            report: true,
            ..quick("16a8w")
        },
    )
    .report
    .unwrap();
    assert!(
        matches!(report.figures, Figures::Audio { own_data: Some(own), .. } if own.sqnr_db > 20.0 && own.seconds > 1.0)
    );
}

#[test]
fn a_quantized_stream_matches_the_whole_clip_and_starts_afresh() {
    let artifact = quantized(&tiny("mimi"), &calibrated("auto"));
    let (mut model, speech) = (
        CodecSimulator::new(cpu(), &artifact, None).unwrap(),
        held_out_speech(48 * 100 + 5),
    );
    let (whole, streamed) = (
        block_on(model.encode(0, &speech)).unwrap(),
        encode_in_pieces(&mut model, &speech, 48),
    );
    assert_eq!((whole.len(), streamed.len()), (101 * 8, 101 * 8));
    assert!(whole.iter().zip(&streamed).filter(|(a, b)| a != b).count() < 16);
    assert!(
        sqnr(
            &block_on(model.decode(0, &whole)).unwrap(),
            &decode_by_frame(&mut model, &whole)
        ) > 55.0
    );
    assert_eq!(block_on(model.encode(0, &speech)).unwrap(), whole);
    for odd in [
        vec![0.0; 500],
        vec![0.3],
        noise(1, 500).into_iter().map(f32::signum).collect(),
    ] {
        let codes = encode_in_pieces(&mut model, &odd, 100);
        assert_eq!(codes.len(), 8 * odd.len().div_ceil(48));
        assert!(
            decode_by_frame(&mut model, &codes)
                .iter()
                .all(|sample| sample.is_finite())
        );
    }
}

#[test]
fn the_export_is_a_checkpoint_that_computes_what_the_artifact_does() {
    let (artifact, files) = (
        quantized(&tiny("mimi"), &calibrated("auto")),
        std::cell::RefCell::new(Vec::new()),
    );
    let create = |name: &str| {
        files
            .borrow_mut()
            .push((name.to_owned(), MemoryFile::new(name, [])));
        Ok(files.borrow().last().unwrap().1.clone() as Rc<dyn Sink>)
    };
    block_on(hugging_face::export(&artifact, &create)).unwrap();
    let exported = open_files(
        files
            .take()
            .into_iter()
            .map(|(name, file)| (name, file.bytes.take()))
            .collect(),
    )
    .unwrap();
    let (mut float, mut simulated) = (
        original(cpu(), &exported, 8),
        CodecSimulator::new(cpu(), &artifact, None).unwrap(),
    );
    let speech = held_out_speech(48 * 100);
    let (codes, found) = (
        block_on(float.encode(0, &speech)).unwrap(),
        block_on(simulated.encode(0, &speech)).unwrap(),
    );
    assert!(
        codes
            .iter()
            .zip(&found)
            .step_by(8)
            .filter(|(a, b)| a != b)
            .count()
            < 4
    );
    assert!(
        sqnr(
            &block_on(float.decode(0, &codes)).unwrap(),
            &block_on(simulated.decode(0, &codes)).unwrap()
        ) > 50.0
    );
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
    let (codec, language) = (
        quantized(&tiny("mimi"), &quick("auto")),
        quantized(&tiny("tied"), &quick("16a8w")),
    );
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
    let text = Options {
        calibration: vec![MemoryFile::new("notes.txt", "Not audio. ".repeat(99))],
        ..quick("auto")
    };
    assert_refused(
        quantized_bytes(cpu(), &tiny("mimi"), &text),
        &["notes.txt", "WAV"],
    );
}
