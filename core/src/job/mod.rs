//! The quantizer. [`quantize`] is the whole pipeline; docs/quality.md explains the method.

mod allocate;
mod assess;
mod balance;
mod built_in;
mod calibrator;
mod forecast;
mod group;
mod job;
mod journal;
mod options;
pub mod panels;
mod ranges;
mod self_check;
mod sensitivity;
pub mod solver;
mod speech;
mod statistics;
mod windows;

use std::rc::Rc;

use serde::Serialize;
use serde_json::json;

pub use built_in::BuiltIn;
pub use forecast::{Forecast, forecast};
pub use options::{Effort, Options};
pub use self_check::{DeviceCheck, check_device};

use self::assess::Assessment;
use self::calibrator::Calibrator;
use self::job::Job;
use self::journal::{Entry, Journal, Milestone};
use self::self_check::require_sound_kernels;
use self::windows::WindowSet;
use crate::artifact::Writer;
use crate::backend::Backend;
use crate::checkpoint::Checkpoint;
use crate::interpreter::Loader;
use crate::io::{Store, Workspace};
use crate::quant::StoredEncodings;
use crate::recipe::{Plan, Recipe};
use crate::runtime::Probe;
use crate::{Error, Result, ensure};

/// The workspace's file that becomes the artifact.
pub const DRAFT: &str = "draft";

#[derive(Clone, Copy, Debug, PartialEq, Serialize)]
#[serde(rename_all = "lowercase")]
#[cfg_attr(test, derive(ts_rs::TS))]
pub enum Stage {
    /// Only a model on the Hub has this stage.
    Download,
    /// Finding which layers need the most bits. Only a budget has this stage.
    Measure,
    Quantize,
    Report,
}

#[derive(Clone, Copy, Debug, Serialize)]
#[cfg_attr(test, derive(ts_rs::TS))]
pub struct Progress {
    pub stage: Stage,
    /// The share of this stage that is done.
    pub fraction: f32,
    /// Whether this goes on from where an earlier run stopped.
    pub resumed: bool,
    /// While quantizing: the block that has just been finished, if one has.
    pub block: Option<Block>,
}

#[derive(Clone, Copy, Debug, Serialize)]
#[cfg_attr(test, derive(ts_rs::TS))]
pub struct Block {
    pub index: usize,
    pub count: usize,
    /// The error that it adds to a few positions, as a share of their size. Codes have none.
    pub error: Option<f32>,
}

/// Quantizes a checkpoint into the workspace's [`DRAFT`], going on from the last block that the same job left there.
///
/// A report that fails never costs the artifact: the file is finished without one, and the failure is returned.
pub async fn quantize(
    backend: Rc<dyn Backend>,
    checkpoint: &Checkpoint,
    options: &Options,
    workspace: &dyn Workspace,
    on_progress: &dyn Fn(Progress),
) -> Result<Option<Error>> {
    let progress = |stage, resumed| {
        move |fraction| {
            on_progress(Progress {
                stage,
                fraction,
                resumed,
                block: None,
            })
        }
    };
    require_sound_kernels(&*backend).await?;
    let mut job = Job::new(checkpoint, options, backend.info()).await?;
    check_room(
        workspace,
        &Forecast::new(checkpoint, &job.plan, &job.extras, options, job.positions())?,
    )
    .await?;
    checkpoint
        .folder
        .download(workspace, &progress(Stage::Download, false))
        .await?;
    let checkpoint = &checkpoint.confirmed().await?;
    job.complete(checkpoint, options).await?;

    let loader = Loader::new(&*backend, checkpoint, options.seed);
    let journal = Journal::open(workspace, job.fingerprint()).await?;
    let (draft, mut windows) = (
        workspace.open(DRAFT).await?,
        WindowSet::new(&*backend, workspace, options.activation_memory).await?,
    );
    let earlier = resume(&job, &journal, &draft).await?;
    let resumed = earlier.is_some();
    let (mut writer, mut done, mut encodings) = match earlier {
        Some((writer, entry)) => {
            windows.restore(journal.file(entry.blocks), &entry.windows);
            (writer, entry.blocks, entry.encodings)
        }
        None => {
            journal.clear().await?;
            let plan =
                spend_budget(&backend, &job, &loader, &progress(Stage::Measure, false)).await?;
            (
                Writer::start(draft, &plan, job.extras.clone()).await?,
                0,
                StoredEncodings::new(),
            )
        }
    };

    let plan = writer.plan().clone();
    let (graph, blocks) = (&plan.graph, plan.graph.blocks());
    let record = async |blocks,
                        writer: &Writer,
                        encodings: &StoredEncodings,
                        windows: Option<&WindowSet<'_>>| {
        let (recipe, checksums) = (json!(plan.recipe), writer.checksums());
        journal
            .record(Milestone {
                blocks,
                recipe,
                checksums,
                encodings,
                windows,
            })
            .await
    };
    let steps = blocks.len() + usize::from(!graph.is_codec());
    let show = |done, block| {
        on_progress(Progress {
            stage: Stage::Quantize,
            fraction: done as f32 / steps as f32,
            resumed,
            block,
        });
    };
    show(done, None);
    let mut calibrator = Calibrator::new(&backend, &plan, &loader, &job, windows);
    if done == 0 {
        if !resumed {
            record(0, &writer, &encodings, None).await?;
        }
        encodings = calibrator.embed(&job).await?;
        if !graph.is_codec() && !graph.is_tied() {
            writer
                .add_weight(
                    graph.embedding_weight(),
                    &calibrator.round(graph.embedding_weight()).await?,
                )
                .await?;
        }
    }
    while let Some(block) = blocks.get(done) {
        let (solved, error) = calibrator
            .solve_block(block.clone(), &mut encodings)
            .await?;
        for (id, packed) in solved {
            writer.add_weight(id, &packed).await?;
        }
        done += 1;
        record(done, &writer, &encodings, Some(&calibrator.windows)).await?;
        show(
            done,
            Some(Block {
                index: done - 1,
                count: blocks.len(),
                error,
            }),
        );
    }
    if done < steps {
        writer
            .add_weight(
                graph.head_weight(),
                &calibrator.solve_head(&mut encodings).await?,
            )
            .await?;
        record(done + 1, &writer, &encodings, None).await?;
        show(done + 1, None);
    }
    drop(calibrator);
    let artifact = writer.end_weights(encodings).await?;

    let probe = Probe::new(&artifact, job.tokenizer.as_ref()).await?;
    let on_progress = &progress(Stage::Report, resumed);
    let built_in = &options.built_in;
    let assessment = Assessment {
        backend: backend.clone(),
        artifact: &artifact,
        reference: checkpoint,
        job: &job,
        built_in,
        on_progress,
    };
    let report = if options.report {
        Some(assessment.report().await)
    } else {
        None
    };
    writer
        .finish(probe, report.clone().and_then(Result::ok))
        .await?;
    Ok(report.and_then(Result::err))
}

async fn check_room(workspace: &dyn Workspace, forecast: &Forecast) -> Result<()> {
    let (name, needed) = (workspace.name(), forecast.quantize_disk_bytes);
    let megabytes = needed.div_ceil(1_000_000);
    ensure!(
        workspace.has_room(needed).await,
        Io,
        "{name} has no room for the {megabytes} MB that this run needs. Free some disk space."
    );
    Ok(())
}

/// The furthest point that this job has reached, if the draft still holds all that was written by then.
async fn resume(
    job: &Job,
    journal: &Journal,
    draft: &Rc<dyn Store>,
) -> Result<Option<(Writer, Entry)>> {
    for entry in journal.entries().await {
        let plan = Plan::new(
            &job.plan.config,
            &Recipe::from_stored(entry.recipe.clone())?,
        )?;
        if let Some(writer) =
            Writer::resume(draft.clone(), &plan, job.extras.clone(), &entry.checksums).await?
        {
            return Ok(Some((writer, entry)));
        }
    }
    Ok(None)
}

async fn spend_budget(
    backend: &Rc<dyn Backend>,
    job: &Job,
    loader: &Loader<'_>,
    on_progress: &dyn Fn(f32),
) -> Result<Plan> {
    let Some(budget) = job.plan.recipe.budget else {
        return Ok(job.plan.clone());
    };
    let costs = sensitivity::measure(
        backend,
        &job.plan,
        loader,
        job.method,
        &job.data.windows,
        on_progress,
    )
    .await?;
    allocate::allocate(&job.plan, budget, &job.extras, &costs)
}
