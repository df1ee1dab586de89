//! Runs a whole artifact on the CPU or WebGPU, with the HTP's rounding on every edge.

use std::ops::Range;
use std::rc::Rc;

use async_trait::async_trait;

use super::{Logits, Step};
use crate::artifact::Artifact;
use crate::backend::Backend;

use crate::interpreter::{Frame, Interpreter};
use crate::{Result, ensure};

/// Tokens in one pass, which bounds the memory of a long prompt.
const CHUNK: usize = 128;

pub struct Simulator {
    artifact: Artifact,
    interpreter: Interpreter,
    context: usize,
}

impl Simulator {
    pub async fn new(
        backend: Rc<dyn Backend>,
        artifact: &Artifact,
        context: usize,
    ) -> Result<Self> {
        Self::within(u64::MAX, backend, artifact, context).await
    }

    /// Holds weights of at most `memory` bytes, and reads the others again at every step.
    pub async fn within(
        mut memory: u64,
        backend: Rc<dyn Backend>,
        artifact: &Artifact,
        context: usize,
    ) -> Result<Self> {
        artifact.language()?;
        let graph = artifact.plan.graph.clone();
        let interpreter =
            Interpreter::simulating(backend, graph.clone(), artifact.encodings.clone(), context);
        let mut simulator = Self {
            artifact: artifact.clone(),
            interpreter,
            context,
        };
        if !graph.is_tied() {
            // Its rows are later read a few at a time, which no checksum covers.
            artifact.weight(graph.embedding_weight()).await?;
        }
        for (node, id) in graph.nodes[1..]
            .iter()
            .rev()
            .filter_map(|node| Some((node, node.weight()?)))
        {
            if let Some(left) = memory.checked_sub(artifact.plan.weight_bytes(id)) {
                memory = left;
                simulator
                    .interpreter
                    .load_packed(node, &artifact.weight(id).await?);
            }
        }
        Ok(simulator)
    }

    async fn run(&mut self, frame: &mut Frame, nodes: Range<usize>) -> Result<()> {
        for node in nodes {
            let absent = self.interpreter.graph.nodes[node]
                .weight()
                .filter(|id| !self.interpreter.weights.contains_key(id));
            if let Some(id) = absent {
                self.interpreter.load_packed(
                    &self.artifact.plan.graph.nodes[node],
                    &self.artifact.weight(id).await?,
                );
            }
            self.interpreter.run(frame, node + 1, None);
            absent.map(|id| self.interpreter.weights.remove(&id));
        }
        Ok(())
    }
}

#[async_trait(?Send)]
impl Step for Simulator {
    fn context(&self) -> usize {
        self.context
    }

    async fn step(&mut self, position: usize, tokens: &[u32], wanted: Logits) -> Result<Vec<f32>> {
        ensure!(
            position + tokens.len() <= self.context,
            Input,
            "the context of {} tokens is full",
            self.context
        );
        let (backend, graph) = (
            self.interpreter.backend.clone(),
            self.interpreter.graph.clone(),
        );
        let (head, mut logits) = (graph.nodes.len() - 1, Vec::new());
        for (index, chunk) in tokens.chunks(CHUNK).enumerate() {
            let embeddings = self.artifact.rows(graph.embedding_weight(), chunk).await?;
            let embeddings =
                backend.upload(embeddings, graph.weights[graph.embedding_weight()].inputs);
            let mut frame = self.interpreter.start(position + index * CHUNK, embeddings);
            self.run(&mut frame, 1..head).await?;
            if wanted == Logits::Last {
                if (index + 1) * CHUNK < tokens.len() {
                    continue;
                }
                frame = frame.last_row(&*backend, &graph);
            }
            self.run(&mut frame, head..head + 1).await?;
            logits.extend(backend.read(frame.output(&graph)).await?);
        }
        Ok(logits)
    }
}
