//! The method: how weights are rounded, and how each edge gets its range. docs/quality.md explains why it works.
//!
//! A [`Calibrator`] takes windows of calibration data through the network one block at a time. Each block has five
//! stages, and each stage has a file:
//!
//! 1. `balance` rescales channels, so that large weights meet small activations. `key_balance` does so for keys.
//! 2. `gather` sums up what the windows bring to an input that some linear layers share.
//! 3. `solve` rounds those linear layers' weights, so that their errors cancel on those inputs.
//! 4. `advance` takes the windows to the end of the block.
//! 5. `ranges` turns what each edge held into its encoding.
//!
//! Stages 2 and 3 take turns, once for each input, so that a linear layer sees the earlier ones as they were rounded.
//! Before all that, [`outliers`] may move some nodes to fp16, and [`budget`] may choose a format for each weight.

mod advance;
mod balance;
pub mod budget;
mod calibrator;
pub mod cost;
mod gather;
mod gptq;
mod head;
mod key_balance;
mod lanes;
mod method;
pub mod outliers;
pub mod panels;
mod ranges;
mod rules;
mod shared_input;
mod solve;
mod statistics;
mod successors;
mod windows;

pub use calibrator::{Calibrator, Context, Milestone, Solved};
pub use gptq::{Cholesky, Scaling};
pub use method::{Effort, ErrorMeasure, Headroom, Method, Tuning};
pub use windows::{Parked, WindowSet};
