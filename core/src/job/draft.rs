//! The artifact while it is being written, with the journal that lets a later run go on with it.

use serde_json::json;

use super::journal::{Entry, Journal};
use super::setup::Job;
use crate::Result;
use crate::artifact::{Artifact, Probe, Writer};
use crate::calibrate::{Solved, WindowSet};
use crate::io::Workspace;
use crate::quant::StoredEncodings;
use crate::recipe::{Plan, Recipe};
use crate::report::Report;

/// The workspace's file that becomes the artifact.
pub const DRAFT: &str = "draft";

pub(super) struct Draft {
    writer: Writer,
    journal: Journal,
    milestones_passed: usize,
    /// The encodings of the edges so far. They go into the file at its end.
    encodings: StoredEncodings,
}

impl Draft {
    /// Goes on from the furthest point that this job has reached, if the draft still holds all that was written by
    /// then. `windows` become those of that point.
    pub async fn resume(
        workspace: &dyn Workspace,
        job: &Job,
        windows: &mut WindowSet<'_>,
    ) -> Result<Option<Self>> {
        let mut journal = Journal::open(workspace, job.fingerprint()).await?;
        let file = workspace.open(DRAFT).await?;
        for (entry, journal_file) in journal.entries().await {
            let plan = Plan::new(&job.plan.config, &Recipe::from_stored(entry.recipe)?)?;
            if let Some(writer) =
                Writer::resume(file.clone(), &plan, job.extras.clone(), &entry.checksums).await?
            {
                windows.restore(&journal_file, &entry.windows);
                journal.go_on_from(&journal_file);
                return Ok(Some(Self {
                    writer,
                    journal,
                    milestones_passed: entry.milestones_passed,
                    encodings: entry.encodings,
                }));
            }
        }
        // What another job left would only take room while a budget is measured.
        journal.clear().await?;
        Ok(None)
    }

    /// `plan` is the job's, once any budget has been spent.
    pub async fn start(workspace: &dyn Workspace, job: &Job, plan: &Plan) -> Result<Self> {
        let mut draft = Self {
            writer: Writer::start(workspace.open(DRAFT).await?, plan, job.extras.clone()).await?,
            journal: Journal::open(workspace, job.fingerprint()).await?,
            milestones_passed: 0,
            encodings: StoredEncodings::new(),
        };
        // A budget is slow to measure, so its result is worth keeping at once.
        draft.save_progress(None).await?;
        Ok(draft)
    }

    pub fn plan(&self) -> &Plan {
        self.writer.plan()
    }

    pub fn milestones_passed(&self) -> usize {
        self.milestones_passed
    }

    pub async fn add(&mut self, solved: Solved) -> Result<()> {
        for (id, packed) in &solved.weights {
            self.writer.add_weight(*id, packed).await?;
        }
        if let Some(table) = &solved.successors {
            self.writer.add_successors(table).await?;
        }
        self.encodings.extend(solved.encodings);
        Ok(())
    }

    pub fn pass_milestone(&mut self) {
        self.milestones_passed += 1;
    }

    /// Returns the artifact as it stands, which is enough to run it.
    pub async fn end_weights(&mut self) -> Result<Artifact> {
        self.writer
            .end_weights(std::mem::take(&mut self.encodings))
            .await
    }

    pub async fn finish(self, probe: Probe, report: Option<Report>) -> Result<()> {
        self.writer.finish(probe, report).await
    }

    /// Notes in the journal how far the draft has come. The windows must be those of that point.
    pub async fn save_progress(&mut self, windows: Option<&WindowSet<'_>>) -> Result<()> {
        let entry = Entry {
            milestones_passed: self.milestones_passed,
            recipe: json!(self.plan().recipe),
            checksums: self.writer.checksums().clone(),
            encodings: self.encodings.clone(),
            ..Entry::default()
        };
        self.journal.record(entry, windows).await
    }
}
