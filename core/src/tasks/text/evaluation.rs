//! Scores an artifact against the float model. Both go through a block at a time, as in calibration.

use std::ops::Range;
use std::rc::Rc;

use super::tally::Tally;
use super::{Logits, Step};
use crate::artifact::Artifact;
use crate::backend::{Backend, Matrix};
use crate::checkpoint::Checkpoint;
use crate::graph::{Bounds, EdgeId, Node};
use crate::interpreter::{Frame, Interpreter, Loader, Monitor};
use crate::quant::Encoding;
use crate::report::{Clipping, Diagnostics, Quality};
use crate::text::Passage;
use crate::{Result, ensure};

/// Positions whose logits are compared at once.
const CHUNK: usize = 512;

pub struct Evaluation<'a> {
    pub backend: Rc<dyn Backend>,
    pub artifact: &'a Artifact,
    /// As [`super::confirm_reference`] gives it.
    pub reference: &'a Checkpoint,
    pub windows: &'a [Passage],
    /// Told the share of the work that is done.
    pub on_progress: &'a dyn Fn(f32),
}

/// All the windows, on their way through one model.
struct Pass {
    interpreter: Interpreter,
    frames: Vec<Frame>,
}

impl Pass {
    fn advance(&mut self, block: &Range<usize>, mut monitor: Option<&mut Monitor>) {
        self.frames.iter_mut().for_each(|frame| {
            self.interpreter
                .run(frame, block.end, monitor.as_deref_mut())
        });
        self.interpreter.unload();
    }

    fn output(&self, window: usize) -> &Matrix {
        self.frames[window].output(&self.interpreter.graph)
    }
}

impl Evaluation<'_> {
    pub const DEFAULT_WINDOWS: usize = 16;

    /// Scores the artifact in the simulator, and fills in `diagnostics` if given.
    pub async fn simulate(&self, mut diagnostics: Option<&mut Diagnostics>) -> Result<Quality> {
        let (backend, graph) = (&*self.backend, &self.artifact.plan.graph);
        let loader = self.loader();
        let (mut reference, mut simulated) = (
            self.start_reference().await?,
            self.start_simulation().await?,
        );
        let blocks: Vec<_> = reference
            .interpreter
            .graph
            .blocks()
            .into_iter()
            .zip(graph.blocks())
            .collect();
        for (index, (float_block, block)) in blocks.iter().enumerate() {
            self.advance_reference(&loader, &mut reference, float_block)
                .await?;
            for node in &graph.nodes[block.clone()] {
                let Some(id) = node.weight() else { continue };
                simulated
                    .interpreter
                    .load_packed(node, &self.artifact.weight(id).await?);
            }
            if let Some(diagnostics) = &mut diagnostics {
                let edges: Vec<EdgeId> = graph.nodes[block.clone()]
                    .iter()
                    .flat_map(Node::edges)
                    .collect();
                let mut monitor = Monitor::new(backend, &edges, &[], 1);
                simulated.advance(block, Some(&mut monitor));
                note_clipping(
                    backend,
                    self.artifact,
                    monitor,
                    &edges,
                    &mut diagnostics.clipping,
                )
                .await?;
                if index + 1 < blocks.len() && self.knows_basis() {
                    diagnostics
                        .layer_errors
                        .push(self.layer_error(&loader, &reference, &simulated).await?);
                }
            } else {
                simulated.advance(block, None);
            }
            (self.on_progress)(0.75 * (index + 1) as f32 / blocks.len() as f32);
        }
        let head = self.artifact.weight(graph.head_weight()).await?;
        let mut slice: Option<(Range<usize>, Matrix)> = None;
        let logits = async |window: usize, positions: Range<usize>, tokens: Range<usize>| {
            if slice.as_ref().is_none_or(|(own, _)| *own != tokens) {
                (self.on_progress)(0.75 + 0.25 * tokens.start as f32 / head.outputs() as f32);
                let weights = backend.unpack(&backend.upload_packed(&head, tokens.clone()));
                slice = Some((tokens, backend.copy(weights.view().transposed())));
            }
            let (_, weights) = slice.as_ref().expect("it was just loaded");
            let mut logits = backend.product(
                simulated.output(window).view().rows(positions),
                weights.view(),
            );
            simulated
                .interpreter
                .round(graph.head().output, &mut logits);
            backend.read(&logits).await
        };
        self.conclude(
            &self
                .compare(&loader, &reference, 0..self.windows.len(), logits)
                .await?,
        )
    }

    /// Scores the artifact as `model` runs it.
    pub async fn run_on(&self, model: &mut dyn Step) -> Result<Quality> {
        let loader = self.loader();
        let mut reference = self.start_reference().await?;
        for block in reference.interpreter.graph.blocks() {
            self.advance_reference(&loader, &mut reference, &block)
                .await?;
        }
        let (vocabulary, mut tallies) = (self.reference.config.vocabulary_size(), Vec::new());
        for (index, window) in self.windows.iter().enumerate() {
            let all = model.step(0, &window.tokens, Logits::All).await?;
            let logits = async |_, positions: Range<usize>, tokens: Range<usize>| {
                Ok(positions
                    .flat_map(|position| &all[position * vocabulary..][tokens.clone()])
                    .copied()
                    .collect())
            };
            tallies.extend(
                self.compare(&loader, &reference, index..index + 1, logits)
                    .await?,
            );
            (self.on_progress)((index + 1) as f32 / self.windows.len() as f32);
        }
        self.conclude(&tallies)
    }

    /// The context that a model needs for the longest window.
    pub fn context(&self) -> usize {
        self.windows
            .iter()
            .map(|window| window.tokens.len())
            .max()
            .unwrap_or(0)
    }

    fn loader(&self) -> Loader<'_> {
        Loader::new(
            &*self.backend,
            self.reference,
            self.artifact.manifest.provenance.seed,
        )
    }

    fn conclude(&self, tallies: &[Tally]) -> Result<Quality> {
        let quality = Tally::quality(tallies);
        ensure!(
            quality.kl.is_finite(),
            Input,
            "{}: the model's logits are not finite",
            self.reference.folder.name()
        );
        Ok(quality)
    }

    /// The reference is not rotated, so that a fault in rotation would show as error.
    async fn start_reference(&self) -> Result<Pass> {
        let graph = Rc::new(self.reference.config.float_graph());
        let (interpreter, mut frames) = (
            Interpreter::float(self.backend.clone(), graph.clone()),
            Vec::new(),
        );
        // Windows go together, since a table on a server is slow to read for each.
        for batch in self.windows.chunks(Self::DEFAULT_WINDOWS) {
            let tokens = Vec::from_iter(
                batch
                    .iter()
                    .flat_map(|window| window.tokens.iter().copied()),
            );
            let table = &graph.weights[graph.embedding_weight()];
            let all = self
                .reference
                .gather_rows(table.source.as_ref().expect("it is trained"), &tokens)
                .await?;
            let mut rest = &all[..];
            for window in batch {
                let rows = rest
                    .split_off(..window.tokens.len() * table.inputs)
                    .expect("each token has a row");
                frames.push(interpreter.start(0, self.backend.upload(rows.to_vec(), table.inputs)));
            }
        }
        Ok(Pass {
            interpreter,
            frames,
        })
    }

    async fn advance_reference(
        &self,
        loader: &Loader<'_>,
        pass: &mut Pass,
        block: &Range<usize>,
    ) -> Result<()> {
        pass.interpreter.load_float(loader, block.clone()).await?;
        pass.advance(block, None);
        Ok(())
    }

    async fn start_simulation(&self) -> Result<Pass> {
        let (graph, encodings) = (
            self.artifact.plan.graph.clone(),
            self.artifact.encodings.clone(),
        );
        let table = self.artifact.weight(graph.embedding_weight()).await?;
        let interpreter =
            Interpreter::simulating(self.backend.clone(), graph, encodings, self.context());
        let embed = |window: &Passage| {
            self.backend.upload(
                table.decode(window.tokens.iter().map(|&token| token as usize)),
                table.inputs(),
            )
        };
        Ok(Pass {
            frames: self
                .windows
                .iter()
                .map(|window| interpreter.start(0, embed(window)))
                .collect(),
            interpreter,
        })
    }

    /// Tallies the reference's logits against those that `logits` gives for a window, positions and tokens.
    async fn compare(
        &self,
        loader: &Loader<'_>,
        reference: &Pass,
        windows: Range<usize>,
        mut logits: impl AsyncFnMut(usize, Range<usize>, Range<usize>) -> Result<Vec<f32>>,
    ) -> Result<Vec<Tally>> {
        let graph = &reference.interpreter.graph;
        let head = &graph.weights[graph.head_weight()];
        let mut tallies: Vec<_> = self.windows[windows.clone()]
            .iter()
            .map(Tally::new)
            .collect();
        for tokens in head.slices() {
            let slice = loader.slice(head, tokens.clone()).await?;
            for (window, tally) in windows.clone().zip(&mut tallies) {
                for positions in scored_runs(&self.windows[window]) {
                    let expected = self.backend.product(
                        reference.output(window).view().rows(positions.clone()),
                        slice.view(),
                    );
                    let found = logits(window, positions.clone(), tokens.clone()).await?;
                    tally.add(
                        positions,
                        tokens.clone(),
                        &self.backend.read(&expected).await?,
                        &found,
                    );
                }
            }
        }
        Ok(tallies)
    }

    /// An artifact does not hold a learned rotation, without which the two models' streams can't be compared.
    fn knows_basis(&self) -> bool {
        let given = self
            .reference
            .rotations
            .as_ref()
            .map(|rotations| &rotations.checksum);
        given == self.artifact.manifest.provenance.rotation_checksum.as_ref()
    }

    /// On the first window, which is enough to see where error enters.
    async fn layer_error(
        &self,
        loader: &Loader<'_>,
        reference: &Pass,
        simulated: &Pass,
    ) -> Result<f32> {
        let (backend, graph) = (&*self.backend, &self.artifact.plan.graph);
        let basis = graph.weights[graph.embedding_weight()].input_basis;
        let expected = loader.rotate(backend.copy(reference.output(0).view()), basis);
        Ok(backend
            .relative_errors(&[[simulated.output(0), &expected]])
            .await?[0]
            .sqrt()
            .min(f32::MAX))
    }
}

/// The positions that count, in runs of at most [`CHUNK`].
fn scored_runs(window: &Passage) -> Vec<Range<usize>> {
    let mut runs: Vec<Range<usize>> = Vec::new();
    for position in (0..window.scored.len()).filter(|&position| window.scored[position]) {
        match runs.last_mut() {
            Some(run) if run.end == position && run.len() < CHUNK => run.end += 1,
            _ => runs.push(position..position + 1),
        }
    }
    runs
}

pub(super) async fn note_clipping(
    backend: &dyn Backend,
    artifact: &Artifact,
    monitor: Monitor,
    edges: &[EdgeId],
    clipping: &mut Clipping,
) -> Result<()> {
    let observations = monitor.finish(backend).await?;
    for edge in edges
        .iter()
        .filter(|&&edge| artifact.plan.graph.edges[edge].bounds != Bounds::Unit)
    {
        let Encoding::Affine(grid) = artifact.encodings.edge(*edge) else {
            continue;
        };
        let ((lowest, highest), slack) = (grid.range(), grid.scale());
        let lowest = if artifact.plan.graph.only_feeds_elu(*edge) {
            f32::MIN
        } else {
            lowest
        };
        let ratio = observations[edge].range().map_or(f32::MAX, |(low, high)| {
            (low / (lowest - slack)).max(high / (highest + slack))
        });
        clipping.edges += 1;
        clipping.clipped_edges += usize::from(ratio > 1.0);
        if ratio > clipping.worst_ratio {
            clipping.worst_ratio = ratio.min(f32::MAX);
            clipping.worst_edge = Some(artifact.plan.graph.edges[*edge].name.clone());
        }
    }
    Ok(())
}
