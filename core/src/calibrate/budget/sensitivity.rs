//! Measures what each format would cost each linear layer, for a budget to choose among.
//!
//! A layer's weights are rounded to a fixed coarseness, and the error is measured where its block ends.
//! What a block's error does to the logits is measured once for the block, since that takes the rest of the model.

use std::collections::HashMap;
use std::ops::Range;
use std::rc::Rc;

use rayon::prelude::*;

use super::allocate::{Costs, candidates};
use super::balance::load_balanced;
use super::group::groups;
use super::job::Input;
use super::options::Method;
use crate::Result;
use crate::backend::{Backend, Matrix};
use crate::graph::WeightId;
use crate::interpreter::{Frame, Interpreter, Loader, Resident};
use crate::quant::WeightFormat;
use crate::recipe::Plan;
use crate::runtime::Tally;
use crate::simd::{Lanes, lanes, max, min, vectorized};
use crate::text::Passage;

const PROBE_LEN: usize = 128;
const PROBE_FRAMES: usize = 32;
/// The probe's step, as a share of a channel's root mean square. It is about that of 4-bit blocks.
const PROBE_STEP: f32 = 0.25;
/// The channels from which each format's rounding error is estimated.
const SAMPLED_CHANNELS: usize = 16;
/// The probe rounds plainly. The solver improves on that less for the layers that write to the residual
/// stream, whose inputs are less correlated than the stream itself.
const WRITER_WEIGHT: f32 = 1.5;

/// The probe text with one block rounded, and the size of the error that this made.
struct Trial {
    frames: Vec<Frame>,
    block_error: f32,
    weights: Vec<WeightId>,
}

pub async fn measure(
    backend: &Rc<dyn Backend>,
    plan: &Plan,
    loader: &Loader<'_>,
    method: Method,
    windows: &[Input],
    on_progress: &dyn Fn(f32),
) -> Result<Costs> {
    let (graph, blocks) = (&plan.graph, plan.graph.blocks());
    let mut interpreter = Interpreter::calibrating(backend.clone(), graph.clone());
    let probes: Vec<_> = windows
        .iter()
        .step_by(windows.len().div_ceil(method.probe_windows))
        .collect();
    let (mut float, len) = (
        Vec::new(),
        if graph.is_codec() {
            PROBE_FRAMES
        } else {
            PROBE_LEN
        },
    );
    for probe in &probes {
        float.push(interpreter.start(0, probe.load(&**backend, graph, loader, len).await?));
    }
    interpreter.codebooks = plan
        .config
        .codec()
        .map_or(Ok(0), |config| config.codebooks(None))?;
    let (mut costs, mut trials) = (Costs::new(), Vec::<Trial>::new());
    for (index, block) in blocks.iter().enumerate() {
        load_balanced(
            &mut interpreter,
            loader,
            block.clone(),
            float
                .iter()
                .map(|frame| frame.duplicate(&**backend))
                .collect(),
        )
        .await?;
        if graph.is_codec() && block.end == graph.decoder_start() {
            settle_codec(&**backend, plan, &float, &mut trials, &mut costs).await?;
        }
        for frame in trials.iter_mut().flat_map(|trial| &mut trial.frames) {
            interpreter.run_block(frame, block, backend.batch_elements(), None);
        }
        let trial = probe_block(&mut interpreter, plan, block, &mut float, &mut costs).await?;
        trials.extend((method.probe_to_logits && !trial.weights.is_empty()).then_some(trial));
        interpreter.unload();
        on_progress(((index + 1) as f32 / (blocks.len() + 1) as f32).powi(2));
    }
    if graph.is_codec() {
        settle_codec(&**backend, plan, &float, &mut trials, &mut costs).await?;
    } else {
        let probes: Vec<_> = probes
            .iter()
            .map(|probe| &probe.tokens()[..probe.tokens().len().min(len)])
            .collect();
        let kls = final_kls(&**backend, plan, loader, &probes, &float, &trials).await?;
        trials
            .iter()
            .zip(kls)
            .for_each(|(trial, kl)| trial.weigh(&mut costs, kl));
    }
    Ok(costs)
}

impl Trial {
    /// Turns its weights' costs from errors at the block's end into errors where they are felt.
    fn weigh(&self, costs: &mut Costs, felt: f32) {
        for (_, cost) in costs
            .iter_mut()
            .filter(|(id, _)| self.weights.contains(id))
            .flat_map(|(_, formats)| formats)
        {
            *cost *= felt.max(0.0) / self.block_error.max(f32::MIN_POSITIVE);
        }
    }
}

/// An encoder's error is felt in what goes to its quantizer, and a decoder's in the waveform.
async fn settle_codec(
    backend: &dyn Backend,
    plan: &Plan,
    float: &[Frame],
    trials: &mut Vec<Trial>,
    costs: &mut Costs,
) -> Result<()> {
    for trial in trials.drain(..) {
        let mut felt = 0.0;
        for (found, expected) in trial.frames.iter().zip(float) {
            felt += backend
                .pooled_error(found.output(&plan.graph), expected.output(&plan.graph))
                .await?;
        }
        trial.weigh(costs, felt);
    }
    Ok(())
}

/// Takes `float` through a block, and notes the error that each of its open weights would leave at the end.
async fn probe_block(
    interpreter: &mut Interpreter,
    plan: &Plan,
    block: &Range<usize>,
    float: &mut [Frame],
    costs: &mut Costs,
) -> Result<Trial> {
    let (backend, graph) = (&*interpreter.backend.clone(), &plan.graph);
    let finished = |interpreter: &mut Interpreter, frames: &[Frame]| -> Vec<Frame> {
        let mut frames: Vec<_> = frames
            .iter()
            .map(|frame| frame.duplicate(backend))
            .collect();
        frames
            .iter_mut()
            .for_each(|frame| interpreter.run(frame, block.end, None));
        frames
    };
    let writers = groups(graph, block.clone())
        .into_iter()
        .filter(|group| group.landing.is_some());
    let writers: Vec<_> = writers
        .filter_map(|group| graph.nodes[group.nodes.start].weight())
        .collect();
    let start: Vec<_> = float.iter().map(|frame| frame.duplicate(backend)).collect();
    let (mut rounded, mut alone) = (HashMap::new(), Vec::new());
    let open = block.clone().filter(|&node| plan.choices[node].open);
    let open = Vec::from_iter(open.map(|node| {
        (
            node,
            graph.nodes[node].weight().expect("an open node is linear"),
        )
    }));
    let slices = Vec::from_iter(
        open.iter()
            .flat_map(|(_, id)| interpreter.weights[id].floats()),
    );
    let mut values = backend.read_each(&slices).await?.into_iter();
    for (node, id) in open {
        float
            .iter_mut()
            .for_each(|frame| interpreter.run(frame, node, None));
        let (coarse, errors) = coarsen(
            backend,
            &interpreter.weights[&id],
            &mut values,
            &candidates(plan, id),
        );
        let exact = interpreter
            .weights
            .insert(id, coarse)
            .expect("it was loaded");
        alone.push((id, errors, finished(interpreter, float)));
        rounded.extend(
            interpreter
                .weights
                .insert(id, exact)
                .map(|coarse| (id, coarse)),
        );
    }
    float
        .iter_mut()
        .for_each(|frame| interpreter.run(frame, block.end, None));
    if alone.is_empty() {
        return Ok(Trial {
            frames: Vec::new(),
            block_error: 0.0,
            weights: Vec::new(),
        });
    }

    // The first token's outliers magnify plain rounding, but are so alike in every text that the solver keeps them.
    let spare_first = |frames: &[Frame]| -> Vec<Frame> {
        let spared = |(found, expected): (&Frame, &Frame)| {
            let (found, expected) = (found.output(graph), expected.output(graph));
            let mut values = backend.copy(found.view());
            backend.copy_into(
                values.part_mut(0..1, 0..found.cols),
                expected.view().rows(0..1),
            );
            Frame::before(graph, block.end, 0, values)
        };
        frames.iter().zip(&*float).map(spared).collect()
    };
    interpreter.weights.extend(rounded);
    let frames = spare_first(&finished(interpreter, &start));
    let singles = Vec::from_iter(alone.iter().flat_map(|(.., frames)| spare_first(frames)));
    let pairs = singles.iter().chain(&frames).zip(float.iter().cycle());
    let pairs = Vec::from_iter(
        pairs.map(|(found, expected)| [found.output(graph), expected.output(graph)]),
    );
    let totals: Vec<f32> = backend
        .relative_errors(&pairs)
        .await?
        .chunks(float.len())
        .map(|each| each.iter().sum())
        .collect();
    for ((id, errors, _), total) in alone.iter().zip(&totals) {
        let error = total
            * if writers.contains(id) {
                WRITER_WEIGHT
            } else {
                1.0
            };
        costs.insert(
            *id,
            errors
                .iter()
                .map(|&(format, share)| (format, share * error))
                .collect(),
        );
    }
    Ok(Trial {
        block_error: totals[alone.len()],
        frames,
        weights: alone.iter().map(|(id, ..)| *id).collect(),
    })
}

/// The weight rounded to [`PROBE_STEP`], and each format's squared error as a multiple of that rounding's.
/// Its slices' values come next in `read`.
fn coarsen(
    backend: &dyn Backend,
    weight: &Resident,
    read: impl Iterator<Item = Vec<f32>>,
    formats: &[WeightFormat],
) -> (Resident, Vec<(WeightFormat, f32)>) {
    let (mut coarse, mut sampled) = (Vec::new(), Vec::<Vec<f32>>::new());
    for (slice, mut values) in weight.floats().iter().zip(read) {
        let mut steps = vec![0.0; slice.cols];
        values.chunks(slice.cols).for_each(|row| {
            steps
                .iter_mut()
                .zip(row)
                .for_each(|(sum, value)| *sum += value * value)
        });
        steps
            .iter_mut()
            .for_each(|step| *step = (PROBE_STEP * (*step / slice.rows as f32).sqrt()).max(1e-20));
        let channels = (0..slice.cols).step_by(slice.cols.div_ceil(SAMPLED_CHANNELS));
        sampled.extend(channels.map(|col| {
            values[col..]
                .iter()
                .step_by(slice.cols)
                .map(|value| value / steps[col])
                .collect()
        }));
        values
            .par_chunks_mut(slice.cols)
            .with_min_len(64)
            .for_each(|row| {
                vectorized!(for (value, step) in row.iter_mut().zip(&steps) {
                    *value = (*value / step).round_ties_even() * step;
                });
            });
        coarse.push(backend.upload(values, slice.cols));
    }
    // Rounding to whole steps leaves a mean squared error of a twelfth.
    let count: usize = sampled.iter().map(Vec::len).sum();
    let error = |format| {
        12.0 * sampled
            .iter()
            .map(|channel| rounding_error(channel, format))
            .sum::<f32>()
            / count as f32
    };
    (
        Resident::Float(coarse),
        formats
            .par_iter()
            .map(|&format| (format, error(format)))
            .collect(),
    )
}

/// The squared error of rounding a channel, with the best of a few scales for each block.
fn rounding_error(channel: &[f32], format: WeightFormat) -> f32 {
    let (lowest, highest) = format.code_range();
    let shares = lanes(|lane| 0.6 + 0.1 * (lane % 5) as f32);
    let mut total = 0.0;
    vectorized!(
        for block in channel.chunks(format.block().unwrap_or(channel.len())) {
            let cover = block.iter().fold(1e-12, |cover, value| {
                max(cover, max(value / highest, value / lowest))
            });
            let (steps, mut errors) = (lanes(|lane| cover * shares[lane]), Lanes::default());
            let inverses = lanes(|lane| steps[lane].recip());
            for value in block {
                let codes = lanes(|lane| {
                    min(
                        max((value * inverses[lane]).round_ties_even(), lowest),
                        highest,
                    )
                });
                errors = lanes(|lane| errors[lane] + (value - codes[lane] * steps[lane]).powi(2));
            }
            total += errors[..5].iter().copied().fold(f32::INFINITY, min);
        }
    );
    total
}

/// Each trial's KL from the float model.
async fn final_kls(
    backend: &dyn Backend,
    plan: &Plan,
    loader: &Loader<'_>,
    probes: &[&[u32]],
    float: &[Frame],
    trials: &[Trial],
) -> Result<Vec<f32>> {
    let (graph, head) = (&plan.graph, &plan.graph.weights[plan.graph.head_weight()]);
    let mut tallies: Vec<Vec<Tally>> = vec![
        probes
            .iter()
            .map(|tokens| Tally::new(&Passage::whole(tokens.to_vec())))
            .collect();
        trials.len()
    ];
    for tokens in head.slices().take_while(|_| !trials.is_empty()) {
        let slice: Matrix = loader.slice(head, tokens.clone()).await?;
        let logits = async |frame: &Frame| {
            backend
                .read(&backend.product(frame.output(graph).view(), slice.view()))
                .await
        };
        for (probe, frame) in float.iter().enumerate() {
            let expected = logits(frame).await?;
            for (trial, tallies) in trials.iter().zip(&mut tallies) {
                tallies[probe].add(
                    0..probes[probe].len(),
                    tokens.clone(),
                    &expected,
                    &logits(&trial.frames[probe]).await?,
                );
            }
        }
    }
    Ok(tallies
        .iter()
        .map(|tallies| tallies.iter().map(Tally::kl).sum::<f64>() as f32)
        .collect())
}
