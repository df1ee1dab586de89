//! The 4-bit head, and the host's scoring of its likely tokens.

use hexquant_core::artifact::Artifact;
use hexquant_core::export::onnx;
use hexquant_core::quant::{PackedWeight, Rescorer, WeightBits, WeightFormat, roughened};
use hexquant_core::runtime::Simulator;
use hexquant_core::tasks::text::Evaluation;
use pollster::block_on;

use crate::support::*;

const TOKENS: usize = 5000;
/// A row of this many weights fills neither its last word nor its last vector.
const WIDTH: usize = 98;

fn random_head() -> PackedWeight {
    let mut codes = Vec::new();
    for row in noise(1, TOKENS * WIDTH).chunks(WIDTH) {
        codes.extend(row.iter().map(|value| (40.0 * value) as i8 as u8));
        codes.resize(codes.len().next_multiple_of(size_of::<u32>()), 0);
    }
    let format = WeightFormat::PerChannel(WeightBits::Eight);
    PackedWeight::new(format, WIDTH, codes, Vec::new(), vec![0.01; TOKENS]).unwrap()
}

fn logits_of(head: &PackedWeight, input: &[f32]) -> Vec<f32> {
    let dot = |row: &[f32]| row.iter().zip(input).map(|(a, b)| a * b).sum();
    head.decode(0..TOKENS).chunks(WIDTH).map(dot).collect()
}

fn log_probabilities(logits: &[f32]) -> Vec<f64> {
    let total: f64 = logits.iter().map(|&logit| f64::from(logit).exp()).sum();
    Vec::from_iter(logits.iter().map(|&logit| f64::from(logit) - total.ln()))
}

fn kl(expected: &[f32], found: &[f32]) -> f64 {
    let pairs = std::iter::zip(log_probabilities(expected), log_probabilities(found));
    pairs.map(|(p, q)| p.exp() * (p - q)).sum()
}

#[test]
fn scoring_the_likely_tokens_again_removes_nearly_all_of_the_error() {
    let head = random_head();
    let rough = roughened(&head);
    // Four bits can give normally distributed values 19.4 dB at best.
    let decibels = sqnr(&head.decode(0..TOKENS), &rough.decode(0..TOKENS));
    assert!(decibels > 19.0, "{decibels:.1} dB");

    for seed in 2..6 {
        let input = noise(seed, WIDTH);
        let exact = logits_of(&head, &input);
        let before = logits_of(&rough, &input);
        let mut after = before.clone();
        Rescorer::new(head.clone()).rescore(&input, &mut after, 1.0);

        let figures = format!("{} and then {}", kl(&exact, &before), kl(&exact, &after));
        assert!(kl(&exact, &before) > 0.01, "{figures}");
        assert!(kl(&exact, &after) < 0.0005, "{figures}");
        let changed = before.iter().zip(&after).filter(|(a, b)| a != b).count();
        assert!(changed < TOKENS / 3, "{changed} tokens");

        // A lower temperature spares most of that work, and draws as well.
        const COOL: f32 = 0.6;
        let mut cool = before.clone();
        Rescorer::new(head.clone()).rescore(&input, &mut cool, COOL);
        let cooled = |logits: &[f32]| Vec::from_iter(logits.iter().map(|logit| logit / COOL));
        assert!(kl(&cooled(&exact), &cooled(&cool)) < 0.0005);
        let changed_when_cool = before.iter().zip(&cool).filter(|(a, b)| a != b).count();
        assert!(
            2 * changed_when_cool < changed,
            "{changed_when_cool} tokens"
        );
    }
}

fn large(name: &str, recipe: &str) -> Artifact {
    quantized(&with_large_vocabulary(name), &quick(recipe))
}

#[test]
fn only_a_large_head_beside_4_bit_layers_is_rough() {
    let is_rough = |artifact: Artifact| artifact.plan.rough_head().is_some();
    assert!(is_rough(large("tied", "16a4w-block")));
    assert!(!is_rough(large("tied", "16a8w")));
    assert!(!is_rough(quantized(&tiny("tied"), &quick("16a4w-block"))));
}

/// An evaluation takes the head in slices, and a reply takes it whole.
#[test]
fn an_evaluation_scores_the_logits_that_a_reply_gets() {
    let checkpoint = with_large_vocabulary("tied");
    let artifact = quantized(&checkpoint, &quick("16a4w-block"));
    let windows = held_out(&artifact, 2, 64);
    let backend = cpu();
    let evaluation = Evaluation::new(scoring(&backend, &artifact, &checkpoint), &windows);
    let sliced = block_on(evaluation.simulate(None)).unwrap().kl;
    let mut model = block_on(Simulator::new(cpu(), &artifact, 64)).unwrap();
    let whole = block_on(evaluation.run_on(&mut model)).unwrap().kl;
    assert!((sliced / whole - 1.0).abs() < 1e-3, "{sliced} and {whole}");
}

#[test]
fn an_export_names_the_table_to_score_again_from() {
    for (model, table) in [("tied", "embeddings"), ("llama2", "head")] {
        let artifact = large(model, "16a4w-block");
        let files =
            files_written_by(async |create| onnx::export(&artifact, 64, None, create).await);
        let interface: serde_json::Value =
            serde_json::from_slice(&files["interface.json"]).unwrap();
        assert_eq!(interface["rescoring_table"], table);
        assert_eq!(interface["head"]["outputs"][0]["role"], "head-input");
        assert!(files.contains_key(&format!("{table}.safetensors")));
    }
}
