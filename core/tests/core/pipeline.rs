//! Whole runs on a tiny trained model.

use hexquant_core::artifact::Artifact;
use hexquant_core::backend::gpu::Tiling;
use hexquant_core::export::hugging_face;
use hexquant_core::graph::Op;
use hexquant_core::io::MemoryFile;
use hexquant_core::job::Options;
use hexquant_core::models::Transforms;
use hexquant_core::quant::{Encoding, Precision};
use hexquant_core::report::{Figures, Grade};
use hexquant_core::runtime::{Generation, GenerationOptions, Logits, Simulator, Step, StopReason};
use hexquant_core::tasks::text::Evaluation;
use hexquant_core::text::Tokenizer;
use pollster::block_on;

use crate::reference::float_logits;
use crate::support::*;

/// The tiny trained model has this many tokens.
const VOCABULARY: usize = 500;

fn kl(options: &Options) -> f64 {
    kl_of(&tiny("tied"), options)
}

#[test]
fn both_backends_reach_the_same_kl() {
    let checkpoint = tiny("tied");
    let options = quick("16a4w-block");
    let on_cpu = kl(&options);
    for tiling in [Tiling::Registers, Tiling::Workgroup] {
        let artifact = quantized_on(gpu(tiling), &checkpoint, &options);
        assert_eq!(artifact.manifest.provenance.device.backend, "gpu");
        let on_gpu = score(gpu(tiling), &artifact, &checkpoint).kl;
        let figures = format!("KL {on_cpu} on the CPU, and {on_gpu} with {tiling:?}");
        println!("{figures}");
        assert!((on_gpu / on_cpu - 1.0).abs() < 0.1, "{figures}");
    }
}

#[test]
fn more_bits_give_less_error() {
    let channel = kl(&quick("16a4w"));
    let block = kl(&quick("16a4w-block"));
    let eight = kl(&quick("16a8w"));
    let sixteen = kl(&quick("16a16w"));
    let figures = format!("{channel} {block} {eight} {sixteen}");
    assert!(channel > block, "{figures}");
    assert!(block > 4.0 * eight, "{figures}");
    assert!(eight > 10.0 * sixteen, "{figures}");
    assert!(block < 0.01, "{figures}");
    assert!(sixteen < 1e-5, "{figures}");
}

#[test]
fn huge_tokens_get_fp16_unless_the_user_chose_the_type() {
    let has_fp16 = |artifact: &Artifact| {
        let mut precisions = artifact.plan.activation_precisions();
        precisions.any(|precision| precision == Precision::Fp16)
    };
    for family in ["granite3", "phi4"] {
        let reference = &with_huge_tokens(family);
        let widened = quantized(reference, &quick("16a8w"));
        let as_asked = quantized(reference, &quick("default.type = '16a8w'"));
        assert!(has_fp16(&widened) && !has_fp16(&as_asked), "{family}");
        // At a real model's width, QNN can't compile a Hadamard that reads a conversion from fp16.
        let network = &widened.plan.network;
        for node in network.nodes() {
            if let Op::Hadamard { .. } = node.op {
                let input = node.inputs[0];
                assert_eq!(network.unconverted(input), input, "{}", node.path);
            }
        }
        let kl = score(cpu(), &widened, reference).kl;
        let starved_kl = score(cpu(), &as_asked, reference).kl;
        let figures = format!("{family}: {kl}, from {starved_kl}");
        println!("{figures}");
        assert!(kl < 0.01 && starved_kl > 10.0 * kl, "{figures}");

        assert!(has_fp16(&quantized(reference, &quick("auto"))));
        assert!(!has_fp16(&quantized(&tiny(family), &quick("16a8w"))));
    }
}

#[test]
fn gemmas_outliers_leave_its_other_channels_enough_steps() {
    let kl = kl_of(&gemma_with_outliers(), &quick("16a8w"));
    assert!(kl < 0.01, "a KL of {kl}");
}

#[test]
fn every_family_quantizes_and_exports_as_itself() {
    let tokens = Vec::from_iter(5..45);
    for name in FAMILIES {
        let checkpoint = tiny(name);
        let original = float_logits(cpu(), &checkpoint, Transforms::default(), &tokens);
        for setting in ["", "rotation.fold_gains = true"] {
            let options = quick(&format!("extends = '16a16w'\n{setting}"));
            if name.starts_with("gemma") && !setting.is_empty() {
                assert_refused(
                    quantized_bytes(cpu(), &checkpoint, &options),
                    &["fold_gains"],
                );
                continue;
            }
            let artifact = quantized(&checkpoint, &options);
            let kl = score(cpu(), &artifact, &checkpoint).kl;
            assert!(kl < 1e-4, "{name}: a KL of {kl}");

            let files =
                files_written_by(async |create| hugging_face::export(&artifact, create).await);
            let exported = open_files(files).unwrap();
            let found = float_logits(cpu(), &exported, Transforms::default(), &tokens);
            let agreement = sqnr(&original, &found);
            assert!(agreement > 50.0, "{name}: {agreement} dB");
        }
    }
}

#[test]
fn a_simulator_that_holds_few_weights_computes_the_same() {
    const CONTEXT: usize = 8;
    const FEW_BYTES: u64 = 3000;
    let artifact = quantized(&tiny("qwen3"), &quick("16a4w-block"));
    let mut held = block_on(Simulator::new(cpu(), &artifact, CONTEXT)).unwrap();
    let mut streamed = block_on(Simulator::within(FEW_BYTES, cpu(), &artifact, CONTEXT)).unwrap();
    for (position, tokens) in [(0, vec![5, 6, 7]), (3, vec![8])] {
        let expected = block_on(held.step(position, &tokens, Logits::Last)).unwrap();
        let found = block_on(streamed.step(position, &tokens, Logits::Last)).unwrap();
        assert_eq!(found, expected);
    }
}

/// For each position, the logarithm of each token's probability.
fn log_softmax(logits: &[f32]) -> Vec<Vec<f64>> {
    let mut rows = Vec::new();
    for row in logits.chunks(VOCABULARY) {
        let row = Vec::from_iter(row.iter().copied().map(f64::from));
        let total: f64 = row.iter().map(|logit| logit.exp()).sum();
        rows.push(row.iter().map(|logit| logit - total.ln()).collect());
    }
    rows
}

fn naive_kl(reference: &[Vec<f64>], found: &[Vec<f64>]) -> f64 {
    let pairs = reference.iter().flatten().zip(found.iter().flatten());
    let total: f64 = pairs.map(|(p, q)| p.exp() * (p - q)).sum();
    total / reference.len() as f64
}

fn naive_perplexity(predictions: &[Vec<f64>], tokens: &[u32]) -> f64 {
    let next_tokens = &tokens[1..];
    let pairs = predictions.iter().zip(next_tokens);
    let surprise: f64 = pairs.map(|(row, &next)| -row[next as usize]).sum();
    (surprise / next_tokens.len() as f64).exp()
}

#[test]
fn the_figures_equal_those_computed_naively() {
    const WINDOW_LEN: usize = 50;
    let checkpoint = tiny("tied");
    let artifact = quantized(&checkpoint, &quick("16a4w"));
    let windows = held_out(&artifact, 1, WINDOW_LEN);
    let tokens = &windows[0].tokens;

    let float = float_logits(cpu(), &checkpoint, Transforms::default(), tokens);
    let reference = log_softmax(&float);
    let simulated = log_softmax(&simulated_logits(&artifact, tokens));
    let kl = naive_kl(&reference, &simulated);
    let perplexity = naive_perplexity(&simulated, tokens);

    let backend = cpu();
    let evaluation = Evaluation::new(scoring(&backend, &artifact, &checkpoint), &windows);
    let mut model = block_on(Simulator::new(cpu(), &artifact, WINDOW_LEN)).unwrap();
    let by_block = block_on(evaluation.simulate(None)).unwrap();
    let by_step = block_on(evaluation.run_on(&mut model)).unwrap();
    for quality in [by_block, by_step] {
        let figures = format!("{quality:?} against {kl}, {perplexity}");
        assert!((quality.kl / kl - 1.0).abs() < 0.01, "{figures}");
        assert!((quality.ppl / perplexity - 1.0).abs() < 1e-3, "{figures}");
    }
}

#[test]
fn the_report_grades_a_sound_model() {
    let report = report_of(&tiny("tied"), quick("16a8w"));
    let Figures::Text {
        quality, sample, ..
    } = &report.figures
    else {
        panic!("{report:?}")
    };
    assert_eq!(report.grade, Grade::Excellent);
    assert_eq!(quality.window_len, 128);
    assert!(!sample.answer.is_empty());
    assert_eq!(report.diagnostics.layer_errors.len(), 2);
    assert!(report.diagnostics.clipping.edges > 40);
    assert!(report.diagnostics.clipping.worst_ratio < 1.5);
}

#[test]
fn the_report_grades_a_ruined_model_and_says_what_to_try() {
    let report = report_of(&tied_with_an_outlier(), quick("default.type = '8a8w'"));
    assert_eq!(report.grade, Grade::Ruined);
    for phrase in ["8-bit activations", "16a4w-block"] {
        assert!(report.verdict.contains(phrase), "{}", report.verdict);
    }
}

#[test]
fn repetitive_or_scant_text_still_gives_a_sound_model() {
    // Such text can teach nothing, so the bar is plain rounding, which is a few times worse than usual.
    let usual = kl(&quick("16a4w-block"));
    for (text, count) in [
        ("the ".repeat(2000), 8),
        ("A short note about nothing much. ".repeat(12), 1),
    ] {
        let mut options = quick("16a4w-block");
        options.calibration = vec![MemoryFile::new("a.txt", text)];
        options.calibration_only = true;
        options.windows.count = Some(count);
        let found = kl(&options);
        assert!(found < 6.0 * usual, "{found} against {usual}");
    }
}

/// The size of one 8-bit step on the first layer's gated product.
fn step_of_gated_product(observer: &str) -> f32 {
    let checkpoint = tiny("tied");
    let recipe = format!("default = {{ type = '8a8w', observer = '{observer}' }}");
    let artifact = quantized(&checkpoint, &quick(&recipe));
    assert!(score(cpu(), &artifact, &checkpoint).kl < 0.1, "{observer}");

    let mut edges = artifact.plan.network.edges();
    let (product, _) = edges
        .find(|(_, edge)| edge.name.ends_with("mlp.product"))
        .unwrap();
    let Encoding::Affine(grid) = artifact.encodings.edge(product) else {
        panic!("it is 8-bit")
    };
    grid.scale()
}

#[test]
fn every_observer_works() {
    // The gated product has long tails, which both of the other observers trim.
    let untrimmed = step_of_gated_product("min-max");
    for observer in ["moving-average", "mse"] {
        let share = step_of_gated_product(observer) / untrimmed;
        assert!((0.3..0.99).contains(&share), "{observer}: {share}");
    }
}

#[derive(Debug, PartialEq)]
struct Continuation {
    text: String,
    stop_reason: StopReason,
}

fn continuation(
    artifact: &Artifact,
    tokenizer: &Tokenizer,
    context: usize,
    options: GenerationOptions,
) -> Continuation {
    let prompt = tokenizer.encode_document("The river").unwrap();
    let mut model = block_on(Simulator::new(cpu(), artifact, context)).unwrap();
    let mut generation = Generation::new(tokenizer, prompt, options).unwrap();
    let mut text = String::new();
    while let Some(piece) = block_on(generation.next(&mut model)).unwrap() {
        text.push_str(&piece);
    }
    Continuation {
        text,
        stop_reason: generation.stop_reason.unwrap(),
    }
}

#[test]
fn generation_says_why_it_stopped() {
    let artifact = quantized(&tiny("tied"), &quick("16a8w"));
    let mut tokenizer = block_on(artifact.tokenizer()).unwrap();
    let greedy = |max_tokens| GenerationOptions {
        max_tokens,
        temperature: Some(0.0),
        ..Default::default()
    };
    let limited = continuation(&artifact, &tokenizer, 64, greedy(9));
    assert_eq!(limited.stop_reason, StopReason::MaxTokens);
    let cramped = continuation(&artifact, &tokenizer, 12, greedy(99));
    assert_eq!(cramped.stop_reason, StopReason::ContextFull);

    tokenizer.chat.stop_tokens = (0..VOCABULARY as u32).collect();
    let ended = continuation(&artifact, &tokenizer, 64, greedy(9));
    assert_eq!(ended.stop_reason, StopReason::End);
    assert_eq!(ended.text, "");
}

#[test]
fn generation_follows_its_seed() {
    let artifact = quantized(&tiny("tied"), &quick("16a8w"));
    let tokenizer = block_on(artifact.tokenizer()).unwrap();
    let sampled_with = |seed| {
        let options = GenerationOptions {
            max_tokens: 20,
            temperature: Some(1.0),
            seed,
            ..Default::default()
        };
        continuation(&artifact, &tokenizer, 64, options)
    };
    assert_eq!(sampled_with(1), sampled_with(1));
    assert_ne!(sampled_with(1), sampled_with(2));
}
