//! Makes new buffers, whose parts are first touched by the threads that fill them.

use std::mem::MaybeUninit;

use super::TASK;
use crate::parallel::*;

/// Makes `len` values in parts of `part_len`. Each part starts as zeros, and is given to `fill` with its index.
#[expect(
    unsafe_code,
    reason = "every value is written before it is lent or counted; `vec!` would do that on one thread"
)]
pub fn in_parts(
    len: usize,
    part_len: usize,
    fill: &(dyn Fn(usize, &mut [f32]) + Sync),
) -> Vec<f32> {
    let mut values = Vec::with_capacity(len);
    let parts = values.spare_capacity_mut()[..len].par_chunks_mut(part_len);
    parts.enumerate().for_each(|(index, part)| {
        part.fill(MaybeUninit::new(0.0));
        // SAFETY: the line above wrote every value of this part.
        fill(index, unsafe { part.assume_init_mut() });
    });
    // SAFETY: the parts cover the first `len` values, and each was written.
    unsafe { values.set_len(len) };
    values
}

pub fn zeros(len: usize) -> Vec<f32> {
    in_parts(len, TASK, &|_, _| ())
}

pub fn duplicate(values: &[f32]) -> Vec<f32> {
    in_parts(values.len(), TASK, &|task, part| {
        part.copy_from_slice(&values[task * TASK..][..part.len()]);
    })
}
