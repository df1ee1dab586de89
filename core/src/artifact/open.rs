//! Reads and checks an artifact's header and trailer.

use std::rc::Rc;
use std::sync::Arc;

use serde_json::Value;

use super::layout::{self, MANIFEST_KEY, SUCCESSORS, TOKENIZER, TRAILER, Trailer};
use super::{Artifact, FORMAT_VERSION, Manifest, version_1};
use crate::checksum::checksum;
use crate::io::{MAX_TEXT_BYTES, Source};
use crate::recipe::{Plan, Recipe};
use crate::safetensors::Header;
use crate::{Error, Result, ensure, error};

impl Artifact {
    pub(super) async fn read(source: Rc<dyn Source>) -> Result<Self> {
        let (header, raw_header) = Header::read(&*source).await?;
        let data_start = raw_header.len() as u64;
        let no_manifest = || error!(Artifact, "it has no hexquant manifest");
        let manifest = header.metadata.get(MANIFEST_KEY).ok_or_else(no_manifest)?;
        let trailer = header.tensors.get(TRAILER).ok_or_else(no_manifest)?;

        // The version comes first, since a later one may change all that follows.
        let mut manifest: Value = serde_json::from_str(manifest).map_err(malformed)?;
        let version = manifest["format_version"].as_u64().unwrap_or_default();
        ensure!(
            version <= FORMAT_VERSION.into(),
            Unsupported,
            "{}: format version {version} is newer than this hexquant. Upgrade it.",
            source.name()
        );

        ensure!(
            trailer.byte_len() <= MAX_TEXT_BYTES,
            Artifact,
            "its trailer is too long"
        );
        let raw_trailer = source
            .read(
                data_start + trailer.data_offsets[0],
                trailer.byte_len() as usize,
            )
            .await?;
        let mut trailer = Trailer::from_bytes(&raw_trailer)?;
        ensure!(
            trailer.header_checksum == checksum(&raw_header),
            Artifact,
            "its header fails its checksum"
        );

        if version == 1 {
            version_1::migrate(&mut manifest);
            if let Some(report) = &mut trailer.report {
                version_1::migrate_report(report);
            }
        }
        let manifest: Manifest = serde_json::from_value(manifest).map_err(malformed)?;
        let plan = plan_of(&manifest)?;
        ensure!(
            has_planned_tensors(&header, &trailer, &plan),
            Artifact,
            "its tensors are not those that its recipe gives"
        );
        Ok(Self {
            encodings: Arc::new(plan.encodings(&trailer.encodings)?),
            manifest,
            plan,
            report: trailer.report,
            probe: trailer.probe,
            // The trailer holds the checksums of all else.
            id: checksum(&raw_trailer),
            source,
            header,
            data_start,
            checksums: trailer.checksums,
        })
    }
}

fn malformed(cause: serde_json::Error) -> Error {
    error!(Artifact, "its manifest is malformed ({cause})")
}

fn plan_of(manifest: &Manifest) -> Result<Plan> {
    manifest
        .model
        .validate()
        .map_err(|error| error!(Artifact, "{error}"))?;
    manifest.transforms.hadamards.validate()?;
    let recipe = Recipe::from_stored(manifest.recipe.clone())?;
    Plan::with_transforms(&manifest.model, &recipe, manifest.transforms.clone())
}

fn has_planned_tensors(header: &Header, trailer: &Trailer, plan: &Plan) -> bool {
    let len_of = |name: &str| {
        let info = header.tensors.get(name);
        info.map_or(0, |info| info.byte_len().min(MAX_TEXT_BYTES) as usize)
    };
    let planned =
        layout::header(plan, String::new(), len_of(SUCCESSORS), len_of(TOKENIZER)).tensors;
    // The one tensor more is the trailer.
    header.tensors.len() == planned.len() + 1
        && planned.iter().all(|(name, info)| {
            header.tensors.get(name) == Some(info) && trailer.checksums.contains_key(name)
        })
}
