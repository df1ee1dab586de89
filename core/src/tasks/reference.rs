//! Makes sure that an artifact is scored against the model that it was made from.

use crate::artifact::Artifact;
use crate::checkpoint::Checkpoint;
use crate::{Result, ensure};

/// The reference as it must be computed with. Two fine-tunes of one model differ only in their weights, so all are read.
pub async fn confirm_reference(artifact: &Artifact, reference: &Checkpoint) -> Result<Checkpoint> {
    let reference = reference.confirmed().await?;
    let (name, made) = (reference.folder.name(), artifact.name());
    let refusal = |what: &str| {
        format!(
            "{name} is not the model that {made} was made from: their {what} differ. Give that model as the reference."
        )
    };
    ensure!(
        reference.config == artifact.plan.config,
        Input,
        "{}",
        refusal("configurations")
    );
    let is_same = match &artifact.manifest.provenance.weights_checksum {
        Some(expected) => *expected == reference.checksum().await?,
        None => true,
    };
    ensure!(is_same, Input, "{}", refusal("weights"));
    Ok(reference)
}
