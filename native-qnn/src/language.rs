//! A language model on the HTP: its shards in a row, each with a prefill and a decode graph over one KV cache.

use std::ops::Range;
use std::time::Duration;

use async_trait::async_trait;
use hexquant_core::artifact::Artifact;
use hexquant_core::models::TEXT_GRAPH;
use hexquant_core::runtime::{Guesses, Logits, Step};
use hexquant_core::{Result, ensure};

use crate::shard::Shard;
use crate::{Compiled, Runtime};

pub struct Htp {
    artifact: Artifact,
    shards: Vec<Shard>,
    context: usize,
}

impl Htp {
    pub fn load(
        runtime: &'static Runtime,
        artifact: &Artifact,
        compiled: &Compiled,
    ) -> Result<Self> {
        artifact.language()?;
        let mut shards = Vec::new();
        for index in 0..compiled.manifest.shards.len() {
            shards.push(compiled.load(runtime, artifact, index)?);
        }
        Ok(Self {
            artifact: artifact.clone(),
            shards,
            context: compiled.shape().past,
        })
    }

    /// The most tokens that the graphs take at once.
    fn width(&self) -> usize {
        self.shards[0].width()
    }

    /// Runs at most [`Htp::width`] tokens through every shard, and returns the logits of the `wanted` rows.
    async fn run_chunk(
        &mut self,
        position: usize,
        tokens: &[u32],
        wanted: Range<usize>,
    ) -> Result<Vec<f32>> {
        let table = self
            .artifact
            .plan
            .network
            .graph(TEXT_GRAPH)
            .table()
            .expect("a language model reads tokens");
        let mut signal = self.artifact.rows(table, tokens).await?;
        let (last, earlier) = self.shards.split_last_mut().expect("a model has a shard");
        for shard in earlier {
            signal = shard.run(position, tokens.len(), &signal, 0..tokens.len())?;
        }
        if last.has_state() {
            return last.run(position, tokens.len(), &signal, wanted);
        }
        let row_len = signal.len() / tokens.len();
        let wanted_rows = &signal[wanted.start * row_len..wanted.end * row_len];
        let mut logits = Vec::new();
        for rows in wanted_rows.chunks(last.width() * row_len) {
            let count = rows.len() / row_len;
            append(&mut logits, last.run(position, count, rows, 0..count)?);
        }
        Ok(logits)
    }

    /// The time spent inside QNN so far.
    pub fn busy(&self) -> Duration {
        self.shards.iter().map(|shard| shard.busy).sum()
    }
}

impl Drop for Htp {
    fn drop(&mut self) {
        // QNN wants its contexts freed in the reverse of the order in which they were made.
        while let Some(shard) = self.shards.pop() {
            drop(shard);
        }
    }
}

#[async_trait(?Send)]
impl Step for Htp {
    fn context(&self) -> usize {
        self.context
    }

    /// An NPU reads every weight once a step, however many tokens the step has.
    fn guesses(&self) -> Guesses {
        let narrowest = self.shards.iter().map(Shard::width).min();
        let most = narrowest.expect("a model has a shard") - 1;
        Guesses {
            free: most.min(self.shards[0].least_width() - 1),
            most,
        }
    }

    fn rest(&mut self) {
        for shard in &mut self.shards {
            shard.rest();
        }
    }

    async fn step(&mut self, position: usize, tokens: &[u32], wanted: Logits) -> Result<Vec<f32>> {
        ensure!(
            position + tokens.len() <= self.context,
            Input,
            "the context of {} tokens is full",
            self.context
        );
        let width = self.width();
        let mut logits = Vec::new();
        for (index, chunk) in tokens.chunks(width).enumerate() {
            let start = index * width;
            let is_last_chunk = start + chunk.len() == tokens.len();
            let rows = match wanted {
                Logits::All => 0..chunk.len(),
                Logits::Last if is_last_chunk => chunk.len() - 1..chunk.len(),
                Logits::Last => 0..0,
            };
            append(
                &mut logits,
                self.run_chunk(position + start, chunk, rows).await?,
            );
        }
        Ok(logits)
    }
}

/// Most steps have one part, whose logits are then not copied.
fn append(logits: &mut Vec<f32>, part: Vec<f32>) {
    if logits.is_empty() {
        *logits = part;
    } else {
        logits.extend(part);
    }
}
