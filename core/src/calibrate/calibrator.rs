//! Pushes the calibration data through the model one block at a time, solving each weight on the way.
//!
//! Every layer is fitted to the inputs that the quantized layers before it really make. With drift
//! correction, the float model runs alongside, and each layer also aims to undo the error so far.

use std::collections::HashSet;
use std::ops::Range;
use std::rc::Rc;

use super::balance::load_balanced;
use super::group::{PIECE_ELEMENTS, groups};
use super::job::Job;
use super::options::Method;
use super::ranges;
use super::solver::{Factor, Scaling};
use super::speech;
use super::statistics::Statistics;
use super::windows::{Window, WindowSet};
use crate::Result;
use crate::backend::{Backend, Matrix};
use crate::graph::{Node, Op, WeightId};
use crate::interpreter::{Frame, Interpreter, Loader, Resident};
use crate::quant::{PackedWeight, StoredEncodings, WeightFormat};
use crate::recipe::Plan;

/// Positions whose logits are computed to find their range. All of them would cost as much as several blocks.
const LOGIT_SAMPLES: usize = 256;
/// Balancing needs only each channel's rough size, so it looks at one window in eight, and at no more than this.
const BALANCE_WINDOWS: usize = 4;

/// A codec's inputs are so correlated that most of what the solver gains lies in directions that damping would hide.
const AUDIO_DAMPING: f32 = 0.25;
const SAMPLED_POSITIONS: usize = 8;
/// How many codebooks each window is decoded from, in turn. Eight are usual.
const CODEBOOKS: [usize; 8] = [8, 32, 8, 8, 16, 8, 8, 3];

pub struct Calibrator<'a> {
    backend: &'a dyn Backend,
    plan: &'a Plan,
    loader: &'a Loader<'a>,
    method: Method,
    quantized: Interpreter,
    float: Interpreter,
    pub windows: WindowSet<'a>,
    /// How many of them weights are fitted to. They come first.
    fitted: usize,
    /// The tokens that tell us something new: those whose last few words have not come before.
    distinct_tokens: usize,
}

impl<'a> Calibrator<'a> {
    pub fn new(
        backend: &'a Rc<dyn Backend>,
        plan: &'a Plan,
        loader: &'a Loader<'a>,
        job: &Job,
        windows: WindowSet<'a>,
    ) -> Self {
        let [quantized, float] =
            [(); 2].map(|()| Interpreter::calibrating(backend.clone(), plan.graph.clone()));
        let trigrams: HashSet<_> = job
            .data
            .windows
            .iter()
            .flat_map(|window| window.tokens().windows(3))
            .collect();
        let (method, fitted, distinct_tokens) = (
            job.method,
            job.data.windows.len(),
            if plan.graph.is_codec() {
                usize::MAX
            } else {
                trigrams.len().max(1)
            },
        );
        Self {
            backend: &**backend,
            plan,
            loader,
            method,
            quantized,
            float,
            windows,
            fitted,
            distinct_tokens,
        }
    }

    /// Starts every window, and returns the input's encoding.
    pub async fn embed(&mut self, job: &Job) -> Result<StoredEncodings> {
        let (backend, graph) = (self.backend, &*self.plan.graph);
        let mut monitor = ranges::monitor(backend, self.plan, 0..1, job.inputs().count());
        for (pass, input) in job.inputs().enumerate() {
            let embeddings = input.load(backend, graph, self.loader, usize::MAX).await?;
            monitor.pass = pass;
            monitor.watch(backend, graph.nodes[0].output, &embeddings);
            let (frame, fitted) = (self.quantized.start(0, embeddings), pass < self.fitted);
            let float =
                (fitted && self.method.drift_correction > 0.0).then(|| frame.duplicate(backend));
            self.windows
                .push(Window {
                    quantized: frame,
                    float,
                    fitted,
                })
                .await?;
        }
        ranges::choose(backend, self.plan, 0..1, monitor, &[]).await
    }

    /// Rounds a weight that has no Hessian to follow: a gain, codebooks, or an embedding table that the head does not share.
    pub async fn round(&self, id: WeightId) -> Result<PackedWeight> {
        let factor = Factor::identity(
            self.backend,
            self.plan.graph.weights[id].inputs,
            self.plan.format(id).block().unwrap_or(1),
        );
        self.solve(id, &factor, None).await
    }

    /// Returns the block's weights, and the error that it adds to the first few positions.
    pub async fn solve_block(
        &mut self,
        block: Range<usize>,
        encodings: &mut StoredEncodings,
    ) -> Result<(Vec<(WeightId, PackedWeight)>, Option<f32>)> {
        let (backend, graph) = (self.backend, &*self.plan.graph);
        let mut samples = Vec::new();
        for index in (0..self.fitted).step_by(self.fitted.div_ceil(BALANCE_WINDOWS).max(8)) {
            samples.extend(
                self.windows
                    .sample(index)
                    .await?
                    .pieces(backend, graph, self.method.balance_len)
                    .next(),
            );
        }
        let mut expected = samples[0]
            .pieces(backend, graph, SAMPLED_POSITIONS)
            .next()
            .expect("a window has positions");
        load_balanced(&mut self.float, self.loader, block.clone(), samples).await?;
        self.float.run(&mut expected, block.end, None);
        let mut monitor = ranges::monitor(backend, self.plan, block.clone(), self.windows.len());
        let mut solved = Vec::new();
        for node in &graph.nodes[block.clone()] {
            match node.op {
                Op::Gain(id) | Op::Bias(id) | Op::Search { table: id, .. } => {
                    let packed = self.round(id).await?;
                    self.keep(id, packed, &mut solved);
                }
                // No later layer could make up for a table's rounding, so the float one serves.
                Op::Lookup { table, first: true } => {
                    self.quantized.weights.insert(
                        table,
                        self.loader.load(&graph.weights[table], usize::MAX).await?,
                    );
                }
                _ => {}
            }
        }
        let piece_len = graph.piece_len(&block, PIECE_ELEMENTS);

        for group in groups(graph, block.clone()) {
            let mut statistics =
                Statistics::new(backend, graph.weights[group.first_weight(graph)].inputs);
            let gather = async |pass, window: &mut Window| {
                monitor.pass = pass;
                if piece_len.is_none() {
                    self.quantized.run(
                        &mut window.quantized,
                        group.nodes.start,
                        Some(&mut monitor),
                    );
                }
                if graph.is_codec() {
                    statistics.weight =
                        speech::weight(pass, &graph.weights[group.first_weight(graph)].form);
                }
                match piece_len {
                    _ if !window.fitted => {}
                    Some(len) => {
                        group.replay(
                            [&mut self.quantized, &mut self.float],
                            window,
                            len,
                            self.fitted,
                            &mut statistics,
                        );
                    }
                    None => group.gather(&mut self.float, window, &mut statistics),
                }
                Ok(())
            };
            self.windows.each(gather).await?;
            statistics.finish(backend).await?;
            // Every window has passed these, and the widest layer needs their room.
            for id in graph.nodes[block.start..group.nodes.start]
                .iter()
                .filter_map(Node::weight)
                .filter(|_| piece_len.is_none())
            {
                self.quantized.weights.remove(&id);
                self.float.weights.remove(&id);
            }
            let mut factor = None;
            for id in graph.nodes[group.nodes].iter().filter_map(Node::weight) {
                let factor = self.factor(id, &statistics, &mut factor)?;
                let packed = self.solve(id, factor, Some(&statistics)).await?;
                self.keep(id, packed, &mut solved);
            }
        }
        let finish = async |pass, window: &mut Window| {
            monitor.pass = pass;
            self.quantized.run_block(
                &mut window.quantized,
                &block,
                backend.batch_elements(),
                Some(&mut monitor),
            );
            if graph.is_codec() && block.end == graph.decoder_start() {
                // Both decoders start from the same codes.
                let codes = window.quantized.output(graph);
                let used = codes
                    .view()
                    .cols(0..codes.cols.min(CODEBOOKS[pass % CODEBOOKS.len()]));
                window.quantized = Frame::before(graph, block.end, 0, backend.copy(used));
                window
                    .float
                    .iter_mut()
                    .for_each(|frame| *frame = window.quantized.duplicate(backend));
            } else if block.end < graph.nodes.len() {
                window.float.iter_mut().for_each(|frame| {
                    self.float
                        .run_block(frame, &block, backend.batch_elements(), None)
                });
            }
            Ok(())
        };
        self.windows.each(finish).await?;
        self.quantized.unload();
        self.float.unload();
        encodings
            .extend(ranges::choose(backend, self.plan, block.clone(), monitor, &solved).await?);
        solved.sort_by_key(|&(id, _)| {
            graph.nodes[block.clone()]
                .iter()
                .position(|node| node.weight() == Some(id))
        });
        let (found, expected) = (self.windows.sample(0).await?, expected.output(graph));
        if graph.is_codec() && block.end == graph.decoder_start() {
            return Ok((solved, None));
        }
        let found = backend.copy(found.output(graph).view().rows(0..expected.rows));
        let error = if graph.is_codec() {
            backend.pooled_error(&found, expected).await?
        } else {
            backend.relative_errors(&[[&found, expected]]).await?[0]
        };
        Ok((solved, Some(error.sqrt())))
    }

    /// Lets the layers that follow see this weight as it will be in the file.
    fn keep(
        &mut self,
        id: WeightId,
        packed: PackedWeight,
        solved: &mut Vec<(WeightId, PackedWeight)>,
    ) {
        self.quantized.weights.insert(
            id,
            Resident::unpacked(
                self.backend,
                &self.plan.graph.weights[id],
                &packed,
                usize::MAX,
            ),
        );
        solved.push((id, packed));
    }

    /// The head is read and solved in slices. It gets no drift correction, which would spoil a table that also embeds.
    pub async fn solve_head(&mut self, encodings: &mut StoredEncodings) -> Result<PackedWeight> {
        let (backend, graph) = (self.backend, &*self.plan.graph);
        let (id, head) = (graph.head_weight(), graph.nodes.len() - 1);
        let mut statistics = Statistics::new(backend, graph.weights[id].inputs);
        let (each, mut samples) = (LOGIT_SAMPLES.div_ceil(self.windows.len()), Vec::new());
        let gather = async |_, window: &mut Window| {
            let hidden = window.quantized.output(graph);
            let rows: Vec<u32> = (0..hidden.rows as u32)
                .step_by(hidden.rows.div_ceil(each))
                .collect();
            samples.extend(
                backend
                    .read(&backend.gather_rows(hidden.view(), &rows))
                    .await?,
            );
            if window.fitted {
                statistics.add(backend, hidden, None);
            }
            Ok(())
        };
        self.windows.each(gather).await?;
        self.windows.clear();
        statistics.finish(backend).await?;
        let packed = self
            .solve(id, self.factor(id, &statistics, &mut None)?, None)
            .await?;

        let samples = backend.upload(samples, packed.inputs());
        let mut monitor = ranges::monitor(backend, self.plan, head..head + 1, 1);
        for rows in graph.weights[id].slices() {
            let mut logits = backend.zeros(samples.rows, rows.len());
            backend.project(
                logits.view_mut(),
                samples.view(),
                &backend.upload_packed(&packed, rows),
            );
            monitor.watch(backend, graph.head().output, &logits);
        }
        encodings.extend(ranges::choose(backend, self.plan, head..head + 1, monitor, &[]).await?);
        Ok(packed)
    }

    /// The factor for a weight, reusing the last one if their blocks agree.
    fn factor<'f>(
        &self,
        id: WeightId,
        statistics: &Statistics,
        last: &'f mut Option<Factor>,
    ) -> Result<&'f Factor> {
        let (weight, block) = (
            &self.plan.graph.weights[id],
            self.plan.format(id).block().unwrap_or(1),
        );
        if last.as_ref().is_none_or(|factor| factor.block() != block) {
            *last = None;
            // This is how far sampling noise spreads the eigenvalues of a Hessian from so many tokens.
            let damping =
                (weight.inputs as f32 / self.distinct_tokens.min(statistics.rows) as f32).sqrt();
            let damping = if self.plan.graph.is_codec() {
                AUDIO_DAMPING * damping
            } else {
                damping
            };
            let factor = Factor::with_diagonal(
                self.backend,
                &statistics.hessian,
                statistics.diagonal.clone(),
                block,
                damping,
            );
            *last = Some(factor.map_err(|error| error.at(&weight.name))?);
        }
        Ok(last.as_ref().expect("just made"))
    }

    async fn solve(
        &self,
        id: WeightId,
        factor: &Factor,
        drift: Option<&Statistics>,
    ) -> Result<PackedWeight> {
        let (backend, weight, format) = (
            self.backend,
            &self.plan.graph.weights[id],
            self.plan.format(id),
        );
        let slice = async |index: usize, rows| -> Result<Matrix> {
            match self.float.weights.get(&id) {
                Some(Resident::Float(slices)) => Ok(backend.copy(slices[index].view())),
                _ => self.loader.slice(weight, rows).await,
            }
        };
        let mut shared_scale = None;
        if let WeightFormat::PerTensor(_) = format {
            for (index, rows) in weight.slices().enumerate() {
                let scales = factor
                    .channel_scales(backend, &slice(index, rows).await?, format)
                    .await?;
                shared_scale = scales.into_iter().chain(shared_scale).reduce(f32::max);
            }
        }
        let attempts = match (format.bits(), format.block()) {
            (4, Some(_)) => self.method.attempts,
            (4, None) => self.method.channel_attempts,
            // Beyond four bits, there is too little error to be worth another attempt.
            _ => 1,
        };
        let scaling = shared_scale.map_or(Scaling::Searched { attempts }, Scaling::Shared);
        let mut packed = Vec::new();
        for (index, rows) in weight.slices().enumerate() {
            let weights = slice(index, rows.clone()).await?;
            let pull = drift.and_then(|statistics| {
                statistics.pull(backend, &weights, rows, self.method.drift_correction)
            });
            let solved = factor.solve(backend, &weights, pull, format, scaling).await;
            packed.push(solved.map_err(|error| error.at(&weight.name))?);
        }
        PackedWeight::concatenate(packed)
    }
}
