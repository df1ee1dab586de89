//! An artifact without the weights that a compiled folder's binaries hold: what the host still needs of it.
//!
//! It is the whole file's length, then each span that is kept, as its offset, its length and its bytes.

use std::rc::Rc;

use async_trait::async_trait;

use super::Artifact;
use super::layout::{SUCCESSORS, TOKENIZER, TRAILER, TensorNames};
use crate::io::{Sink, Source};
use crate::{Error, Result, error};

const NUMBER_BYTES: u64 = size_of::<u64>() as u64;
const MAX_SPANS: usize = 16;
const COPY_BYTES: u64 = 1 << 24;
const ONLY_FOR_THE_HTP: &str = "a compiled folder's weights are only for the HTP";

struct Stub {
    file: Rc<dyn Source>,
    size: u64,
    spans: Vec<KeptSpan>,
}

struct KeptSpan {
    /// Where it starts in the artifact.
    start: u64,
    len: u64,
    /// Where it starts in the stub.
    place: u64,
}

impl Artifact {
    /// The tensors of any embedding table and of a head that the host scores again, the successors and the tokenizer.
    fn host_tensors(&self) -> Vec<String> {
        let network = &self.plan.network;
        let mut tables = Vec::from_iter(network.graphs.iter().filter_map(|graph| graph.table()));
        tables.extend(self.plan.rough_head());
        tables.dedup();
        let mut names = Vec::new();
        for table in tables {
            let TensorNames {
                scales,
                multipliers,
                codes,
            } = TensorNames::of(&network[table]);
            names.extend([scales, multipliers, codes]);
        }
        names.extend([SUCCESSORS.into(), TOKENIZER.into()]);
        names.retain(|name| self.header.tensors.contains_key(name));
        names
    }

    pub async fn write_stub(&self, sink: &dyn Sink) -> Result<()> {
        sink.append(&self.source.size().to_le_bytes()).await?;
        self.copy_span(sink, 0, self.data_start).await?;
        for name in self.host_tensors().into_iter().chain([TRAILER.into()]) {
            let info = &self.header.tensors[&name];
            self.copy_span(
                sink,
                self.data_start + info.data_offsets[0],
                info.byte_len(),
            )
            .await?;
        }
        Ok(())
    }

    async fn copy_span(&self, sink: &dyn Sink, start: u64, len: u64) -> Result<()> {
        sink.append(&start.to_le_bytes()).await?;
        sink.append(&len.to_le_bytes()).await?;
        for done in (0..len).step_by(COPY_BYTES as usize) {
            let bytes = self
                .source
                .read(start + done, COPY_BYTES.min(len - done) as usize)
                .await?;
            sink.append(&bytes).await?;
        }
        Ok(())
    }

    /// Opens a stub, and checks all of it.
    pub async fn open_stub(file: Rc<dyn Source>) -> Result<Self> {
        let size = read_number(&*file, 0).await?;
        let mut spans = Vec::new();
        let mut offset = NUMBER_BYTES;
        while offset < file.size() && spans.len() < MAX_SPANS {
            let start = read_number(&*file, offset).await?;
            let len = read_number(&*file, offset + NUMBER_BYTES).await?;
            let place = offset + 2 * NUMBER_BYTES;
            spans.push(KeptSpan { start, len, place });
            offset = place.saturating_add(len);
        }
        if offset != file.size() {
            return Err(damage(file.name()));
        }
        let name = file.name().to_owned();
        // A changed offset asks for bytes that the stub lacks, which is damage too.
        let opened = Self::open(Rc::new(Stub { file, size, spans })).await;
        let artifact = opened.map_err(|error| {
            if error.message.contains(ONLY_FOR_THE_HTP) {
                damage(&name)
            } else {
                error
            }
        })?;
        // The table is later read a row at a time, which no checksum covers.
        for name in artifact.host_tensors() {
            artifact
                .tensor(&name)
                .await
                .map_err(|_| damage(artifact.name()))?;
        }
        Ok(artifact)
    }
}

async fn read_number(file: &dyn Source, offset: u64) -> Result<u64> {
    if offset.saturating_add(NUMBER_BYTES) > file.size() {
        return Err(damage(file.name()));
    }
    let bytes = file.read(offset, NUMBER_BYTES as usize).await?;
    Ok(bytemuck::pod_read_unaligned(&bytes))
}

fn damage(name: &str) -> Error {
    error!(
        Artifact,
        "{name} is damaged or cut short. Copy the folder again."
    )
}

#[async_trait(?Send)]
impl Source for Stub {
    fn name(&self) -> &str {
        self.file.name()
    }

    fn size(&self) -> u64 {
        self.size
    }

    async fn read(&self, offset: u64, len: usize) -> Result<Vec<u8>> {
        let holds = |span: &&KeptSpan| {
            offset >= span.start && (offset - span.start).saturating_add(len as u64) <= span.len
        };
        let Some(span) = self.spans.iter().find(holds) else {
            return Err(error!(
                Unsupported,
                "{}: {ONLY_FOR_THE_HTP}. Give the .hexq file.",
                self.name()
            ));
        };
        self.file
            .read(span.place + (offset - span.start), len)
            .await
    }
}
