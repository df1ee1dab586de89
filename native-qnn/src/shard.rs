//! Some of a model's blocks on the HTP: a graph for each length of step, over one state that is updated in place.

use std::ops::Range;
use std::path::Path;
use std::rc::Rc;
use std::time::{Duration, Instant};

use hexquant_core::Result;
use hexquant_core::export::onnx::{Port, Role, Shape};
use hexquant_core::graph::{Graph, Op};
use ort::memory::{AllocationDevice, Allocator, AllocatorType, MemoryInfo, MemoryType};
use ort::session::{IoBinding, Session};

use crate::buffer::{Buffer, fill};
use crate::compiled::{CompiledShard, Manifest};
use crate::session::{Sharing, failed, vote_for_power};
use crate::{Runtime, Soc};

/// Far below any score, and still finite in fp16 after a score is added. Integer masks saturate.
const MASKED: f32 = -30_000.0;

pub struct Shard {
    runtime: &'static Runtime,
    soc: Soc,
    model: Rc<Graph>,
    /// Attention's rows for each position.
    rate: usize,
    /// Graphs share the buffer of any port that they have in common.
    buffers: Vec<Buffer>,
    allocator: Option<Allocator>,
    /// The longest step first.
    graphs: Vec<Loaded>,
    is_bursting: bool,
    /// The time spent inside QNN.
    pub busy: Duration,
}

struct Loaded {
    binding: IoBinding,
    session: Session,
    shape: Shape,
    inputs: Vec<usize>,
    outputs: Vec<usize>,
}

fn is_state(port: &Port) -> bool {
    matches!(port.role, Role::Cache { .. } | Role::History)
}

/// Memory that the NPU shares saves it copying the cache at every step.
fn allocator(runtime: &Runtime, session: &Session) -> Allocator {
    if !runtime.libraries.platform.is_device() {
        return Allocator::default();
    }
    let shared = MemoryInfo::new(
        AllocationDevice::QNN_HTP_SHARED,
        0,
        AllocatorType::Device,
        MemoryType::Default,
    );
    shared.and_then(|shared| Allocator::new(session, shared)).unwrap_or_else(|cause| {
        runtime.notify(format!(
            "The NPU's shared memory can't be used ({cause}), so each step copies the whole cache and is slower. \
             `hexquant doctor` checks the driver."
        ));
        Allocator::default()
    })
}

impl Drop for Shard {
    fn drop(&mut self) {
        let _turn = self.runtime.turn();
        // Memory goes before the session that lent it, and the session that owns shared weights goes last.
        let sessions = Vec::from_iter(self.graphs.drain(..).map(|graph| graph.session));
        self.buffers.clear();
        self.allocator = None;
        sessions.into_iter().rev().for_each(drop);
    }
}

impl Shard {
    pub fn open(
        runtime: &'static Runtime,
        folder: &Path,
        manifest: &Manifest,
        compiled: &CompiledShard,
        model: Rc<Graph>,
    ) -> Result<Self> {
        let (_turn, soc, mut sessions) = (runtime.turn(), manifest.soc.parse()?, Vec::new());
        for (index, graph) in compiled.graphs.iter().enumerate() {
            let sharing = Sharing::of(manifest.shared, index, compiled.graphs.len());
            sessions.push(runtime.open(&folder.join(&graph.file), soc, sharing)?);
        }
        let allocator = allocator(runtime, &sessions[0]);
        let (mut buffers, mut graphs) = (Vec::<Buffer>::new(), Vec::new());
        for (session, graph) in sessions.into_iter().zip(&compiled.graphs) {
            let mut place = |port: &Port| match buffers
                .iter()
                .position(|own| (&own.port.name, &own.port.shape) == (&port.name, &port.shape))
            {
                Some(index) => Ok(index),
                None => Buffer::zeros(&allocator, port).map(|buffer| {
                    buffers.push(buffer);
                    buffers.len() - 1
                }),
            };
            let inputs = graph.inputs.iter().map(&mut place).collect::<Result<_>>()?;
            let outputs: Vec<usize> = graph
                .outputs
                .iter()
                .map(&mut place)
                .collect::<Result<_>>()?;
            let mut binding = session.create_binding().map_err(failed)?;
            for &index in &outputs {
                let Buffer { port, tensor } = &mut buffers[index];
                binding.bind_output(&port.name, tensor).map_err(failed)?;
            }
            graphs.push(Loaded {
                binding,
                session,
                shape: graph.shape,
                inputs,
                outputs,
            });
        }
        let attention = model
            .nodes
            .iter()
            .find(|node| matches!(node.op, Op::Attention { .. }));
        let rate = attention.map_or(1, |node| model.edges[node.output].rate);
        Ok(Self {
            runtime,
            soc,
            model,
            rate,
            buffers,
            graphs,
            allocator: Some(allocator),
            is_bursting: false,
            busy: Duration::ZERO,
        })
    }

    /// The most positions in one step.
    pub fn width(&self) -> usize {
        self.graphs[0].shape.tokens
    }

    /// Lets the NPU cool until the next step.
    pub fn rest(&mut self) {
        // A vote that fails leaves it fast, which harms no result.
        _ = self.vote(false);
    }

    fn vote(&mut self, burst: bool) -> Result<()> {
        let _turn = self.runtime.turn();
        self.is_bursting = burst;
        self.graphs
            .iter_mut()
            .try_for_each(|graph| vote_for_power(&mut graph.session, burst))
    }

    /// Runs `count` positions of `signal`, and returns the output of the `wanted` ones. Codes go frame by frame.
    pub fn run(
        &mut self,
        position: usize,
        count: usize,
        signal: &[f32],
        wanted: Range<usize>,
    ) -> Result<Vec<f32>> {
        if !self.is_bursting {
            self.vote(true)?;
        }
        let Self {
            runtime,
            soc,
            model,
            rate,
            buffers,
            graphs,
            busy,
            ..
        } = self;
        let Loaded {
            binding,
            session,
            shape,
            inputs,
            outputs,
        } = graphs
            .iter_mut()
            .rfind(|graph| graph.shape.tokens >= count)
            .expect("the step fits");
        let step = position * *rate..(position + shape.tokens) * *rate;
        for &index in &*inputs {
            let buffer = &mut buffers[index];
            match buffer.port.role {
                Role::Embeddings | Role::Hidden | Role::Audio => buffer.write(signal),
                Role::Codes { codebook } => buffer.write(&signal[codebook..=codebook]),
                Role::Rotary(phase) => buffer.write(&model.rotary_table(phase, step.clone())),
                Role::Mask => {
                    write_mask(buffer, step.clone(), shape.past, model.attention_window())
                }
                Role::Start => buffer.write(&[f32::from(position == 0)]),
                Role::History if position == 0 => buffer.clear(),
                Role::History | Role::Cache { .. } | Role::Zeros | Role::Logits => {}
            }
            binding
                .bind_input(&buffer.port.name, &buffer.tensor)
                .map_err(failed)?;
        }
        // Taking turns costs a device nothing, since it has one NPU.
        let (turn, start) = (runtime.turn(), Instant::now());
        session
            .run_binding(binding)
            .map_err(|cause| runtime.explained(cause, Some(*soc)))?;
        *busy += start.elapsed();
        drop(turn);

        let state = |ports: &[usize]| {
            Vec::from_iter(
                ports
                    .iter()
                    .copied()
                    .filter(|&index| is_state(&buffers[index].port)),
            )
        };
        for (past, new) in state(inputs).into_iter().zip(state(outputs)) {
            let [past, new] = buffers
                .get_disjoint_mut([past, new])
                .expect("an input is no output");
            match past.port.role {
                Role::Cache { position_axis } => {
                    append(past, new, position_axis, step.start, count * *rate)
                }
                _ => past.bytes().copy_from_slice(new.bytes()),
            }
        }
        let mut result = Vec::new();
        for &index in &*outputs {
            if !is_state(&buffers[index].port) {
                let (port, bytes) = (buffers[index].port.clone(), buffers[index].bytes());
                let row = bytes.len() / shape.tokens;
                let values = port.decode(&bytes[wanted.start * row..wanted.end * row]);
                result = if result.is_empty() {
                    values
                } else {
                    [result, values].concat()
                };
            }
        }
        Ok(result)
    }
}

/// The cache is a ring, in which row `r` of the stream has the place `r % past`.
fn write_mask(mask: &mut Buffer, step: Range<usize>, past: usize, window: usize) {
    let [seen, hidden] = [0.0, MASKED].map(|value| mask.port.encode(&[value]));
    for (index, row) in mask
        .bytes()
        .chunks_mut((past + step.len()) * seen.len())
        .enumerate()
    {
        let own = step.start + index % step.len();
        let oldest = (own + 1).saturating_sub(window);
        let (first, count) = (oldest % past, step.start.saturating_sub(oldest).min(past));
        let fresh = past + oldest.saturating_sub(step.start)..past + own - step.start + 1;
        fill(row, &hidden);
        for places in [
            first..past.min(first + count),
            0..(first + count).saturating_sub(past),
            fresh,
        ] {
            fill(
                &mut row[places.start * seen.len()..places.end * seen.len()],
                &seen,
            );
        }
    }
}

/// Writes a step's first `count` rows into the cache. A step never straddles the ring's end.
fn append(cache: &mut Buffer, new: &mut Buffer, axis: usize, first: usize, count: usize) {
    let (past, width) = (cache.port.shape[axis], new.port.shape[axis]);
    let each = new.port.shape[axis + 1..].iter().product::<usize>() * new.port.element_bytes();
    let (start, len) = (first % past * each, count * each);
    let lines = cache
        .bytes()
        .chunks_exact_mut(past * each)
        .zip(new.bytes().chunks_exact(width * each));
    match len {
        // A key is one value in each of thousands of lines, too short to be worth a call.
        1 => lines.for_each(|(stored, new)| stored[start] = new[0]),
        2 => lines.for_each(|(stored, new)| stored[start..start + 2].copy_from_slice(&new[..2])),
        _ => {
            lines.for_each(|(stored, new)| stored[start..start + len].copy_from_slice(&new[..len]))
        }
    }
}
