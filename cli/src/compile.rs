//! `hexquant compile`.

use std::path::{Path, PathBuf};

use clap::Args;
use hexquant_core::Result;
use hexquant_core::artifact::Artifact;
use hexquant_qnn::{CompileOptions, Compiled, Runtime, Soc, files, output};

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
    /// The tokens of a prefill step [default: 128]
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
        CompileOptions {
            emulator: self.emulator,
            context: self.context,
            prefill: self.prefill,
            shards: self.shards,
            codebooks: self.codebooks,
            ..CompileOptions::default()
        }
    }

    /// Compiles into an empty folder, and describes what it made.
    pub async fn compile_into(&self, artifact: &Artifact, folder: &Path) -> Result<String> {
        let runtime = Runtime::get(None)?;
        let bar = Bar::new();
        let on_progress = |share| bar.show("Compiling", share);
        let options = self.options();
        let all =
            hexquant_qnn::compile(runtime, artifact, &self.soc, options, folder, &on_progress)
                .await?;
        let lines = all.iter().map(|compiled| describe(compiled, runtime));
        Ok(lines.collect())
    }
}

/// One line that names a chip and gives the size of each of its shards.
fn describe(compiled: &Compiled, runtime: &Runtime) -> String {
    let soc = compiled.folder.file_name().unwrap_or_default().display();
    let sizes: Vec<String> = compiled.sizes().into_iter().map(display::size).collect();
    format!(
        "{soc}, with QNN {}: {}\n",
        runtime.version,
        sizes.join(" + ")
    )
}

pub async fn compile(arguments: CompileArguments) -> Result<()> {
    let artifact = files::open_artifact(&arguments.artifact).await?;
    let mut summary = String::new();
    let write = async |folder: &Path| {
        summary = arguments.compile_into(&artifact, folder).await?;
        Ok(())
    };
    output::write_folder(&arguments.output, write).await?;
    print(&format!("{summary}Wrote {}\n", arguments.output.display()))
}
