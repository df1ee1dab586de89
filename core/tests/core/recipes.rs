use hexquant_core::Result;
use hexquant_core::calibrate::{Options, forecast};
use hexquant_core::graph::OpKind;
use hexquant_core::quant::{BlockSize, KvFormat};
use hexquant_core::recipe::{Budget, Plan, QuantType, Recipe, Rule, preset_names};
use pollster::block_on;
use rand::RngExt;
use serde_json::json;

use crate::support::*;

fn plan(text: &str) -> Result<Plan> {
    Plan::new(&tiny("tied").config, &Recipe::from_toml(text, "mine.toml")?)
}

/// The format of the first tensor whose name holds `name`, and the rule that chose it.
fn format_of(plan: &Plan, name: &str) -> (String, String) {
    let tensor = plan
        .summary(0)
        .tensors
        .into_iter()
        .find(|tensor| tensor.name.contains(name))
        .unwrap();
    (tensor.format, tensor.rule)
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
        assert_eq!(
            format_of(&plan, name),
            (format.into(), rule.into()),
            "{name}"
        );
    }
}

#[test]
fn a_file_an_object_and_the_builder_say_the_same() {
    let file = recipe(
        "extends = '16a4w'\nrule = [{ op = 'Linear', path = 'mlp', type = '16A4W', granularity = 'Block', block = 16, priority = 2 }]",
    );
    let rule = json!({ "op": "linear", "path": "mlp", "type": "16a4w", "granularity": "block", "block": 16, "priority": 2 });
    let object = Recipe::from_json(json!({ "extends": "16a4w", "rule": [rule] })).unwrap();
    let rule = Rule::default()
        .op(OpKind::Linear)
        .path("mlp")
        .unwrap()
        .quant_type(QuantType::A16W4)
        .block(BlockSize::B16)
        .priority(2);
    assert_eq!(object.to_toml(), file.to_toml());
    assert_eq!(recipe("16a4w").with_rule(rule).to_toml(), file.to_toml());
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
        assert_refused(
            plan(&format!("extends = '16a4w-block'\n[[rule]]\n{rule}")),
            phrases,
        );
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
    let checkpoint = real_model("SmolLM2-135M-Instruct");
    let plans: Vec<_> = preset_names()
        .map(|name| (name, Plan::new(&checkpoint.config, &recipe(name)).unwrap()))
        .collect();
    let format = |preset, tensor| {
        format_of(
            &plans.iter().find(|(name, _)| *name == preset).unwrap().1,
            tensor,
        )
        .0
    };
    assert_eq!(
        format("executorch-llama3.2-1b", "layers.3.mlp.down"),
        "int8 per channel"
    );
    assert_eq!(
        format("executorch-llama3.2-1b", "layers.4.mlp.down"),
        "int4 block 32"
    );
    assert_eq!(
        format("executorch-llama3.2-3b", "layers.27.mlp.down"),
        "int8 per channel"
    );
    // Its head and embedding differ in format, so the tied table is stored twice.
    assert_eq!(
        format("executorch-qwen2.5-0.5b", "lm_head"),
        "int4 block 16"
    );
    assert_eq!(
        format("executorch-qwen2.5-0.5b", "embed_tokens"),
        "int8 per channel"
    );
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
        let predicted = block_on(forecast(&checkpoint, &options))
            .unwrap()
            .summary
            .file_bytes as f64
            / bytes.len() as f64;
        assert!(
            if name == "auto" {
                predicted >= 1.0
            } else {
                (predicted - 1.0).abs() < 0.01
            },
            "{name}: {predicted}"
        );
        let stored = open_artifact(bytes.clone()).unwrap().plan.recipe.to_toml();
        assert!(
            quantized_bytes(cpu(), &checkpoint, &quick(&stored)).unwrap() == bytes,
            "{name}"
        );
    }
}

#[test]
fn a_budget_is_kept_and_well_spent() {
    let checkpoint = tiny("tied");
    let with_budget = |text: &str, bytes| {
        quantized_bytes(
            cpu(),
            &checkpoint,
            &Options {
                recipe: recipe(text).with_budget(Budget::Bytes(bytes)),
                ..quick("auto")
            },
        )
    };
    let kl = |bytes| score(cpu(), &open_artifact(bytes).unwrap(), &checkpoint).kl;
    let smallest = quantized_bytes(cpu(), &checkpoint, &quick("16a4w")).unwrap();
    let (floor, mut error) = (smallest.len() as u64, kl(smallest));
    for extra in [10_000, 25_000, 200_000] {
        let bytes = with_budget("auto", floor + extra).unwrap();
        assert!(bytes.len() as u64 <= floor + extra);
        let previous = std::mem::replace(&mut error, kl(bytes));
        assert!(
            error < 0.9 * previous,
            "{extra} more bytes: {error} against {previous}"
        );
    }
    assert_refused(with_budget("auto", floor / 2), &["budget", "smallest"]);
    let pinned = with_budget(
        "extends = 'auto'\nrule = [{ path = 'q_proj', type = '16a4w' }]",
        floor + 200_000,
    )
    .unwrap();
    assert_eq!(
        format_of(&open_artifact(pinned).unwrap().plan, "q_proj").0,
        "int4 per channel"
    );
}

#[test]
fn the_examples_in_the_docs_work() {
    let (docs, checkpoint) = (include_str!("../../../docs/recipes.md"), tiny("tied"));
    let examples: Vec<_> = docs
        .split("```toml\n")
        .skip(1)
        .map(|rest| rest.split_once("```").unwrap().0)
        .collect();
    assert!(examples.len() >= 5);
    for example in examples {
        assert!(
            score(cpu(), &quantized(&checkpoint, &quick(example)), &checkpoint).kl < 0.03,
            "{example}"
        );
    }
}

#[test]
fn mutated_recipes_never_panic() {
    let (config, clean, mut random) = (tiny("tied").config, recipe("8a4w").to_toml(), random(1));
    let refused = (0..1000).filter(|_| {
        let mut bytes = clean.clone().into_bytes();
        bytes[random.random_range(0..clean.len())] = random.random_range(b'\n'..=b'~');
        Recipe::from_toml(&String::from_utf8(bytes).unwrap(), "a")
            .and_then(|recipe| Plan::new(&config, &recipe))
            .is_err()
    });
    assert!(refused.count() > 300);
}
