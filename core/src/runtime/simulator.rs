//! Runs a whole artifact on the CPU or WebGPU, with the HTP's rounding on every edge.

use std::rc::Rc;

use async_trait::async_trait;

use super::{Logits, Step};
use crate::artifact::Artifact;
use crate::backend::Backend;
use crate::graph::Node;
use crate::interpreter::{Frame, Interpreter, Resident};
use crate::quant::PackedWeight;
use crate::{Result, ensure};

/// Tokens in one pass, which bounds the memory of a long prompt.
const CHUNK: usize = 128;

pub struct Simulator {
    interpreter: Interpreter,
    table: PackedWeight,
    context: usize,
}

impl Simulator {
    pub async fn new(backend: Rc<dyn Backend>, artifact: &Artifact, context: usize) -> Result<Self> {
        let graph = artifact.plan.graph.clone();
        let mut interpreter =
            Interpreter::simulating(backend.clone(), graph.clone(), artifact.encodings.clone(), context);
        for id in graph.nodes[1..].iter().filter_map(Node::weight) {
            let packed = artifact.weight(id).await?;
            interpreter.weights.insert(id, Resident::packed(&*backend, &graph.weights[id], &packed));
        }
        Ok(Self { interpreter, table: artifact.weight(graph.embedding_weight()).await?, context })
    }
}

#[async_trait(?Send)]
impl Step for Simulator {
    fn context(&self) -> usize {
        self.context
    }

    async fn step(&mut self, position: usize, tokens: &[u32], wanted: Logits) -> Result<Vec<f32>> {
        ensure!(position + tokens.len() <= self.context, Input, "the context of {} tokens is full", self.context);
        let (backend, graph) = (self.interpreter.backend.clone(), self.interpreter.graph.clone());
        let (head, mut logits) = (graph.nodes.len() - 1, Vec::new());
        for (index, chunk) in tokens.chunks(CHUNK).enumerate() {
            let embeddings = self.table.decode(chunk.iter().map(|&token| token as usize));
            let mut frame =
                self.interpreter.start(position + index * CHUNK, backend.upload(embeddings, self.table.inputs()));
            self.interpreter.run(&mut frame, head, None);
            if wanted == Logits::Last {
                if (index + 1) * CHUNK < tokens.len() {
                    continue;
                }
                let last = backend.copy(frame.output(&graph).view().rows(chunk.len() - 1..chunk.len()));
                frame = Frame::before(&graph, head, 0, last);
            }
            self.interpreter.run(&mut frame, head + 1, None);
            logits.extend(backend.read(frame.output(&graph)).await?);
        }
        Ok(logits)
    }
}
