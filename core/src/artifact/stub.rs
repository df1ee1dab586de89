//! An artifact without the weights that a compiled folder's binaries hold: what the host still needs of it.
//!
//! It is the whole file's length, then each span that is kept, as its offset, its length and its bytes.

use std::rc::Rc;

use async_trait::async_trait;

use super::Artifact;
use super::layout::{TOKENIZER, TRAILER, tensor_names};
use crate::io::{Sink, Source};
use crate::{Error, Result, ensure, error};

const MAX_SPANS: usize = 8;
const COPY_BYTES: u64 = 1 << 24;
const ONLY_FOR_THE_HTP: &str = "a compiled folder's weights are only for the HTP";

struct Stub {
    file: Rc<dyn Source>,
    size: u64,
    /// Each span's start in the artifact, its length, and its start in the file.
    spans: Vec<[u64; 3]>,
}

impl Artifact {
    /// The embedding table, if there is one, and the tokenizer.
    fn host_tensors(&self) -> Vec<String> {
        let graph = &self.plan.graph;
        let table = graph.nodes[0]
            .weight()
            .map(|id| tensor_names(&graph.weights[id]));
        let names = table.into_iter().flatten().chain([TOKENIZER.into()]);
        names
            .filter(|name| self.header.tensors.contains_key(name))
            .collect()
    }

    pub async fn write_stub(&self, sink: &dyn Sink) -> Result<()> {
        let names = self.host_tensors().into_iter().chain([TRAILER.into()]);
        let kept = names.map(|name| {
            self.header.tensors[&name]
                .data_offsets
                .map(|offset| self.data_start + offset)
        });
        sink.append(&self.source.size().to_le_bytes()).await?;
        for [start, end] in [[0, self.data_start]].into_iter().chain(kept) {
            sink.append(&[start, end - start].map(u64::to_le_bytes).concat())
                .await?;
            for offset in (start..end).step_by(COPY_BYTES as usize) {
                sink.append(
                    &self
                        .source
                        .read(offset, COPY_BYTES.min(end - offset) as usize)
                        .await?,
                )
                .await?;
            }
        }
        Ok(())
    }

    /// Opens a stub, and checks all of it.
    pub async fn open_stub(file: Rc<dyn Source>) -> Result<Self> {
        let damaged = || damage(file.name());
        let number = async |offset: u64| match offset.saturating_add(8) <= file.size() {
            true => Ok(bytemuck::pod_read_unaligned::<u64>(
                &file.read(offset, 8).await?,
            )),
            false => Err(damaged()),
        };
        let (size, mut spans, mut offset) = (number(0).await?, Vec::new(), 8);
        while offset < file.size() && spans.len() < MAX_SPANS {
            let (start, len) = (number(offset).await?, number(offset + 8).await?);
            spans.push([start, len, offset + 16]);
            offset = len.saturating_add(offset + 16);
        }
        if offset != file.size() {
            return Err(damaged());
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
        let holds = |[start, own, _]: &&[u64; 3]| {
            offset >= *start && (offset - start).saturating_add(len as u64) <= *own
        };
        let span = self.spans.iter().find(holds);
        ensure!(
            span.is_some(),
            Unsupported,
            "{}: {ONLY_FOR_THE_HTP}. Give the .hexq file.",
            self.name()
        );
        let [start, _, place] = span.expect("just checked");
        self.file.read(place + (offset - start), len).await
    }
}
