//! Divides rayon's threads among streams of kernels that run at the same time.

use std::cell::Cell;

thread_local! {
    /// How many streams are running, this thread's included.
    #[cfg_attr(target_os = "android", allow(clippy::missing_const_for_thread_local, reason = "it is const"))]
    static STREAMS: Cell<usize> = const { Cell::new(1) };
}

/// Runs `stream` as one of `streams` that run at once. This changes no bit of its results.
///
/// A matrix product packs its right operand once for each thread that it expects to have. The other streams keep
/// most threads busy, so without this one thread would pack the same operand several times.
pub fn share_threads<T>(streams: usize, stream: impl FnOnce() -> T) -> T {
    // A thread that waits in rayon may run another stream meanwhile, so calls can nest.
    let outer = STREAMS.replace(streams.max(1));
    let result = stream();
    STREAMS.set(outer);
    result
}

/// How many threads the calling stream can expect to have.
pub(super) fn own_threads() -> usize {
    crate::parallel::current_num_threads().div_ceil(STREAMS.get())
}
