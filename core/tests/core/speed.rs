//! The rough estimate of a step's time, and a budget that keeps within one.

use hexquant_core::calibrate::budget::spend_evenly;
use hexquant_core::job::forecast;
use hexquant_core::models::ModelConfig;
use hexquant_core::quant::WeightFormat;
use hexquant_core::recipe::Plan;
use pollster::block_on;
use serde_json::json;

use crate::support::*;

/// Four layers of Llama 3.2 1B and its head, with any budget spent evenly.
fn llama_1b(text: &str) -> hexquant_core::Result<Plan> {
    let config = ModelConfig::from_hugging_face(json!({
        "model_type": "llama",
        "vocab_size": 128_256,
        "hidden_size": 2048,
        "intermediate_size": 8192,
        "num_hidden_layers": 4,
        "num_attention_heads": 32,
        "num_key_value_heads": 8,
        "tie_word_embeddings": true,
    }))?;
    spend_evenly(&Plan::new(&config, &recipe(text))?)
}

fn step_ms(text: &str) -> f64 {
    llama_1b(text).unwrap().estimated_step_ms().unwrap()
}

#[test]
fn a_forecast_estimates_the_step_of_the_file_that_a_budget_makes() {
    let checkpoint = tiny("tied");
    let options = quick("extends = 'auto'\nbudget = '9bits'");
    let predicted = block_on(forecast(&checkpoint, &options)).unwrap().summary;
    let made = quantized(&checkpoint, &options).summary();
    assert_eq!(predicted.estimated_step_ms, made.estimated_step_ms);
    assert!(made.estimated_step_ms.is_some());

    let codec = block_on(forecast(&tiny("mimi"), &quick("auto"))).unwrap();
    assert_eq!(codec.summary.estimated_step_ms, None);
}

#[test]
fn a_limit_on_the_step_is_kept_and_used() {
    let fastest = step_ms("16a4w");
    let slowest = step_ms("16a8w");
    for share in [0.0, 0.02, 0.1, 0.3, 0.4] {
        let limit = fastest + share * (slowest - fastest);
        let found = step_ms(&format!(
            "extends = 'auto'\nbudget = '9bits'\nmax_step_ms = {limit}"
        ));
        assert!(
            found <= limit && found > 0.97 * limit,
            "{found} of {limit} ms"
        );
    }
    // The layers alone would fit at 8 bits, but the head would then slow down too.
    let limit = 0.99 * slowest;
    let found = step_ms(&format!(
        "extends = 'auto'\nbudget = '9bits'\nmax_step_ms = {limit}"
    ));
    assert!(found <= limit, "{found} of {limit} ms");
}

#[test]
fn both_limits_hold_at_once() {
    const BITS: f64 = 4.2;
    let limit = 1.02 * step_ms("16a4w");
    let text = format!("extends = 'auto'\nbudget = '{BITS}bits'");
    assert!(step_ms(&text) > limit);
    let plan = llama_1b(&format!("{text}\nmax_step_ms = {limit}")).unwrap();
    let summary = plan.summary(0);
    assert!(summary.estimated_step_ms.unwrap() <= limit);
    assert!(summary.bits_per_weight <= BITS);
    let mut formats = plan.weights().map(|(id, ..)| plan.format(id));
    assert!(formats.any(|format| matches!(format, WeightFormat::Lpbq(_))));
}

#[test]
fn more_time_buys_less_error() {
    let checkpoint = tiny("tied");
    let estimate = |preset| {
        let plan = Plan::new(&checkpoint.config, &recipe(preset)).unwrap();
        plan.estimated_step_ms().unwrap()
    };
    let fastest = estimate("16a4w");
    let slowest = estimate("16a8w");
    let mut previous_kl = kl_of(&checkpoint, &quick("16a4w"));
    for share in [0.3, 0.7] {
        let limit = fastest + share * (slowest - fastest);
        let text = format!("extends = 'auto'\nbudget = '10bits'\nmax_step_ms = {limit}");
        let artifact = quantized(&checkpoint, &quick(&text));
        assert!(artifact.summary().estimated_step_ms.unwrap() <= limit);
        let kl = score(cpu(), &artifact, &checkpoint).kl;
        assert!(kl < 0.9 * previous_kl, "{kl} against {previous_kl}");
        previous_kl = kl;
    }
}

#[test]
fn a_limit_that_can_not_work_is_refused() {
    for (text, phrase) in [
        (
            "extends = 'auto'\nmax_step_ms = 1",
            "smallest formats take an estimated",
        ),
        ("extends = 'auto'\nmax_step_ms = -3", "a positive number"),
        ("extends = 'auto'\nmax_step_ms = nan", "a positive number"),
        (
            "extends = '16a4w-block'\nmax_step_ms = 20",
            "Give a budget too",
        ),
    ] {
        assert_refused(llama_1b(text), &[phrase]);
    }
    let for_codec = recipe("extends = 'auto'\nmax_step_ms = 20");
    assert_refused(
        Plan::new(&tiny("mimi").config, &for_codec),
        &["only for language models"],
    );
}
