//! `hexquant inspect`.

use std::path::PathBuf;

use clap::Args;
use hexquant_core::Result;
use hexquant_core::artifact::Artifact;
use hexquant_qnn::files;
use serde_json::{Value, json};

use crate::display;
use crate::terminal::print;

#[derive(Args)]
pub struct InspectArguments {
    artifact: PathBuf,
    /// Print one JSON object
    #[arg(long)]
    json: bool,
    /// Print only the recipe, as a file that `quantize --recipe` takes
    #[arg(long, conflicts_with = "json")]
    recipe: bool,
    /// Read only the header, and leave the weights unchecked
    #[arg(long)]
    no_check: bool,
}

pub async fn inspect(arguments: InspectArguments) -> Result<()> {
    let artifact = files::open_artifact(&arguments.artifact).await?;
    if !arguments.no_check {
        artifact.verify().await?;
    }
    if arguments.recipe {
        print(&artifact.plan.recipe.to_toml())
    } else if arguments.json {
        print(&format!("{}\n", as_json(&artifact)))
    } else {
        print(&as_text(&artifact))
    }
}

fn as_json(artifact: &Artifact) -> Value {
    let manifest = &artifact.manifest;
    let mut object = json!(artifact.summary());
    object["format_version"] = json!(manifest.format_version);
    object["model"] = json!(manifest.model);
    object["provenance"] = json!(manifest.provenance);
    object["recipe"] = json!(artifact.plan.recipe.to_toml());
    object["report"] = json!(artifact.report);
    object
}

fn as_text(artifact: &Artifact) -> String {
    let summary = display::summary(&artifact.summary(), &artifact.plan.config, "");
    let provenance = display::provenance(&artifact.manifest.provenance, &artifact.plan.config);
    let report = match &artifact.report {
        Some(report) => display::report(report),
        None => "It was made without a report.\n".into(),
    };
    let recipe = artifact.plan.recipe.to_toml();
    format!("{summary}\n{provenance}{report}\n# Recipe\n{recipe}")
}
