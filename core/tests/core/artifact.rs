//! The `.hexq` file: what it holds, how damage to it is noticed, and its exports.

use hexquant_core::artifact::Artifact;
use hexquant_core::checksum::checksum;
use hexquant_core::export::{hugging_face, onnx};
use hexquant_core::models::Transforms;
use hexquant_core::{ErrorKind, Result};
use pollster::block_on;
use rand::RngExt;
use serde_json::{Value, json};

use crate::reference::float_logits;
use crate::support::*;

fn sound_file() -> Vec<u8> {
    quantized_bytes(cpu(), &tiny("tied"), &quick("16a4w-block")).unwrap()
}

fn open_and_verify(bytes: Vec<u8>) -> Result<()> {
    block_on(open_artifact(bytes)?.verify())
}

/// Edits the trailer and mends its checksum, as a faulty writer would.
fn edit_trailer(file: &mut [u8], edit: impl FnOnce(&mut Value)) {
    const CHECKSUM_LEN: usize = 16;
    let (stored_checksum, json) = tensor_bytes(file, "trailer").split_at_mut(CHECKSUM_LEN);
    let mut trailer = serde_json::from_slice(json).unwrap();
    edit(&mut trailer);
    let mut edited = trailer.to_string().into_bytes();
    edited.resize(json.len(), b' ');
    json.copy_from_slice(&edited);
    stored_checksum.copy_from_slice(checksum(json).as_bytes());
}

#[test]
fn it_is_a_valid_safetensors_file_with_one_table() {
    let bytes = sound_file();
    let file = safetensors::SafeTensors::deserialize(&bytes).unwrap();
    let table = file.tensor("model.embed_tokens.codes").unwrap();
    assert_eq!(table.shape(), [500, 96]);
    assert!(file.names().iter().all(|name| !name.starts_with("lm_head")));
}

#[test]
fn any_changed_or_missing_byte_is_noticed() {
    const HEADER_LEN: usize = 6000;
    let clean = sound_file();
    open_and_verify(clean.clone()).unwrap();
    let mut random = random(1);
    for round in 0..300 {
        // A third of the changes go to the header, where a parser has most to get wrong.
        let reach = if round % 3 == 0 {
            HEADER_LEN
        } else {
            clean.len()
        };
        let place = random.random_range(0..reach);
        let mut damaged = clean.clone();
        if round % 10 == 1 {
            damaged.truncate(place);
        } else {
            damaged[place] ^= 1 << random.random_range(0..8);
        }
        let error = open_and_verify(damaged).expect_err("damage went unnoticed");
        assert!(error.message.contains("test.hexq"), "{error}");
        let looks_newer = error.message.contains("newer");
        assert!(error.kind == ErrorKind::Artifact || looks_newer, "{error}");
    }
}

#[test]
fn other_files_and_later_versions_are_told_apart() {
    let weights = std::fs::read(fixture("tied/model.safetensors")).unwrap();
    assert_refused(open_artifact(weights), &["no hexquant manifest"]);

    let mut later = sound_file();
    replace_bytes(&mut later, r#"format_version\":2"#, r#"format_version\":9"#);
    assert_refused(open_artifact(later), &["version 9", "Upgrade"]);
}

#[test]
fn an_lpbq_channel_with_no_block_at_16_is_refused() {
    // Each half of a byte holds a block's multiplier, less one.
    const TWO_BLOCKS_AT_8: u8 = 0x77;
    const BYTES_A_CHANNEL: usize = 4;
    let name = "model.layers.0.self_attn.q_proj.multipliers";
    let mut file = sound_file();
    let multipliers = tensor_bytes(&mut file, name);
    multipliers[..BYTES_A_CHANNEL].fill(TWO_BLOCKS_AT_8);
    let mended = checksum(multipliers);
    edit_trailer(&mut file, |trailer| {
        trailer["checksums"][name] = mended.into();
    });
    assert_refused(
        open_and_verify(file),
        &["q_proj", "no block at multiplier 16"],
    );
}

#[test]
fn an_asymmetric_cache_is_refused() {
    let mut file = quantized_bytes(cpu(), &tiny("tied"), &quick("16a16w")).unwrap();
    edit_trailer(&mut file, |trailer| {
        let zero_point = &mut trailer["encodings"]["model.layers.0.self_attn.k_cache"][1];
        *zero_point = 30_000.into();
    });
    assert_refused(open_artifact(file), &["k_cache", "the HTP misreads"]);
}

#[track_caller]
fn assert_export_computes_the_same(artifact: &Artifact, exported: Files) {
    let tokens = held_out(artifact, 1, 64).remove(0).tokens;
    let checkpoint = open_files(exported).unwrap();
    let simulated = simulated_logits(artifact, &tokens);
    let float = float_logits(cpu(), &checkpoint, Transforms::default(), &tokens);
    let agreement = sqnr(&simulated, &float);
    assert!(agreement > 55.0, "{agreement} dB");
}

const SHARD_INDEX: &str = "model.safetensors.index.json";

#[test]
fn the_hugging_face_export_computes_what_the_artifact_does() {
    for recipe in [
        "extends = '16a4w-block'\ndefault.kv = 'int16'",
        "extends = '16a4w'\ndefault.kv = 'int16'\nrotation.fold_gains = true",
    ] {
        let artifact = quantized(&tiny("tied"), &quick(recipe));
        let files = files_written_by(async |create| hugging_face::export(&artifact, create).await);
        assert!(!files.contains_key(SHARD_INDEX));
        assert_export_computes_the_same(&artifact, files);
    }
}

#[test]
fn a_sharded_hugging_face_export_computes_what_the_artifact_does() {
    const SHARD_BYTES: u64 = 50_000;
    let options = quick("extends = '16a4w'\ndefault.kv = 'int16'");
    let artifact = quantized(&tiny("untied"), &options);
    let files = files_written_by(async |create| {
        hugging_face::export_in_shards(&artifact, SHARD_BYTES, create).await
    });
    assert!(files.contains_key(SHARD_INDEX));
    assert_export_computes_the_same(&artifact, files);
}

/// The `interface.json` of a fixture's ONNX export.
fn onnx_interface(model: &str) -> Value {
    const CONTEXT: usize = 64;
    let artifact = quantized(&tiny(model), &quick("16a8w"));
    let files =
        files_written_by(async |create| onnx::export(&artifact, CONTEXT, None, create).await);
    for graph in ["prefill.onnx", "decode.onnx"] {
        assert!(files.contains_key(graph), "{model} has no {graph}");
    }
    serde_json::from_slice(&files["interface.json"]).unwrap()
}

#[test]
fn every_familys_onnx_export_has_an_input_for_each_of_its_masks() {
    for name in FAMILIES {
        let interface = onnx_interface(name);
        let windows = interface["attention_windows"].as_array().unwrap();
        for graph in ["prefill", "decode"] {
            let inputs = interface[graph]["inputs"].as_array().unwrap();
            let masks = inputs.iter().filter(|input| input["role"] == "mask");
            assert_eq!(masks.count(), windows.len(), "{name}, {graph}");
        }
    }
    // SmolLM3's first layer sees all of the past, and its second has a window.
    let interface = onnx_interface("smollm3");
    assert_eq!(interface["attention_windows"], json!([null, 19]));
}
