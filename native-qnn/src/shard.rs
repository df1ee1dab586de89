//! Some of a model's blocks on the HTP: a graph for each length of step, over one state that is updated in place.

use std::ops::Range;
use std::path::Path;
use std::sync::Arc;
use std::time::{Duration, Instant};

use hexquant_core::Result;
use hexquant_core::export::onnx::{Role, Shape};
use hexquant_core::graph::{Mask, Network};
use hexquant_core::runtime::{CacheParts, Tree};
use ort::memory::{AllocationDevice, Allocator, AllocatorType, MemoryInfo, MemoryType};
use ort::session::{IoBinding, Session};

use crate::buffer::Buffer;
use crate::compiled::{CompiledGraph, CompiledShard, Manifest};
use crate::layout::fastest_fit;
use crate::ring::Rows;
use crate::session::{Sharing, failed, vote_for_power};
use crate::state::{State, is_state};
use crate::{Runtime, Soc, ring};

pub struct Shard {
    runtime: &'static Runtime,
    soc: Soc,
    model: Arc<Network>,
    /// How many rows attention has for each position.
    rate: usize,
    /// The model's masks, which are slow to list.
    masks: Vec<Mask>,
    state: State,
    /// This is `None` only while the shard is dropped.
    allocator: Option<Allocator>,
    /// The graph of the longest step comes first.
    graphs: Vec<LoadedGraph>,
    /// The place of the graph that ran last.
    latest: usize,
    is_bursting: bool,
    /// The length of text that RoPE's frequencies are chosen for. It starts as the longest context.
    pub text_len: usize,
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
        let context = compiled.graphs[0].shape.past;
        let mut state = State::default();
        let mut graphs = Vec::new();
        for (session, graph) in sessions.into_iter().zip(&compiled.graphs) {
            graphs.push(LoadedGraph::new(
                session, graph, &allocator, &mut state, context,
            )?);
        }
        Ok(Self {
            runtime,
            soc,
            rate: model.attention_rate(),
            masks: model.masks(),
            model,
            state,
            text_len: context,
            graphs,
            allocator: Some(allocator),
            latest: 0,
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

    /// Runs `count` positions of `signal`, keeps them all, and returns their output. Codes go frame by frame.
    pub fn run(&mut self, position: usize, count: usize, signal: &[f32]) -> Result<Vec<f32>> {
        self.compute(position, count, None, signal)?;
        self.keep(0..count, position);
        Ok(self.read(0..count, |role| role != Role::HeadInput))
    }

    /// Runs `count` positions, which follow one another unless they form a `tree`. The state does not change.
    pub fn compute(
        &mut self,
        position: usize,
        count: usize,
        tree: Option<&Tree>,
        signal: &[f32],
    ) -> Result<()> {
        if !self.is_bursting {
            self.vote(true)?;
        }
        self.latest = fastest_fit(&self.shapes(), position, count);
        let text_len = self.text_len;
        let graph = &mut self.graphs[self.latest];

        // The graph computes its whole step, but only the rows of the first `count` positions mean anything.
        let rows = Rows {
            start: position * self.rate,
            len: graph.shape.tokens * self.rate,
            tree,
            text_len,
        };
        graph.write_inputs(&mut self.state, &self.model, &self.masks, signal, rows)?;

        // Taking turns costs a device nothing, since it has one NPU.
        let _turn = self.runtime.turn();
        let start = Instant::now();
        graph
            .session
            .run_binding(&graph.binding)
            .map_err(|cause| self.runtime.explained(cause, Some(self.soc)))?;
        self.busy += start.elapsed();
        Ok(())
    }

    /// Adds some positions of the last step to the state, from `position` on.
    pub fn keep(&mut self, kept: Range<usize>, position: usize) {
        let graph = &self.graphs[self.latest];
        let rows = kept.start * self.rate..kept.end * self.rate;
        self.state
            .keep(&graph.inputs, &graph.outputs, rows, position * self.rate);
    }

    fn part_name(&self, cache: usize) -> String {
        let rope_kind = self.model.rope_kind(self.text_len);
        format!("htp/{rope_kind}/{}", self.state.buffers[cache].port.name)
    }

    /// The first `len` positions of each cache.
    pub fn save_cache(&mut self, len: usize) -> CacheParts {
        let mut parts = CacheParts::new();
        for index in self.state.records(&self.graphs[0].inputs) {
            let name = self.part_name(index);
            let cache = &mut self.state.buffers[index];
            let starts = Vec::from_iter(ring::line_starts(cache, len).map(|start| &*start));
            parts.insert(name, starts.concat());
        }
        parts
    }

    /// Fills the first `len` positions of each cache, and says whether the parts had them all.
    pub fn restore_cache(&mut self, len: usize, parts: &CacheParts) -> bool {
        self.state.outdate_views(0);
        for index in self.state.records(&self.graphs[0].inputs) {
            let part = parts.get(&self.part_name(index));
            let starts = Vec::from_iter(ring::line_starts(&mut self.state.buffers[index], len));
            let line_len = starts[0].len();
            let Some(part) = part.filter(|part| part.len() == starts.len() * line_len) else {
                return false;
            };
            for (start, saved) in starts.into_iter().zip(part.chunks(line_len)) {
                start.copy_from_slice(saved);
            }
        }
        true
    }

    /// Some positions of the last step's outputs, one output after another.
    pub fn read(&mut self, positions: Range<usize>, is_wanted: impl Fn(Role) -> bool) -> Vec<f32> {
        let graph = &self.graphs[self.latest];
        let mut result = Vec::new();
        for &index in &graph.outputs {
            let buffer = &mut self.state.buffers[index];
            if is_state(&buffer.port) || !is_wanted(buffer.port.role) {
                continue;
            }
            let port = buffer.port.clone();
            let bytes = buffer.bytes();
            let position_bytes = bytes.len() / graph.shape.tokens;
            let wanted = positions.start * position_bytes..positions.end * position_bytes;
            append(&mut result, port.decode(&bytes[wanted]));
        }
        result
    }
}

/// Most results have one part, whose values are then not copied.
fn append(result: &mut Vec<f32>, part: Vec<f32>) {
    if result.is_empty() {
        *result = part;
    } else {
        result.extend(part);
    }
}

impl Drop for Shard {
    fn drop(&mut self) {
        let _turn = self.runtime.turn();
        // Memory goes before the session that lent it, and the session that owns shared weights goes last.
        let sessions: Vec<_> = self.graphs.drain(..).map(|graph| graph.session).collect();
        self.state = State::default();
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
        state: &mut State,
        context: usize,
    ) -> Result<Self> {
        let mut inputs = Vec::new();
        for port in &graph.inputs {
            inputs.push(state.input_for(allocator, port, context)?);
        }
        let mut outputs = Vec::new();
        for port in &graph.outputs {
            outputs.push(state.buffer_for(allocator, port)?);
        }
        let mut binding = session.create_binding().map_err(failed)?;
        for &index in &outputs {
            let Buffer { port, tensor } = &mut state.buffers[index];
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
        state: &mut State,
        model: &Network,
        masks: &[Mask],
        signal: &[f32],
        rows: Rows,
    ) -> Result<()> {
        let starts_stream = rows.start == 0;
        for &index in &self.inputs {
            state.catch_up(index, rows.start);
            let buffer = &mut state.buffers[index];
            match buffer.port.role {
                Role::Embeddings | Role::Hidden | Role::Audio => buffer.write(signal),
                Role::Codes { codebook } => buffer.write(&[signal[codebook]]),
                Role::Rotary(phase) => {
                    let rope = &model.ropes[buffer.port.index];
                    let table_of = |row| rope.table(phase, row..row + 1, rows.text_len);
                    buffer.write(&Vec::from_iter(rows.in_stream().flat_map(table_of)));
                }
                Role::Mask => {
                    let window = masks[buffer.port.index].window();
                    ring::write_mask(buffer, rows, window);
                }
                Role::Earlier { distance, places } => {
                    let earlier = rows.earlier(distance, places);
                    buffer.write(&Vec::from_iter(earlier.map(|place| place as f32)));
                }
                Role::Start => buffer.write(&[f32::from(starts_stream)]),
                Role::History if starts_stream => buffer.clear(),
                Role::History
                | Role::Cache { .. }
                | Role::Zeros
                | Role::Logits
                | Role::HeadInput => {}
            }
            self.binding
                .bind_input(&buffer.port.name, &buffer.tensor)
                .map_err(failed)?;
        }
        Ok(())
    }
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
