//! Files that released versions saved must open whole, and compute what they did then.

use std::collections::BTreeMap;

use hexquant_core::artifact::Artifact;
use hexquant_core::recipe::Plan;
use hexquant_core::runtime::{CodecSimulator, CodecStep, Logits, Simulator, Step};
use hexquant_core::tasks::{codec, confirm_reference, text};
use pollster::block_on;

use crate::support::*;

/// Another processor sums in another order, which tips a few roundings. A change to the graph leaves about 0 dB.
const LEAST_DECIBELS: f64 = 45.0;
const VALUES_KEPT: usize = 192;

/// A sample of each file's outputs, by the file's name.
type Outputs = BTreeMap<String, Vec<f32>>;

fn logits_of_fixed_tokens(artifact: &Artifact) -> Vec<f32> {
    const TOKENS: [u32; 12] = [5, 9, 1, 20, 7, 7, 13, 2, 28, 11, 3, 17];
    const CONTEXT: usize = 16;
    let mut model = block_on(Simulator::new(cpu(), artifact, CONTEXT)).unwrap();
    block_on(text::check_probe(artifact, &mut model)).unwrap();
    block_on(model.step(0, &TOKENS, Logits::All)).unwrap()
}

fn waveform_of_fixed_codes(artifact: &Artifact) -> Vec<f32> {
    const FRAMES: u16 = 12;
    const CODEBOOKS: u16 = 8;
    const ENTRIES: u16 = 64;
    let mut model = CodecSimulator::new(cpu(), artifact, None).unwrap();
    block_on(codec::check_probe(artifact, &mut model)).unwrap();
    let codes = Vec::from_iter((0..FRAMES * CODEBOOKS).map(|index| index * 7 % ENTRIES));
    block_on(model.decode(0, &codes)).unwrap()
}

fn sample_of_outputs(artifact: &Artifact) -> Vec<f32> {
    let all = match artifact.language() {
        Ok(_) => logits_of_fixed_tokens(artifact),
        Err(_) => waveform_of_fixed_codes(artifact),
    };
    // An odd step does not keep landing on the same few tokens.
    let step = all.len().div_ceil(VALUES_KEPT) | 1;
    all.into_iter().step_by(step).collect()
}

/// Holds each file of a folder to `outputs.json`. A new version's folder gets that file from its first, failing run.
fn assert_computes_what_it_did(version: &str, file_count: usize) {
    let files = read_files(&fixture(version));
    let mut found = Outputs::new();
    for (name, bytes) in files.iter().filter(|(name, _)| name.ends_with(".hexq")) {
        let artifact = open_artifact(bytes.clone()).unwrap();
        block_on(artifact.verify()).unwrap();
        assert!(artifact.report.is_some(), "{name}");
        found.insert(name.clone(), sample_of_outputs(&artifact));
    }
    let Some(recorded) = files.get("outputs.json") else {
        let record = serde_json::to_vec(&found).unwrap();
        std::fs::write(fixture(version).join("outputs.json"), record).unwrap();
        panic!("{version} had no recorded outputs, and has them now");
    };
    let recorded: Outputs = serde_json::from_slice(recorded).unwrap();
    assert_eq!(recorded.len(), file_count);
    assert_eq!(found.len(), file_count);
    for (name, expected) in recorded {
        let agreement = sqnr(&expected, &found[&name]);
        assert!(
            agreement > LEAST_DECIBELS,
            "{version}/{name}: {agreement:.0} dB"
        );
    }
}

#[test]
fn files_of_version_1_compute_what_they_did() {
    assert_computes_what_it_did("version-1", 5);
}

#[test]
fn a_recipe_and_a_file_of_version_1_still_suit_their_model() {
    let files = read_files(&fixture("version-1"));
    let artifact = open_artifact(files["language.hexq"].clone()).unwrap();
    let saved = recipe(str::from_utf8(&files["recipe.toml"]).unwrap());
    let planned = Plan::new(&artifact.plan.config, &saved).unwrap();
    assert_eq!(planned.recipe.to_toml(), artifact.plan.recipe.to_toml());
    let kl = score(cpu(), &artifact, &tiny("tied")).kl;
    assert!(kl < 0.1, "{kl}");
}

#[test]
fn files_of_version_2_compute_what_they_did_and_know_their_sources() {
    assert_computes_what_it_did("version-2", 2);
    let files = read_files(&fixture("version-2"));
    for (name, source) in [("language.hexq", "qwen2"), ("codec.hexq", "mimi")] {
        let artifact = open_artifact(files[name].clone()).unwrap();
        assert!(artifact.manifest.provenance.weights_checksum.is_some());
        block_on(confirm_reference(&artifact, &tiny(source))).unwrap();
    }
}
