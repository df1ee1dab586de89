//! The number of threads changes no bit of an artifact.

use hexquant_core::calibrate::Effort;
use hexquant_core::job::Options;
use hexquant_core::recipe::Budget;
use rayon::ThreadPoolBuilder;

use crate::support::*;

/// A run has eight windows. Two threads share them evenly, and three or five leave a short last batch.
const THREAD_COUNTS: [usize; 3] = [2, 3, 5];

#[track_caller]
fn assert_threads_change_no_bit(model: &str, options: impl Fn() -> Options + Sync) {
    let bytes_on = |threads| {
        let pool = ThreadPoolBuilder::new().num_threads(threads).build();
        let run = || quantized_bytes(cpu(), &tiny(model), &options()).unwrap();
        pool.unwrap().install(run)
    };
    let on_one = bytes_on(1);
    for threads in THREAD_COUNTS {
        assert!(bytes_on(threads) == on_one, "{model} on {threads} threads");
    }
}

/// The budget is `extra_bytes` above the size of the `least` recipe's file, so that it has layers to choose among.
fn budget_above(model: &str, least: &str, extra_bytes: u64) -> Budget {
    let smallest = quantized_bytes(cpu(), &tiny(model), &quick(least)).unwrap();
    Budget::Bytes(smallest.len() as u64 + extra_bytes)
}

/// These options run every stage: the budget's trials, drift correction, balancing and the report.
fn every_stage(budget: Budget) -> Options {
    Options {
        recipe: recipe("auto").with_budget(budget),
        effort: Effort::Standard,
        report: true,
        ..quick("auto")
    }
}

#[test]
fn a_preset_gives_the_same_bytes_on_any_number_of_threads() {
    assert_threads_change_no_bit("tied", || quick("16a4w-block"));
}

/// These observers sum over the windows, so the order in which the threads finish could show.
#[test]
fn every_observer_gives_the_same_bytes_on_any_number_of_threads() {
    for observer in ["moving-average", "mse"] {
        let recipe = format!("default = {{ type = '8a8w', observer = '{observer}' }}");
        assert_threads_change_no_bit("tied", || quick(&recipe));
    }
}

#[test]
fn a_language_model_with_a_budget_gives_the_same_bytes_on_any_number_of_threads() {
    let budget = budget_above("tied", "16a4w", 25_000);
    assert_threads_change_no_bit("tied", || every_stage(budget));
}

#[test]
fn a_codec_with_a_budget_gives_the_same_bytes_on_any_number_of_threads() {
    let budget = budget_above("mimi", "auto", 6000);
    assert_threads_change_no_bit("mimi", || every_stage(budget));
}
