//! Runs a codec on the CPU or WebGPU: an artifact with the HTP's rounding on every edge, or the original in float.

use std::ops::Range;
use std::rc::Rc;

use async_trait::async_trait;

use super::CodecStep;
use crate::Result;
use crate::artifact::Artifact;
use crate::backend::Backend;
use crate::checkpoint::Checkpoint;
use crate::interpreter::{Frame, Interpreter, Loader};
use crate::models::Mimi;

/// Frames in one pass: enough to repay reading the transformers' weights.
pub(super) const CHUNK: usize = 32;

pub struct CodecSimulator {
    config: Mimi,
    /// Each half's weights are read from it when they are first needed. The original has all of its own.
    artifact: Option<Artifact>,
    pub(super) interpreter: Interpreter,
    blocks: Vec<Range<usize>>,
}

impl CodecSimulator {
    pub fn new(
        backend: Rc<dyn Backend>,
        artifact: &Artifact,
        codebooks: Option<usize>,
    ) -> Result<Self> {
        let interpreter = Interpreter::simulating(
            backend,
            artifact.plan.graph.clone(),
            artifact.encodings.clone(),
            0,
        );
        Self::with(
            artifact.codec()?,
            Some(artifact.clone()),
            interpreter,
            codebooks,
        )
    }

    pub async fn original(
        backend: Rc<dyn Backend>,
        checkpoint: &Checkpoint,
        codebooks: Option<usize>,
    ) -> Result<Self> {
        let graph = Rc::new(checkpoint.config.float_graph());
        let config = checkpoint
            .config
            .codec()
            .map_err(|error| error.at(checkpoint.folder.name()))?;
        let mut original = Self::with(
            config,
            None,
            Interpreter::float(backend.clone(), graph.clone()),
            codebooks,
        )?;
        original
            .interpreter
            .load_float(&Loader::new(&*backend, checkpoint, 0), 0..graph.nodes.len())
            .await?;
        Ok(original)
    }

    fn with(
        config: &Mimi,
        artifact: Option<Artifact>,
        mut interpreter: Interpreter,
        codebooks: Option<usize>,
    ) -> Result<Self> {
        interpreter.codebooks = config.codebooks(codebooks)?;
        Ok(Self {
            config: config.clone(),
            artifact,
            blocks: interpreter.graph.blocks(),
            interpreter,
        })
    }

    pub(super) async fn load(&mut self, nodes: Range<usize>) -> Result<()> {
        let Some(artifact) = &self.artifact else {
            return Ok(());
        };
        for node in &artifact.plan.graph.nodes[nodes] {
            if let Some(id) = node
                .reads()
                .filter(|id| !self.interpreter.weights.contains_key(id))
            {
                self.interpreter
                    .load_packed(node, &artifact.weight(id).await?);
            }
        }
        Ok(())
    }

    async fn run(&mut self, mut frame: Frame, nodes: Range<usize>) -> Result<Vec<f32>> {
        self.load(nodes.clone()).await?;
        let elements = self.interpreter.backend.batch_elements();
        for block in self
            .blocks
            .iter()
            .filter(|block| nodes.contains(&block.start))
        {
            self.interpreter
                .run_block(&mut frame, block, elements, None);
        }
        self.interpreter
            .backend
            .read(frame.output(&self.interpreter.graph))
            .await
    }
}

#[async_trait(?Send)]
impl CodecStep for CodecSimulator {
    fn config(&self) -> &Mimi {
        &self.config
    }

    fn codebooks(&self) -> usize {
        self.interpreter.codebooks
    }

    async fn encode(&mut self, position: usize, samples: &[f32]) -> Result<Vec<u16>> {
        let (len, mut codes) = (self.config.frame_len(), Vec::new());
        for (position, chunk) in (position..).step_by(CHUNK).zip(samples.chunks(CHUNK * len)) {
            let mut whole = chunk.to_vec();
            whole.resize(chunk.len().next_multiple_of(len), 0.0);
            let frame = self
                .interpreter
                .start(position, self.interpreter.backend.upload(whole, 1));
            self.interpreter.stream_len = Some(position as u64 * len as u64 + chunk.len() as u64);
            let found = self
                .run(frame, 1..self.interpreter.graph.decoder_start())
                .await;
            self.interpreter.stream_len = None;
            codes.extend(found?.into_iter().map(|code| code as u16));
        }
        Ok(codes)
    }

    async fn decode(&mut self, position: usize, codes: &[u16]) -> Result<Vec<f32>> {
        let (graph, codebooks, mut samples) =
            (self.interpreter.graph.clone(), self.codebooks(), Vec::new());
        for (position, chunk) in (position..)
            .step_by(CHUNK)
            .zip(codes.chunks(CHUNK * codebooks))
        {
            let codes = self
                .interpreter
                .backend
                .upload(chunk.iter().map(|&code| code.into()).collect(), codebooks);
            let frame = Frame::before(&graph, graph.decoder_start(), position, codes);
            samples.extend(
                self.run(frame, graph.decoder_start()..graph.nodes.len())
                    .await?,
            );
        }
        Ok(samples)
    }
}
