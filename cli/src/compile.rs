//! `hexquant compile`.

use std::path::{Path, PathBuf};

use clap::Args;
use hexquant_core::Result;
use hexquant_core::artifact::Artifact;
use hexquant_qnn::{CompileOptions, Runtime, Soc, files, output};

use crate::display;
use crate::terminal::{Bar, print};

#[derive(Args)]
pub struct CompileArguments {
    pub artifact: PathBuf,
    /// The chips, by number or name, such as SM8650 or "8 Elite". Repeat it, or use commas
    #[arg(long, required = true, value_delimiter = ',')]
    pub soc: Vec<Soc>,
    /// A new or empty folder
    #[arg(short, long, value_name = "DIR")]
    pub output: PathBuf,
    /// For the emulator, which can't load binaries that share their weights
    #[arg(long)]
    pub emulator: bool,
    /// The tokens that the cache holds [default: 2048]
    #[arg(long, value_name = "N")]
    context: Option<usize>,
    /// The tokens of a prefill step [default: 32]
    #[arg(long, value_name = "N")]
    prefill: Option<usize>,
    /// How many parts to split the model into [default: by its size]
    #[arg(long, value_name = "N")]
    shards: Option<usize>,
    /// How many of a codec's codebooks to use [default: 8]
    #[arg(long, value_name = "N")]
    codebooks: Option<usize>,
}

impl CompileArguments {
    pub fn options(&self) -> CompileOptions {
        let Self {
            emulator,
            context,
            prefill,
            shards,
            codebooks,
            ..
        } = *self;
        CompileOptions {
            emulator,
            context,
            prefill,
            shards,
            codebooks,
            ..CompileOptions::default()
        }
    }

    /// Compiles into an empty folder, and describes what it made.
    pub async fn compile_into(&self, artifact: &Artifact, folder: &Path) -> Result<String> {
        let (runtime, bar) = (Runtime::get(None)?, Bar::new());
        let on_progress = |share| bar.show("Compiling", share);
        let all = hexquant_qnn::compile(
            runtime,
            artifact,
            &self.soc,
            self.options(),
            folder,
            &on_progress,
        )
        .await?;
        let describe = |compiled: &hexquant_qnn::Compiled| {
            let (soc, sizes) = (
                compiled.folder.file_name().unwrap_or_default().display(),
                compiled.sizes(),
            );
            format!(
                "{soc}, with QNN {}: {}\n",
                runtime.version,
                Vec::from_iter(sizes.into_iter().map(display::size)).join(" + ")
            )
        };
        Ok(all.iter().map(describe).collect())
    }
}

pub async fn compile(arguments: CompileArguments) -> Result<()> {
    let (artifact, mut summary) = (
        files::open_artifact(&arguments.artifact).await?,
        String::new(),
    );
    let write = async |folder: &Path| {
        arguments
            .compile_into(&artifact, folder)
            .await
            .map(|made| summary = made)
    };
    output::write_folder(&arguments.output, write).await?;
    print(&format!("{summary}Wrote {}\n", arguments.output.display()))
}
