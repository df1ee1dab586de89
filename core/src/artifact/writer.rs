//! Writes an artifact front to back, one weight at a time.

use std::collections::BTreeMap;
use std::rc::Rc;
use std::sync::Arc;

use super::layout::{
    self, FORMAT_VERSION, Manifest, Provenance, SUCCESSORS, TOKENIZER, TRAILER, TensorNames,
    Trailer,
};
use super::{Artifact, Probe};
use crate::Result;
use crate::checksum::checksum;
use crate::graph::WeightId;
use crate::io::Store;
use crate::quant::{PackedWeight, StoredEncodings};
use crate::recipe::Plan;
use crate::report::Report;
use crate::safetensors::Header;
use crate::text::ChatConfig;

/// All that goes into an artifact besides the plan and its weights.
#[derive(Clone, Default)]
pub struct Extras {
    pub compressed_tokenizer: Vec<u8>,
    /// The size of the table of successors, which only a language model has.
    pub successors_bytes: usize,
    pub chat: ChatConfig,
    pub provenance: Provenance,
    pub licence: Option<String>,
    /// The most that the probe will take.
    pub probe_bytes: usize,
}

impl Extras {
    /// The exact size of the artifact of `plan`.
    pub fn file_size(&self, plan: &Plan) -> u64 {
        let (_, header) = self.describe(plan);
        header.to_bytes().len() as u64 + header.data_len
    }

    fn describe(&self, plan: &Plan) -> (Manifest, Header) {
        let manifest = Manifest {
            format_version: FORMAT_VERSION,
            model: plan.config.clone(),
            recipe: serde_json::json!(plan.recipe),
            transforms: plan.transforms.clone(),
            chat: self.chat.clone(),
            provenance: self.provenance.clone(),
            licence: self.licence.clone(),
        };
        let mut header = layout::header(
            plan,
            serde_json::json!(manifest).to_string(),
            self.successors_bytes,
            self.compressed_tokenizer.len(),
        );
        let trailer_len = layout::trailer_len(plan, &header, self.probe_bytes);
        header.push(TRAILER.into(), "U8", &[trailer_len]);
        (manifest, header)
    }
}

pub struct Writer {
    store: Rc<dyn Store>,
    plan: Plan,
    manifest: Manifest,
    header: Header,
    data_start: u64,
    tokenizer: Vec<u8>,
    trailer: Trailer,
}

impl Writer {
    /// Empties the store, and writes the header.
    pub async fn start(store: Rc<dyn Store>, plan: &Plan, extras: Extras) -> Result<Self> {
        let writer = Self::new(store, plan, extras);
        writer.store.truncate(0).await?;
        writer.store.append(&writer.header.to_bytes()).await?;
        Ok(writer)
    }

    /// Goes on after the tensors that an earlier writer had checksums of, if the store still holds them all.
    pub async fn resume(
        store: Rc<dyn Store>,
        plan: &Plan,
        extras: Extras,
        checksums: &BTreeMap<String, String>,
    ) -> Result<Option<Self>> {
        let mut writer = Self::new(store, plan, extras);
        let mut written = writer.data_start;
        if !writer
            .holds(0, written, &writer.trailer.header_checksum)
            .await?
        {
            return Ok(None);
        }
        for (name, checksum) in checksums {
            let Some(info) = writer.header.tensors.get(name) else {
                return Ok(None);
            };
            let [start, end] = info.data_offsets.map(|offset| writer.data_start + offset);
            if !writer.holds(start, end, checksum).await? {
                return Ok(None);
            }
            written = written.max(end);
        }
        writer.store.truncate(written).await?;
        writer.trailer.checksums = checksums.clone();
        Ok(Some(writer))
    }

    /// Whether the store has these bytes as they were written.
    async fn holds(&self, start: u64, end: u64, expected: &str) -> Result<bool> {
        if end > self.store.size() {
            return Ok(false);
        }
        let bytes = self.store.read(start, (end - start) as usize).await?;
        Ok(checksum(&bytes) == expected)
    }

    fn new(store: Rc<dyn Store>, plan: &Plan, extras: Extras) -> Self {
        let (manifest, header) = extras.describe(plan);
        let bytes = header.to_bytes();
        let trailer = Trailer {
            header_checksum: checksum(&bytes),
            ..Trailer::default()
        };
        Self {
            store,
            plan: plan.clone(),
            manifest,
            header,
            data_start: bytes.len() as u64,
            tokenizer: extras.compressed_tokenizer,
            trailer,
        }
    }

    pub fn plan(&self) -> &Plan {
        &self.plan
    }

    /// The checksum of each tensor that has been written.
    pub fn checksums(&self) -> &BTreeMap<String, String> {
        &self.trailer.checksums
    }

    /// Weights must come in the order of [`Plan::weights`].
    pub async fn add_weight(&mut self, id: WeightId, packed: &PackedWeight) -> Result<()> {
        let names = TensorNames::of(&self.plan.network[id]);
        let rows = 0..packed.outputs();
        self.add_tensor(names.scales, bytemuck::cast_slice(packed.scales()))
            .await?;
        if packed.format().group_len().is_some() {
            self.add_tensor(names.multipliers, packed.multiplier_bytes(rows.clone()))
                .await?;
        }
        self.add_tensor(names.codes, packed.code_bytes(rows)).await
    }

    /// It must come after the last weight.
    pub async fn add_successors(&mut self, table: &[u8]) -> Result<()> {
        self.add_tensor(SUCCESSORS.into(), table).await
    }

    /// Ends the weights, and returns the artifact as it stands: enough to run it, and so to report on it.
    pub async fn end_weights(&mut self, encodings: StoredEncodings) -> Result<Artifact> {
        let tokenizer = std::mem::take(&mut self.tokenizer);
        self.add_tensor(TOKENIZER.into(), &tokenizer).await?;
        self.trailer.encodings = encodings;
        Ok(Artifact {
            manifest: self.manifest.clone(),
            plan: self.plan.clone(),
            encodings: Arc::new(self.plan.encodings(&self.trailer.encodings)?),
            report: None,
            probe: Probe::default(),
            id: String::new(),
            source: self.store.clone(),
            header: self.header.clone(),
            data_start: self.data_start,
            checksums: self.trailer.checksums.clone(),
        })
    }

    pub async fn finish(self, probe: Probe, report: Option<Report>) -> Result<()> {
        let len = self.header.tensors[TRAILER].byte_len() as usize;
        let trailer = Trailer {
            probe,
            report,
            ..self.trailer
        };
        self.store.append(&trailer.to_bytes(len)).await
    }

    async fn add_tensor(&mut self, name: String, bytes: &[u8]) -> Result<()> {
        let start = self.store.size() - self.data_start;
        assert_eq!(
            self.header.tensors[&name].data_offsets,
            [start, start + bytes.len() as u64],
            "{name} is out of place"
        );
        self.trailer.checksums.insert(name, checksum(bytes));
        self.store.append(bytes).await
    }
}
