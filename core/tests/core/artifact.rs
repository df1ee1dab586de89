use std::cell::RefCell;
use std::rc::Rc;

use hexquant_core::artifact::checksum;
use hexquant_core::export::hugging_face;
use hexquant_core::io::MemoryFile;
use hexquant_core::models::Transforms;
use hexquant_core::runtime::{Logits, Simulator, Step};
use hexquant_core::{ErrorKind, Result};
use pollster::block_on;
use rand::RngExt;

use crate::reference::float_logits;
use crate::support::*;

fn bytes() -> Vec<u8> {
    quantized_bytes(cpu(), &tiny("tied"), &quick("16a4w-block")).unwrap()
}

fn open_and_verify(bytes: Vec<u8>) -> Result<()> {
    block_on(open_artifact(bytes)?.verify())
}

/// Edits the trailer and mends its checksum, as a faulty writer would.
fn edit_trailer(file: &mut [u8], edit: impl FnOnce(&mut serde_json::Value)) {
    let (stored, json) = tensor_bytes(file, "trailer").split_at_mut(16);
    let mut trailer = serde_json::from_slice(json).unwrap();
    edit(&mut trailer);
    let mut edited = trailer.to_string().into_bytes();
    edited.resize(json.len(), b' ');
    json.copy_from_slice(&edited);
    stored.copy_from_slice(checksum(json).as_bytes());
}

#[test]
fn it_is_a_valid_safetensors_file_with_one_table() {
    let bytes = bytes();
    let file = safetensors::SafeTensors::deserialize(&bytes).unwrap();
    assert_eq!(
        file.tensor("model.embed_tokens.codes").unwrap().shape(),
        [500, 96]
    );
    assert!(file.names().iter().all(|name| !name.starts_with("lm_head")));
}

#[test]
fn the_same_input_gives_the_same_bytes_on_any_number_of_threads() {
    let on = |threads| {
        rayon::ThreadPoolBuilder::new()
            .num_threads(threads)
            .build()
            .unwrap()
            .install(bytes)
    };
    assert!(on(1) == on(3));
}

#[test]
fn any_changed_or_missing_byte_is_noticed() {
    let (clean, mut random) = (bytes(), random(1));
    open_and_verify(clean.clone()).unwrap();
    for round in 0..300 {
        let mut damaged = clean.clone();
        // A third of the changes go to the header, where a parser has most to get wrong.
        let place = random.random_range(0..if round % 3 == 0 { 6000 } else { clean.len() });
        if round % 10 == 1 {
            damaged.truncate(place);
        } else {
            damaged[place] ^= 1 << random.random_range(0..8);
        }
        let error = open_and_verify(damaged).expect_err("damage went unnoticed");
        assert!(error.message.contains("test.hexq"), "{error}");
        assert!(
            error.kind == ErrorKind::Artifact || error.message.contains("newer"),
            "{error}"
        );
    }
}

#[test]
fn other_files_and_later_versions_are_told_apart() {
    assert_refused(
        open_artifact(
            read_files(&fixture("tied"))
                .remove("model.safetensors")
                .unwrap(),
        ),
        &["no hexquant manifest"],
    );
    let (mut later, version) = (bytes(), br#"format_version\":2"#);
    let place = later
        .windows(version.len())
        .position(|run| run == version)
        .unwrap();
    later[place + version.len() - 1] = b'9';
    assert_refused(open_artifact(later), &["version 9", "Upgrade"]);
}

#[test]
fn an_lpbq_channel_with_no_block_at_16_is_refused() {
    let (mut file, name) = (bytes(), "model.layers.0.self_attn.q_proj.multipliers");
    tensor_bytes(&mut file, name)[..4].fill(0x77);
    let mended = checksum(tensor_bytes(&mut file, name));
    edit_trailer(&mut file, |trailer| {
        trailer["checksums"][name] = mended.into()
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
        trailer["encodings"]["model.layers.0.self_attn.k_cache"][1] = 30_000.into()
    });
    assert_refused(open_artifact(file), &["k_cache", "the HTP misreads"]);
}

#[test]
fn the_hugging_face_export_computes_what_the_artifact_does() {
    for (model, shard_bytes, recipe) in [
        (
            "tied",
            u64::MAX,
            "extends = '16a4w-block'\ndefault.kv = 'int16'",
        ),
        (
            "tied",
            u64::MAX,
            "extends = '16a4w'\ndefault.kv = 'int16'\nrotation.fold_gains = true",
        ),
        ("untied", 50_000, "extends = '16a4w'\ndefault.kv = 'int16'"),
    ] {
        let (artifact, written) = (
            quantized(&tiny(model), &quick(recipe)),
            RefCell::new(Vec::<(String, Rc<MemoryFile>)>::new()),
        );
        block_on(hugging_face::export_in_shards(
            &artifact,
            shard_bytes,
            &|name| {
                let file = MemoryFile::new(name, []);
                written.borrow_mut().push((name.into(), file.clone()));
                Ok(file)
            },
        ))
        .unwrap();
        assert_eq!(
            written
                .borrow()
                .iter()
                .any(|(name, _)| name.ends_with("index.json")),
            shard_bytes < u64::MAX
        );
        let exported = open_files(
            written
                .take()
                .into_iter()
                .map(|(name, file)| (name, file.bytes.take()))
                .collect(),
        )
        .unwrap();
        let tokens = held_out(&artifact, 1, 64).remove(0).tokens;
        let simulated = block_on(
            block_on(Simulator::new(cpu(), &artifact, 64))
                .unwrap()
                .step(0, &tokens, Logits::All),
        )
        .unwrap();
        let agreement = sqnr(
            &simulated,
            &float_logits(cpu(), &exported, Transforms::default(), &tokens),
        );
        assert!(agreement > 55.0, "{model}: {agreement} dB");
    }
}
