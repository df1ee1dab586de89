//! `hexquant eval`: one artifact or two against their original, in the simulator or on the HTP.

use std::path::PathBuf;
use std::rc::Rc;

use clap::Args;
use hexquant_core::backend::{self, Backend, DeviceChoice};
use hexquant_core::checkpoint::Checkpoint;
use hexquant_core::report::{Diagnostics, Difference, Quality};
use hexquant_core::runtime::{CodecEvaluation, CodecSimulator, Evaluation, confirm_reference};
use hexquant_core::text::{Corpus, Passage};
use hexquant_core::{Result, ensure};
use hexquant_qnn::Model;
use serde_json::{Value, json};

use crate::arguments::{Device, Target, WindowArguments};
use crate::model::{self, HubArguments};
use crate::terminal::{Bar, note, print};
use crate::{audio, display, inputs};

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
async fn download(model: &Checkpoint, bar: &Bar) -> Result<Option<hexquant_qnn::output::Scratch>> {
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
    let models = paths
        .iter()
        .map(|path| arguments.target.open(path, None))
        .collect::<Result<Vec<_>>>()?;
    let is_codec = models[0].artifact.codec().is_ok();
    arguments.validate(is_codec)?;
    let mut reference = model::open(&arguments.reference, &arguments.hub).await?;
    let data = inputs::expand(&arguments.data, is_codec)?;
    let windows = if is_codec {
        Vec::new()
    } else {
        arguments.passages(&models[0], &data).await?
    };
    let backend = backend::open(match arguments.target.device {
        Device::Auto => DeviceChoice::Auto,
        Device::Gpu => DeviceChoice::Gpu,
        Device::Cpu | Device::Htp => DeviceChoice::Cpu,
    })
    .await?;
    let bar = Bar::new();
    #[cfg(feature = "host")]
    let _copy = download(&reference, &bar).await?;
    for model in &models {
        reference = confirm_reference(&model.artifact, &reference).await?;
    }

    let mut scores = Vec::new();
    for (path, model) in paths.iter().zip(&models) {
        let device = model
            .htp()
            .map_or_else(|| backend.info().to_string(), |_| model.device_name());
        note(&format!("Scoring {} on {device}", path.display()));
        let scoring = Scoring {
            model,
            reference: &reference,
            backend: backend.clone(),
            bar: &bar,
        };
        let mut score = if is_codec {
            scoring.audio(&data, arguments.codebooks).await?
        } else {
            scoring.text(&windows).await?
        };
        score.object["device"] = device.into();
        scores.push((path.display().to_string(), score));
    }
    drop(bar);
    let (object, text) = side_by_side(&scores);
    print(&if arguments.json {
        format!("{object}\n")
    } else {
        text
    })?;
    for (name, score) in &scores {
        if let (Some(Quality { kl, .. }), Some(limit)) = (&score.quality, arguments.max_kl) {
            ensure!(
                *kl <= limit,
                Recipe,
                "{name} has a KL of {kl:.4}, which is above --max-kl {limit}"
            );
        }
    }
    Ok(())
}

impl EvalArguments {
    fn validate(&self, is_codec: bool) -> Result<()> {
        let wanted = self.windows.wanted();
        let has_windows = wanted.count.or(wanted.len).is_some();
        ensure!(
            is_codec || self.codebooks.is_none(),
            Input,
            "only a codec has codebooks"
        );
        ensure!(
            !is_codec || !has_windows,
            Input,
            "a codec is scored on all of the audio. Leave the windows out."
        );
        ensure!(
            !is_codec || self.max_kl.is_none(),
            Input,
            "a codec has no KL. Leave --max-kl out."
        );
        ensure!(
            self.max_kl.is_none_or(|limit| limit >= 0.0),
            Input,
            "--max-kl must be a number, 0 or more"
        );
        Ok(())
    }

    async fn passages(&self, model: &Model, data: &[PathBuf]) -> Result<Vec<Passage>> {
        let tokenizer = model.artifact.tokenizer().await?;
        let limit = model.artifact.plan.config.max_positions();
        let corpus = Corpus::new(&inputs::sources(data)?);
        corpus
            .passages(
                &tokenizer,
                self.windows.wanted(),
                Evaluation::DEFAULT_WINDOWS,
                limit,
            )
            .await
    }
}

/// One file's figures, for programs and for people.
struct Score {
    object: Value,
    text: String,
    /// A codec has none.
    quality: Option<Quality>,
}

fn side_by_side(scores: &[(String, Score)]) -> (Value, String) {
    let [(first_name, first), (second_name, second)] = scores else {
        return (scores[0].1.object.clone(), scores[0].1.text.clone());
    };
    let named = |(name, score): &(String, Score)| {
        let mut object = score.object.clone();
        object["file"] = json!(name);
        object
    };
    let mut object = json!({ "files": Vec::from_iter(scores.iter().map(named)) });
    let mut text = format!(
        "{first_name}\n{}\n{second_name}\n{}",
        first.text, second.text
    );
    if let (Some(first), Some(second)) = (&first.quality, &second.quality) {
        let difference @ Difference { kl, kl_se } = second.minus(first);
        let verdict = match kl_se {
            Some(error) if kl < -2.0 * error => format!("{second_name} is closer to the original"),
            Some(error) if kl > 2.0 * error => format!("{first_name} is closer to the original"),
            _ => "this data does not tell them apart".into(),
        };
        object["difference"] = json!(difference);
        text += &format!(
            "\nKL of the second less the first: {kl:+.4}{}, so {verdict}.\n",
            display::standard_error(kl_se)
        );
    }
    (object, text)
}

struct Scoring<'a> {
    model: &'a Model,
    reference: &'a Checkpoint,
    backend: Rc<dyn Backend>,
    bar: &'a Bar,
}

impl Scoring<'_> {
    async fn text(self, windows: &[Passage]) -> Result<Score> {
        let Self {
            model,
            reference,
            backend,
            bar,
        } = self;
        let on_progress = &|share| bar.show("Scoring", share);
        let evaluation = Evaluation {
            backend,
            artifact: &model.artifact,
            reference,
            windows,
            on_progress,
        };
        if model.htp().is_some() {
            let context = evaluation.context();
            let quality = evaluation.run_on(&mut *model.language(context)?).await?;
            let mut object = json!(quality);
            object["qnn_graph"] = json!(model.compiled(model.language_options(context))?.audit());
            return Ok(Score {
                object,
                text: display::quality(&quality),
                quality: Some(quality),
            });
        }
        let mut diagnostics = Diagnostics::default();
        let quality = evaluation.simulate(Some(&mut diagnostics)).await?;
        let mut object = json!(quality);
        object["layer_errors"] = json!(diagnostics.layer_errors);
        object["clipping"] = json!(diagnostics.clipping);
        let text = display::quality(&quality) + &display::diagnostics(&diagnostics);
        Ok(Score {
            object,
            text,
            quality: Some(quality),
        })
    }

    async fn audio(self, data: &[PathBuf], codebooks: Option<usize>) -> Result<Score> {
        let Self {
            model,
            reference,
            backend,
            bar,
        } = self;
        let mut codec = match model.htp() {
            Some(_) => model.codec(codebooks)?,
            None => Box::new(CodecSimulator::new(
                backend.clone(),
                &model.artifact,
                codebooks,
            )?),
        };
        let mut evaluation =
            CodecEvaluation::new(backend, reference, Some(codec.codebooks())).await?;
        for (index, path) in data.iter().enumerate() {
            let clip = audio::open(path, codec.config().sampling_rate)?;
            let on_progress =
                &|share| bar.show("Scoring", (index as f32 + share) / data.len() as f32);
            evaluation.add(&mut *codec, clip, on_progress).await?;
        }
        let quality = evaluation.quality();
        Ok(Score {
            object: json!(quality),
            text: display::audio_quality(&quality),
            quality: None,
        })
    }
}
