//! Checks a GPU's kernels against their CPU twins before a run is trusted to it, and times its matrix product.

use chrono::Utc;
use rand::rngs::ChaCha8Rng;
use rand::{RngExt, SeedableRng};
use serde::Serialize;

use super::panels::Panels;
use super::solver::{Factor, Scaling};
use crate::backend::cpu::Cpu;
use crate::backend::{Attention, Backend, Combine, DeviceInfo, HISTOGRAM_BINS, Matrix};
use crate::graph::{Function, Mask};
use crate::quant::{Affine, BlockSize, CacheEncoding, Encoding, KvFormat, WeightFormat};
use crate::report::decibels;
use crate::{Result, ensure};

#[derive(Debug, Serialize)]
#[cfg_attr(test, derive(ts_rs::TS))]
pub struct DeviceCheck {
    pub device: DeviceInfo,
    /// The kernels that disagree with their twins. A device with any must not be used.
    pub failed: Vec<&'static str>,
    pub gflops: f64,
}

pub async fn check_device(backend: &dyn Backend) -> Result<DeviceCheck> {
    Ok(DeviceCheck {
        device: backend.info(),
        failed: failed_kernels(backend).await?,
        gflops: gflops(backend).await?,
    })
}

/// A faulty driver would otherwise write a wrong file, and then score it with the same faults.
pub(super) async fn require_sound_kernels(backend: &dyn Backend) -> Result<()> {
    let failed = failed_kernels(backend).await?.join(", ");
    ensure!(
        failed.is_empty(),
        Device,
        "{} fails its self-check, and computes these wrongly: {failed}. Update its driver, or choose the CPU as the device.",
        backend.info()
    );
    Ok(())
}

async fn failed_kernels(backend: &dyn Backend) -> Result<Vec<&'static str>> {
    let mut failed = Vec::new();
    if backend.info().backend != "cpu" {
        for ((name, least, expected), (.., found)) in results(&Cpu)
            .await?
            .into_iter()
            .zip(results(backend).await?)
        {
            let agrees = decibels(&expected, &found) >= least;
            failed.extend((!agrees).then_some(name));
        }
    }
    Ok(failed)
}

fn noise(backend: &dyn Backend, rows: usize, cols: usize) -> Matrix {
    let mut random = ChaCha8Rng::seed_from_u64((rows * cols) as u64);
    backend.upload(
        (0..rows * cols)
            .map(|_| random.random_range(-1.0..1.0))
            .collect(),
        cols,
    )
}

/// Doubles the work until it takes long enough to time.
async fn gflops(backend: &dyn Backend) -> Result<f64> {
    const SIZE: usize = 512;
    let (square, small, mut count) = (noise(backend, SIZE, SIZE), noise(backend, 1, 1), 1);
    loop {
        let start = Utc::now();
        (0..count).for_each(|_| drop(backend.product(square.view(), square.view())));
        backend.read(&small).await?;
        let seconds = (Utc::now() - start).as_seconds_f64();
        if count > 1 && seconds > 0.05 || count >= 4096 {
            return Ok((2 * SIZE * SIZE * SIZE) as f64 * f64::from(count)
                / seconds.max(1e-3)
                / 1e9);
        }
        count *= 2;
    }
}

/// Every shader's result, with the agreement in decibels that it must reach.
async fn results(backend: &dyn Backend) -> Result<Vec<(&'static str, f64, Vec<f32>)>> {
    let (x, weights, keys) = (
        noise(backend, 70, 96),
        noise(backend, 96, 67),
        noise(backend, 70, 32),
    );
    let changed = |change: &dyn Fn(&mut Matrix)| {
        let mut copy = backend.copy(x.view());
        change(&mut copy);
        copy
    };
    let (mut extremes, mut counts, mut codes) = (
        backend.zeros(1, 2),
        backend.zeros(1, HISTOGRAM_BINS),
        backend.zeros(70, 1),
    );
    backend.observe(&x, &mut extremes, 0);
    backend.histogram(&x, &mut counts, 0);
    backend.best_columns(&keys, &mut codes, 0);
    let grid = Affine::symmetric(1.0, u16::MAX);
    let mut cache = backend.new_cache(
        CacheEncoding::new(KvFormat::Int8PerToken, grid).expect("symmetric"),
        70,
        96,
        16,
    );
    backend.cache_store(&mut cache, 0, &x);
    let attention = Attention {
        queries: &x,
        keys: &keys,
        values: &keys,
        head_size: 16,
        mask: Mask::Sliding(50),
        encodings: None,
    };

    // In floats, since the two backends differ in how rough a product may be.
    let mut hessian = Panels::split(backend, &backend.product(x.view().transposed(), x.view()));
    hessian.mirror_upper(backend);
    let (factor, format) = (
        Factor::new(backend, &hessian, 32, 0.1).await?,
        WeightFormat::Lpbq(BlockSize::B32),
    );
    let packed = factor
        .solve(
            backend,
            &weights,
            None,
            format,
            Scaling::Searched { attempts: 1 },
        )
        .await?;

    let mut all = Vec::new();
    for (name, least, matrix) in [
        (
            "matrix product",
            90.0,
            backend.product(x.view(), weights.view()),
        ),
        (
            "gather",
            200.0,
            backend.gather_rows(x.view().transposed(), &[5, 0, 95, 5]),
        ),
        (
            "combine",
            90.0,
            changed(&|copy| backend.combine(copy, Combine::Multiply, &x)),
        ),
        (
            "sigmoid",
            80.0,
            changed(&|copy| backend.activate(copy, Function::Sigmoid)),
        ),
        (
            "ELU",
            80.0,
            changed(&|copy| backend.activate(copy, Function::Elu)),
        ),
        (
            "GELU",
            80.0,
            changed(&|copy| backend.activate(copy, Function::Gelu)),
        ),
        (
            "rounding",
            80.0,
            changed(&|copy| backend.round_to(copy, Encoding::Affine(grid))),
        ),
        (
            "codebooks",
            90.0,
            changed(&|copy| backend.add_rows(copy, -1.0, &x, &codes, 0)),
        ),
        ("norm", 80.0, backend.normalize(&x, &x, 1e-5)),
        ("RoPE", 90.0, backend.scale_runs(&x, keys.view(), true)),
        ("attention", 80.0, backend.attention(attention, None)),
        ("cache", 50.0, backend.cache_load(&cache, 70)),
        ("extremes", 200.0, extremes),
        // One code that rounds the other way changes those after it.
        (
            "solver",
            24.0,
            backend.unpack(&backend.upload_packed(&packed, 0..67)),
        ),
    ] {
        all.push((name, least, backend.read(&matrix).await?));
    }
    all.push((
        "histogram",
        200.0,
        backend
            .read(&counts)
            .await?
            .into_iter()
            .map(|count| count.to_bits() as f32)
            .collect(),
    ));
    Ok(all)
}
