//! The `.hexq` file: a safetensors file that holds all that a runner needs.

mod layout;
mod stub;
mod version_1;
mod writer;

use std::collections::BTreeMap;
use std::rc::Rc;

pub use layout::{
    FORMAT_VERSION, Manifest, Provenance, checksum, compress_tokenizer, has_signature,
};
pub use writer::{Extras, Writer};

use self::layout::{MANIFEST_KEY, TOKENIZER, TRAILER, Trailer};
use crate::graph::WeightId;
use crate::io::{MAX_TEXT_BYTES, Source};
use crate::models::{Llama, Mimi};
use crate::quant::{Encodings, PackedWeight};
use crate::recipe::{Plan, Recipe, Summary};
use crate::report::Report;
use crate::runtime::Probe;
use crate::safetensors::Header;
use crate::text::Tokenizer;
use crate::{Error, ErrorKind, Result, ensure, error};

/// An open artifact. Opening checks the header and trailer; each tensor is checked when it is read.
#[derive(Clone)]
pub struct Artifact {
    pub manifest: Manifest,
    pub plan: Plan,
    pub encodings: Rc<Encodings>,
    pub report: Option<Report>,
    pub probe: Probe,
    /// A checksum of the whole file.
    pub id: String,
    source: Rc<dyn Source>,
    header: Header,
    data_start: u64,
    checksums: BTreeMap<String, String>,
}

impl Artifact {
    pub async fn open(source: Rc<dyn Source>) -> Result<Self> {
        Self::read(source.clone())
            .await
            .map_err(|error| damaged(&*source, error))
    }

    async fn read(source: Rc<dyn Source>) -> Result<Self> {
        let (header, raw_header) = Header::read(&*source).await?;
        let (Some(manifest), Some(trailer)) = (
            header.metadata.get(MANIFEST_KEY),
            header.tensors.get(TRAILER),
        ) else {
            return Err(error!(Artifact, "it has no hexquant manifest"));
        };
        let malformed = |cause| error!(Artifact, "its manifest is malformed ({cause})");
        let mut manifest: serde_json::Value = serde_json::from_str(manifest).map_err(malformed)?;
        let version = manifest["format_version"].as_u64();
        if let Some(version) = version.filter(|&version| version > FORMAT_VERSION.into()) {
            return Err(error!(
                Unsupported,
                "{}: format version {version} is newer than this hexquant. Upgrade it.",
                source.name()
            ));
        }
        ensure!(
            trailer.byte_len() <= MAX_TEXT_BYTES,
            Artifact,
            "its trailer is too long"
        );
        let data_start = raw_header.len() as u64;
        let trailer = source
            .read(
                data_start + trailer.data_offsets[0],
                trailer.byte_len() as usize,
            )
            .await?;
        let (
            id,
            Trailer {
                header_checksum,
                checksums,
                encodings,
                probe,
                mut report,
            },
        ) = (checksum(&trailer), Trailer::from_bytes(&trailer)?);
        ensure!(
            header_checksum == checksum(&raw_header),
            Artifact,
            "its header fails its checksum"
        );

        if version == Some(1) {
            version_1::migrate(&mut manifest);
            report.iter_mut().for_each(version_1::migrate_report);
        }
        let manifest: Manifest = serde_json::from_value(manifest).map_err(malformed)?;
        manifest
            .model
            .validate()
            .map_err(|error| error!(Artifact, "{error}"))?;
        manifest.transforms.hadamards.validate()?;
        let recipe = Recipe::from_stored(manifest.recipe.clone())?;
        let plan = Plan::with_transforms(&manifest.model, &recipe, manifest.transforms.clone())?;
        let tokenizer_len = header
            .tensors
            .get(TOKENIZER)
            .map_or(0, |info| info.byte_len().min(MAX_TEXT_BYTES));
        let expected = layout::header(&plan, String::new(), tokenizer_len as usize).tensors;
        let complete = header.tensors.len() == expected.len() + 1
            && expected.iter().all(|(name, info)| {
                header.tensors.get(name) == Some(info) && checksums.contains_key(name)
            });
        ensure!(
            complete,
            Artifact,
            "its tensors are not those that its recipe gives"
        );
        ensure!(
            probe.fits(&plan.config),
            Artifact,
            "its probe does not fit its model"
        );
        let encodings = Rc::new(Encodings::new(&plan, &encodings)?);
        Ok(Self {
            manifest,
            plan,
            encodings,
            report,
            probe,
            id,
            source,
            header,
            data_start,
            checksums,
        })
    }

    pub fn name(&self) -> &str {
        self.source.name()
    }

    pub fn language(&self) -> Result<&Llama> {
        self.plan
            .config
            .language()
            .map_err(|error| error.at(self.name()))
    }

    pub fn codec(&self) -> Result<&Mimi> {
        self.plan
            .config
            .codec()
            .map_err(|error| error.at(self.name()))
    }

    pub fn summary(&self) -> Summary {
        self.plan.summary(self.data_start + self.header.data_len)
    }

    pub async fn weight(&self, id: WeightId) -> Result<PackedWeight> {
        let (weight, format) = (&self.plan.graph.weights[id], self.plan.format(id));
        let [scales, multipliers, codes] = layout::tensor_names(weight);
        let scales = bytemuck::pod_collect_to_vec(&self.tensor(&scales).await?);
        let multipliers = if format.block().is_some() {
            self.tensor(&multipliers).await?
        } else {
            Vec::new()
        };
        let packed = PackedWeight::new(
            format,
            weight.inputs,
            self.tensor(&codes).await?,
            multipliers,
            scales,
        );
        packed.map_err(|error| damaged(&*self.source, error.at(&weight.name)))
    }

    /// The values of a few rows. No checksum covers them, so the whole weight should be read once too.
    pub async fn rows(&self, id: WeightId, rows: &[u32]) -> Result<Vec<f32>> {
        let (weight, format) = (&self.plan.graph.weights[id], self.plan.format(id));
        let mut values = vec![0.0; rows.len() * weight.inputs];
        for (&row, values) in rows.iter().zip(values.chunks_mut(weight.inputs)) {
            let mut parts = [Vec::new(), Vec::new(), Vec::new()];
            for (part, name) in parts.iter_mut().zip(layout::tensor_names(weight)) {
                let Some(info) = self.header.tensors.get(&name) else {
                    continue;
                };
                let len = info.byte_len() / weight.outputs as u64;
                *part = self
                    .source
                    .read(
                        self.data_start + info.data_offsets[0] + u64::from(row) * len,
                        len as usize,
                    )
                    .await?;
            }
            let [scale, multipliers, codes] = &parts;
            format.decode_row(
                codes,
                multipliers,
                bytemuck::pod_read_unaligned(scale),
                values,
            );
        }
        Ok(values)
    }

    pub async fn tokenizer(&self) -> Result<Tokenizer> {
        self.language()?;
        let inflated = miniz_oxide::inflate::decompress_to_vec_zlib_with_limit(
            &self.tensor(TOKENIZER).await?,
            MAX_TEXT_BYTES as usize,
        );
        let definition = inflated
            .ok()
            .and_then(|bytes| String::from_utf8(bytes).ok());
        let definition = definition.ok_or_else(|| {
            damaged(
                &*self.source,
                error!(Artifact, "its tokenizer is malformed"),
            )
        })?;
        Tokenizer::new(
            definition,
            self.manifest.chat.clone(),
            self.plan.config.vocabulary_size(),
        )
        .map_err(|error| error.at(self.name()))
    }

    /// Reads and checks every tensor.
    pub async fn verify(&self) -> Result<()> {
        for (id, ..) in self.plan.weights() {
            self.weight(id).await?;
        }
        self.tensor(TOKENIZER).await.map(drop)
    }

    async fn tensor(&self, name: &str) -> Result<Vec<u8>> {
        let info = &self.header.tensors[name];
        let bytes = self
            .source
            .read(
                self.data_start + info.data_offsets[0],
                info.byte_len() as usize,
            )
            .await?;
        if checksum(&bytes) != self.checksums[name] {
            return Err(damaged(
                &*self.source,
                error!(Artifact, "{name} fails its checksum"),
            ));
        }
        Ok(bytes)
    }
}

/// Adds the file and the remedy to a cause.
fn damaged(source: &dyn Source, cause: Error) -> Error {
    match cause.kind {
        ErrorKind::Io | ErrorKind::Unsupported => cause,
        _ => error!(
            Artifact,
            "{} is damaged, or is not a .hexq file: {cause}. Copy it again, or make it anew with `hexquant quantize`.",
            source.name()
        ),
    }
}
