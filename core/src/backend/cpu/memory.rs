//! New buffers, whose parts are first touched by the threads that fill them.

use std::mem::MaybeUninit;

use rayon::prelude::*;

/// Makes `len` values, by giving `fill` each `part` of them with its index. They start as zeros.
#[expect(
    unsafe_code,
    reason = "every value is written before it is lent or counted; `vec!` would do that on one thread"
)]
pub fn in_parts(len: usize, part: usize, fill: &(dyn Fn(usize, &mut [f32]) + Sync)) -> Vec<f32> {
    let mut values = Vec::with_capacity(len);
    values.spare_capacity_mut()[..len]
        .par_chunks_mut(part)
        .enumerate()
        .for_each(|(index, part)| {
            part.fill(MaybeUninit::new(0.0));
            fill(index, unsafe { part.assume_init_mut() });
        });
    unsafe { values.set_len(len) };
    values
}
