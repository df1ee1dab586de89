//! Runs a language model's artifact on the CPU or WebGPU, with the HTP's rounding on every edge.

use std::rc::Rc;
use std::sync::Arc;

use async_trait::async_trait;

use super::step::PROMPT_STEP_TOKENS;
use super::{Logits, Scores, Step};
use crate::artifact::Artifact;
use crate::backend::Backend;
use crate::graph::{NodeId, Span};
use crate::interpreter::{Activations, CacheParts, Input, Program, Resident, Stream};
use crate::models::TEXT_GRAPH;
use crate::quant::{Rescorer, roughened};
use crate::text::successors::Successors;
use crate::{Result, ensure};

pub struct Simulator {
    artifact: Artifact,
    program: Program,
    stream: Stream,
    context: usize,
    /// The host has this if the NPU's head is a rough one.
    rescorer: Option<Rc<Rescorer>>,
    successors: Successors,
}

impl Simulator {
    /// A simulator that holds all of the weights.
    pub async fn new(
        backend: Arc<dyn Backend>,
        artifact: &Artifact,
        context: usize,
    ) -> Result<Self> {
        Self::within(u64::MAX, backend, artifact, context).await
    }

    /// A simulator that holds at most `memory` bytes of weights, and reads the others again at every step.
    /// A head that is scored again is held in any case.
    pub async fn within(
        mut memory: u64,
        backend: Arc<dyn Backend>,
        artifact: &Artifact,
        context: usize,
    ) -> Result<Self> {
        artifact.language()?;
        let network = &artifact.plan.network;
        let graph = network.graph(TEXT_GRAPH);
        if let Some(table) = graph.table()
            && !network.is_tied(graph)
        {
            // Its rows are later read a few at a time, which no checksum covers.
            artifact.weight(table).await?;
        }
        let mut program = artifact.program(backend);
        let mut rescorer = None;
        if let Some(id) = artifact.plan.rough_head() {
            let head = artifact.weight(id).await?;
            let node = &network[graph.head.expect("a language model has a head")];
            let rough = Resident::packed(&program, node, &roughened(&head));
            program = program.with_weight(id, rough);
            rescorer = Some(Rc::new(Rescorer::new(head)));
            // The rough copy is half as large as the head.
            memory = memory.saturating_sub(artifact.plan.weight_bytes(id) * 3 / 2);
        }
        // The head is the largest weight, so it gets its room first.
        for node in graph.nodes.ids().rev() {
            if let Some(weight) = network[node].reads()
                && program.weight(weight).is_none()
                && let Some(left) = memory.checked_sub(artifact.plan.weight_bytes(weight))
            {
                memory = left;
                program = program.loaded(artifact, Span::single(node)).await?;
            }
        }
        Ok(Self {
            artifact: artifact.clone(),
            program,
            stream: Stream::with_context(context),
            context,
            rescorer,
            successors: artifact.successors().await?,
        })
    }

    async fn run(&mut self, activations: &mut Activations, until: NodeId) -> Result<()> {
        for node in Span::new(activations.next_node(), until).ids() {
            let is_held = |weight| self.program.weight(weight).is_some();
            if self.program.network()[node].reads().is_none_or(is_held) {
                self.program
                    .run(&mut self.stream, activations, node.next(), None);
            } else {
                let program = self
                    .program
                    .loaded(&self.artifact, Span::single(node))
                    .await?;
                program.run(&mut self.stream, activations, node.next(), None);
            }
        }
        Ok(())
    }

    /// Runs the head, which the activations must have reached.
    async fn add_scores(
        &mut self,
        mut activations: Activations,
        scores: &mut Scores,
    ) -> Result<()> {
        let input = activations.output().clone();
        let after_head = activations.next_node().next();
        self.run(&mut activations, after_head).await?;
        let backend = self.program.backend();
        if self.rescorer.is_some() {
            let mut both = backend.read_each(&[activations.output(), &input]).await?;
            scores.add(both.remove(0), both.remove(0));
        } else {
            scores.add(backend.read(activations.output()).await?, Vec::new());
        }
        Ok(())
    }
}

#[async_trait(?Send)]
impl Step for Simulator {
    fn context(&self) -> usize {
        self.context
    }

    fn successors(&self) -> &Successors {
        &self.successors
    }

    async fn save_cache(&mut self, len: usize) -> Result<CacheParts> {
        self.stream.save(&self.program, len).await
    }

    fn restore_cache(&mut self, len: usize, parts: &CacheParts) -> bool {
        self.stream.restore(&self.program, len, parts).is_some()
    }

    async fn scores(&mut self, position: usize, tokens: &[u32], wanted: Logits) -> Result<Scores> {
        let end = position + tokens.len();
        ensure!(
            end <= self.context,
            Input,
            "the context of {} tokens is full",
            self.context
        );
        let network = self.artifact.plan.network.clone();
        let graph = network.graph(TEXT_GRAPH);
        let head = graph.head.expect("a language model has a head");
        let mut scores = Scores::new(&network, self.rescorer.clone());
        for (start, tokens) in (position..)
            .step_by(PROMPT_STEP_TOKENS)
            .zip(tokens.chunks(PROMPT_STEP_TOKENS))
        {
            let input = Input::Tokens(tokens.into());
            let mut activations = input
                .start(&self.program, &self.artifact, graph, start)
                .await?;
            self.run(&mut activations, head).await?;
            match wanted {
                Logits::All => {}
                Logits::Last if activations.positions().end == end => {
                    activations = activations.last_position(self.program.backend());
                }
                Logits::Last | Logits::None => continue,
            }
            self.add_scores(activations, &mut scores).await?;
        }
        Ok(scores)
    }
}
