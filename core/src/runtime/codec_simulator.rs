//! Runs a codec on the CPU or WebGPU: an artifact with the HTP's rounding on every edge, or the original in float.

use std::sync::Arc;

use async_trait::async_trait;

use super::CodecStep;
use crate::Result;
use crate::artifact::Artifact;
use crate::backend::{Accuracy, Backend};
use crate::checkpoint::Checkpoint;
use crate::interpreter::{Loader, Program, Stream, WeightSource};
use crate::models::Mimi;
use crate::models::mimi::{DECODER, ENCODER};

pub struct CodecSimulator {
    config: Mimi,
    /// Each graph's weights are loaded from here when it first runs.
    weights: Box<dyn WeightSource>,
    program: Program,
    encoding: Stream,
    decoding: Stream,
}

impl CodecSimulator {
    /// This many frames go through at once, which is enough to repay reading the transformers' weights.
    pub const FRAMES_AT_ONCE: usize = 32;

    pub fn new(
        backend: Arc<dyn Backend>,
        artifact: &Artifact,
        codebooks: Option<usize>,
    ) -> Result<Self> {
        Self::with(
            artifact.codec()?,
            Box::new(artifact.clone()),
            artifact.program(backend),
            codebooks,
        )
    }

    pub async fn original(
        backend: Arc<dyn Backend>,
        checkpoint: &Checkpoint,
        codebooks: Option<usize>,
    ) -> Result<Self> {
        let config = checkpoint
            .config
            .codec()
            .map_err(|error| error.at(checkpoint.folder.name()))?;
        let network = Arc::new(checkpoint.config.float_network());
        let loader = Loader::new(backend.clone(), checkpoint, network.clone(), 0);
        let mut original = Self::with(
            config,
            Box::new(loader),
            Program::float(backend, network, Accuracy::Float),
            codebooks,
        )?;
        // A damaged checkpoint should fail now, and not in the middle of a stream.
        original.whole_program().await?;
        Ok(original)
    }

    fn with(
        config: &Mimi,
        weights: Box<dyn WeightSource>,
        program: Program,
        codebooks: Option<usize>,
    ) -> Result<Self> {
        Ok(Self {
            config: config.clone(),
            weights,
            program: program.with_codebooks(Some(config.codebooks(codebooks)?)),
            encoding: Stream::endless(),
            decoding: Stream::endless(),
        })
    }

    /// The program, with all of its weights loaded.
    pub async fn whole_program(&mut self) -> Result<&Program> {
        let nodes = self.program.network().all_nodes();
        self.program = self.program.loaded(&*self.weights, nodes).await?;
        Ok(&self.program)
    }

    /// Decodes frames of `codebooks` codes each, which may be fewer than the simulator has in use.
    pub async fn decode_with(
        &mut self,
        codebooks: usize,
        position: usize,
        codes: &[u16],
    ) -> Result<Vec<f32>> {
        self.load(DECODER).await?;
        let mut samples = Vec::new();
        let chunks = codes.chunks(Self::FRAMES_AT_ONCE * codebooks);
        for (position, chunk) in (position..).step_by(Self::FRAMES_AT_ONCE).zip(chunks) {
            let codes = chunk.iter().map(|&code| code.into()).collect();
            samples.extend(
                run(
                    &self.program,
                    &mut self.decoding,
                    DECODER,
                    position,
                    codes,
                    codebooks,
                )
                .await?,
            );
        }
        Ok(samples)
    }

    async fn load(&mut self, graph: &str) -> Result<()> {
        let nodes = self.program.network().graph(graph).nodes;
        self.program = self.program.loaded(&*self.weights, nodes).await?;
        Ok(())
    }
}

/// Takes `input`, whose rows are `width` wide, through a whole graph.
async fn run(
    program: &Program,
    stream: &mut Stream,
    graph: &str,
    position: usize,
    input: Vec<f32>,
    width: usize,
) -> Result<Vec<f32>> {
    let backend = program.backend();
    let network = program.network();
    let graph = network.graph(graph);
    let mut activations = program.start(graph, position, vec![backend.upload(input, width)]);
    for &block in &graph.blocks {
        program.run_block(stream, &mut activations, &network[block], None);
    }
    backend.read(activations.output()).await
}

#[async_trait(?Send)]
impl CodecStep for CodecSimulator {
    fn config(&self) -> &Mimi {
        &self.config
    }

    fn codebooks(&self) -> usize {
        self.program
            .codebooks()
            .expect("the simulator was given a number")
    }

    async fn encode(&mut self, position: usize, samples: &[f32]) -> Result<Vec<u16>> {
        self.load(ENCODER).await?;
        let frame_len = self.config.frame_len();
        let mut codes = Vec::new();
        let chunks = samples.chunks(Self::FRAMES_AT_ONCE * frame_len);
        for (position, chunk) in (position..).step_by(Self::FRAMES_AT_ONCE).zip(chunks) {
            let mut whole_frames = chunk.to_vec();
            whole_frames.resize(chunk.len().next_multiple_of(frame_len), 0.0);
            self.encoding.set_real_rows(Some(
                position as u64 * frame_len as u64 + chunk.len() as u64,
            ));
            let found = run(
                &self.program,
                &mut self.encoding,
                ENCODER,
                position,
                whole_frames,
                1,
            )
            .await?;
            codes.extend(found.into_iter().map(|code| code as u16));
        }
        Ok(codes)
    }

    async fn decode(&mut self, position: usize, codes: &[u16]) -> Result<Vec<f32>> {
        self.decode_with(self.codebooks(), position, codes).await
    }
}
