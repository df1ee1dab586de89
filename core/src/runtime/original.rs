//! A language model as it was trained, in float, for hearing it beside the quantized one.

use std::rc::Rc;

use async_trait::async_trait;

use super::{Logits, Step};
use crate::backend::Backend;
use crate::checkpoint::Checkpoint;
use crate::interpreter::{Interpreter, Loader};
use crate::text::MAX_WINDOW_LEN;
use crate::{Result, ensure};

/// It is held whole, beside the quantized model, and a browser's worker has 4 GB.
const MAX_BYTES: u64 = 2_000_000_000;

/// Each step must start at zero, or where the last ended.
pub struct Original {
    checkpoint: Rc<Checkpoint>,
    interpreter: Interpreter,
}

impl Original {
    pub fn check_size(checkpoint: &Checkpoint) -> Result<()> {
        let bytes: u64 = checkpoint
            .config
            .float_graph()
            .weights
            .iter()
            .map(|weight| 4 * weight.inputs as u64 * weight.outputs as u64)
            .sum();
        ensure!(
            bytes <= MAX_BYTES,
            Unsupported,
            "the original takes {} MB in float, which is too much to run here",
            bytes / 1_000_000
        );
        Ok(())
    }

    pub async fn new(backend: Rc<dyn Backend>, checkpoint: Rc<Checkpoint>) -> Result<Self> {
        Self::check_size(&checkpoint)?;
        let mut interpreter =
            Interpreter::generating(backend.clone(), Rc::new(checkpoint.config.float_graph()));
        interpreter
            .load_float(
                &Loader::new(&*backend, &checkpoint, 0),
                1..interpreter.graph.nodes.len(),
            )
            .await?;
        Ok(Self {
            checkpoint,
            interpreter,
        })
    }
}

#[async_trait(?Send)]
impl Step for Original {
    fn context(&self) -> usize {
        self.checkpoint.config.max_positions().min(MAX_WINDOW_LEN)
    }

    async fn step(&mut self, position: usize, tokens: &[u32], wanted: Logits) -> Result<Vec<f32>> {
        let (backend, graph) = (
            self.interpreter.backend.clone(),
            self.interpreter.graph.clone(),
        );
        let embeddings = Loader::new(&*backend, &self.checkpoint, 0)
            .embed(&graph.weights[graph.embedding_weight()], tokens)
            .await?;
        let (mut frame, head) = (
            self.interpreter.start(position, embeddings),
            graph.nodes.len() - 1,
        );
        self.interpreter.run(&mut frame, head, None);
        if wanted == Logits::Last {
            frame = frame.last_row(&*backend, &graph);
        }
        self.interpreter.run(&mut frame, head + 1, None);
        backend.read(frame.output(&graph)).await
    }
}
