//! What a run will make and need, from headers alone.

use serde::Serialize;

use super::Options;
use crate::artifact::Extras;
use crate::calibrate::budget;
use crate::calibrate::cost::{self, Workload};
use crate::checkpoint::Checkpoint;
use crate::io::Workspace;
use crate::models::ModelConfig;
use crate::recipe::{Budget, Plan, Summary};
use crate::{Result, ensure, tasks};

/// A tokenizer takes about this many times its compressed size in memory.
const TOKENIZER_GROWTH: u64 = 120;
/// No format that a budget chooses takes this many bytes a weight more than another.
const MOST_BYTES_A_WEIGHT: u64 = 1;
/// The most that a measured format adds to the header and trailer: a rule, and a tensor of multipliers.
const CHOICE_BYTES: u64 = 320;

#[derive(Debug, Serialize)]
#[cfg_attr(test, derive(ts_rs::TS), ts(rename = "Plan"))]
pub struct Forecast {
    #[serde(flatten)]
    pub summary: Summary,
    /// If there is one, measurement will choose some formats, and the sizes are ceilings.
    pub budget: Option<Budget>,
    /// Roughly the peak, on the CPU backend.
    pub quantize_memory_bytes: u64,
    /// The file, any download, and the activations that are kept for resuming or don't fit in memory.
    pub quantize_disk_bytes: u64,
    /// Roughly the arithmetic of the matrix products, which take most of the time.
    pub quantize_flops: f64,
    #[cfg_attr(test, ts(type = "ModelConfig"))]
    pub model: ModelConfig,
}

pub async fn forecast(checkpoint: &Checkpoint, options: &Options) -> Result<Forecast> {
    let plan = options.plan(checkpoint)?;
    let task = tasks::of(&checkpoint.config);
    let mut extras = task.quantizing().extras(checkpoint).await?;
    extras.licence = checkpoint.licence().await?;
    let workload = task.quantizing().workload(&options.data_request());
    Forecast::new(checkpoint, &plan, &extras, options, workload)
}

impl Forecast {
    pub(super) fn new(
        checkpoint: &Checkpoint,
        plan: &Plan,
        extras: &Extras,
        options: &Options,
        workload: Workload,
    ) -> Result<Self> {
        let task = tasks::of(&plan.config);
        let task = task.quantizing();
        let method = options.method();
        let summary = ceilings(plan, extras)?;
        let memory = cost::memory(plan, &method, workload);
        let held = memory.activations.min(options.activation_memory);

        let mut flops = cost::flops(plan, &method, workload);
        let mut after_blocks = memory.head;
        if options.report {
            // Both the original and the artifact run the report's windows.
            let positions = method.report_windows * task.report_window_len();
            flops += 2.0 * cost::forward_flops(&plan.network, positions as f64);
            after_blocks += task.report_memory(plan);
        }
        let tokenizer = TOKENIZER_GROWTH * extras.compressed_tokenizer.len() as u64;
        // The journal has two files that take turns, and so have the windows that wait on disk.
        let working_files = 2 * memory.between_blocks + 2 * (memory.activations - held);
        Ok(Self {
            budget: plan.recipe.budget,
            quantize_memory_bytes: tokenizer + after_blocks.max(held + memory.solving),
            quantize_disk_bytes: (summary.file_bytes + working_files)
                .saturating_add(checkpoint.folder.remote_bytes()),
            quantize_flops: flops,
            model: plan.config.clone(),
            summary,
        })
    }

    pub(super) async fn check_room(&self, workspace: &dyn Workspace) -> Result<()> {
        ensure!(
            workspace.has_room(self.quantize_disk_bytes).await,
            Io,
            "{} has no room for the {} MB that this run needs. Free some disk space.",
            workspace.name(),
            self.quantize_disk_bytes.div_ceil(1_000_000)
        );
        Ok(())
    }
}

/// The plan's sizes or, with a budget, the most that they will be.
fn ceilings(plan: &Plan, extras: &Extras) -> Result<Summary> {
    let Some(budget) = plan.recipe.budget else {
        return Ok(plan.summary(extras.file_size(plan)));
    };
    // The formats are not known yet, but sizes and times depend little on which layers get the bits.
    let even = budget::spend_evenly_beside(plan, extras)?;
    let mut summary = even.summary(extras.file_size(&even));
    summary.tensors = plan.summary(0).tensors;
    for ((.., choice), tensor) in plan.weights().zip(&mut summary.tensors) {
        if choice.open {
            tensor.rule = "budget: to be measured".into();
        }
    }
    let planned = even.linear_totals();
    let spare =
        budget::spare_bytes(&even, budget, extras)?.min(MOST_BYTES_A_WEIGHT * planned.count);
    for total in [
        &mut summary.file_bytes,
        &mut summary.bytes_per_token,
        &mut summary.device_memory_bytes,
    ] {
        *total += spare;
    }
    summary.file_bytes += CHOICE_BYTES * summary.tensors.len() as u64;
    if let Budget::Bytes(bytes) = budget {
        summary.file_bytes = summary.file_bytes.min(bytes);
    }
    summary.bits_per_weight = 8.0 * (planned.bytes + spare) as f64 / planned.count as f64;
    Ok(summary)
}
