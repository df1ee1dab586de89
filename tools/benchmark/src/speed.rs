//! Prints the estimated speed of a few well-known shapes of model, beside that of ExecuTorch's form.

use std::path::Path;
use std::process::Command;

use hexquant_core::export::onnx::StandIn;
use hexquant_core::models::ModelConfig;
use hexquant_core::recipe::{Plan, Recipe};
use hexquant_core::{Result, error};
use hexquant_qnn::{CompileOptions, Estimator, Runtime, Soc};
use serde_json::{Value, json};

use crate::guesses;
use crate::random::{self, Size};

const LONG_PROMPT: usize = 512;
const SHORT_PROMPT: usize = 256;
/// After this prompt, a step needs the whole context.
const FULL_PROMPT: usize = 2047;

/// A model on a chip, and the baseline that was recorded for it. docs/performance.md says how.
struct Case {
    name: &'static str,
    config: Value,
    soc: &'static str,
    recorded: Baseline,
}

/// QNN's estimates for ExecuTorch's form of a model.
#[derive(Clone, Copy)]
struct Baseline {
    first_token_ms: f64,
    step_ms: f64,
}

fn cases() -> [Case; 4] {
    let case = |name, config, soc, first_token_ms, step_ms| Case {
        name,
        config,
        soc,
        recorded: Baseline {
            first_token_ms,
            step_ms,
        },
    };
    let one = random::config(Size::One);
    let three = random::config(Size::Three);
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
        case("Llama 3.2 1B", one.clone(), "QCS9100", 140.0, 20.3),
        case("Llama 3.2 1B", one, "X2 Elite", 63.0, 7.7),
        case("Llama 3.2 3B", three, "QCS9100", 323.0, 48.5),
        case("Qwen3 0.6B", qwen3, "QCS9100", 126.0, 14.6),
    ]
}

impl Case {
    /// Runs the `peer` command, if there is one, with the model's size and the chip's number.
    fn baseline(&self, peer: &[String], soc: Soc) -> Result<Baseline> {
        let Some((program, arguments)) = peer.split_first() else {
            return Ok(self.recorded);
        };
        let (_, size) = self.name.rsplit_once(' ').expect("a name ends with a size");
        let output = Command::new(program)
            .args(arguments)
            .args([size, &format!("soc_model={}", soc.model)])
            .output()
            .map_err(|cause| error!(Io, "{program} can't be started: {cause}"))?;
        // QNN's compiler may print lines of its own before the figures.
        let printed = String::from_utf8_lossy(&output.stdout);
        let last_line = printed.lines().last().unwrap_or_default();
        let figures: Value = serde_json::from_str(last_line).unwrap_or_default();
        let figure = |key: &str| {
            let complaint = String::from_utf8_lossy(&output.stderr);
            let missing = error!(Input, "{program} printed no {key}. {complaint}");
            figures[key].as_f64().ok_or(missing)
        };
        Ok(Baseline {
            first_token_ms: figure("first_token_ms_for_512")?,
            step_ms: figure("step_ms")?,
        })
    }
}

pub async fn table(guessing: Option<&Path>, peer: &[String]) -> Result<()> {
    let tokens_a_step = match guessing {
        Some(artifact) => guesses::count(artifact, None).await?,
        None => 1.0,
    };
    let runtime = Runtime::get(None)?;
    println!(
        "Estimates for 16a4w-block with a context of 2,048, in ms. The baseline's follow in brackets."
    );
    for case in cases() {
        let soc = case.soc.parse()?;
        let baseline = case.baseline(peer, soc)?;
        let config = ModelConfig::from_hugging_face(case.config)?;
        let plan = Plan::new(&config, &Recipe::preset("16a4w-block")?)?;
        let model = StandIn::new(case.name, plan)?;
        let mut estimator = Estimator::new(runtime, &model, soc, CompileOptions::default())?;
        let mut after = async |tokens| estimator.estimate(Some(tokens), &|_| ()).await;
        let first_token = after(LONG_PROMPT).await?.first_token_ms;
        let step = after(SHORT_PROMPT).await?.step_ms;
        let full_step = after(FULL_PROMPT).await?.step_ms;
        println!(
            "{:13} {:9} first token {first_token:5.1} ({:.0})   step {step:5.1} ({:.1})   \
             at a full context {full_step:5.1}   tokens a second {:3.0} ({:.0})",
            case.name,
            case.soc,
            baseline.first_token_ms,
            baseline.step_ms,
            1000.0 * tokens_a_step / step,
            1000.0 / baseline.step_ms
        );
    }
    Ok(())
}
