//! One self-contained program for a machine with a GPU or an NPU. docs/performance.md has its figures.

mod guesses;
mod kernels;
mod random;
mod speed;

use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Instant;

use clap::Parser;
use hexquant_core::Result;
use hexquant_core::backend::Backend;
use hexquant_core::backend::gpu::Gpu;
use hexquant_core::calibrate::Effort;
use hexquant_core::checkpoint::Checkpoint;
use hexquant_core::io::MemoryWorkspace;
use hexquant_core::job::{Options, quantize};
use hexquant_core::recipe::Recipe;
use hexquant_core::runtime::{Generation, GenerationOptions};
use hexquant_qnn::files::DiskFolder;
use hexquant_qnn::output::write_folder;
use hexquant_qnn::{Device, Htp, Model, Runtime, Settings};
use pollster::block_on;

/// The host is timed over this many tokens, which follow a prompt of one arbitrary token.
const TIMED_TOKENS: usize = 10;
const PROMPT_TOKEN: u32 = 300;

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
    },
    /// Print the estimated speed on the NPU of a few shapes of model
    Speed,
    /// Count the tokens that a step gives in everyday chat, with the HTP's way of guessing ahead
    Guesses {
        artifact: PathBuf,
        /// In place of the model's own
        #[arg(long)]
        temperature: Option<f32>,
    },
    /// Time what the host does in a decode step, outside the HTP call
    Host {
        artifact: PathBuf,
        #[arg(long, default_value_t = 4096)]
        context: usize,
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
        } => {
            let effort = if fast { Effort::Fast } else { Effort::Standard };
            block_on(quantize_on_gpu(&folder, &preset, effort))
        }
        Command::Speed => block_on(speed::table()),
        Command::Guesses {
            artifact,
            temperature,
        } => block_on(guesses::count(&artifact, temperature)),
        Command::Host { artifact, context } => block_on(host_time(&artifact, context)),
    }
}

async fn quantize_on_gpu(folder: &Path, preset: &str, effort: Effort) -> Result<()> {
    let start = Instant::now();
    let gpu = Arc::new(Gpu::open(None).await?);
    let options = Options {
        effort,
        report: false,
        activation_memory: u64::MAX,
        ..Options::new(Recipe::preset(preset)?)
    };
    let checkpoint = Checkpoint::open(DiskFolder::new(folder)).await?;
    let workspace = MemoryWorkspace::default();
    quantize(gpu.clone(), &checkpoint, &options, &workspace, &|_| ()).await?;

    let seconds = start.elapsed().as_secs_f32();
    let gigaflops = gpu.product_flops() / 1_000_000_000;
    println!(
        "{seconds:.1} s on {}: {gigaflops} GFLOP of products, {} dispatches, {} waits",
        gpu.info(),
        gpu.dispatches(),
        gpu.waits()
    );
    Ok(())
}

async fn host_time(path: &Path, context: usize) -> Result<()> {
    let settings = Settings {
        device: Device::Htp,
        context: Some(context),
        ..Settings::default()
    };
    let model = Model::open(path, settings)?;
    let runtime = Runtime::get(None)?;
    let compiled = model.compiled(model.language_options(context))?;
    let mut htp = Htp::load(runtime, &model.artifact, &compiled)?;

    let options = GenerationOptions {
        max_tokens: TIMED_TOKENS,
        speculate: Some(0),
        ..GenerationOptions::default()
    };
    let tokenizer = model.artifact.tokenizer().await?;
    let mut generation = Generation::new(&tokenizer, vec![PROMPT_TOKEN], options)?;
    loop {
        let start = Instant::now();
        let busy_before = htp.busy();
        let steps_before = generation.steps();
        if generation.next(&mut htp).await?.is_none() {
            return Ok(());
        }
        let elapsed = start.elapsed();
        let inside = htp.busy() - busy_before;
        let steps = generation.steps() - steps_before;
        let outside = (elapsed - inside) / steps as u32;
        println!("{:.3} ms outside the HTP call", 1e3 * outside.as_secs_f32());
    }
}
