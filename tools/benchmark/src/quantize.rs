//! Times a whole run on the GPU, and says where the time went.

use std::path::Path;
use std::sync::Arc;
use std::time::Instant;

use hexquant_core::Result;
use hexquant_core::backend::Backend;
use hexquant_core::backend::gpu::{Gpu, KernelTimes};
use hexquant_core::calibrate::Effort;
use hexquant_core::checkpoint::Checkpoint;
use hexquant_core::io::MemoryWorkspace;
use hexquant_core::job::{Options, quantize};
use hexquant_core::recipe::Recipe;
use hexquant_qnn::files::DiskFolder;

pub async fn time(folder: &Path, preset: &str, effort: Effort, by_kernel: bool) -> Result<()> {
    let start = Instant::now();
    let gpu = Arc::new(Gpu::open(None).await?);
    if by_kernel {
        gpu.start_timing();
    }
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
    match gpu.kernel_times() {
        Some(times) => print_by_kernel(times),
        None if by_kernel => println!("This GPU has no timestamps, so its shaders were not timed."),
        None => {}
    }
    Ok(())
}

/// The costliest shader comes first.
fn print_by_kernel(times: KernelTimes) {
    let mut times = Vec::from_iter(times);
    times.sort_by(|(_, a), (_, b)| b.seconds.total_cmp(&a.seconds));
    let total: f64 = times.iter().map(|(_, time)| time.seconds).sum();
    println!("{total:.1} s of that in shaders:");
    for (shader, time) in times {
        let microseconds = 1e6 * time.seconds / time.dispatches as f64;
        println!(
            "  {:16}{:7.2} s {:8} dispatches {microseconds:9.1} µs each",
            shader.to_lowercase(),
            time.seconds,
            time.dispatches
        );
    }
}
