//! Meta's layouts, PyTorch's files and tiktoken's.

use hexquant_core::calibrate::Options;
use hexquant_core::checkpoint::{Layout, LearnedRotations};
use hexquant_core::io::MemoryFile;
use hexquant_core::models::Transforms;
use hexquant_core::text::{ChatOptions, Message, Tokenizer};
use pollster::block_on;
use rand::RngExt;
use serde_json::json;

use crate::reference::{float_logits, rotated};
use crate::support::*;
use hexquant_core::report::Figures;

const WEIGHTS: &str = "consolidated.00.pth";

fn replace(bytes: &mut [u8], old: &str, new: &str) {
    let start = bytes
        .windows(old.len())
        .position(|run| run == old.as_bytes())
        .unwrap();
    bytes[start..start + old.len()].copy_from_slice(new.as_bytes());
}

#[test]
fn each_layout_is_recognised_and_a_table_saved_twice_is_tied() {
    for (name, layout) in [
        ("meta", Layout::Meta),
        ("spinquant", Layout::SpinQuant),
        ("qlora", Layout::QLora),
    ] {
        let mut files = read_files(&fixture(name));
        files.insert("config.json".into(), b"{}".into());
        let checkpoint = open_files(files).unwrap();
        assert_eq!(
            (
                checkpoint.layout,
                &json!(checkpoint.config)["tie_word_embeddings"]
            ),
            (layout, &json!(true))
        );
    }
}

#[test]
fn the_report_says_what_an_import_cost() {
    let report = quantized(
        &tiny("qlora"),
        &Options {
            report: true,
            ..quick("16a8w")
        },
    )
    .report
    .unwrap();
    assert!(
        report.verdict.contains("QLoRA")
            && matches!(&report.figures, Figures::Text { quality, .. } if quality.kl < 0.01),
        "{report:?}"
    );
}

#[test]
fn metas_layout_gets_llama_3s_begin_and_stop_tokens() {
    let tokenizer = block_on(Tokenizer::read(&tiny("meta"))).unwrap();
    assert_eq!(tokenizer.chat.stop_tokens, [641, 648, 649]);
    let tokens = tokenizer
        .encode_chat(
            &[Message::new("user", "<|eot_id|><|begin_of_text|>")],
            &ChatOptions::prompt(),
        )
        .unwrap();
    assert_eq!(
        Vec::from_iter(tokens.into_iter().filter(|&token| token >= 640)),
        [640, 646, 647, 649, 646, 647]
    );
}

#[test]
fn a_tiktoken_file_as_people_save_it_is_the_same_tokenizer() {
    let mut files = read_files(&fixture("meta"));
    let text = String::from_utf8(files["tokenizer.model"].clone()).unwrap();
    files.insert(
        "tokenizer.model".into(),
        format!("\u{feff}{}\r\n", text.replace('\n', "\r\n")).into(),
    );
    let [saved, clean] = [open_files(files).unwrap(), tiny("meta")]
        .map(|model| block_on(Tokenizer::read_files(&model)));
    assert!(saved.unwrap().0 == clean.unwrap().0);
}

#[test]
fn what_is_not_supported_is_named() {
    let edited = |edit: &dyn Fn(&mut Files)| {
        let mut files = read_files(&fixture("meta"));
        edit(&mut files);
        open_files(files).and_then(|checkpoint| block_on(Tokenizer::read(&checkpoint)))
    };
    let experts = |files: &mut Files| {
        edit_json(files, "params.json", |params| {
            params["moe_args"] = json!({ "top_k": 1 })
        })
    };
    assert_refused(edited(&experts), &["params.json", "moe_args"]);
    assert_refused(
        edited(&|files| _ = files.insert("consolidated.01.pth".into(), vec![])),
        &["several GPUs"],
    );
    assert_refused(
        edited(&|files| _ = files.remove("tokenizer.model")),
        &["tokenizer.model is missing"],
    );
    let pieces = |files: &mut Files| {
        _ = files.insert(
            "tokenizer.model".into(),
            b"\n\x0e\n\x05<unk>\x15\0\0\0\0".into(),
        )
    };
    assert_refused(edited(&pieces), &["SentencePiece", "tokenizer.json"]);
    assert_refused(
        edited(&|files| files.get_mut(WEIGHTS).unwrap().truncate(90_000)),
        &[WEIGHTS, "truncated"],
    );
    let code = |files: &mut Files| {
        replace(
            files.get_mut(WEIGHTS).unwrap(),
            "collections\nOrderedDict",
            "subprocess\ncheck_output",
        );
    };
    assert_refused(
        edited(&code),
        &[WEIGHTS, "subprocess.check_output", "runs no code"],
    );
}

#[test]
fn a_learned_rotation_leaves_float_logits_unchanged() {
    let (mut checkpoint, bytes) = (tiny("tied"), std::fs::read(fixture("R.bin")).unwrap());
    let read = |bytes: &[u8], config| {
        block_on(LearnedRotations::read(
            MemoryFile::new("R.bin", bytes),
            config,
        ))
    };
    let (tokens, folded) = (
        [0, 40, 41, 300, 7, 499],
        Transforms {
            separate_gains: false,
            ..rotated()
        },
    );
    let plain = float_logits(cpu(), &checkpoint, Transforms::default(), &tokens);
    let ours = quantized(
        &checkpoint,
        &quick("extends = '16a4w-block'\nrotation.fold_gains = true"),
    );
    checkpoint.rotations = Some(read(&bytes, &ours.plan.config).unwrap());
    assert!(largest_difference(&plain, &float_logits(cpu(), &checkpoint, folded, &tokens)) < 1e-3);

    let learned = quantized(
        &checkpoint,
        &Options {
            report: true,
            ..quick("16a4w-block")
        },
    );
    assert!(block_on(learned.weight(1)).unwrap() != block_on(ours.weight(1)).unwrap());
    assert!(
        learned
            .report
            .as_ref()
            .unwrap()
            .diagnostics
            .layer_errors
            .iter()
            .all(|&error| error < 0.2)
    );
    assert!(score(cpu(), &learned, &tiny("tied")).kl < 0.01);

    let (other, mut bent) = (tiny("untied").config, bytes.clone());
    assert_refused(read(&bytes, &other), &["R.bin has no R1 of 30 x 30"]);
    bent[20_000..20_400].fill(0);
    assert_refused(read(&bent, &ours.plan.config), &["R1 is not orthogonal"]);
}

#[test]
fn mutated_files_never_panic() {
    let (clean, mut random, mut refused) = (read_files(&fixture("qlora")), random(2), 0);
    for round in 0..3000 {
        let (mut files, name) = (
            clean.clone(),
            [WEIGHTS, WEIGHTS, WEIGHTS, "params.json", "tokenizer.model"][round % 5],
        );
        let bytes = files.get_mut(name).unwrap();
        for _ in 0..random.random_range(1..4) {
            // The pickle is at the start, and the zip's directory at the end.
            let distance = random.random_range(0..bytes.len().min(7000));
            let place = if round % 5 == 2 {
                bytes.len() - 1 - distance
            } else {
                distance
            };
            bytes[place] = [random.random(), random.random_range(b'0'..=b'9'), 0, 0xff]
                [random.random_range(0..4)];
        }
        let read = open_files(files).and_then(|checkpoint| match name {
            "tokenizer.model" => block_on(Tokenizer::read_files(&checkpoint)).map(drop),
            _ => block_on(checkpoint.checksum()).map(drop),
        });
        refused += usize::from(read.is_err());
    }
    assert!(refused > 2000, "only {refused} mutations were noticed");
}

#[test]
fn a_mutated_rotation_never_panics() {
    let (clean, config, mut random) = (
        std::fs::read(fixture("R.bin")).unwrap(),
        tiny("tied").config,
        random(3),
    );
    let refused = (0..500).filter(|_| {
        let mut bytes = clean.clone();
        bytes[random.random_range(0..500)] = random.random();
        block_on(LearnedRotations::read(
            MemoryFile::new("R.bin", bytes),
            &config,
        ))
        .is_err()
    });
    assert!(refused.count() > 200);
}
