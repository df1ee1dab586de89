//! One run of the quantizer, from a checkpoint to a file. [`quantize`] is the whole pipeline.

mod draft;
mod forecast;
mod journal;
mod options;
mod progress;
mod self_check;
mod setup;

use std::sync::Arc;

pub use self::draft::DRAFT;
pub use self::forecast::{Forecast, forecast};
pub use self::options::Options;
pub use self::progress::{BlockProgress, Progress, Stage};
pub use self::self_check::{DeviceCheck, check_device};

use self::draft::Draft;
use self::progress::Reporter;
use self::self_check::require_sound_kernels;
use self::setup::Job;
use crate::backend::Backend;
use crate::calibrate::{Calibrator, Context, Milestone, WindowSet, budget, outliers};
use crate::checkpoint::Checkpoint;
use crate::interpreter::Loader;
use crate::io::Workspace;
use crate::recipe::Plan;
use crate::tasks::{ReportRequest, Scoring};
use crate::{Error, Result};

/// How a run ended that made its file.
pub struct Outcome {
    /// A report that fails never costs the artifact. The file is finished without one, and the failure is kept here.
    pub report_failure: Option<Error>,
}

/// Quantizes a checkpoint into the workspace's [`DRAFT`], going on from the last point that the same job saved there.
pub async fn quantize(
    backend: Arc<dyn Backend>,
    checkpoint: &Checkpoint,
    options: &Options,
    workspace: &dyn Workspace,
    on_progress: &dyn Fn(Progress),
) -> Result<Outcome> {
    let mut progress = Reporter::new(on_progress);

    // Whatever can be refused is refused first, before any weight is read or downloaded.
    require_sound_kernels(&*backend).await?;
    let mut job = Job::new(checkpoint, options, backend.info()).await?;
    job.forecast(checkpoint, options)?
        .check_room(workspace)
        .await?;

    checkpoint
        .folder
        .download(workspace, &progress.of(Stage::Download))
        .await?;
    // A model that claims a tied head may store another one. Only the whole weights show that, and it changes the plan.
    let checkpoint = &checkpoint.confirmed().await?;
    if checkpoint.config != job.plan.config {
        job.plan = options.plan(checkpoint)?;
        job.forecast(checkpoint, options)?
            .check_room(workspace)
            .await?;
    }
    job.extras.provenance.weights_checksum = Some(checkpoint.checksum().await?);

    let loader_for = |plan: &Plan| {
        Loader::new(
            backend.clone(),
            checkpoint,
            plan.network.clone(),
            options.seed,
        )
    };

    // A new draft needs the format of every weight, since its header comes first.
    let mut windows = WindowSet::new(&*backend, workspace, options.activation_memory).await?;
    let mut draft = match Draft::resume(workspace, &job, &mut windows).await? {
        Some(draft) => {
            progress.resumed = true;
            draft
        }
        None => {
            let loader = loader_for(&job.plan);
            let plan = outliers::widen(&job.context(&backend, &job.plan, &loader)).await?;
            let loader = loader_for(&plan);
            let context = job.context(&backend, &plan, &loader);
            let plan = budget::spend(&context, &job.extras, &progress.of(Stage::Measure)).await?;
            Draft::start(workspace, &job, &plan).await?
        }
    };

    let plan = draft.plan().clone();
    let loader = loader_for(&plan);
    calibrate(
        job.context(&backend, &plan, &loader),
        windows,
        &mut draft,
        &progress,
    )
    .await?;

    // The probe and the report come from the file as it stands, and not from what is in memory.
    let artifact = draft.end_weights().await?;
    let probe = job.examiner.probe(&artifact).await?;
    let mut outcome = Outcome {
        report_failure: None,
    };
    let mut report = None;
    if options.report {
        let scoring = Scoring {
            backend: &backend,
            artifact: &artifact,
            reference: checkpoint,
            runner: None,
            diagnoses: true,
            on_progress: &progress.of(Stage::Report),
        };
        let request = ReportRequest {
            scoring,
            built_in: &options.built_in,
            windows: job.report_windows(),
        };
        match job.examiner.report(request).await {
            Ok(made) => report = Some(made),
            Err(failure) => outcome.report_failure = Some(failure),
        }
    }
    draft.finish(probe, report).await?;
    Ok(outcome)
}

/// Quantizes each block, and then any head, that the draft lacks.
async fn calibrate(
    context: Context<'_>,
    windows: WindowSet<'_>,
    draft: &mut Draft,
    progress: &Reporter<'_>,
) -> Result<()> {
    let network = &context.plan.network;
    let milestones = Milestone::all(network);
    let milestones_between_saves = journal::milestones_between_saves(&context);
    let mut calibrator = Calibrator::new(context, windows);
    progress.quantized(draft.milestones_passed(), milestones.len(), None);
    if draft.milestones_passed() == 0 {
        draft.add(calibrator.start().await?).await?;
    }
    for &milestone in &milestones[draft.milestones_passed()..] {
        let solved = calibrator.solve(milestone).await?;
        let block = match milestone {
            Milestone::Block(id) => Some(BlockProgress {
                index: id.index(),
                count: network.blocks().len(),
                error: solved.error,
            }),
            Milestone::Head(_) => None,
        };
        draft.add(solved).await?;
        draft.pass_milestone();
        let passed = draft.milestones_passed();
        if passed.is_multiple_of(milestones_between_saves) || passed == milestones.len() {
            draft.save_progress(Some(calibrator.windows())).await?;
        }
        progress.quantized(draft.milestones_passed(), milestones.len(), block);
    }
    Ok(())
}
