//! `hexquant estimate`: how fast a model will be on a chip, before there is a device or even a file.

use std::path::{Path, PathBuf};

use clap::Args;
use hexquant_core::calibrate::budget;
use hexquant_core::export::onnx::{Quantized, StandIn};
use hexquant_core::recipe::Plan;
use hexquant_core::{Result, ensure};
use hexquant_qnn::{CompileOptions, Estimate, Estimator, Runtime, Soc, files};
use serde_json::json;

use crate::display;
use crate::model::{self, HubArguments};
use crate::quantize::RecipeArguments;
use crate::terminal::{Bar, note, print};

#[derive(Args)]
pub struct EstimateArguments {
    /// A .hexq file, or a model that has yet to be quantized: its folder, or its Hugging Face id
    model: PathBuf,
    /// The chip, by number or name, such as QCS9100 or "X2 Elite"
    #[arg(long)]
    soc: Soc,
    #[command(flatten)]
    hub: HubArguments,
    #[command(flatten)]
    recipe: RecipeArguments,
    /// The tokens that the cache holds [default: 2048]
    #[arg(long, value_name = "N")]
    context: Option<usize>,
    /// The tokens of the prompt [default: 512]
    #[arg(long, value_name = "N")]
    prompt_tokens: Option<usize>,
    /// Print one JSON object
    #[arg(long)]
    json: bool,
}

pub async fn estimate(arguments: EstimateArguments) -> Result<()> {
    let model = arguments.open().await?;
    let runtime = Runtime::get(None)?;
    let options = CompileOptions {
        context: arguments.context,
        ..CompileOptions::default()
    };
    let bar = Bar::new();
    let on_progress = |share| bar.show("Estimating", share);
    let mut estimator = Estimator::new(runtime, &*model, arguments.soc, options)?;
    let estimate = estimator
        .estimate(arguments.prompt_tokens, &on_progress)
        .await?;
    drop(bar);
    print(&if arguments.json {
        format!("{}\n", json!(estimate))
    } else {
        describe(&estimate)
    })
}

impl EstimateArguments {
    async fn open(&self) -> Result<Box<dyn Quantized>> {
        if self.model.is_file() || has_artifact_extension(&self.model) {
            let name = self.model.display();
            ensure!(
                !self.recipe.is_given(),
                Input,
                "{name} has its formats already. Give the original model to try a recipe."
            );
            return Ok(Box::new(files::open_artifact(&self.model).await?));
        }
        let checkpoint = model::open(&self.model, &self.hub).await?;
        let mut plan = Plan::new(&checkpoint.config, &self.recipe.read().await?)?;
        if plan.recipe.budget.is_some() {
            note("The budget is spread evenly here. The file's own estimate may differ a little.");
            plan = budget::spend_evenly(&plan)?;
        }
        Ok(Box::new(StandIn::new(checkpoint.folder.name(), plan)?))
    }
}

fn has_artifact_extension(path: &Path) -> bool {
    path.extension()
        .is_some_and(|extension| extension.eq_ignore_ascii_case("hexq"))
}

fn describe(estimate: &Estimate) -> String {
    let Estimate {
        soc,
        context,
        prompt_tokens,
        first_token_ms,
        step_ms,
        step_rows,
        tokens_per_second,
        ..
    } = estimate;
    let memory = display::size(estimate.memory_bytes);
    let method = match (estimate.scaled_from, estimate.taken_as) {
        (_, Some(nearest)) => format!(
            "QNN can't price this chip, and Qualcomm publishes no speed for it. They are those of the nearest, {nearest}."
        ),
        (Some(other), None) => format!(
            "QNN can't price this chip, so they are scaled from {other}'s by Qualcomm's published speeds."
        ),
        (None, None) => "They come from the timing model in QNN's compiler.".into(),
    };
    format!(
        "First token       {first_token_ms:.0} ms, after a prompt of {prompt_tokens} tokens\n\
         Reply             {tokens_per_second:.0} tokens a second, and more where guesses are right\n\
         One step          {step_ms:.1} ms, for up to {step_rows} tokens\n\
         Memory            {memory}, with a context of {context}\n\n\
         These are estimates for {soc}, which leave out the CPU's work and heat. {method}\n"
    )
}
