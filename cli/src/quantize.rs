//! `hexquant quantize` and `hexquant plan`.

use std::cell::Cell;
use std::path::{Path, PathBuf};

use clap::Args;
use clap::builder::{PossibleValuesParser, TypedValueParser};
use hexquant_core::artifact::has_signature;
use hexquant_core::backend::{self, DeviceChoice};
use hexquant_core::calibrate::{self, Effort, Options, Progress, Stage};
use hexquant_core::checkpoint::{Checkpoint, LearnedRotations};
use hexquant_core::io::read_text;
use hexquant_core::quant::KvFormat;
use hexquant_core::recipe::{Budget, Recipe};
use hexquant_core::report::Grade;
use hexquant_core::{Result, ensure};
use hexquant_qnn::files;
use hexquant_qnn::output::OutputFile;
use serde::de::DeserializeOwned;
use serde_json::json;

use crate::arguments::WindowArguments;
use crate::model::{self, HubArguments};
use crate::terminal::{Bar, note, print};
use crate::workspace::DiskWorkspace;
use crate::{display, inputs};

/// Parses one of the core's enums by the names that recipes and the npm package use.
fn one_of<T: DeserializeOwned + Clone + Send + Sync + 'static>(
    names: &'static [&str],
) -> impl TypedValueParser<Value = T> {
    PossibleValuesParser::new(names)
        .try_map(|name| serde_json::from_value(name.to_lowercase().into()))
}

#[derive(Args)]
pub struct PlanArguments {
    /// A model's folder, in Hugging Face's layout or Meta's, or its Hugging Face id or address
    model: PathBuf,
    #[command(flatten)]
    hub: HubArguments,
    /// A rotation that SpinQuant learned for this model, in place of ours
    #[arg(long, value_name = "R.bin")]
    rotation: Option<PathBuf>,
    /// The calibration activations to hold in memory. The rest wait on disk [default: 400MB]
    #[arg(long, value_name = "SIZE", value_parser = parse_size)]
    activation_memory: Option<u64>,
    /// A preset (auto, 16a4w-block, 16a4w, 16a8w, 16a16w, 8a8w, 8a4w, mimi-w4-conv8) or a TOML file
    #[arg(long, default_value = "auto", value_name = "NAME|FILE")]
    recipe: String,
    /// Choose formats by measurement, for the least error within this file size, such as 91.7MB
    #[arg(long, value_name = "SIZE")]
    budget: Option<Budget>,
    #[arg(long, default_value = "standard", ignore_case = true, value_parser = one_of::<Effort>(&["fast", "standard", "max"]))]
    effort: Effort,
    /// The KV cache's format, in place of the recipe's
    #[arg(long, ignore_case = true, value_parser = one_of::<KvFormat>(&["int8", "int8-per-token", "int16"]))]
    kv: Option<KvFormat>,
    #[command(flatten)]
    windows: WindowArguments,
    /// Print one JSON object
    #[arg(long)]
    json: bool,
}

#[derive(Args)]
pub struct QuantizeArguments {
    #[command(flatten)]
    plan: PlanArguments,
    #[arg(short, long, value_name = "A.hexq")]
    output: PathBuf,
    /// Replace the output even if hexquant did not make it
    #[arg(long)]
    force: bool,
    /// Your own calibration data: text, conversations, or audio for a codec, as a file or a folder
    #[arg(long, value_name = "PATH")]
    calib: Option<PathBuf>,
    /// Use only that text, with none of the built-in chat. It is for comparing with other quantizers
    #[arg(long, requires = "calib")]
    calib_only: bool,
    #[arg(long, default_value = "auto", ignore_case = true, value_parser = one_of::<DeviceChoice>(&["auto", "cpu", "gpu"]))]
    device: DeviceChoice,
    /// Chooses the rotations
    #[arg(long, default_value_t = 0)]
    seed: u64,
    /// Skip scoring the result
    #[arg(long)]
    no_report: bool,
}

fn parse_size(text: &str) -> std::result::Result<u64, &'static str> {
    if let Ok(Budget::Bytes(bytes)) = text.parse() {
        Ok(bytes)
    } else {
        Err("write it as 800MB or 2GB")
    }
}

impl PlanArguments {
    async fn checkpoint(&self) -> Result<Checkpoint> {
        let mut checkpoint = model::open(&self.model, &self.hub).await?;
        if let Some(path) = &self.rotation {
            checkpoint.rotations =
                Some(LearnedRotations::read(files::open(path)?, &checkpoint.config).await?);
        }
        Ok(checkpoint)
    }
    async fn options(&self) -> Result<Options> {
        let path = Path::new(&self.recipe);
        let meant_as_file = path.is_file()
            || self.recipe.contains(['/', '\\'])
            || self.recipe.to_lowercase().ends_with(".toml");
        let recipe = match Recipe::preset(&self.recipe) {
            Err(_) if meant_as_file => {
                Recipe::from_toml(&read_text(&*files::open(path)?).await?, &self.recipe)?
            }
            preset => preset?,
        };
        let defaults = Options::new(recipe.overridden(self.budget, self.kv));
        let activation_memory = self.activation_memory.unwrap_or(defaults.activation_memory);
        Ok(Options {
            effort: self.effort,
            windows: self.windows.wanted(),
            activation_memory,
            ..defaults
        })
    }
}

pub async fn plan(arguments: PlanArguments) -> Result<()> {
    let checkpoint = arguments.checkpoint().await?;
    let forecast = calibrate::forecast(&checkpoint, &arguments.options().await?).await?;
    if arguments.json {
        return print(&format!("{}\n", json!(forecast)));
    }
    let summary = display::summary(
        &forecast.summary,
        if forecast.budget.is_some() {
            "at most "
        } else {
            ""
        },
    );
    let [memory, disk] =
        [forecast.quantize_memory_bytes, forecast.quantize_disk_bytes].map(display::size);
    print(&format!(
        "{summary}Quantizing needs  about {memory} of memory, and {disk} of disk\n"
    ))
}

async fn artifact_output(path: &Path, force: bool) -> Result<OutputFile> {
    OutputFile::new(path, |start, _| has_signature(start), force).await
}

pub async fn quantize(arguments: QuantizeArguments) -> Result<()> {
    let QuantizeArguments {
        plan,
        output,
        force,
        calib,
        calib_only,
        device,
        seed,
        no_report,
    } = arguments;
    let checkpoint = plan.checkpoint().await?;
    let mut options = Options {
        seed,
        report: !no_report,
        calibration_only: calib_only,
        ..plan.options().await?
    };
    if let Some(path) = calib {
        let paths = inputs::expand(&path, checkpoint.config.codec().is_ok())?;
        options.calibration = inputs::sources(&paths)?;
    }
    let (backend, bar, announced) = (backend::open(device).await?, Bar::new(), Cell::new(false));
    let mut file = artifact_output(&output, force).await?;
    let workspace = DiskWorkspace::new(file.staging()?);
    let (model, device) = (plan.model.display(), backend.info());
    note(&format!(
        "Quantizing {model} on {device}. If it is stopped, the same command resumes it."
    ));
    let on_progress = |Progress {
                           stage,
                           fraction,
                           resumed,
                           ..
                       }| {
        if resumed && !announced.replace(true) {
            note(&format!(
                "Resuming an earlier run, at {:.0}%",
                100.0 * fraction
            ));
        }
        match stage {
            Stage::Download => bar.show("Downloading", fraction),
            Stage::Measure => bar.show("Measuring", fraction),
            Stage::Quantize => bar.show("Quantizing", fraction),
            Stage::Report => bar.show("Scoring", fraction),
        }
    };
    let outcome =
        calibrate::quantize(backend, &checkpoint, &options, &workspace, &on_progress).await;
    drop((bar, checkpoint));
    match outcome {
        Ok(None) => {}
        Ok(Some(failure)) => note(&format!(
            "warning: the file is sound, but has no report: {failure}"
        )),
        Err(failure) => return Err(workspace.abandon(failure)),
    }

    let (summary, report) = files::open_artifact(&workspace.draft())
        .await
        .map(|draft| (draft.summary(), draft.report))?;
    let is_ruined = report
        .as_ref()
        .is_some_and(|report| report.grade == Grade::Ruined);
    let mut kept = String::new();
    if is_ruined && file.is_taken() {
        kept = format!(" {} is as it was.", file.name);
        let aside = artifact_output(&output.with_extension("ruined.hexq"), false).await;
        file = aside.map_err(|failure| workspace.kept(&failure))?;
    }
    workspace.publish(&file).await?;
    print(&match plan.json {
        true => format!(
            "{}\n",
            json!({ "file_bytes": summary.file_bytes, "bits_per_weight": summary.bits_per_weight, "report": report })
        ),
        false => format!(
            "Wrote {}: {}, {:.2} bits a linear weight\n{}",
            file.name,
            display::size(summary.file_bytes),
            summary.bits_per_weight,
            report.as_ref().map(display::report).unwrap_or_default()
        ),
    })?;
    let name = &file.name;
    ensure!(
        !is_ruined,
        Recipe,
        "{name} was written, but the model in it is ruined. Its report says what to try.{kept}"
    );
    Ok(())
}
