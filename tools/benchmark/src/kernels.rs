//! Checks each kernel against its CPU twin, and times the heaviest.

use std::time::Instant;

use hexquant_core::backend::cpu::Cpu;
use hexquant_core::backend::gpu::{Gpu, Tiling};
use hexquant_core::backend::{Attention, Backend, Matrix, Sweep};
use hexquant_core::calibrate::check_device;
use hexquant_core::quant::{BlockSize, WeightFormat};
use hexquant_core::{Result, ensure};
use pollster::block_on;

const TOKENS: usize = 512;
const NARROW: usize = 576;
const WIDE: usize = 1536;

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
    // Hardware needs a large product to reach its rate.
    let side = if backend.info().backend == "cpu" || backend.info().software {
        1024
    } else {
        4096
    };
    let matrix = |rows: usize, cols| {
        backend.upload(
            (0..rows * cols).map(|index| (index as f32).sin()).collect(),
            cols,
        )
    };
    let (inputs, weights, keys, small) = (
        matrix(TOKENS, NARROW),
        matrix(NARROW, WIDE),
        matrix(TOKENS, 192),
        matrix(1, 1),
    );
    let square = matrix(side, side);
    let (factor, format) = (
        backend.upload(vec![1.0; NARROW * NARROW], NARROW),
        WeightFormat::Lpbq(BlockSize::B32),
    );
    let sweep = || {
        let (weights, carry, multipliers) = (
            backend.copy(weights.view()),
            backend.zeros(NARROW, WIDE),
            backend.zeros(NARROW / 32, WIDE),
        );
        let mut sweep = Sweep {
            format,
            weights,
            carry,
            scales: backend.upload(vec![0.01; 3 * WIDE], WIDE),
            multipliers,
        };
        (0..NARROW).step_by(32).for_each(|start| {
            backend.sweep_panel(
                &mut sweep,
                factor.view().part(0..32, 0..32),
                start..start + 32,
            )
        });
        sweep.carry
    };
    let attention = || Attention {
        queries: &inputs,
        keys: &keys,
        values: &keys,
        head_size: 64,
        window: usize::MAX,
        encodings: None,
    };
    let kernels: [(&str, usize, &dyn Fn() -> Matrix); 8] = [
        ("square", 2 * side * side * side, &|| {
            backend.product(square.view(), square.view())
        }),
        ("linear", 2 * TOKENS * NARROW * WIDE, &|| {
            backend.product(inputs.view(), weights.view())
        }),
        ("Hessian", 2 * TOKENS * NARROW * NARROW, &|| {
            backend.product(inputs.view().transposed(), inputs.view())
        }),
        ("attention", 2 * TOKENS * TOKENS * NARROW, &|| {
            backend.attention(attention(), None)
        }),
        ("norm", 0, &|| backend.normalize(&inputs, &inputs, 1e-5)),
        ("transpose", 0, &|| {
            backend.copy(weights.view().transposed())
        }),
        ("scale search", 0, &|| {
            backend.search_scales(&weights, &backend.copy(factor.view().diagonal()), format)
        }),
        ("sweep", 0, &sweep),
    ];
    println!("{title}");
    for (name, flops, kernel) in kernels {
        let once = || {
            let start = Instant::now();
            kernel();
            // Reading anything waits for all the work before it.
            block_on(backend.read(&small)).map(|_| start.elapsed().as_secs_f64())
        };
        // The first run compiles the shader.
        let seconds = once().and_then(|_| Ok(once()?.min(once()?)))?;
        let rate = if flops > 0 {
            format!("{:7.1} GFLOP/s", flops as f64 / seconds / 1e9)
        } else {
            String::new()
        };
        println!("  {name:13}{:9.2} ms {rate}", 1e3 * seconds);
    }
    Ok(())
}
