//! Runs an artifact on the emulator, beside the simulator.

mod tolerance;

use std::path::Path;
use std::sync::Once;

use hexquant_core::artifact::Artifact;
use hexquant_core::runtime::{Logits, Simulator, Step};
use hexquant_core::tasks::text::check_probe;
use hexquant_qnn::{CompileOptions, Compiled, Htp, Platform, Runtime, Soc, compile, install};
use pollster::block_on;

pub use self::tolerance::least_decibels;
use crate::support::*;

/// Every language model here is compiled for a cache of this many tokens.
pub const CONTEXT: usize = 64;
/// A comparison runs this many tokens.
const TOKENS: usize = 48;
/// The first tokens go in one step, which takes the head two passes, the second of them short. The rest are decoded.
const PREFILLED: usize = 40;

pub fn emulator() -> &'static Runtime {
    static INSTALLED: Once = Once::new();
    INSTALLED.call_once(|| {
        install(Platform::host().unwrap(), None).unwrap();
    });
    Runtime::get(None).unwrap()
}

/// Compiles for one chip, with exactly these options.
pub fn compiled_as_given(
    artifact: &Artifact,
    soc: Soc,
    options: CompileOptions,
    folder: &Path,
) -> Compiled {
    let socs = [soc];
    let compiling = compile(emulator(), artifact, &socs, options, folder, &|_| ());
    block_on(compiling).unwrap().remove(0)
}

/// Compiles for one chip, in the way that the emulator needs.
pub fn compiled(artifact: &Artifact, soc: Soc, options: CompileOptions, folder: &Path) -> Compiled {
    let options = CompileOptions {
        emulator: true,
        context: options
            .context
            .or(artifact.language().is_ok().then_some(CONTEXT)),
        ..options
    };
    compiled_as_given(artifact, soc, options, folder)
}

/// Loads a language model, which must pass its probe.
pub fn on_htp(artifact: &Artifact, soc: Soc, options: CompileOptions) -> Htp {
    let folder = tempfile::tempdir().unwrap();
    let compiled = compiled(artifact, soc, options, folder.path());
    let mut model = Htp::load(emulator(), artifact, &compiled).unwrap();
    block_on(check_probe(artifact, &mut model)).unwrap();
    model
}

pub fn sample_tokens(artifact: &Artifact) -> Vec<u32> {
    held_out(artifact, 1, TOKENS).remove(0).tokens
}

/// The logits of every token from `start` on, each in a step of its own.
pub fn decoded_logits(model: &mut dyn Step, tokens: &[u32], start: usize) -> Vec<f32> {
    let mut logits = Vec::new();
    for (position, &token) in tokens.iter().enumerate().skip(start) {
        logits.extend(block_on(model.step(position, &[token], Logits::All)).unwrap());
    }
    logits
}

/// A text's logits, as the prefill graph and then the decode graph give them.
#[derive(PartialEq)]
pub struct Outputs {
    pub prefill: Vec<f32>,
    pub decode: Vec<f32>,
}

impl Outputs {
    pub fn of(model: &mut dyn Step, tokens: &[u32]) -> Self {
        let prefill = block_on(model.step(0, &tokens[..PREFILLED], Logits::All)).unwrap();
        let decode = decoded_logits(model, tokens, PREFILLED);
        Self { prefill, decode }
    }
}

/// The HTP's logits must be as close to the simulator's as the artifact's formats allow.
#[track_caller]
pub fn assert_agrees(name: &str, artifact: &Artifact, soc: Soc) {
    assert_agrees_above(name, artifact, soc, least_decibels(artifact));
}

/// The signal to noise of both graphs must be above `least`, in decibels.
#[track_caller]
pub fn assert_agrees_above(name: &str, artifact: &Artifact, soc: Soc, least: f64) {
    let tokens = sample_tokens(artifact);
    let mut simulator = block_on(Simulator::new(cpu(), artifact, TOKENS)).unwrap();
    let mut htp = on_htp(artifact, soc, CompileOptions::default());
    let simulated = Outputs::of(&mut simulator, &tokens);
    let found = Outputs::of(&mut htp, &tokens);
    let prefill = sqnr(&simulated.prefill, &found.prefill);
    let decode = sqnr(&simulated.decode, &found.decode);
    let figures = format!(
        "{name} on {}: prefill {prefill:.1} dB, decode {decode:.1} dB, least {least:.1} dB",
        soc.part
    );
    println!("{figures}");
    assert!(prefill > least && decode > least, "{figures}");
}
