//! Some of a model's blocks on the HTP: a graph for each length of step, over one state that is updated in place.

use std::collections::HashMap;
use std::ops::Range;
use std::path::Path;
use std::sync::Arc;
use std::time::{Duration, Instant};

use hexquant_core::Result;
use hexquant_core::export::onnx::{Port, Role, Shape};
use hexquant_core::graph::Network;
use ort::memory::{AllocationDevice, Allocator, AllocatorType, MemoryInfo, MemoryType};
use ort::session::{IoBinding, Session};

use crate::buffer::Buffer;
use crate::compiled::{CompiledGraph, CompiledShard, Manifest};
use crate::layout::fastest_fit;
use crate::session::{Sharing, failed, vote_for_power};
use crate::{Runtime, Soc, ring};

pub struct Shard {
    runtime: &'static Runtime,
    soc: Soc,
    model: Arc<Network>,
    /// How many rows attention has for each position.
    rate: usize,
    /// Graphs share the buffer of any port that they have in common.
    buffers: Vec<Buffer>,
    /// This is `None` only while the shard is dropped.
    /// For each buffer, all that have its name. Those of a cache are its copies for each context.
    namesakes: Vec<Vec<usize>>,
    allocator: Option<Allocator>,
    /// The graph of the longest step comes first.
    graphs: Vec<LoadedGraph>,
    is_bursting: bool,
    /// The time spent inside QNN.
    pub busy: Duration,
}

struct LoadedGraph {
    binding: IoBinding,
    session: Session,
    shape: Shape,
    /// The inputs and the outputs are places in the shard's buffers.
    inputs: Vec<usize>,
    outputs: Vec<usize>,
}

impl Shard {
    pub fn open(
        runtime: &'static Runtime,
        folder: &Path,
        manifest: &Manifest,
        compiled: &CompiledShard,
        model: Arc<Network>,
    ) -> Result<Self> {
        let _turn = runtime.turn();
        let soc = manifest.soc.parse()?;
        let mut sessions = Vec::new();
        for (index, graph) in compiled.graphs.iter().enumerate() {
            let sharing = Sharing::of(manifest.shared, index, compiled.graphs.len());
            sessions.push(runtime.open(&folder.join(&graph.file), soc, sharing)?);
        }
        let allocator = allocator(runtime, &sessions[0]);
        let mut buffers = Vec::new();
        let mut graphs = Vec::new();
        for (session, graph) in sessions.into_iter().zip(&compiled.graphs) {
            graphs.push(LoadedGraph::new(session, graph, &allocator, &mut buffers)?);
        }
        Ok(Self {
            runtime,
            soc,
            rate: model.attention_rate(),
            model,
            namesakes: namesakes(&buffers),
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

    /// The positions of its shortest step.
    pub fn least_width(&self) -> usize {
        self.graphs[self.graphs.len() - 1].shape.tokens
    }

    /// Whether later steps depend on this one. If they don't, it need run only for the positions that are read.
    pub fn has_state(&self) -> bool {
        self.buffers.iter().any(|buffer| is_state(&buffer.port))
    }

    fn shapes(&self) -> Vec<Shape> {
        self.graphs.iter().map(|graph| graph.shape).collect()
    }

    /// Lets the NPU cool until the next step.
    pub fn rest(&mut self) {
        // A vote that fails leaves the NPU fast, which harms no result.
        _ = self.vote(false);
    }

    fn vote(&mut self, burst: bool) -> Result<()> {
        let _turn = self.runtime.turn();
        self.is_bursting = burst;
        for graph in &mut self.graphs {
            vote_for_power(&mut graph.session, burst)?;
        }
        Ok(())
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
        let index = fastest_fit(&self.shapes(), position, count);
        let longest_past = self.graphs[0].shape.past;
        let graph = &mut self.graphs[index];

        // The graph computes its whole step, but only the rows of the first `count` positions mean anything.
        let first_row = position * self.rate;
        let computed_rows = first_row..first_row + graph.shape.tokens * self.rate;
        let real_rows = first_row..first_row + count * self.rate;
        graph.write_inputs(&mut self.buffers, &self.model, signal, computed_rows)?;

        // Taking turns costs a device nothing, since it has one NPU.
        let turn = self.runtime.turn();
        let start = Instant::now();
        graph
            .session
            .run_binding(&graph.binding)
            .map_err(|cause| self.runtime.explained(cause, Some(self.soc)))?;
        self.busy += start.elapsed();
        drop(turn);

        graph.update_state(&mut self.buffers, &self.namesakes, real_rows, longest_past);
        Ok(graph.read_outputs(&mut self.buffers, wanted))
    }
}

impl Drop for Shard {
    fn drop(&mut self) {
        let _turn = self.runtime.turn();
        // Memory goes before the session that lent it, and the session that owns shared weights goes last.
        let sessions: Vec<_> = self.graphs.drain(..).map(|graph| graph.session).collect();
        self.buffers.clear();
        self.allocator = None;
        for session in sessions.into_iter().rev() {
            drop(session);
        }
    }
}

impl LoadedGraph {
    /// Binds a session's outputs, after adding a buffer for each port that has none yet.
    fn new(
        session: Session,
        graph: &CompiledGraph,
        allocator: &Allocator,
        buffers: &mut Vec<Buffer>,
    ) -> Result<Self> {
        let mut inputs = Vec::new();
        for port in &graph.inputs {
            inputs.push(find_or_add_buffer(buffers, allocator, port)?);
        }
        let mut outputs = Vec::new();
        for port in &graph.outputs {
            outputs.push(find_or_add_buffer(buffers, allocator, port)?);
        }
        let mut binding = session.create_binding().map_err(failed)?;
        for &index in &outputs {
            let Buffer { port, tensor } = &mut buffers[index];
            binding.bind_output(&port.name, tensor).map_err(failed)?;
        }
        Ok(Self {
            binding,
            session,
            shape: graph.shape,
            inputs,
            outputs,
        })
    }

    /// Fills and binds every input, for a step that computes these `rows` of attention.
    fn write_inputs(
        &mut self,
        buffers: &mut [Buffer],
        model: &Network,
        signal: &[f32],
        rows: Range<usize>,
    ) -> Result<()> {
        let starts_stream = rows.start == 0;
        for &index in &self.inputs {
            let buffer = &mut buffers[index];
            match buffer.port.role {
                Role::Embeddings | Role::Hidden | Role::Audio => buffer.write(signal),
                Role::Codes { codebook } => buffer.write(&[signal[codebook]]),
                Role::Rotary(phase) => {
                    let rope = &model.ropes[buffer.port.index];
                    buffer.write(&rope.table(phase, rows.clone()));
                }
                Role::Mask => {
                    let window = model.masks()[buffer.port.index].window();
                    ring::write_mask(buffer, rows.clone(), self.shape.past, window);
                }
                Role::Start => buffer.write(&[f32::from(starts_stream)]),
                Role::History if starts_stream => buffer.clear(),
                Role::History | Role::Cache { .. } | Role::Zeros | Role::Logits => {}
            }
            self.binding
                .bind_input(&buffer.port.name, &buffer.tensor)
                .map_err(failed)?;
        }
        Ok(())
    }

    /// Moves what a step added to the state into the next step's inputs. Both list the state in the same order.
    fn update_state(
        &self,
        buffers: &mut [Buffer],
        namesakes: &[Vec<usize>],
        rows: Range<usize>,
        longest_past: usize,
    ) {
        let inputs = state_among(&self.inputs, buffers);
        let outputs = state_among(&self.outputs, buffers);
        for (input, output) in inputs.into_iter().zip(outputs) {
            for &copy in &namesakes[input] {
                let [past, new] = buffers
                    .get_disjoint_mut([copy, output])
                    .expect("an input is no output");
                let Role::Cache { position_axis } = past.port.role else {
                    past.bytes().copy_from_slice(new.bytes());
                    continue;
                };
                // A shorter cache keeps the start of the text, so that any step may go back to it.
                let len = past.port.shape[position_axis];
                let end = if len < longest_past {
                    rows.end.min(len)
                } else {
                    rows.end
                };
                if rows.start < end {
                    ring::append(past, new, position_axis, rows.start..end);
                }
            }
        }
    }

    /// The `wanted` positions of each output that is not state, one output after another.
    fn read_outputs(&self, buffers: &mut [Buffer], wanted: Range<usize>) -> Vec<f32> {
        let mut result = Vec::new();
        for &index in &self.outputs {
            let buffer = &mut buffers[index];
            if is_state(&buffer.port) {
                continue;
            }
            let port = buffer.port.clone();
            let bytes = buffer.bytes();
            let position_bytes = bytes.len() / self.shape.tokens;
            let wanted_bytes = wanted.start * position_bytes..wanted.end * position_bytes;
            let values = port.decode(&bytes[wanted_bytes]);
            // Most graphs have one such output, whose values are then not copied.
            if result.is_empty() {
                result = values;
            } else {
                result.extend(values);
            }
        }
        result
    }
}

fn namesakes(buffers: &[Buffer]) -> Vec<Vec<usize>> {
    let mut by_name: HashMap<&str, Vec<usize>> = HashMap::new();
    for (index, buffer) in buffers.iter().enumerate() {
        by_name.entry(&buffer.port.name).or_default().push(index);
    }
    buffers
        .iter()
        .map(|buffer| by_name[&*buffer.port.name].clone())
        .collect()
}

/// Whether a port carries something from one step to the next.
fn is_state(port: &Port) -> bool {
    matches!(port.role, Role::Cache { .. } | Role::History)
}

fn state_among(places: &[usize], buffers: &[Buffer]) -> Vec<usize> {
    let mut places = places.to_vec();
    places.retain(|&index| is_state(&buffers[index].port));
    places
}

/// The place of a port's buffer among `buffers`.
fn find_or_add_buffer(
    buffers: &mut Vec<Buffer>,
    allocator: &Allocator,
    port: &Port,
) -> Result<usize> {
    let is_same =
        |buffer: &Buffer| buffer.port.name == port.name && buffer.port.shape == port.shape;
    if let Some(index) = buffers.iter().position(is_same) {
        return Ok(index);
    }
    buffers.push(Buffer::zeros(allocator, port)?);
    Ok(buffers.len() - 1)
}

/// Memory that the NPU shares saves it copying the cache at every step.
fn allocator(runtime: &Runtime, session: &Session) -> Allocator {
    if !runtime.libraries.platform.is_device() {
        return Allocator::default();
    }
    shared_allocator(session).unwrap_or_else(|cause| {
        runtime.notify(format!(
            "The NPU's shared memory can't be used ({cause}), so each step copies the whole cache and is slower. \
             `hexquant doctor` checks the driver."
        ));
        Allocator::default()
    })
}

fn shared_allocator(session: &Session) -> ort::Result<Allocator> {
    const FIRST_DEVICE: i32 = 0;
    let memory = MemoryInfo::new(
        AllocationDevice::QNN_HTP_SHARED,
        FIRST_DEVICE,
        AllocatorType::Device,
        MemoryType::Default,
    )?;
    Allocator::new(session, memory)
}
