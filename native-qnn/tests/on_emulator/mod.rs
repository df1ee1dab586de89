//! Runs an artifact on the emulator, beside the simulator.

use std::path::Path;

use hexquant_core::artifact::Artifact;
use hexquant_core::runtime::{Logits, Simulator, Step};
use hexquant_qnn::{CompileOptions, Compiled, Htp, Platform, Runtime, Soc, compile, install};
use pollster::block_on;

use crate::support::*;

pub fn emulator() -> &'static Runtime {
    static INSTALLED: std::sync::Once = std::sync::Once::new();
    INSTALLED.call_once(|| drop(install(Platform::host().unwrap(), None).unwrap()));
    Runtime::get(None).unwrap()
}

pub fn compiled(artifact: &Artifact, soc: Soc, options: CompileOptions, folder: &Path) -> Compiled {
    let options = CompileOptions {
        emulator: true,
        context: artifact.language().ok().map(|_| 64),
        ..options
    };
    block_on(compile(
        emulator(),
        artifact,
        &[soc],
        options,
        folder,
        &|_| (),
    ))
    .unwrap()
    .remove(0)
}

pub fn on_htp(artifact: &Artifact, soc: Soc, options: CompileOptions) -> Htp {
    let folder = tempfile::tempdir().unwrap();
    let mut model = Htp::load(
        emulator(),
        artifact,
        &compiled(artifact, soc, options, folder.path()),
    )
    .unwrap();
    block_on(artifact.probe.check_language(&mut model)).unwrap();
    model
}

const PREFILLED: usize = 40;

/// Two prefill chunks, the second of them short, and then decoding.
pub fn logits(model: &mut dyn Step, tokens: &[u32]) -> Vec<f32> {
    let spans = std::iter::once(0..PREFILLED).chain((PREFILLED..48).map(|at| at..at + 1));
    spans
        .flat_map(|span| block_on(model.step(span.start, &tokens[span], Logits::All)).unwrap())
        .collect()
}

#[track_caller]
pub fn assert_agrees(name: &str, artifact: &Artifact, soc: Soc, decibels: f64) {
    let tokens = held_out(artifact, 1, 48).remove(0).tokens;
    let simulated = logits(
        &mut block_on(Simulator::new(cpu(), artifact, 48)).unwrap(),
        &tokens,
    );
    let found = logits(
        &mut on_htp(artifact, soc, CompileOptions::default()),
        &tokens,
    );
    let decoded = simulated.len() / 48 * PREFILLED;
    let (prefill, decode) = (
        sqnr(&simulated[..decoded], &found[..decoded]),
        sqnr(&simulated[decoded..], &found[decoded..]),
    );
    println!(
        "{name} on {}: prefill {prefill:.1} dB, decode {decode:.1} dB",
        soc.part
    );
    assert!(
        prefill.min(decode) > decibels,
        "{name}: prefill {prefill:.1} dB, decode {decode:.1} dB"
    );
}
