//! What the report and `eval` say, and what they say it of.

use hexquant_core::calibrate::Options;
use hexquant_core::io::MemoryFile;
use hexquant_core::report::{Figures, Grade, Quality, WindowError};
use hexquant_core::runtime::confirm_reference;
use hexquant_core::text::Windows;
use pollster::block_on;

use crate::support::*;

fn on_numbers(options: Options) -> Options {
    let text = String::from_iter((0..4000).map(|number| format!("{} ", number * 37 % 1000)));
    Options {
        calibration: vec![MemoryFile::new("a.txt", text)],
        ..options
    }
}

#[test]
fn the_users_plain_text_does_not_spoil_chat_unless_it_is_used_alone() {
    let checkpoint = tiny("tied");
    let usual = quick("16a4w");
    let alone = Options {
        calibration_only: true,
        ..on_numbers(quick("16a4w"))
    };
    let artifacts =
        [usual, on_numbers(quick("16a4w")), alone].map(|options| quantized(&checkpoint, &options));
    let counts = artifacts.each_ref().map(|artifact| {
        let provenance = &artifact.manifest.provenance;
        (
            provenance.own_windows.unwrap(),
            provenance.calibration_windows,
        )
    });
    assert_eq!(counts, [(0, 8), (8, 16), (8, 8)]);
    let [usual, blended, alone] = artifacts.map(|artifact| score(cpu(), &artifact, &checkpoint).kl);
    assert!(
        blended < 1.15 * usual && alone > 1.5 * blended,
        "{usual} {blended} {alone}"
    );
}

#[test]
fn the_report_scores_the_users_own_text_too() {
    let own_data = |options| {
        let report = quantized(
            &tiny("tied"),
            &Options {
                report: true,
                ..options
            },
        )
        .report
        .unwrap();
        let Figures::Text {
            quality, own_data, ..
        } = report.figures
        else {
            panic!("it is a language model")
        };
        own_data.map(|own| (own.tokens, (own.ref_ppl / quality.ref_ppl).ln().abs()))
    };
    assert_eq!(own_data(quick("16a8w")), None);
    let (tokens, gap) = own_data(on_numbers(quick("16a8w"))).unwrap();
    assert!(tokens == 4 * 128 && gap > 0.1, "{tokens} {gap}");
}

#[test]
fn a_poor_grade_never_blames_text_that_the_user_did_not_give() {
    // One huge embedding leaves no steps for the others.
    let mut files = read_files(&fixture("tied"));
    let table = tensor_bytes(
        files.get_mut("model.safetensors").unwrap(),
        "model.embed_tokens.weight",
    );
    table[..2].copy_from_slice(&half::bf16::from_f32(3000.0).to_le_bytes());
    let checkpoint = open_files(files).unwrap();
    let scant = || {
        let windows = Windows {
            count: Some(1),
            len: Some(64),
        };
        Options {
            report: true,
            windows,
            ..quick("default = { type = '16a4w', granularity = 'tensor' }")
        }
    };
    let alone = Options {
        calibration_only: true,
        ..on_numbers(scant())
    };
    let [built_in, alone] =
        [scant(), alone].map(|options| quantized(&checkpoint, &options).report.unwrap());
    assert!(
        built_in.grade >= Grade::Degraded && !built_in.verdict.contains("your text"),
        "{}",
        built_in.verdict
    );
    assert!(
        alone.verdict.contains("your text alone"),
        "{}",
        alone.verdict
    );
}

#[test]
fn a_reference_that_the_file_was_not_made_from_is_refused() {
    let artifact = quantized(&tiny("tied"), &quick("16a8w"));
    assert!(block_on(confirm_reference(&artifact, &tiny("tied"))).is_ok());
    assert_refused(
        block_on(confirm_reference(&artifact, &tiny("untied"))),
        &["is not the model", "configurations"],
    );
    let mut files = read_files(&fixture("tied"));
    tensor_bytes(
        files.get_mut("model.safetensors").unwrap(),
        "model.layers.1.mlp.up_proj.weight",
    )[700] ^= 1;
    let tuned = open_files(files).unwrap();
    assert_refused(
        block_on(confirm_reference(&artifact, &tuned)),
        &["is not the model", "weights"],
    );
}

#[test]
fn two_files_are_compared_window_by_window() {
    let checkpoint = tiny("tied");
    let [coarse, fine]: [Quality; 2] = ["16a4w", "16a4w-block"]
        .map(|recipe| score(cpu(), &quantized(&checkpoint, &quick(recipe)), &checkpoint));
    let difference = coarse.minus(&fine);
    assert!((difference.kl - (coarse.kl - fine.kl)).abs() < 1e-9);
    assert_eq!(coarse.minus(&coarse).kl_se, Some(0.0));
    // Each token counts the same, so the mean is 2.5 and each window is 0.375 from it once it is weighed.
    let pooled = WindowError::pooled(&[
        WindowError { kl: 1.0, tokens: 1 },
        WindowError { kl: 3.0, tokens: 3 },
    ]);
    assert_eq!(pooled, (2.5, Some(0.75)));
}
