//! A folder means what `transformers` takes it to mean. `fixtures/spellings.py` recorded what that is.

use std::collections::BTreeMap;

use hexquant_core::checkpoint::Checkpoint;
use hexquant_core::models::Transforms;
use hexquant_core::runtime::{Generation, GenerationOptions, Original};
use hexquant_core::text::{ChatOptions, Message, Tokenizer};
use pollster::block_on;
use safetensors::SafeTensors;
use serde::Deserialize;
use serde_json::{Value, json};

use crate::reference::float_logits;
use crate::support::*;

const TABLE: &str = "model.embed_tokens.weight";
const HEAD: &str = "lm_head.weight";

#[derive(Default, Deserialize)]
#[serde(default)]
struct Case {
    name: String,
    model: String,
    /// How each file differs from the model's own: a text replaces it, an object overrules its keys, and `null` removes it.
    changes: BTreeMap<String, Value>,
    messages: Vec<Message>,
    tools: Option<minijinja::Value>,
    enable_thinking: Option<bool>,
    tokens: Vec<u32>,
    logits: Vec<f32>,
    reply: String,
}

fn cases(kind: &str, count: usize) -> Vec<Case> {
    let text = std::fs::read_to_string(fixture(&format!("{kind}.golden.jsonl"))).unwrap();
    let cases = Vec::from_iter(text.lines().map(|line| serde_json::from_str(line).unwrap()));
    assert_eq!(cases.len(), count);
    cases
}

impl Case {
    fn open(&self) -> Checkpoint {
        let mut files = read_files(&fixture(&self.model));
        for (name, change) in &self.changes {
            match change {
                Value::String(text) => {
                    files.insert(name.clone(), text.clone().into());
                }
                Value::Object(keys) => edit_json(&mut files, name, |all| {
                    all.as_object_mut().unwrap().extend(keys.clone());
                }),
                _ => {
                    files.remove(name);
                }
            }
        }
        open_files(files).unwrap_or_else(|error| panic!("{}: {error}", self.name))
    }

    fn set_generation_config(&mut self, key: &str, value: Value) {
        let config = self.changes.get_mut("generation_config.json").unwrap();
        config[key] = value;
    }

    fn generate(&self, options: GenerationOptions) -> String {
        let checkpoint = self.open();
        let tokenizer = block_on(Tokenizer::read(&checkpoint)).unwrap();
        let mut model = block_on(Original::new(cpu(), &checkpoint)).unwrap();
        let mut generation = Generation::new(&tokenizer, self.tokens.clone(), options).unwrap();
        let mut reply = String::new();
        while let Some(piece) = block_on(generation.next(&mut model)).unwrap() {
            reply += &piece;
        }
        reply
    }
}

#[test]
fn prompts_have_the_tokens_that_transformers_gives() {
    for case in cases("prompts", 15) {
        let tokenizer = block_on(Tokenizer::read(&case.open())).unwrap();
        let no_think = case.enable_thinking == Some(false);
        let options = ChatOptions {
            tools: case.tools,
            no_think,
            ..ChatOptions::prompt()
        };
        let tokens = tokenizer.encode_chat(&case.messages, &options).unwrap();
        assert_eq!(tokens, case.tokens, "{}", case.name);
    }
}

#[test]
fn lfm2s_early_keys_mean_what_the_later_ones_do() {
    let changed = |changes: Value| {
        let mut files = read_files(&fixture("lfm2"));
        edit_json(&mut files, "config.json", |config| {
            let keys = config.as_object_mut().unwrap();
            keys.extend(changes.as_object().unwrap().clone());
        });
        open_files(files)
    };
    let early = json!({
        "layer_types": null,
        "block_ff_dim": 90,
        "intermediate_size": 7,
        "tie_embedding": true,
        "tie_word_embeddings": false,
    });
    assert_eq!(changed(early).unwrap().config, tiny("lfm2").config);
    assert_refused(changed(json!({ "conv_bias": true })), &["conv_bias"]);
    assert_refused(changed(json!({ "conv_L_cache": 99 })), &["conv_L_cache"]);
    assert_refused(
        changed(json!({ "layer_types": ["conv"] })),
        &["layer_types"],
    );
}

#[test]
fn a_config_gives_the_logits_that_transformers_gives() {
    for case in cases("models", 8) {
        let checkpoint = case.open();
        let logits = float_logits(cpu(), &checkpoint, Transforms::default(), &case.tokens);
        let last_row = logits.len() - checkpoint.config.language().unwrap().vocab_size;
        let last = &logits[last_row..][..case.logits.len()];
        let difference = largest_difference(last, &case.logits);
        assert!(difference < 1e-3, "{}: {last:?}", case.name);
    }
}

#[test]
fn replies_follow_the_generation_config_unless_the_user_says_otherwise() {
    let usual = GenerationOptions {
        max_tokens: 24,
        ..Default::default()
    };
    let mut cases = cases("replies", 4);
    for case in &cases {
        assert_eq!(case.generate(usual), case.reply, "{}", case.name);
    }
    let greedy = cases[3].reply.clone();
    assert_ne!(cases[0].reply, greedy);
    let no_penalty = GenerationOptions {
        repetition_penalty: Some(1.0),
        ..usual
    };
    assert_eq!(cases[0].generate(no_penalty), greedy);

    let sampled = &mut cases[3];
    sampled.set_generation_config("do_sample", json!(true));
    assert_ne!(sampled.generate(usual), greedy);
    let no_sampling = GenerationOptions {
        temperature: Some(0.0),
        ..usual
    };
    assert_eq!(sampled.generate(no_sampling), greedy);

    sampled.set_generation_config("num_beams", json!(4));
    assert_refused(
        block_on(Tokenizer::read(&sampled.open())),
        &["generation_config.json", "num_beams"],
    );
}

/// Returns the tied model, with each tensor stored under all the names that `rename` gives for it.
fn renamed(rename: impl Fn(&str) -> Vec<String>) -> Files {
    let mut files = read_files(&fixture("tied"));
    let tensors = SafeTensors::deserialize(&files["model.safetensors"]).unwrap();
    let mut copies = Vec::new();
    for (name, tensor) in tensors.iter() {
        for new_name in rename(name) {
            copies.push((new_name, tensor.clone()));
        }
    }
    let bytes = safetensors::serialize(copies, None).unwrap();
    files.insert("model.safetensors".into(), bytes);
    files
}

fn checksum(files: Files) -> String {
    let opened = open_files(files).unwrap();
    let confirmed = block_on(opened.confirmed()).unwrap();
    block_on(confirmed.checksum()).unwrap()
}

fn with_both_tables() -> Files {
    renamed(|name| {
        if name == TABLE {
            vec![TABLE.into(), HEAD.into()]
        } else {
            vec![name.into()]
        }
    })
}

#[test]
fn the_same_weights_are_found_under_other_names_and_beside_stale_files() {
    let clean = read_files(&fixture("tied"));
    let mut beside_adapter = clean.clone();
    beside_adapter.insert("adapter_config.json".into(), b"{}".into());
    let mut once_quantized = clean.clone();
    edit_json(&mut once_quantized, "config.json", |config| {
        config["quantization_config"] = json!({ "load_in_4bit": true });
    });
    let expected = checksum(clean);
    for files in [
        with_both_tables(),
        renamed(|name| vec![name.replace(TABLE, HEAD)]),
        renamed(|name| vec![name.replace("model.", "")]),
        renamed(|name| vec![format!("_orig_mod.{name}")]),
        beside_adapter,
        once_quantized,
    ] {
        assert_eq!(checksum(files), expected);
    }
}

#[test]
fn a_head_that_differs_from_its_tied_table_in_one_row_is_used() {
    let is_tied = |files| {
        let artifact = quantized(&open_files(files).unwrap(), &quick("16a8w"));
        let network = &artifact.plan.network;
        network.is_tied(network.first_graph())
    };
    assert!(is_tied(with_both_tables()));

    let mut files = with_both_tables();
    let head = tensor_bytes(files.get_mut("model.safetensors").unwrap(), HEAD);
    // This flips the sign of the last weight.
    *head.last_mut().unwrap() ^= 0x80;
    assert!(!is_tied(files));
}

#[test]
fn weights_that_really_are_quantized_are_refused_by_their_method() {
    for (settings, method) in [
        (json!({ "quant_method": "gptq" }), "GPTQ"),
        (json!({ "quant_method": "awq" }), "AWQ"),
        (json!({ "load_in_4bit": true }), "bitsandbytes"),
    ] {
        let mut files = renamed(|name| vec![name.replace("q_proj.weight", "q_proj.qweight")]);
        edit_json(&mut files, "config.json", |config| {
            config["quantization_config"] = settings;
        });
        assert_refused(open_files(files), &[method, "original"]);
    }
}
