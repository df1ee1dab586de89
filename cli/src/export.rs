//! `hexquant export`.

use std::path::{Path, PathBuf};
use std::rc::Rc;

use clap::{Args, ValueEnum};
use hexquant_core::Result;
use hexquant_core::export::{hugging_face, onnx};
use hexquant_core::io::Sink;
use hexquant_qnn::files::{self, DiskFile};
use hexquant_qnn::output;

use crate::terminal::print;

#[derive(Args)]
pub struct ExportArguments {
    artifact: PathBuf,
    #[arg(long)]
    to: ExportFormat,
    /// A new or empty folder
    #[arg(short, long, value_name = "DIR")]
    output: PathBuf,
    /// The positions that the ONNX graphs' cache holds
    #[arg(long, default_value_t = 1024, value_name = "N")]
    context: usize,
    /// The codebooks that a codec's ONNX graphs use [default: 8]
    #[arg(long, value_name = "N")]
    codebooks: Option<usize>,
}

#[derive(Clone, Copy, ValueEnum)]
enum ExportFormat {
    /// QDQ graphs: prefill and decode, or encoder and decoder
    Onnx,
    /// A float32 checkpoint for `transformers`
    Hf,
}

pub async fn export(arguments: ExportArguments) -> Result<()> {
    let artifact = files::open_artifact(&arguments.artifact).await?;
    let write = async |folder: &Path| {
        let create = &|name: &str| {
            let file = DiskFile::open_or_create(&folder.join(name))?;
            Ok(file as Rc<dyn Sink>)
        };
        match arguments.to {
            ExportFormat::Hf => hugging_face::export(&artifact, create).await,
            ExportFormat::Onnx => {
                onnx::export(&artifact, arguments.context, arguments.codebooks, create).await
            }
        }
    };
    output::write_folder(&arguments.output, write).await?;
    print(&format!("Wrote {}\n", arguments.output.display()))
}
