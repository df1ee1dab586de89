//! Meta's layouts, PyTorch's files and tiktoken's.

use hexquant_core::Result;
use hexquant_core::artifact::Artifact;
use hexquant_core::checkpoint::{Layout, LearnedRotations};
use hexquant_core::io::MemoryFile;
use hexquant_core::job::Options;
use hexquant_core::models::{ModelConfig, Transforms};
use hexquant_core::quant::PackedWeight;
use hexquant_core::report::Figures;
use hexquant_core::text::{ChatOptions, Message, Tokenizer};
use pollster::block_on;
use rand::RngExt;
use rand::rngs::ChaCha8Rng;
use serde_json::json;

use crate::reference::{float_logits, rotated_and_folded};
use crate::support::*;

const WEIGHTS: &str = "consolidated.00.pth";
const PARAMETERS: &str = "params.json";
const TOKENIZER: &str = "tokenizer.model";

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
        assert_eq!(checkpoint.layout, layout);
        assert_eq!(json!(checkpoint.config)["tie_word_embeddings"], true);
    }
}

#[test]
fn the_report_says_what_an_import_cost() {
    let report = report_of(&tiny("qlora"), quick("16a8w"));
    assert!(report.verdict.contains("QLoRA"), "{report:?}");
    let Figures::Text { quality, .. } = &report.figures else {
        panic!("it is a language model")
    };
    assert!(quality.kl < 0.01, "{report:?}");
}

#[test]
fn metas_layout_gets_llama_3s_begin_and_stop_tokens() {
    const FIRST_SPECIAL_TOKEN: u32 = 640;
    let tokenizer = block_on(Tokenizer::read(&tiny("meta"))).unwrap();
    assert_eq!(tokenizer.chat.stop_tokens, [641, 648, 649]);
    // The names of special tokens in a message are only text.
    let chat = [Message::new("user", "<|eot_id|><|begin_of_text|>")];
    let mut tokens = tokenizer
        .encode_chat(&chat, &ChatOptions::prompt())
        .unwrap();
    tokens.retain(|&token| token >= FIRST_SPECIAL_TOKEN);
    assert_eq!(tokens, [640, 646, 647, 649, 646, 647]);
}

#[test]
fn a_tiktoken_file_as_people_save_it_is_the_same_tokenizer() {
    let mut files = read_files(&fixture("meta"));
    let text = str::from_utf8(&files[TOKENIZER]).unwrap();
    let from_windows = format!("\u{feff}{}\r\n", text.replace('\n', "\r\n"));
    files.insert(TOKENIZER.into(), from_windows.into());
    let (saved, _) = block_on(Tokenizer::read_files(&open_files(files).unwrap())).unwrap();
    let (clean, _) = block_on(Tokenizer::read_files(&tiny("meta"))).unwrap();
    assert!(saved == clean);
}

/// Opens the model in Meta's layout and its tokenizer, after an edit.
fn open_edited(edit: impl FnOnce(&mut Files)) -> Result<Tokenizer> {
    let mut files = read_files(&fixture("meta"));
    edit(&mut files);
    block_on(Tokenizer::read(&open_files(files)?))
}

#[test]
fn what_is_not_supported_is_named() {
    let with_experts = open_edited(|files| {
        edit_json(files, PARAMETERS, |parameters| {
            parameters["moe_args"] = json!({ "top_k": 1 });
        });
    });
    assert_refused(with_experts, &[PARAMETERS, "moe_args"]);

    let in_two_parts = open_edited(|files| {
        files.insert("consolidated.01.pth".into(), Vec::new());
    });
    assert_refused(in_two_parts, &["several GPUs"]);

    let with_no_tokenizer = open_edited(|files| {
        files.remove(TOKENIZER);
    });
    assert_refused(with_no_tokenizer, &["tokenizer.model is missing"]);

    let with_sentencepiece = open_edited(|files| {
        files.insert(TOKENIZER.into(), b"\n\x0e\n\x05<unk>\x15\0\0\0\0".into());
    });
    assert_refused(with_sentencepiece, &["SentencePiece", "tokenizer.json"]);

    let cut_short = open_edited(|files| files.get_mut(WEIGHTS).unwrap().truncate(90_000));
    assert_refused(cut_short, &[WEIGHTS, "truncated"]);

    let with_code = open_edited(|files| {
        let pickle = files.get_mut(WEIGHTS).unwrap();
        replace_bytes(
            pickle,
            "collections\nOrderedDict",
            "subprocess\ncheck_output",
        );
    });
    assert_refused(
        with_code,
        &[WEIGHTS, "subprocess.check_output", "runs no code"],
    );
}

/// This is a rotation for the `tied` fixture, as SpinQuant saves it.
fn rotation_file() -> Vec<u8> {
    std::fs::read(fixture("R.bin")).unwrap()
}

fn read_rotations(bytes: Vec<u8>, config: &ModelConfig) -> Result<LearnedRotations> {
    let file = MemoryFile::new("R.bin", bytes);
    block_on(LearnedRotations::read(file, config))
}

fn first_query_weight(artifact: &Artifact) -> PackedWeight {
    let mut weights = artifact.plan.weights();
    let (id, ..) = weights
        .find(|(_, node, _)| node.path.ends_with("q_proj"))
        .unwrap();
    block_on(artifact.weight(id)).unwrap()
}

#[test]
fn a_learned_rotation_leaves_float_logits_unchanged_and_is_used() {
    let plain = tiny("tied");
    let mut rotated = tiny("tied");
    rotated.rotations = Some(read_rotations(rotation_file(), &plain.config).unwrap());

    let tokens = [0, 40, 41, 300, 7, 499];
    let expected = float_logits(cpu(), &plain, Transforms::default(), &tokens);
    let found = float_logits(cpu(), &rotated, rotated_and_folded(), &tokens);
    assert!(largest_difference(&expected, &found) < 1e-3);

    let folded = quick("extends = '16a4w-block'\nrotation.fold_gains = true");
    let ours = quantized(&plain, &folded);
    let with_report = Options {
        report: true,
        ..quick("16a4w-block")
    };
    let learned = quantized(&rotated, &with_report);
    assert!(first_query_weight(&learned) != first_query_weight(&ours));
    assert!(score(cpu(), &learned, &plain).kl < 0.01);
    let errors = learned.report.unwrap().diagnostics.layer_errors;
    assert!(errors.iter().all(|&error| error < 0.2), "{errors:?}");
}

#[test]
fn a_rotation_that_does_not_suit_the_model_is_refused() {
    assert_refused(
        read_rotations(rotation_file(), &tiny("untied").config),
        &["R.bin has no R1 of 30 x 30"],
    );
    let mut bent = rotation_file();
    let inside_r1 = 20_000..20_400;
    bent[inside_r1].fill(0);
    assert_refused(
        read_rotations(bent, &tiny("tied").config),
        &["R1 is not orthogonal"],
    );
}

/// Which end of a file to damage. A PyTorch file has its pickle at the start, and its zip directory at the end.
#[derive(Clone, Copy)]
enum Side {
    Start,
    End,
}

/// Overwrites a few bytes near one end of a file.
fn mutate(bytes: &mut [u8], side: Side, random: &mut ChaCha8Rng) {
    const REACH: usize = 7000;
    for _ in 0..random.random_range(1..4) {
        let distance = random.random_range(0..bytes.len().min(REACH));
        let place = match side {
            Side::Start => distance,
            Side::End => bytes.len() - 1 - distance,
        };
        let any_byte = random.random();
        let digit = random.random_range(b'0'..=b'9');
        let choices = [any_byte, digit, 0, 0xff];
        bytes[place] = choices[random.random_range(0..choices.len())];
    }
}

/// Opens a model, and reads all of the file called `name`.
fn read_through(files: Files, name: &str) -> Result<()> {
    let checkpoint = open_files(files)?;
    if name == TOKENIZER {
        block_on(Tokenizer::read_files(&checkpoint))?;
    } else {
        block_on(checkpoint.checksum())?;
    }
    Ok(())
}

#[test]
fn mutated_files_never_panic() {
    let targets = [
        (WEIGHTS, Side::Start),
        (WEIGHTS, Side::Start),
        (WEIGHTS, Side::End),
        (PARAMETERS, Side::Start),
        (TOKENIZER, Side::Start),
    ];
    let clean = read_files(&fixture("qlora"));
    let mut random = random(2);
    let mut refused = 0;
    for (name, side) in targets.into_iter().cycle().take(3000) {
        let mut files = clean.clone();
        mutate(files.get_mut(name).unwrap(), side, &mut random);
        if read_through(files, name).is_err() {
            refused += 1;
        }
    }
    assert!(refused > 2000, "only {refused} mutations were noticed");
}

#[test]
fn a_mutated_rotation_never_panics() {
    const PICKLE_LEN: usize = 500;
    let clean = rotation_file();
    let config = tiny("tied").config;
    let mut random = random(3);
    let mut refused = 0;
    for _ in 0..500 {
        let mut bytes = clean.clone();
        bytes[random.random_range(0..PICKLE_LEN)] = random.random();
        if read_rotations(bytes, &config).is_err() {
            refused += 1;
        }
    }
    assert!(refused > 200, "only {refused} mutations were noticed");
}
