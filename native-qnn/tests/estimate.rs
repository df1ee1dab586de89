//! Estimates of speed. QNN's timing model is deterministic, so these figures don't depend on the machine or its load.
//!
//! They have a program of their own, because the emulator's tests keep their process on another chip.

use hexquant_core::export::onnx::{Quantized, StandIn};
use hexquant_core::models::ModelConfig;
use hexquant_core::quant::KvFormat;
use hexquant_core::recipe::{Plan, Recipe};
use hexquant_qnn::{CompileOptions, Estimate, Estimator, Platform, Result, Runtime, install};
use pollster::block_on;
use serde_json::json;

/// A time may grow to this many times its recorded size. If a change improves one, record the new figure.
const TOLERANCE: f64 = 1.05;

/// One layer of Llama 3.2 1B, and a head that is too small to matter.
fn one_layer() -> StandIn {
    one_layer_with(&Recipe::preset("16a4w-block").unwrap())
}

fn one_layer_with(recipe: &Recipe) -> StandIn {
    let config = json!({
        "model_type": "llama",
        "vocab_size": 1024,
        "hidden_size": 2048,
        "intermediate_size": 8192,
        "num_hidden_layers": 1,
        "num_attention_heads": 32,
        "num_key_value_heads": 8,
        "tie_word_embeddings": true,
    });
    let config = ModelConfig::from_hugging_face(config).unwrap();
    let plan = Plan::new(&config, recipe).unwrap();
    StandIn::new("one layer", plan).unwrap()
}

fn estimator<'a>(model: &'a StandIn, soc: &str) -> Result<Estimator<'a>> {
    install(Platform::host()?, None)?;
    Estimator::new(
        Runtime::get(None)?,
        model,
        soc.parse()?,
        CompileOptions::default(),
    )
}

fn after(estimator: &mut Estimator, prompt_tokens: usize) -> Estimate {
    block_on(estimator.estimate(Some(prompt_tokens), &|_| ())).unwrap()
}

#[track_caller]
fn assert_holds(name: &str, milliseconds: f64, recorded: f64) {
    let figures = format!("{name} takes {milliseconds:.3} ms, and was recorded as {recorded:.3}");
    println!("{figures}");
    assert!(milliseconds < TOLERANCE * recorded, "{figures}");
    // A time that falls far has probably left some work out.
    assert!(milliseconds > recorded / TOLERANCE.powi(4), "{figures}");
}

#[test]
fn a_layer_of_llama_is_as_fast_as_was_recorded() {
    let model = one_layer();
    let mut estimator = estimator(&model, "QCS9100").unwrap();
    let short = after(&mut estimator, 256);
    assert_holds("a short prompt", short.first_token_ms, 2.819);
    assert_holds("a step after it", short.step_ms, 0.830);
    assert_eq!(short.step_rows, 4);
    let long = after(&mut estimator, 2047);
    assert_holds("a long prompt", long.first_token_ms, 29.847);
    assert_holds("a step after it", long.step_ms, 0.995);

    let too_long = block_on(estimator.estimate(Some(2048), &|_| ()));
    assert!(
        too_long
            .unwrap_err()
            .message
            .contains("from 1 to 2047 tokens")
    );
}

/// If the lowering changes enough to fail this, fit the constants in `core/src/recipe/speed.rs` again.
#[test]
fn a_plans_rough_estimate_is_near_qnns() {
    const MOST_ERROR: f64 = 0.15;
    for (preset, kv) in [
        ("16a4w", KvFormat::Int8),
        ("16a4w-block", KvFormat::Int16),
        ("16a8w", KvFormat::Int8),
    ] {
        let model = one_layer_with(&Recipe::preset(preset).unwrap().with_kv(kv));
        let rough = model.plan().estimated_step_ms().unwrap();
        let priced = after(&mut estimator(&model, "QCS9100").unwrap(), 512).step_ms;
        let figures = format!("{preset}: {rough:.3} ms, against {priced:.3}");
        println!("{figures}");
        assert!((rough / priced - 1.0).abs() < MOST_ERROR, "{figures}");
    }
}

#[test]
fn a_chip_with_no_figure_to_go_by_is_refused_with_those_that_have_one() {
    let model = one_layer();
    assert!(estimator(&model, "8 Gen 3").is_ok());
    let refusal = estimator(&model, "7s Gen 3").err().unwrap().message;
    assert!(
        refusal.contains("SM7635") && refusal.contains("SM8750"),
        "{refusal}"
    );
}
