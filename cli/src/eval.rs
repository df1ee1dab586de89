//! `hexquant eval`: one artifact or two against their original, in the simulator or on the HTP.

use std::path::PathBuf;

use clap::Args;
use hexquant_core::backend::{self, DeviceChoice};
use hexquant_core::report::Difference;
use hexquant_core::tasks::{
    self, Runner, Score, Scoring, ScoringOptions, Setting, confirm_reference,
};
use hexquant_core::{Result, ensure};
use hexquant_qnn::Model;
use serde_json::{Value, json};

use crate::arguments::{Device, Target, WindowArguments};
use crate::model::{self, HubArguments};
use crate::terminal::{Bar, note, print};
use crate::{display, inputs};

/// Two files differ if their KLs are this many standard errors apart.
const TELLING_ERRORS: f64 = 2.0;

#[derive(Args)]
pub struct EvalArguments {
    artifact: PathBuf,
    /// Another file from the same model, to compare on the same data
    other: Option<PathBuf>,
    /// The original model: a folder, or a Hugging Face id
    #[arg(long, value_name = "MODEL")]
    reference: PathBuf,
    #[command(flatten)]
    hub: HubArguments,
    /// Text, conversations, or audio for a codec, as a file or a folder
    #[arg(long, value_name = "PATH")]
    data: PathBuf,
    #[command(flatten)]
    windows: WindowArguments,
    /// How many of a codec's codebooks to use [default: 8]
    #[arg(long, value_name = "N")]
    codebooks: Option<usize>,
    /// Fail if a file's KL is above this
    #[arg(long, value_name = "KL")]
    max_kl: Option<f64>,
    #[command(flatten)]
    target: Target,
    /// Print one JSON object
    #[arg(long)]
    json: bool,
}

/// Copies a model on the Hub to a temporary folder, which must outlive its use.
#[cfg(feature = "host")]
async fn download(
    model: &hexquant_core::checkpoint::Checkpoint,
    bar: &Bar,
) -> Result<Option<hexquant_qnn::output::Scratch>> {
    use hexquant_qnn::output::{Scratch, Staging};
    if model.folder.remote_bytes() == 0 {
        return Ok(None);
    }
    let folder = Scratch::new()?;
    let workspace = crate::workspace::DiskWorkspace::new(Staging::open(
        folder.path().into(),
        "a temporary folder",
    )?);
    model
        .folder
        .download(&workspace, &|fraction| bar.show("Downloading", fraction))
        .await?;
    Ok(Some(folder))
}

pub async fn eval(arguments: EvalArguments) -> Result<()> {
    let paths = Vec::from_iter([&arguments.artifact].into_iter().chain(&arguments.other));
    let mut models = Vec::new();
    for path in &paths {
        models.push(arguments.target.open(path, None)?);
    }
    let first = &models[0].artifact;
    let task = tasks::of(&first.plan.config);
    if let Some(limit) = arguments.max_kl {
        task.allow(Setting::MaxKl)?;
        ensure!(limit >= 0.0, Input, "--max-kl must be a number, 0 or more");
    }
    let mut reference = model::open(&arguments.reference, &arguments.hub).await?;
    let data = inputs::sources(&inputs::expand(&arguments.data, &first.plan.config)?)?;
    let options = ScoringOptions {
        windows: arguments.windows.wanted(),
        codebooks: arguments.codebooks,
    };
    let scorer = task.scorer(first, data, options).await?;

    let backend = backend::open(reference_device(arguments.target.device)).await?;
    let bar = Bar::new();
    #[cfg(feature = "host")]
    let _copy = download(&reference, &bar).await?;
    for model in &models {
        reference = confirm_reference(&model.artifact, &reference).await?;
    }

    let mut results = Vec::new();
    for (path, model) in paths.iter().zip(&models) {
        let name = path.display().to_string();
        let runner = model.htp().map(|_| model as &dyn Runner);
        let device = if runner.is_some() {
            model.device_name()
        } else {
            backend.info().to_string()
        };
        note(&format!("Scoring {name} on {device}"));
        let scoring = Scoring {
            backend: &backend,
            artifact: &model.artifact,
            reference: &reference,
            runner,
            diagnoses: true,
            on_progress: &|share| bar.show("Scoring", share),
        };
        results.push(Scored::new(
            name,
            device,
            model,
            scorer.score(scoring).await?,
        )?);
    }
    drop(bar);
    print(&if arguments.json {
        format!("{}\n", as_json(&results))
    } else {
        as_text(&results)
    })?;
    match arguments.max_kl {
        Some(limit) => results.iter().try_for_each(|result| result.check_kl(limit)),
        None => Ok(()),
    }
}

/// Where the original runs. The HTP runs only artifacts.
fn reference_device(device: Device) -> DeviceChoice {
    match device {
        Device::Auto => DeviceChoice::Auto,
        Device::Gpu => DeviceChoice::Gpu,
        Device::Cpu | Device::Htp => DeviceChoice::Cpu,
    }
}

/// One file's figures.
struct Scored {
    name: String,
    score: Score,
    /// The figures as JSON, with where they were measured.
    object: Value,
}

impl Scored {
    fn new(name: String, device: String, model: &Model, score: Score) -> Result<Self> {
        let mut object = json!(score);
        object["device"] = device.into();
        if let (Some(_), Some(quality)) = (model.htp(), score.with_kl()) {
            let compiled = model.compiled(model.language_options(quality.window_len))?;
            object["qnn_graph"] = json!(compiled.audit());
        }
        Ok(Self {
            name,
            score,
            object,
        })
    }

    fn check_kl(&self, limit: f64) -> Result<()> {
        let Some(quality) = self.score.with_kl() else {
            return Ok(());
        };
        let kl = quality.kl;
        ensure!(
            kl <= limit,
            Recipe,
            "{} has a KL of {kl:.4}, which is above --max-kl {limit}",
            self.name
        );
        Ok(())
    }

    fn named_object(&self) -> Value {
        let mut object = self.object.clone();
        object["file"] = json!(self.name);
        object
    }

    fn figures(&self) -> String {
        match &self.score {
            Score::Text {
                quality,
                diagnostics,
            } => {
                let diagnostics = diagnostics.as_ref().map(display::diagnostics);
                display::quality(quality) + &diagnostics.unwrap_or_default()
            }
            Score::Audio(quality) => display::audio_quality(quality),
        }
    }
}

/// The second file's KL less the first's.
fn difference(first: &Scored, second: &Scored) -> Option<Difference> {
    Some(second.score.with_kl()?.minus(first.score.with_kl()?))
}

fn as_json(results: &[Scored]) -> Value {
    let [first, second] = results else {
        return results[0].object.clone();
    };
    let mut object = json!({ "files": [first.named_object(), second.named_object()] });
    if let Some(difference) = difference(first, second) {
        object["difference"] = json!(difference);
    }
    object
}

fn as_text(results: &[Scored]) -> String {
    let [first, second] = results else {
        return results[0].figures();
    };
    let mut text = format!(
        "{}\n{}\n{}\n{}",
        first.name,
        first.figures(),
        second.name,
        second.figures()
    );
    if let Some(Difference { kl, kl_se }) = difference(first, second) {
        let verdict = match kl_se {
            Some(error) if kl.abs() > TELLING_ERRORS * error => {
                let closer = if kl < 0.0 { second } else { first };
                format!("{} is closer to the original", closer.name)
            }
            _ => "this data does not tell them apart".into(),
        };
        let error = display::standard_error(kl_se);
        text += &format!("\nKL of the second less the first: {kl:+.4}{error}, so {verdict}.\n");
    }
    text
}
