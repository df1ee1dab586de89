//! Each part of the method must beat its absence, and more effort must beat less.

use hexquant_core::calibrate::{Effort, Method};
use hexquant_core::job::Options;
use hexquant_core::recipe::Budget;
use hexquant_core::text::Windows;

use crate::support::*;

/// One seed's KL is a few percent from the next one's, which is as much as some parts gain. So each figure is a mean.
const SEEDS: u64 = 8;

/// The tiny trained model's KL, as a mean over the seeds.
fn mean_kl(mut options: Options) -> f64 {
    let checkpoint = tiny("tied");
    let mut total = 0.0;
    for seed in 0..SEEDS {
        options.seed = seed;
        total += kl_of(&checkpoint, &options);
    }
    total / SEEDS as f64
}

#[track_caller]
fn assert_ratio_below(most: f64, kl: f64, other_kl: f64) {
    let figures = format!(
        "KL {kl:.5} against {other_kl:.5}, a ratio of {:.3}",
        kl / other_kl
    );
    println!("{figures}");
    assert!(kl < most * other_kl, "{figures}");
}

#[test]
fn drift_correction_beats_its_absence() {
    let method = Method {
        drift_correction: 0.0,
        ..Effort::Standard.method()
    };
    let without = mean_kl(Options {
        method: Some(method),
        ..quick("16a4w-block")
    });
    assert_ratio_below(0.92, mean_kl(quick("16a4w-block")), without);
}

#[test]
fn a_budgets_allocation_beats_one_format_for_all_layers_in_no_more_bytes() {
    let uniform = quick("16a4w-block");
    let bytes = quantized_bytes(cpu(), &tiny("tied"), &uniform)
        .unwrap()
        .len();
    let allocated = Options {
        recipe: recipe("auto").with_budget(Budget::Bytes(bytes as u64)),
        ..quick("auto")
    };
    assert!(
        quantized_bytes(cpu(), &tiny("tied"), &allocated)
            .unwrap()
            .len()
            <= bytes
    );
    assert_ratio_below(0.92, mean_kl(allocated), mean_kl(uniform));
}

fn at_effort(effort: Effort) -> Options {
    Options {
        effort,
        ..quick("16a4w-block")
    }
}

#[test]
fn on_the_same_windows_max_effort_is_at_least_as_good_as_standard_and_fast_is_near() {
    let standard = mean_kl(at_effort(Effort::Standard));
    assert_ratio_below(1.0, mean_kl(at_effort(Effort::Max)), standard);
    assert_ratio_below(1.5, mean_kl(at_effort(Effort::Fast)), standard);
}

#[test]
fn on_as_many_windows_as_each_takes_max_effort_beats_standard() {
    let kl_at = |effort| {
        let windows = Windows {
            count: None,
            len: Some(128),
        };
        mean_kl(Options {
            windows,
            ..at_effort(effort)
        })
    };
    assert_ratio_below(0.95, kl_at(Effort::Max), kl_at(Effort::Standard));
}
