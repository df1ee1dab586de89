//! Recipes: how rules are chosen and refused, and the plans and budgets that follow from them.

use hexquant_core::Result;
use hexquant_core::calibrate::Effort;
use hexquant_core::graph::OpKind;
use hexquant_core::job::{Options, forecast};
use hexquant_core::quant::{BlockSize, KvFormat};
use hexquant_core::recipe::{Budget, Plan, QuantType, Recipe, Rule, TensorSummary, preset_names};
use pollster::block_on;
use rand::RngExt;
use serde_json::json;

use crate::support::*;

fn plan(text: &str) -> Result<Plan> {
    Plan::new(&tiny("tied").config, &Recipe::from_toml(text, "mine.toml")?)
}

/// The first tensor whose name holds `name`.
fn tensor_named(plan: &Plan, name: &str) -> TensorSummary {
    let mut tensors = plan.summary(0).tensors.into_iter();
    tensors.find(|tensor| tensor.name.contains(name)).unwrap()
}

#[test]
fn higher_priority_wins_and_then_the_later_rule() {
    let plan = plan(
        "extends = '16a4w-block'
         [[rule]]
         path = 'layers.0.mlp.down'
         type = '16a16w'
         priority = 1
         [[rule]]
         path = 'mlp'
         type = '16a8w'
         [[rule]]
         op = 'linear'
         path = 'up_proj'
         type = '16a4w'
         block = 16
         [[rule]]
         path = '.'
         observer = 'mse'",
    )
    .unwrap();
    for (name, format, rule) in [
        ("layers.0.mlp.down", "int16 per channel", "mine.toml:2"),
        ("layers.1.mlp.down", "int8 per channel", "mine.toml:6"),
        ("up_proj", "int4 block 16", "mine.toml:9"),
        ("q_proj", "int4 block 32", "16a4w-block:2"),
        ("embed_tokens", "int8 per channel", "16a4w-block:7"),
    ] {
        let tensor = tensor_named(&plan, name);
        assert_eq!(tensor.format, format, "{name}");
        assert_eq!(tensor.rule, rule, "{name}");
    }
}

#[test]
fn a_file_an_object_and_the_builder_say_the_same() {
    let file = recipe(
        "extends = '16a4w'
         [[rule]]
         op = 'Linear'
         path = 'mlp'
         type = '16A4W'
         granularity = 'Block'
         block = 16
         priority = 2",
    );
    let object = json!({
        "extends": "16a4w",
        "rule": [{
            "op": "linear",
            "path": "mlp",
            "type": "16a4w",
            "granularity": "block",
            "block": 16,
            "priority": 2,
        }],
    });
    let built = Rule::default()
        .op(OpKind::Linear)
        .path("mlp")
        .unwrap()
        .quant_type(QuantType::A16W4)
        .block(BlockSize::B16)
        .priority(2);
    assert_eq!(Recipe::from_json(object).unwrap().to_toml(), file.to_toml());
    assert_eq!(recipe("16a4w").with_rule(built).to_toml(), file.to_toml());
}

#[test]
fn errors_point_at_the_line() {
    for (rule, phrases) in [
        ("path = 'mlp'\ntipe = '16a8w'", &["mine.toml:4", "tipe"][..]),
        (
            "path = 'mlp('\ntype = '16a8w'",
            &["mine.toml:3", "regular expression"],
        ),
        (
            "op = 'liner'\ntype = '16a8w'",
            &["mine.toml:3", "liner", "linear"],
        ),
        (
            "path = 'mlp.dwn_proj'\ntype = '16a8w'",
            &[
                "mine.toml:2",
                "matches nothing",
                "model.layers.0.mlp.down_proj",
            ],
        ),
        (
            "path = 'q_proj'\nblock = 64",
            &[
                "mine.toml:2",
                "q_proj",
                "64 does not divide its width of 96",
            ],
        ),
        (
            "path = 'q_proj'\nblock = 24",
            &["mine.toml:2", "16, 32 or 64"],
        ),
        ("path = 'q_proj'\ntype = '16a2w'", &["mine.toml:4", "16a2w"]),
        (
            "path = 'q_proj'\ntype = '8a4w'\nblock = 32",
            &["mine.toml:2", "blocks only as 16a4w"],
        ),
        (
            "path = 'q_proj'\ntype = '16a8w'\ngranularity = 'block'",
            &["mine.toml:2", "blocks only as 16a4w"],
        ),
        (
            "path = 'q_proj'\ntype = 'fp16'\ngranularity = 'channel'",
            &["mine.toml:2", "fp16 has no scales"],
        ),
        (
            "path = 'self_attn'\ntype = '8a8w'\nkv = 'int16'",
            &["mine.toml:2", "16-bit attention"],
        ),
        (
            "path = 'q_proj'\nkv = 'int16'",
            &["mine.toml:2", "selects no cache"],
        ),
        (
            "op = 'kv-cache'\ntype = '16a16w'",
            &["mine.toml:2", "a cache has no type"],
        ),
        (
            "op = 'norm'\nblock = 16",
            &["mine.toml:2", "none of the model's weights"],
        ),
        ("type = '16a8w'", &["mine.toml:2", "needs `op` or `path`"]),
        ("path = 'mlp'", &["mine.toml:2", "sets nothing"]),
    ] {
        let text = format!("extends = '16a4w-block'\n[[rule]]\n{rule}");
        assert_refused(plan(&text), phrases);
    }
    assert_refused(
        plan("\nextends = 'best'"),
        &["mine.toml:2", "no preset \"best\"", "16a4w-block"],
    );
    assert_refused(plan("budget = '90 MiB'"), &["mine.toml:1", "not a size"]);
    assert_refused(plan(""), &["extends"]);
}

#[test]
fn every_preset_plans_for_a_real_model() {
    let config = real_model(SMOLLM2).config;
    let plan_of = |preset: &str| Plan::new(&config, &recipe(preset)).unwrap();
    for preset in preset_names() {
        plan_of(preset);
    }
    for (model, tensor, format) in [
        ("llama3.2-1b", "layers.3.mlp.down", "int8 per channel"),
        ("llama3.2-1b", "layers.4.mlp.down", "int4 block 32"),
        ("llama3.2-3b", "layers.27.mlp.down", "int8 per channel"),
        // This one's head and embedding differ in format, so the tied table is stored twice.
        ("qwen2.5-0.5b", "lm_head", "int4 block 16"),
        ("qwen2.5-0.5b", "embed_tokens", "int8 per channel"),
    ] {
        let plan = plan_of(&format!("executorch-{model}"));
        let found = tensor_named(&plan, tensor).format;
        assert_eq!(found, format, "{model}, {tensor}");
    }
}

#[test]
fn the_plan_predicts_the_size_and_the_stored_recipe_reproduces_the_file() {
    let checkpoint = tiny("tied");
    for name in ["16a4w-block", "16a8w", "executorch-llama3.2-3b", "auto"] {
        let options = Options {
            recipe: recipe(name).with_kv(KvFormat::Int8PerToken),
            ..quick(name)
        };
        let bytes = quantized_bytes(cpu(), &checkpoint, &options).unwrap();
        let predicted = block_on(forecast(&checkpoint, &options)).unwrap();
        let ratio = predicted.summary.file_bytes as f64 / bytes.len() as f64;
        if options.recipe.budget.is_some() {
            // With a budget, the forecast is the most that the file will take.
            assert!(ratio >= 1.0, "{name}: {ratio}");
        } else {
            assert!((ratio - 1.0).abs() < 0.01, "{name}: {ratio}");
        }

        let stored = open_artifact(bytes.clone()).unwrap().plan.recipe.to_toml();
        let again = quantized_bytes(cpu(), &checkpoint, &quick(&stored)).unwrap();
        assert!(again == bytes, "{name}");
    }
}

#[test]
fn a_budget_is_kept_and_well_spent() {
    let checkpoint = tiny("tied");
    let with_budget = |text: &str, bytes| {
        let options = Options {
            recipe: recipe(text).with_budget(Budget::Bytes(bytes)),
            ..quick("auto")
        };
        quantized_bytes(cpu(), &checkpoint, &options)
    };
    let kl = |file| score(cpu(), &open_artifact(file).unwrap(), &checkpoint).kl;

    let smallest = quantized_bytes(cpu(), &checkpoint, &quick("16a4w")).unwrap();
    let least_bytes = smallest.len() as u64;
    let mut previous_kl = kl(smallest);
    for extra in [10_000, 25_000, 200_000] {
        let file = with_budget("auto", least_bytes + extra).unwrap();
        assert!(file.len() as u64 <= least_bytes + extra);
        let found = kl(file);
        assert!(
            found < 0.9 * previous_kl,
            "{extra} more bytes: {found} against {previous_kl}"
        );
        previous_kl = found;
    }
    let too_small = with_budget("auto", least_bytes / 2);
    assert_refused(too_small, &["budget", "smallest"]);

    // A layer that a rule names keeps its format, however much there is to spend.
    let pinning = "extends = 'auto'\nrule = [{ path = 'q_proj', type = '16a4w' }]";
    let file = with_budget(pinning, least_bytes + 200_000).unwrap();
    let pinned = tensor_named(&open_artifact(file).unwrap().plan, "q_proj");
    assert_eq!(pinned.format, "int4 per channel");
}

#[test]
fn a_budget_in_bytes_may_shrink_the_table_and_the_head() {
    const TABLES: [&str; 2] = ["embed_tokens", "lm_head"];
    for (model, effort) in [("tied", Effort::Fast), ("llama2", Effort::Standard)] {
        let checkpoint = with_large_vocabulary(model);
        let with_budget = |text: &str, bytes| {
            let options = Options {
                recipe: recipe(text).with_budget(Budget::Bytes(bytes)),
                effort,
                ..quick("auto")
            };
            quantized_bytes(cpu(), &checkpoint, &options)
        };
        let table_bits = |file| {
            let plan = open_artifact(file).unwrap().plan;
            let tensors = plan.summary(0).tensors.into_iter();
            let tables =
                tensors.filter(|tensor| TABLES.iter().any(|name| tensor.name.contains(name)));
            tables
                .map(|table| table.bits_per_weight)
                .fold(f64::MAX, f64::min)
        };
        // No file with 8-bit tables is smaller than this.
        let least_bytes = quantized_bytes(cpu(), &checkpoint, &quick("16a4w"))
            .unwrap()
            .len() as u64;

        let small = with_budget("auto", least_bytes * 9 / 10).unwrap();
        assert!(small.len() as u64 <= least_bytes * 9 / 10);
        assert!(table_bits(small) < 8.0, "{model}");
        assert!(
            table_bits(with_budget("auto", 2 * least_bytes).unwrap()) >= 8.0,
            "{model}"
        );

        // The user's own rule for one end of a tied table holds for the other end too.
        let pinning = "extends = 'auto'\nrule = [{ op = 'head', type = '16a8w' }]";
        let pinned = with_budget(pinning, least_bytes * 9 / 10);
        assert_eq!(pinned.is_err(), model == "tied");
    }
}

#[test]
fn the_examples_in_the_docs_work() {
    let docs = include_str!("../../../docs/recipes.md");
    let mut examples = Vec::new();
    for after_fence in docs.split("```toml\n").skip(1) {
        let (example, _) = after_fence.split_once("```").unwrap();
        examples.push(example);
    }
    assert!(examples.len() >= 5);
    let checkpoint = tiny("tied");
    for example in examples {
        assert!(kl_of(&checkpoint, &quick(example)) < 0.03, "{example}");
    }
}

#[test]
fn mutated_recipes_never_panic() {
    let config = tiny("tied").config;
    let clean = recipe("8a4w").to_toml();
    let mut random = random(1);
    let mut refused = 0;
    for _ in 0..1000 {
        let mut bytes = clean.clone().into_bytes();
        bytes[random.random_range(0..clean.len())] = random.random_range(b'\n'..=b'~');
        let text = String::from_utf8(bytes).unwrap();
        let planned = Recipe::from_toml(&text, "a").and_then(|recipe| Plan::new(&config, &recipe));
        if planned.is_err() {
            refused += 1;
        }
    }
    assert!(refused > 300, "only {refused} mutations were noticed");
}
