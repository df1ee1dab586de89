//! Checks each kernel against its CPU twin, and times the heaviest.

use std::time::Instant;

use hexquant_core::backend::cpu::Cpu;
use hexquant_core::backend::gpu::{Gpu, Tiling};
use hexquant_core::backend::{Attention, Backend, Matrix, Sweep};
use hexquant_core::graph::Mask;
use hexquant_core::job::check_device;
use hexquant_core::quant::{BlockSize, WeightFormat};
use hexquant_core::{Result, ensure};
use pollster::block_on;

const TOKENS: usize = 512;
const HEAD_SIZE: usize = 64;
const FORMAT: WeightFormat = WeightFormat::Lpbq(BlockSize::B32);
const BLOCK: usize = 32;

struct Sizes {
    /// This is for the square product, which shows a device's best rate.
    side: usize,
    width: usize,
    outputs: usize,
    key_width: usize,
}

/// A CPU or a software adapter gets a layer of SmolLM2-135M.
const SMALL: Sizes = Sizes {
    side: 1024,
    width: 576,
    outputs: 1536,
    key_width: 192,
};

/// Hardware gets one slice of a layer of Llama 3.2 1B.
const LARGE: Sizes = Sizes {
    side: 4096,
    width: 2048,
    outputs: 1024,
    key_width: 512,
};

pub fn all() -> Result<()> {
    measure("CPU", &Cpu)?;
    for tiling in [Tiling::Registers, Tiling::Workgroup] {
        let gpu = block_on(Gpu::open(Some(tiling)))?;
        measure(&format!("{}, {tiling:?}", gpu.info().name), &gpu)?;
    }
    Ok(())
}

fn measure(title: &str, backend: &dyn Backend) -> Result<()> {
    let failed = block_on(check_device(backend))?.failed;
    ensure!(
        failed.is_empty(),
        Device,
        "on {title}, these disagree with their CPU twins: {}",
        failed.join(", ")
    );
    let info = backend.info();
    let is_hardware = info.backend == "gpu" && !info.software;
    let Sizes {
        side,
        width,
        outputs,
        key_width,
    } = if is_hardware { LARGE } else { SMALL };
    let square = matrix(backend, side, side);
    let inputs = matrix(backend, TOKENS, width);
    let weights = matrix(backend, width, outputs);
    let keys = matrix(backend, TOKENS, key_width);
    let factor = backend.upload(vec![1.0; width * width], width);

    println!("{title}");
    time(backend, "square", Some(2 * side * side * side), &|| {
        backend.product(square.view(), square.view())
    })?;
    time(
        backend,
        "linear",
        Some(2 * TOKENS * width * outputs),
        &|| backend.product(inputs.view(), weights.view()),
    )?;
    time(
        backend,
        "Hessian",
        Some(2 * TOKENS * width * width),
        &|| backend.product(inputs.view().transposed(), inputs.view()),
    )?;
    time(
        backend,
        "attention",
        Some(2 * TOKENS * TOKENS * width),
        &|| attend(backend, &inputs, &keys),
    )?;
    time(backend, "norm", None, &|| {
        backend.normalize(&inputs, &inputs, 1e-5)
    })?;
    time(backend, "transpose", None, &|| {
        backend.copy(weights.view().transposed())
    })?;
    time(backend, "scale search", None, &|| {
        let pivots = backend.copy(factor.view().diagonal());
        backend.search_scales(&weights, &pivots, FORMAT)
    })?;
    time(backend, "sweep", None, &|| {
        sweep(backend, &weights, &factor)
    })
}

/// Prints the time of one run of a kernel, with its rate if its arithmetic is counted.
fn time(
    backend: &dyn Backend,
    name: &str,
    flops: Option<usize>,
    kernel: &dyn Fn() -> Matrix,
) -> Result<()> {
    /// A kernel is repeated for about this long, since a wait for a GPU takes longer than most kernels do.
    const ROUND_SECONDS: f64 = 0.05;

    let small = matrix(backend, 1, 1);
    let seconds_each = |runs: u32| -> Result<f64> {
        let start = Instant::now();
        for _ in 0..runs {
            kernel();
        }
        // Reading anything waits for all the work before it.
        block_on(backend.read(&small))?;
        Ok(start.elapsed().as_secs_f64() / f64::from(runs))
    };
    // The first run compiles the shader, and is not counted.
    seconds_each(1)?;
    let runs = (ROUND_SECONDS / seconds_each(1)?).ceil() as u32;
    let seconds = seconds_each(runs)?.min(seconds_each(runs)?);
    let rate = match flops {
        Some(flops) => format!("{:8.1} GFLOP/s", flops as f64 / seconds / 1e9),
        None => String::new(),
    };
    println!("  {name:13}{:9.3} ms {rate}", 1e3 * seconds);
    Ok(())
}

fn matrix(backend: &dyn Backend, rows: usize, cols: usize) -> Matrix {
    let values = (0..rows * cols).map(|index| (index as f32).sin());
    backend.upload(values.collect(), cols)
}

fn attend(backend: &dyn Backend, queries: &Matrix, keys: &Matrix) -> Matrix {
    let attention = Attention {
        cap: None,
        queries,
        keys,
        values: keys,
        head_size: HEAD_SIZE,
        mask: Mask::Causal,
        encodings: None,
    };
    backend.attention(attention, None)
}

fn sweep(backend: &dyn Backend, weights: &Matrix, factor: &Matrix) -> Matrix {
    let inputs = weights.rows;
    let outputs = weights.cols;
    let mut sweep = Sweep {
        format: FORMAT,
        weights: backend.copy(weights.view()),
        carry: backend.zeros(inputs, outputs),
        scales: backend.upload(vec![0.01; 3 * outputs], outputs),
        multipliers: backend.zeros(inputs / BLOCK, outputs),
    };
    let tile = factor.view().part(0..BLOCK, 0..BLOCK);
    for start in (0..inputs).step_by(BLOCK) {
        backend.sweep_panel(&mut sweep, tile, start..start + BLOCK);
    }
    sweep.carry
}
