//! Kernels that change a matrix in place, one element at a time.

use super::TASK;
use crate::backend::Combine;
use crate::graph::Function;
use crate::parallel::*;
use crate::quant::Encoding;
use crate::simd::{exp, gelu, tanh_gelu, vectorized};

pub fn combine(target: &mut [f32], how: Combine, other: &[f32]) {
    let period = other.len();
    assert!(target.len().is_multiple_of(period));
    // If `other` repeats, a task takes whole periods, so that it never wraps round in the middle of one.
    let task_len = if period == target.len() {
        TASK
    } else {
        TASK.next_multiple_of(period)
    };
    let tasks = target.par_chunks_mut(task_len).enumerate();
    tasks.for_each(|(task, target)| {
        let other = &other[task * task_len % period..];
        vectorized!({
            for target in target.chunks_mut(period) {
                combine_run(target, how, other);
            }
        });
    });
}

#[inline(always)]
fn combine_run(target: &mut [f32], how: Combine, other: &[f32]) {
    let pairs = target.iter_mut().zip(other);
    match how {
        Combine::Add(factor) => {
            for (target, other) in pairs {
                *target += factor * other;
            }
        }
        Combine::Multiply => {
            for (target, other) in pairs {
                *target *= other;
            }
        }
    }
}

pub fn activate(values: &mut [f32], function: Function) {
    let tasks = values.par_chunks_mut(TASK);
    tasks.for_each(|values| vectorized!(activate_run(values, function)));
}

/// Each function has a loop of its own, so that the loop has no branch and compiles to vectors.
#[inline(always)]
fn activate_run(values: &mut [f32], function: Function) {
    match function {
        Function::Sigmoid => {
            for x in values {
                *x = (1.0 + exp(-*x)).recip();
            }
        }
        Function::Elu => {
            for x in values {
                *x = if *x > 0.0 { *x } else { exp(*x) - 1.0 };
            }
        }
        Function::Gelu => {
            for x in values {
                *x = gelu(*x);
            }
        }
        Function::TanhGelu => {
            for x in values {
                *x = tanh_gelu(*x);
            }
        }
    }
}

pub fn round_to(values: &mut [f32], encoding: Encoding) {
    let tasks = values.par_chunks_mut(TASK);
    tasks.for_each(|values| vectorized!(encoding.round_all(values)));
}
