//! A language model on the HTP: its shards in a row, each with a prefill and a decode graph over one KV cache.

use std::time::Duration;

use async_trait::async_trait;
use hexquant_core::artifact::Artifact;
use hexquant_core::runtime::{Logits, Step};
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
        let shards = (0..compiled.manifest.shards.len())
            .map(|index| compiled.load(runtime, artifact, index));
        Ok(Self {
            artifact: artifact.clone(),
            shards: shards.collect::<Result<_>>()?,
            context: compiled.shape().past,
        })
    }

    /// The time spent inside QNN so far.
    pub fn busy(&self) -> Duration {
        self.shards.iter().map(|shard| shard.busy).sum()
    }
}

impl Drop for Htp {
    fn drop(&mut self) {
        // QNN wants its contexts freed in the reverse of the order in which they were made.
        self.shards.drain(..).rev().for_each(drop);
    }
}

#[async_trait(?Send)]
impl Step for Htp {
    fn context(&self) -> usize {
        self.context
    }

    /// An NPU reads every weight once a step, however many tokens the step has.
    fn guesses(&self) -> usize {
        self.shards[0].width() - 1
    }

    fn rest(&mut self) {
        self.shards.iter_mut().for_each(Shard::rest);
    }

    async fn step(&mut self, position: usize, tokens: &[u32], wanted: Logits) -> Result<Vec<f32>> {
        ensure!(
            position + tokens.len() <= self.context,
            Input,
            "the context of {} tokens is full",
            self.context
        );
        let (width, last, mut logits) = (self.shards[0].width(), self.shards.len() - 1, Vec::new());
        for (start, chunk) in (0..).step_by(width).zip(tokens.chunks(width)) {
            let rows = match wanted {
                Logits::All => 0..chunk.len(),
                Logits::Last if start + width >= tokens.len() => chunk.len() - 1..chunk.len(),
                Logits::Last => 0..0,
            };
            let mut signal = self
                .artifact
                .rows(self.artifact.plan.graph.embedding_weight(), chunk)
                .await?;
            for (index, shard) in self.shards.iter_mut().enumerate() {
                signal = shard.run(
                    position + start,
                    chunk.len(),
                    &signal,
                    if index == last {
                        rows.clone()
                    } else {
                        0..chunk.len()
                    },
                )?;
            }
            if logits.is_empty() {
                logits = signal;
            } else {
                logits.extend(signal);
            }
        }
        Ok(logits)
    }
}
