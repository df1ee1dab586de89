//! What the report and `eval` say, and what they say it of.

use hexquant_core::io::MemoryFile;
use hexquant_core::job::Options;
use hexquant_core::report::{Figures, Grade, WindowError};
use hexquant_core::tasks::confirm_reference;
use pollster::block_on;

use crate::support::*;

/// Adds a user's text that is nothing like chat: a list of numbers.
fn with_numbers(options: Options) -> Options {
    let numbers = (0..4000).map(|index| index * 37 % 1000);
    let text = String::from_iter(numbers.map(|number| format!("{number} ")));
    Options {
        calibration: vec![MemoryFile::new("a.txt", text)],
        ..options
    }
}

fn with_numbers_alone(options: Options) -> Options {
    Options {
        calibration_only: true,
        ..with_numbers(options)
    }
}

#[test]
fn the_users_plain_text_does_not_spoil_chat_unless_it_is_used_alone() {
    let checkpoint = tiny("tied");
    let usual = quantized(&checkpoint, &quick("16a4w"));
    let blended = quantized(&checkpoint, &with_numbers(quick("16a4w")));
    let alone = quantized(&checkpoint, &with_numbers_alone(quick("16a4w")));
    for (artifact, own_windows, all_windows) in [(&usual, 0, 8), (&blended, 8, 16), (&alone, 8, 8)]
    {
        let provenance = &artifact.manifest.provenance;
        assert_eq!(provenance.own_windows, Some(own_windows));
        assert_eq!(provenance.calibration_windows, all_windows);
    }

    let kl = |artifact| score(cpu(), artifact, &checkpoint).kl;
    let usual = kl(&usual);
    let blended = kl(&blended);
    let alone = kl(&alone);
    assert!(blended < 1.15 * usual, "{blended} against {usual}");
    assert!(alone > 1.5 * blended, "{alone} against {blended}");
}

#[test]
fn the_report_scores_the_users_own_text_too() {
    let checkpoint = tiny("tied");
    let usual = report_of(&checkpoint, quick("16a8w"));
    assert!(matches!(
        usual.figures,
        Figures::Text { own_data: None, .. }
    ));

    let report = report_of(&checkpoint, with_numbers(quick("16a8w")));
    let Figures::Text {
        quality: built_in,
        own_data: Some(own),
        ..
    } = report.figures
    else {
        panic!("the user's text has no figures")
    };
    assert_eq!(own.tokens, 4 * 128);
    // The original finds the two texts unlike, so they are not the same text scored twice.
    let gap = (own.ref_ppl / built_in.ref_ppl).ln().abs();
    assert!(gap > 0.1, "{gap}");
}

#[test]
fn a_poor_grade_never_blames_text_that_the_user_did_not_give() {
    let checkpoint = tied_with_an_outlier();
    let scant = || Options {
        windows: windows_of(1, 64),
        ..quick("default = { type = '16a4w', granularity = 'tensor' }")
    };
    let built_in = report_of(&checkpoint, scant());
    assert!(built_in.grade >= Grade::Degraded, "{}", built_in.verdict);
    assert!(
        !built_in.verdict.contains("your text"),
        "{}",
        built_in.verdict
    );
    let verdict = report_of(&checkpoint, with_numbers_alone(scant())).verdict;
    assert!(verdict.contains("your text alone"), "{verdict}");
}

#[test]
fn a_reference_that_the_file_was_not_made_from_is_refused() {
    let artifact = quantized(&tiny("tied"), &quick("16a8w"));
    let confirm = |reference| block_on(confirm_reference(&artifact, &reference));
    assert!(confirm(tiny("tied")).is_ok());
    assert_refused(
        confirm(tiny("untied")),
        &["is not the model", "configurations"],
    );

    let mut files = read_files(&fixture("tied"));
    weight_bytes(&mut files, "model.layers.1.mlp.up_proj.weight")[700] ^= 1;
    let tuned = open_files(files).unwrap();
    assert_refused(confirm(tuned), &["is not the model", "weights"]);
}

#[test]
fn two_files_are_compared_window_by_window() {
    let checkpoint = tiny("tied");
    let quality_of = |recipe| score(cpu(), &quantized(&checkpoint, &quick(recipe)), &checkpoint);
    let coarse = quality_of("16a4w");
    let fine = quality_of("16a4w-block");
    let difference = coarse.minus(&fine);
    assert!((difference.kl - (coarse.kl - fine.kl)).abs() < 1e-9);
    assert_eq!(coarse.minus(&coarse).kl_se, Some(0.0));
}

#[test]
fn windows_are_pooled_by_their_tokens() {
    // Each token counts the same, so the mean is 2.5 and each window is 0.375 from it once it is weighed.
    let (mean, standard_error) = WindowError::pooled(&[
        WindowError { kl: 1.0, tokens: 1 },
        WindowError { kl: 3.0, tokens: 3 },
    ]);
    assert_eq!(mean, 2.5);
    assert_eq!(standard_error, Some(0.75));
}
