use hexquant_core::text::Tokenizer;
use pollster::block_on;
use rand::RngExt;
use serde_json::json;

use crate::support::*;

fn tied() -> Files {
    read_files(&fixture("tied"))
}

#[test]
fn features_that_are_not_implemented_are_refused_by_name() {
    for (key, value, phrase) in [
        ("model_type", json!("gpt2"), "\"gpt2\" architecture"),
        (
            "architectures",
            json!(["LlamaForSequenceClassification"]),
            "LlamaForSequenceClassification",
        ),
        ("hidden_act", json!("gelu"), "hidden_act"),
        ("attention_bias", json!(true), "attention_bias"),
        ("sliding_window", json!(128), "sliding_window"),
        (
            "rope_scaling",
            json!({ "type": "yarn", "factor": 4.0 }),
            "yarn",
        ),
        ("partial_rotary_factor", json!(0.5), "partial_rotary_factor"),
        ("is_causal", json!(false), "is_causal"),
        ("num_hidden_layers", json!(1_000_000), "num_hidden_layers"),
        ("num_key_value_heads", json!(4), "multiple"),
    ] {
        let mut files = tied();
        edit_json(&mut files, "config.json", |config| config[key] = value);
        assert_refused(open_files(files), &["config.json", phrase]);
    }
}

#[test]
fn weights_that_do_not_fit_the_config_are_refused() {
    for (key, value, phrase) in [
        ("num_hidden_layers", 3, "lack model.layers.2."),
        ("num_hidden_layers", 1, "no part of"),
        ("vocab_size", 400, "shape"),
    ] {
        let mut files = tied();
        edit_json(&mut files, "config.json", |config| {
            config[key] = json!(value)
        });
        assert_refused(open_files(files), &[phrase]);
    }
}

#[test]
fn the_old_spelling_of_rope_is_the_same_model() {
    let mut files = tied();
    edit_json(&mut files, "config.json", |config| {
        config["rope_scaling"] = config["rope_parameters"].take();
        config["rope_theta"] = config["rope_scaling"]["rope_theta"].take();
        config["head_dim"].take();
    });
    assert_eq!(open_files(files).unwrap().config, tiny("tied").config);
}

#[test]
fn a_missing_or_truncated_file_is_named() {
    for name in ["config.json", "model.safetensors"] {
        let mut files = tied();
        files.remove(name);
        assert_refused(open_files(files), &[name, "missing"]);
    }
    for len in [0, 20, 100_000] {
        let mut files = tied();
        files.get_mut("model.safetensors").unwrap().truncate(len);
        assert_refused(open_files(files), &["model.safetensors", "Download"]);
    }
    let mut files = read_files(&fixture("untied"));
    let shard = files
        .keys()
        .find(|name| name.starts_with("model-00002"))
        .unwrap()
        .clone();
    files.remove(&shard);
    assert_refused(open_files(files), &[&shard, "missing"]);
}

#[test]
fn an_index_can_not_reach_outside_the_folder() {
    let mut files = read_files(&fixture("untied"));
    edit_json(&mut files, "model.safetensors.index.json", |index| {
        index["weight_map"]["lm_head.weight"] = json!("../other");
    });
    assert_refused(open_files(files), &["outside the folder"]);
}

#[test]
fn weights_that_are_not_numbers_are_refused() {
    let (mut files, name) = (tied(), "model.layers.1.mlp.up_proj.weight");
    tensor_bytes(files.get_mut("model.safetensors").unwrap(), name)[10..12].fill(0xff);
    assert_refused(
        quantized_bytes(cpu(), &open_files(files).unwrap(), &quick("16a4w")),
        &[name, "NaN"],
    );
}

#[test]
fn mutated_files_never_panic() {
    let (clean, mut random, mut refused) = (tied(), random(1), 0);
    for round in 0..600 {
        let (mut files, name) = (
            clean.clone(),
            ["model.safetensors", "config.json", "tokenizer_config.json"][round % 3],
        );
        let bytes = files.get_mut(name).unwrap();
        let place = random.random_range(0..bytes.len().min(2200));
        bytes[place] = if random.random() {
            random.random_range(b'0'..=b'9')
        } else {
            random.random()
        };
        refused += usize::from(
            open_files(files)
                .and_then(|checkpoint| block_on(Tokenizer::read_files(&checkpoint)))
                .is_err(),
        );
    }
    assert!(refused > 300, "only {refused} mutations were noticed");
}

#[test]
fn things_brought_by_mistake_are_named() {
    let pointer = "version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 269060552\n";
    let page = "\u{feff}\n<!DOCTYPE html><title>401</title>";
    let replaced = |name: &str, text: &str| {
        Files::from_iter(tied().into_iter().chain([(name.into(), text.into())]))
    };
    let alone = |name: &str, text: &str| Files::from([(name.into(), text.into())]);
    let mut unindexed = read_files(&fixture("untied"));
    unindexed.remove("model.safetensors.index.json");
    let foreign =
        |model| String::from_utf8(read_files(&fixture(model))["tokenizer.json"].clone()).unwrap();
    let mut too_many = read_files(&fixture("qwen2"));
    too_many.insert("tokenizer.json".into(), foreign("tied").into());
    let mut too_few = replaced("tokenizer.json", &foreign("qwen2"));
    edit_json(&mut too_few, "config.json", |config| {
        config["eos_token_id"] = json!(499)
    });
    for (files, phrases) in [
        (
            replaced("model.safetensors", pointer),
            ["model.safetensors is a Git LFS pointer", "git lfs pull"],
        ),
        (
            replaced("tokenizer.json", pointer),
            ["tokenizer.json is a Git LFS pointer", "git lfs pull"],
        ),
        (
            replaced("config.json", page),
            ["config.json is an HTML page", "token"],
        ),
        (
            replaced("chat_template.jinja", page),
            ["chat_template.jinja is an HTML page", "token"],
        ),
        (
            replaced("model.safetensors", "GGUF\x03"),
            ["is a GGUF file", "Hugging Face"],
        ),
        (
            alone("model-Q4_0.GGUF", "GGUF"),
            ["model-Q4_0.GGUF is a GGUF file", "Hugging Face"],
        ),
        (
            alone("adapter_model.safetensors", ""),
            ["LoRA adapter", "Merge"],
        ),
        (
            alone("adapter_config.json", "{}"),
            ["LoRA adapter", "Merge"],
        ),
        (
            unindexed,
            ["model.safetensors.index.json is missing", "needs"],
        ),
        // The settings add their own special tokens to each of these tokenizers.
        (
            too_many,
            ["501 tokens, but the model has 384", "own tokenizer"],
        ),
        (
            too_few,
            ["382 tokens, but the model has 500", "own tokenizer"],
        ),
    ] {
        assert_refused(
            open_files(files).and_then(|checkpoint| block_on(Tokenizer::read(&checkpoint))),
            &phrases,
        );
    }
}

#[test]
fn a_window_that_only_some_layers_have_is_refused() {
    let mut files = read_files(&fixture("qwen2"));
    edit_json(&mut files, "config.json", |config| {
        (config["layer_types"], config["sliding_window"]) = (json!(null), json!(8));
    });
    assert_eq!(
        open_files(files.clone()).unwrap().config,
        tiny("qwen2").config
    );
    edit_json(&mut files, "config.json", |config| {
        (config["use_sliding_window"], config["max_window_layers"]) = (json!(true), json!(1));
    });
    assert_refused(open_files(files), &["sliding_window"]);
}
