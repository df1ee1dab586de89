//! One self-contained program for a machine with a GPU or an NPU. docs/performance.md has its figures.

mod constraint;
mod guesses;
mod host;
mod kernels;
mod quantize;
mod random;
mod speed;

use std::path::{Path, PathBuf};

use clap::Parser;
use hexquant_core::Result;
use hexquant_core::calibrate::Effort;
use hexquant_qnn::output::write_folder;
use pollster::block_on;

#[derive(Parser)]
enum Command {
    /// Check each kernel against its CPU twin, and time the heaviest
    Kernels,
    /// Write a checkpoint of Llama 3.2's shape, with random weights
    Random {
        size: random::Size,
        folder: PathBuf,
        #[arg(long)]
        blocks: Option<usize>,
    },
    /// Quantize a checkpoint on the GPU, in memory, with no report
    Quantize {
        folder: PathBuf,
        #[arg(long, default_value = "auto")]
        preset: String,
        /// In place of standard effort
        #[arg(long)]
        fast: bool,
        /// Also print the GPU's time in each shader, which slows the run
        #[arg(long)]
        by_kernel: bool,
    },
    /// Print the estimated speed on the NPU of a few shapes of model
    Speed {
        /// Also count the tokens that a step gives with this artifact, and so the tokens a second
        #[arg(long, value_name = "ARTIFACT")]
        guesses: Option<PathBuf>,
        /// A command that prices the baseline, in place of the recorded figures
        #[arg(last = true)]
        peer: Vec<String>,
    },
    /// Count the tokens that a step gives in everyday chat, with the HTP's way of guessing ahead
    Guesses {
        artifact: PathBuf,
        /// In place of the model's own
        #[arg(long)]
        temperature: Option<f32>,
    },
    /// Time what a JSON schema adds to each token, with a model's tokenizer and a stand-in for its weights
    Constraint {
        /// A model's tokenizer.json
        tokenizer: PathBuf,
    },
    /// Time what the host does in a decode step, outside the HTP call, with guessing and rescoring
    Host {
        artifact: PathBuf,
        #[arg(long, default_value_t = 2048)]
        context: usize,
        /// The length of each reply, which is short because the emulator is slow
        #[arg(long, default_value_t = 12)]
        tokens: usize,
    },
}

fn main() -> Result<()> {
    match Command::parse() {
        Command::Kernels => kernels::all(),
        Command::Random {
            size,
            folder,
            blocks,
        } => {
            let fill = async |folder: &Path| random::write(size, blocks, folder).await;
            block_on(write_folder(&folder, fill))
        }
        Command::Quantize {
            folder,
            preset,
            fast,
            by_kernel,
        } => {
            let effort = if fast { Effort::Fast } else { Effort::Standard };
            block_on(quantize::time(&folder, &preset, effort, by_kernel))
        }
        Command::Speed { guesses, peer } => block_on(speed::table(guesses.as_deref(), &peer)),
        Command::Guesses {
            artifact,
            temperature,
        } => block_on(guesses::count(&artifact, temperature)).map(drop),
        Command::Constraint { tokenizer } => block_on(constraint::time(&tokenizer)),
        Command::Host {
            artifact,
            context,
            tokens,
        } => block_on(host::time(&artifact, context, tokens)),
    }
}
