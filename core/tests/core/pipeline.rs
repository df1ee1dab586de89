//! Whole runs on a tiny trained model.

use hexquant_core::backend::gpu::Tiling;
use hexquant_core::calibrate::{Effort, Options};
use hexquant_core::export::hugging_face;
use hexquant_core::io::{MemoryFile, MemoryWorkspace};
use hexquant_core::models::Transforms;
use hexquant_core::quant::Encoding;
use hexquant_core::report::{Figures, Grade};
use hexquant_core::runtime::{
    Evaluation, Generation, GenerationOptions, Logits, Simulator, Step, StopReason,
};

use pollster::block_on;

use crate::reference::float_logits;
use crate::support::*;

fn kl(options: &Options) -> f64 {
    let checkpoint = tiny("tied");
    score(cpu(), &quantized(&checkpoint, options), &checkpoint).kl
}

#[test]
fn both_backends_reach_the_same_kl() {
    let (checkpoint, options) = (tiny("tied"), quick("16a4w-block"));
    let on_cpu = kl(&options);
    for tiling in [Tiling::Registers, Tiling::Workgroup] {
        let artifact =
            open_artifact(quantized_bytes(gpu(tiling), &checkpoint, &options).unwrap()).unwrap();
        assert_eq!(artifact.manifest.provenance.device.backend, "gpu");
        let on_gpu = score(gpu(tiling), &artifact, &checkpoint).kl;
        println!("KL {on_cpu} on the CPU, and {on_gpu} with {tiling:?}");
        assert!(
            (on_gpu / on_cpu - 1.0).abs() < 0.1,
            "{on_gpu} against {on_cpu}"
        );
    }
}

#[test]
fn more_bits_give_less_error() {
    let [channel, block, eight, sixteen] =
        ["16a4w", "16a4w-block", "16a8w", "16a16w"].map(|recipe| kl(&quick(recipe)));
    assert!(
        channel > block && block > 4.0 * eight && eight > 10.0 * sixteen,
        "{channel} {block} {eight} {sixteen}"
    );
    assert!(block < 0.01 && sixteen < 1e-5, "{block} {sixteen}");
}

#[test]
fn every_family_quantizes_and_exports_as_itself() {
    for (name, recipe) in FAMILIES
        .iter()
        .flat_map(|name| ["", "rotation.fold_gains = true"].map(|recipe| (name, recipe)))
    {
        let checkpoint = tiny(name);
        let artifact = quantized(
            &checkpoint,
            &quick(&format!("extends = '16a16w'\n{recipe}")),
        );
        assert!(score(cpu(), &artifact, &checkpoint).kl < 1e-4, "{name}");
        let folder = MemoryWorkspace::default();
        block_on(hugging_face::export(&artifact, &|file| {
            Ok(folder.file(file))
        }))
        .unwrap();
        let files = ["config.json", "model.safetensors"]
            .map(|file| (file.into(), folder.file(file).bytes.take()));
        let [original, exported] = [checkpoint, open_files(files.into()).unwrap()].map(|model| {
            float_logits(cpu(), &model, Transforms::default(), &Vec::from_iter(5..45))
        });
        assert!(
            sqnr(&original, &exported) > 50.0,
            "{name}: {} dB",
            sqnr(&original, &exported)
        );
    }
}

#[test]
fn a_simulator_that_holds_few_weights_computes_the_same() {
    let artifact = quantized(&tiny("qwen3"), &quick("16a4w-block"));
    let [held, streamed] = [u64::MAX, 3000].map(|memory| {
        let mut model = block_on(Simulator::within(memory, cpu(), &artifact, 8)).unwrap();
        [(0, &[5, 6, 7][..]), (3, &[8])]
            .map(|(position, tokens)| block_on(model.step(position, tokens, Logits::Last)).unwrap())
    });
    assert_eq!(held, streamed);
}

#[test]
fn the_figures_equal_those_computed_naively() {
    let checkpoint = tiny("tied");
    let artifact = quantized(&checkpoint, &quick("16a4w"));
    let (windows, mut model) = (
        &held_out(&artifact, 1, 50),
        block_on(Simulator::new(cpu(), &artifact, 50)).unwrap(),
    );
    let log_softmax = |logits: Vec<f32>| -> Vec<Vec<f64>> {
        let total = |row: &[f32]| {
            row.iter()
                .map(|&logit| f64::from(logit).exp())
                .sum::<f64>()
                .ln()
        };
        logits
            .chunks(500)
            .map(|row| {
                row.iter()
                    .map(|&logit| f64::from(logit) - total(row))
                    .collect()
            })
            .collect()
    };
    let reference = log_softmax(float_logits(
        cpu(),
        &checkpoint,
        Transforms::default(),
        &windows[0].tokens,
    ));
    let simulated = log_softmax(block_on(model.step(0, &windows[0].tokens, Logits::All)).unwrap());
    let kl = reference
        .iter()
        .flatten()
        .zip(simulated.iter().flatten())
        .map(|(p, q)| p.exp() * (p - q))
        .sum::<f64>()
        / 50.0;
    let ppl = (simulated
        .iter()
        .zip(&windows[0].tokens[1..])
        .map(|(row, &next)| -row[next as usize])
        .sum::<f64>()
        / 49.0)
        .exp();

    let evaluation = Evaluation {
        backend: cpu(),
        artifact: &artifact,
        reference: &checkpoint,
        windows,
        on_progress: &|_| (),
    };
    for quality in [
        block_on(evaluation.simulate(None)).unwrap(),
        block_on(evaluation.run_on(&mut model)).unwrap(),
    ] {
        assert!(
            (quality.kl / kl - 1.0).abs() < 0.01 && (quality.ppl / ppl - 1.0).abs() < 1e-3,
            "{quality:?} against {kl}, {ppl}"
        );
    }
}

#[test]
fn the_report_grades_a_sound_model_and_a_ruined_one() {
    let report = |checkpoint, recipe| {
        quantized(
            checkpoint,
            &Options {
                report: true,
                ..quick(recipe)
            },
        )
        .report
        .unwrap()
    };
    let checkpoint = tiny("tied");
    let sound = report(&checkpoint, "16a8w");
    let Figures::Text {
        quality, sample, ..
    } = &sound.figures
    else {
        panic!("{sound:?}")
    };
    assert_eq!(
        (
            sound.grade,
            sound.diagnostics.layer_errors.len(),
            quality.window_len
        ),
        (Grade::Excellent, 2, 128)
    );
    assert!(
        !sample.answer.is_empty()
            && sound.diagnostics.clipping.edges > 40
            && sound.diagnostics.clipping.worst_ratio < 1.5
    );

    // A few embeddings far larger than the rest leave no 8-bit steps for the others.
    let mut files = read_files(&fixture("tied"));
    let table = tensor_bytes(
        files.get_mut("model.safetensors").unwrap(),
        "model.embed_tokens.weight",
    );
    table[..2].copy_from_slice(&half::bf16::from_f32(3000.0).to_le_bytes());
    let ruined = report(&open_files(files).unwrap(), "default.type = '8a8w'");
    assert_eq!(ruined.grade, Grade::Ruined);
    assert!(
        ruined.verdict.contains("8-bit activations") && ruined.verdict.contains("16a4w-block"),
        "{}",
        ruined.verdict
    );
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
        assert!(
            kl(&options) < 6.0 * usual,
            "{} against {usual}",
            kl(&options)
        );
    }
}

#[test]
fn every_effort_and_observer_works() {
    let usual = kl(&quick("16a4w-block"));
    for effort in [Effort::Fast, Effort::Max] {
        assert!(
            kl(&Options {
                effort,
                ..quick("16a4w-block")
            }) < 1.5 * usual
        );
    }
    // The gated product has long tails, which both of the other observers trim.
    let [min_max, average, mse] = ["min-max", "moving-average", "mse"].map(|observer| {
        let options = quick(&format!(
            "default = {{ type = '8a8w', observer = '{observer}' }}"
        ));
        assert!(kl(&options) < 0.1, "{observer}");
        let artifact = quantized(&tiny("tied"), &options);
        let edge = artifact
            .plan
            .graph
            .edges
            .iter()
            .position(|edge| edge.name.ends_with("mlp.product"))
            .unwrap();
        let Encoding::Affine(grid) = artifact.encodings.edge(edge) else {
            panic!("it is 8-bit")
        };
        grid.scale()
    });
    assert!(
        [average, mse]
            .iter()
            .all(|scale| (0.3..0.99).contains(&(scale / min_max))),
        "{min_max} {average} {mse}"
    );
}

#[test]
fn generation_says_why_it_stopped_and_follows_its_seed() {
    let artifact = quantized(&tiny("tied"), &quick("16a8w"));
    let mut tokenizer = block_on(artifact.tokenizer()).unwrap();
    let prompt = tokenizer.encode_document("The river").unwrap();
    let generate = |tokenizer: &_, context, max_tokens, temperature, seed| {
        let mut model = block_on(Simulator::new(cpu(), &artifact, context)).unwrap();
        let mut generation = Generation::new(
            tokenizer,
            prompt.clone(),
            GenerationOptions {
                max_tokens,
                temperature: Some(temperature),
                seed,
                ..Default::default()
            },
        )
        .unwrap();
        let text: String =
            std::iter::from_fn(|| block_on(generation.next(&mut model)).unwrap()).collect();
        (text, generation.stop_reason.unwrap())
    };
    assert_eq!(generate(&tokenizer, 64, 9, 0.0, 0).1, StopReason::MaxTokens);
    assert_eq!(
        generate(&tokenizer, 12, 99, 0.0, 0).1,
        StopReason::ContextFull
    );
    assert_eq!(
        generate(&tokenizer, 64, 20, 1.0, 1),
        generate(&tokenizer, 64, 20, 1.0, 1)
    );
    assert_ne!(
        generate(&tokenizer, 64, 20, 1.0, 1),
        generate(&tokenizer, 64, 20, 1.0, 2)
    );
    tokenizer.chat.stop_tokens = (0..500).collect();
    assert_eq!(
        generate(&tokenizer, 64, 9, 0.0, 0),
        (String::new(), StopReason::End)
    );
}
