//! Prints the estimated speed of a few well-known shapes of model, beside that of ExecuTorch's form.

use hexquant_core::Result;
use hexquant_core::export::onnx::StandIn;
use hexquant_core::models::ModelConfig;
use hexquant_core::recipe::{Plan, Recipe};
use hexquant_qnn::{CompileOptions, Estimator, Runtime};
use serde_json::{Value, json};

use crate::random::{self, Size};

const LONG_PROMPT: usize = 512;
const SHORT_PROMPT: usize = 256;
/// After this prompt, a step needs the whole context.
const FULL_PROMPT: usize = 2047;

/// A model on a chip, and QNN's estimates for ExecuTorch's form of it. docs/performance.md says how they were made.
struct Case {
    name: &'static str,
    config: Value,
    soc: &'static str,
    baseline_first_token_ms: f64,
    baseline_step_ms: f64,
}

fn cases() -> [Case; 4] {
    let case = |name, config, soc, baseline_first_token_ms, baseline_step_ms| Case {
        name,
        config,
        soc,
        baseline_first_token_ms,
        baseline_step_ms,
    };
    let qwen3 = json!({
        "model_type": "qwen3",
        "vocab_size": 151_936,
        "hidden_size": 1024,
        "intermediate_size": 3072,
        "num_hidden_layers": 28,
        "num_attention_heads": 16,
        "num_key_value_heads": 8,
        "tie_word_embeddings": true,
    });
    [
        case(
            "Llama 3.2 1B",
            random::config(Size::One),
            "QCS9100",
            140.0,
            20.3,
        ),
        case(
            "Llama 3.2 1B",
            random::config(Size::One),
            "X2 Elite",
            63.0,
            7.7,
        ),
        case(
            "Llama 3.2 3B",
            random::config(Size::Three),
            "QCS9100",
            323.0,
            48.5,
        ),
        case("Qwen3 0.6B", qwen3, "QCS9100", 126.0, 14.6),
    ]
}

pub async fn table() -> Result<()> {
    let runtime = Runtime::get(None)?;
    println!(
        "Estimates for 16a4w-block with a context of 2,048, in ms. The baseline's follow in brackets."
    );
    for case in cases() {
        let config = ModelConfig::from_hugging_face(case.config)?;
        let plan = Plan::new(&config, &Recipe::preset("16a4w-block")?)?;
        let model = StandIn::new(case.name, plan)?;
        let mut estimator = Estimator::new(
            runtime,
            &model,
            case.soc.parse()?,
            CompileOptions::default(),
        )?;
        let first_token = estimator
            .estimate(Some(LONG_PROMPT), &|_| ())
            .await?
            .first_token_ms;
        let step = estimator
            .estimate(Some(SHORT_PROMPT), &|_| ())
            .await?
            .step_ms;
        let full_step = estimator
            .estimate(Some(FULL_PROMPT), &|_| ())
            .await?
            .step_ms;
        println!(
            "{:13} {:9} first token {first_token:4.0} ({:.0})   step {step:5.1} ({:.1})   step at a full context {full_step:5.1}",
            case.name, case.soc, case.baseline_first_token_ms, case.baseline_step_ms
        );
    }
    Ok(())
}
