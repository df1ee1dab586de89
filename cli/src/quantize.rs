//! `hexquant quantize` and `hexquant plan`.

use std::cell::Cell;
use std::path::{Path, PathBuf};

use clap::Args;
use clap::builder::{PossibleValuesParser, TypedValueParser};
use hexquant_core::artifact::has_signature;
use hexquant_core::backend::{self, DeviceChoice};
use hexquant_core::calibrate::Effort;
use hexquant_core::checkpoint::{Checkpoint, LearnedRotations};
use hexquant_core::io::read_text;
use hexquant_core::job::{self, Options, Progress, Stage};
use hexquant_core::quant::KvFormat;
use hexquant_core::recipe::{Budget, Recipe, Summary};
use hexquant_core::report::{Grade, Report};
use hexquant_core::{Result, ensure, error};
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
pub struct RecipeArguments {
    /// A preset (auto, 16a4w-block, 16a4w, 16a8w, 16a16w, 8a8w, 8a4w, mimi-w4-conv8) or a TOML file [default: auto]
    #[arg(long, value_name = "NAME|FILE")]
    recipe: Option<String>,
    /// Choose formats by measurement, for the least error within this file size, such as 91.7MB
    #[arg(long, value_name = "SIZE")]
    budget: Option<Budget>,
    /// Keep what the budget chooses within this estimated time for a step of a reply, as `plan` shows it
    #[arg(long, value_name = "MS")]
    max_step_ms: Option<f64>,
    /// The KV cache's format, in place of the recipe's
    #[arg(long, ignore_case = true, value_parser = one_of::<KvFormat>(&["int8", "int8-per-token", "int16"]))]
    kv: Option<KvFormat>,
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
    #[command(flatten)]
    recipe: RecipeArguments,
    #[arg(long, default_value = "standard", ignore_case = true, value_parser = one_of::<Effort>(&["fast", "standard", "max"]))]
    effort: Effort,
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
    match text.parse() {
        Ok(Budget::Bytes(bytes)) => Ok(bytes),
        _ => Err("write it as 800MB or 2GB"),
    }
}

impl RecipeArguments {
    pub fn is_given(&self) -> bool {
        self.recipe.is_some()
            || self.budget.is_some()
            || self.max_step_ms.is_some()
            || self.kv.is_some()
    }

    pub async fn read(&self) -> Result<Recipe> {
        let mut recipe = read_recipe(self.recipe.as_deref().unwrap_or("auto")).await?;
        recipe.max_step_ms = self.max_step_ms.or(recipe.max_step_ms);
        Ok(recipe.overridden(self.budget, self.kv))
    }
}

/// A preset's name wins over a file of the same name.
async fn read_recipe(name: &str) -> Result<Recipe> {
    let preset = Recipe::preset(name);
    let path = Path::new(name);
    let is_meant_as_file =
        path.is_file() || name.contains(['/', '\\']) || name.to_lowercase().ends_with(".toml");
    if preset.is_ok() || !is_meant_as_file {
        return preset;
    }
    let text = read_text(&*files::open(path)?).await?;
    Recipe::from_toml(&text, name)
}

impl PlanArguments {
    async fn checkpoint(&self) -> Result<Checkpoint> {
        let mut checkpoint = model::open(&self.model, &self.hub).await?;
        if let Some(path) = &self.rotation {
            let file = files::open(path)?;
            let rotations = LearnedRotations::read(file, &checkpoint.config).await?;
            checkpoint.rotations = Some(rotations);
        }
        Ok(checkpoint)
    }

    async fn options(&self) -> Result<Options> {
        let mut options = Options::new(self.recipe.read().await?);
        options.effort = self.effort;
        options.windows = self.windows.wanted();
        if let Some(bytes) = self.activation_memory {
            options.activation_memory = bytes;
        }
        Ok(options)
    }
}

impl QuantizeArguments {
    async fn options(&self, checkpoint: &Checkpoint) -> Result<Options> {
        let mut options = self.plan.options().await?;
        options.seed = self.seed;
        options.report = !self.no_report;
        options.calibration_only = self.calib_only;
        if let Some(path) = &self.calib {
            let paths = inputs::expand(path, &checkpoint.config)?;
            options.calibration = inputs::sources(&paths)?;
        }
        Ok(options)
    }
}

pub async fn plan(arguments: PlanArguments) -> Result<()> {
    let checkpoint = arguments.checkpoint().await?;
    let options = arguments.options().await?;
    let forecast = job::forecast(&checkpoint, &options).await?;
    if arguments.json {
        return print(&format!("{}\n", json!(forecast)));
    }
    // A budget is spent by measurement, so only its ceiling is known beforehand.
    let qualifier = if forecast.budget.is_some() {
        "at most "
    } else {
        ""
    };
    let summary = display::summary(&forecast.summary, &forecast.model, qualifier);
    let memory = display::size(forecast.quantize_memory_bytes);
    let disk = display::size(forecast.quantize_disk_bytes);
    print(&format!(
        "{summary}Quantizing needs  about {memory} of memory, and {disk} of disk\n"
    ))
}

pub async fn quantize(arguments: QuantizeArguments) -> Result<()> {
    let checkpoint = arguments.plan.checkpoint().await?;
    let options = arguments.options(&checkpoint).await?;
    let backend = backend::open(arguments.device).await?;
    let output = artifact_output(&arguments.output, arguments.force).await?;
    let folder = DiskWorkspace::claim(&output).await?;

    let model = arguments.plan.model.display();
    let device = backend.info();
    note(&format!(
        "Quantizing {model} on {device}. If it is stopped, the same command resumes it."
    ));
    let meter = ProgressMeter::new();
    let on_progress = |progress| meter.show(progress);
    let workspace = folder.storage();
    let outcome = job::quantize(backend, &checkpoint, &options, workspace, &on_progress).await;
    drop(meter);
    // A model from the Hub has its download open, and Windows won't delete a file that is open.
    drop(checkpoint);
    match outcome.map(|outcome| outcome.report_failure) {
        Ok(None) => {}
        Ok(Some(failure)) => note(&format!(
            "warning: the file is sound, but has no report: {failure}"
        )),
        Err(failure) => return Err(folder.abandon(failure).await),
    }

    let draft = workspace.draft();
    let made = Made::read(&draft).await?;
    // A ruined model replaces nothing.
    if made.is_ruined() && output.is_taken() {
        let published = publish_aside(&draft, &arguments.output).await;
        let aside = folder.finish(published).await?;
        made.print(&aside.name, arguments.plan.json)?;
        let ruined = ruined(&aside.name);
        return Err(error!(Recipe, "{ruined} {} is as it was.", output.name));
    }
    let published = output.publish(&draft).await;
    folder.finish(published).await?;
    made.print(&output.name, arguments.plan.json)?;
    ensure!(!made.is_ruined(), Recipe, "{}", ruined(&output.name));
    Ok(())
}

async fn artifact_output(path: &Path, force: bool) -> Result<OutputFile> {
    OutputFile::new(path, |start, _| has_signature(start), force).await
}

/// Publishes a draft as `A.ruined.hexq`, beside the `A.hexq` that was asked for.
async fn publish_aside(draft: &Path, wanted: &Path) -> Result<OutputFile> {
    let aside = artifact_output(&wanted.with_extension("ruined.hexq"), false).await?;
    aside.publish(draft).await?;
    Ok(aside)
}

fn ruined(name: &str) -> String {
    format!("{name} was written, but the model in it is ruined. Its report says what to try.")
}

/// Shows a run's stages on the terminal.
struct ProgressMeter {
    bar: Bar,
    has_announced_resuming: Cell<bool>,
}

impl ProgressMeter {
    fn new() -> Self {
        Self {
            bar: Bar::new(),
            has_announced_resuming: Cell::new(false),
        }
    }

    fn show(&self, progress: Progress) {
        if progress.resumed && !self.has_announced_resuming.get() {
            self.has_announced_resuming.set(true);
            let percent = 100.0 * progress.fraction;
            note(&format!("Resuming an earlier run, at {percent:.0}%"));
        }
        let label = match progress.stage {
            Stage::Download => "Downloading",
            Stage::Measure => "Measuring",
            Stage::Quantize => "Quantizing",
            Stage::Report => "Scoring",
        };
        self.bar.show(label, progress.fraction);
    }
}

/// What the user is told about a finished file.
struct Made {
    summary: Summary,
    report: Option<Report>,
}

impl Made {
    /// Closes the draft before it returns, so that the draft can be renamed.
    async fn read(draft: &Path) -> Result<Self> {
        let artifact = files::open_artifact(draft).await?;
        Ok(Self {
            summary: artifact.summary(),
            report: artifact.report,
        })
    }

    fn is_ruined(&self) -> bool {
        self.report
            .as_ref()
            .is_some_and(|report| report.grade == Grade::Ruined)
    }

    fn print(&self, name: &str, as_json: bool) -> Result<()> {
        let bytes = self.summary.file_bytes;
        let bits = self.summary.bits_per_weight;
        if as_json {
            let object = json!({
                "file_bytes": bytes,
                "bits_per_weight": bits,
                "report": self.report,
            });
            return print(&format!("{object}\n"));
        }
        let size = display::size(bytes);
        let report = self
            .report
            .as_ref()
            .map(display::report)
            .unwrap_or_default();
        print(&format!(
            "Wrote {name}: {size}, {bits:.2} bits a linear weight\n{report}"
        ))
    }
}
