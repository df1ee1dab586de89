//! The `.hexq` file: a safetensors file that holds all that a runner needs.

mod layout;
mod open;
mod probe;
mod stub;
mod version_1;
mod writer;

use std::collections::BTreeMap;
use std::rc::Rc;
use std::sync::Arc;

use async_trait::async_trait;

pub use layout::{FORMAT_VERSION, Manifest, Provenance, compress_tokenizer, has_signature};
pub use probe::Probe;
pub use writer::{Extras, Writer};

use self::layout::{SUCCESSORS, TOKENIZER, TensorNames};
use crate::backend::{Backend, Matrix};
use crate::checksum::checksum;
use crate::graph::{Node, WeightId};
use crate::interpreter::{Program, Resident, WeightSource};
use crate::io::{MAX_TEXT_BYTES, Source};
use crate::models::{Decoder, Mimi};
use crate::quant::{Encodings, PackedWeight};
use crate::recipe::{Plan, Summary};
use crate::report::Report;
use crate::safetensors::Header;
use crate::text::Tokenizer;
use crate::text::successors::Successors;
use crate::{Error, ErrorKind, Result, error};

/// An open artifact. Opening checks the header and the trailer, and each tensor is checked when it is read.
#[derive(Clone)]
pub struct Artifact {
    pub manifest: Manifest,
    pub plan: Plan,
    pub encodings: Arc<Encodings>,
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
        let opened = Self::read(source.clone()).await;
        opened.map_err(|error| damaged(&*source, error))
    }

    pub fn name(&self) -> &str {
        self.source.name()
    }

    /// The configuration, for a caller that needs a language model. Any other model is refused.
    pub fn language(&self) -> Result<&Decoder> {
        let config = self.plan.config.language();
        config.map_err(|error| error.at(self.name()))
    }

    /// The configuration, for a caller that needs a codec. Any other model is refused.
    pub fn codec(&self) -> Result<&Mimi> {
        let config = self.plan.config.codec();
        config.map_err(|error| error.at(self.name()))
    }

    pub fn summary(&self) -> Summary {
        self.plan.summary(self.data_start + self.header.data_len)
    }

    /// A program that simulates this file on the HTP. It loads its weights from here.
    pub fn program(&self, backend: Arc<dyn Backend>) -> Program {
        Program::simulated(backend, self.plan.network.clone(), self.encodings.clone())
    }

    pub async fn weight(&self, id: WeightId) -> Result<PackedWeight> {
        let weight = &self.plan.network[id];
        let format = self.plan.format(id);
        let names = TensorNames::of(weight);
        let scales = bytemuck::pod_collect_to_vec(&self.tensor(&names.scales).await?);
        let multipliers = match format.group_len() {
            Some(_) => self.tensor(&names.multipliers).await?,
            None => Vec::new(),
        };
        let codes = self.tensor(&names.codes).await?;
        let packed = PackedWeight::new(format, weight.inputs, codes, multipliers, scales);
        packed.map_err(|error| self.damaged(error.at(&weight.name)))
    }

    /// The values of a few rows. No checksum covers them, so the whole weight should be read once too.
    pub async fn rows(&self, id: WeightId, rows: &[u32]) -> Result<Vec<f32>> {
        let weight = &self.plan.network[id];
        let format = self.plan.format(id);
        let names = TensorNames::of(weight);
        let mut values = vec![0.0; rows.len() * weight.inputs];
        for (&row, values) in rows.iter().zip(values.chunks_mut(weight.inputs)) {
            let scale = self.row_bytes(&names.scales, row).await?;
            let multipliers = self.row_bytes(&names.multipliers, row).await?;
            let codes = self.row_bytes(&names.codes, row).await?;
            format.decode_row(
                &codes,
                &multipliers,
                bytemuck::pod_read_unaligned(&scale),
                values,
            );
        }
        Ok(values)
    }

    pub async fn tokenizer(&self) -> Result<Tokenizer> {
        let vocabulary = self.language()?.vocab_size;
        let compressed = self.tensor(TOKENIZER).await?;
        let inflated = miniz_oxide::inflate::decompress_to_vec_zlib_with_limit(
            &compressed,
            MAX_TEXT_BYTES as usize,
        );
        let Some(definition) = inflated
            .ok()
            .and_then(|bytes| String::from_utf8(bytes).ok())
        else {
            return Err(self.damaged(error!(Artifact, "its tokenizer is malformed")));
        };
        let tokenizer = Tokenizer::new(definition, self.manifest.chat.clone(), vocabulary);
        tokenizer.map_err(|error| error.at(self.name()))
    }

    /// The table that guesses are made from. It is empty if the file has none, as those of version 1 don't.
    pub async fn successors(&self) -> Result<Successors> {
        if !self.header.tensors.contains_key(SUCCESSORS) {
            return Ok(Successors::default());
        }
        Ok(Successors::from_bytes(&self.tensor(SUCCESSORS).await?))
    }

    /// Reads and checks every tensor.
    pub async fn verify(&self) -> Result<()> {
        for (id, ..) in self.plan.weights() {
            self.weight(id).await?;
        }
        self.successors().await?;
        self.tensor(TOKENIZER).await?;
        Ok(())
    }

    /// Adds the file's name and a remedy to the cause of some damage.
    pub fn damaged(&self, cause: Error) -> Error {
        damaged(&*self.source, cause)
    }

    async fn tensor(&self, name: &str) -> Result<Vec<u8>> {
        let info = &self.header.tensors[name];
        let start = self.data_start + info.data_offsets[0];
        let bytes = self.source.read(start, info.byte_len() as usize).await?;
        if checksum(&bytes) != self.checksums[name] {
            return Err(self.damaged(error!(Artifact, "{name} fails its checksum")));
        }
        Ok(bytes)
    }

    /// One row of a tensor, or nothing if the weight's format has no such tensor.
    async fn row_bytes(&self, name: &str, row: u32) -> Result<Vec<u8>> {
        let Some(info) = self.header.tensors.get(name) else {
            return Ok(Vec::new());
        };
        let len = info.byte_len() / info.shape[0];
        let start = self.data_start + info.data_offsets[0] + u64::from(row) * len;
        self.source.read(start, len as usize).await
    }
}

#[async_trait(?Send)]
impl WeightSource for Artifact {
    async fn resident(&self, program: &Program, node: &Node) -> Result<Resident> {
        let id = node.reads().expect("the node has a weight");
        let packed = self.plan.for_npu(id, self.weight(id).await?);
        Ok(Resident::packed(program, node, &packed))
    }

    async fn embed(&self, program: &Program, table: WeightId, tokens: &[u32]) -> Result<Matrix> {
        let rows = self.rows(table, tokens).await?;
        Ok(program
            .backend()
            .upload(rows, self.plan.network[table].inputs))
    }
}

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
