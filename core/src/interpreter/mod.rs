//! Runs a graph on a backend: in float, or as the simulator, which rounds every edge as the HTP does.

mod codebooks;
mod frame;
mod loader;
mod monitor;
mod resident;
pub mod rotation;
mod stream;

use std::collections::{BTreeSet, HashMap};
use std::ops::Range;
use std::rc::Rc;

pub use codebooks::score_offsets;
pub use frame::{Frame, FrameShape};
pub use loader::Loader;
pub use monitor::{Monitor, Observation};
pub use resident::Resident;

use crate::Result;
use crate::backend::{
    Accuracy, Attention, Backend, Combine, KvCache, Matrix, Update, View, ViewMut,
};
use crate::graph::{Basis, EdgeId, Graph, Node, Op, Phase, WeightId};
use crate::quant::{Encoding, Encodings, PackedWeight, Precision};

pub struct Interpreter {
    pub backend: Rc<dyn Backend>,
    pub graph: Rc<Graph>,
    /// The weights of the nodes about to run. Whoever drives the interpreter loads and drops them.
    pub weights: HashMap<WeightId, Resident>,
    /// How many of a codec's codebooks are in use.
    pub codebooks: usize,
    /// The samples in a stream, once it is known to end inside a frame.
    pub stream_len: Option<u64>,
    accuracy: Accuracy,
    encodings: Option<Rc<Encodings>>,
    /// The positions that a cache has room for.
    context: usize,
    caches: HashMap<EdgeId, KvCache>,
    /// The last rows of a codec's stream, for each node that looks back.
    histories: HashMap<EdgeId, Matrix>,
    /// For each edge, the last node that reads it.
    last_reader: Vec<usize>,
    hadamards: HashMap<usize, Matrix>,
    rotary_positions: Range<usize>,
    rotary_tables: HashMap<(Phase, Option<Precision>), Matrix>,
}

impl Interpreter {
    /// Computes in f32. A language model then keeps no cache, so each frame must start at position zero.
    pub fn float(backend: Rc<dyn Backend>, graph: Rc<Graph>) -> Self {
        let mut last_reader = vec![0; graph.edges.len()];
        for (index, node) in graph.nodes.iter().enumerate() {
            node.inputs
                .iter()
                .for_each(|&input| last_reader[input] = index);
        }
        Self {
            backend,
            graph,
            weights: HashMap::new(),
            codebooks: usize::MAX,
            stream_len: None,
            histories: HashMap::new(),
            accuracy: Accuracy::Float,
            encodings: None,
            context: 0,
            caches: HashMap::new(),
            last_reader,
            hadamards: HashMap::new(),
            rotary_positions: 0..0,
            rotary_tables: HashMap::new(),
        }
    }

    /// Float, with a language model's linear layers no more accurate than calibration needs.
    pub fn calibrating(backend: Rc<dyn Backend>, graph: Rc<Graph>) -> Self {
        let accuracy = if graph.is_codec() {
            Accuracy::Float
        } else {
            Accuracy::Rough
        };
        Self {
            accuracy,
            ..Self::float(backend, graph)
        }
    }

    /// Float, keeping the keys and values of steps that follow one another.
    pub fn generating(backend: Rc<dyn Backend>, graph: Rc<Graph>) -> Self {
        Self {
            context: usize::MAX,
            ..Self::float(backend, graph)
        }
    }

    pub fn simulating(
        backend: Rc<dyn Backend>,
        graph: Rc<Graph>,
        encodings: Rc<Encodings>,
        context: usize,
    ) -> Self {
        Self {
            encodings: Some(encodings),
            context,
            ..Self::float(backend, graph)
        }
    }

    /// Loads the float weights of `nodes`.
    pub async fn load_float(&mut self, loader: &Loader<'_>, nodes: Range<usize>) -> Result<()> {
        for id in self.graph.nodes[nodes]
            .iter()
            .filter_map(Node::reads)
            .collect::<BTreeSet<_>>()
        {
            self.weights.insert(
                id,
                loader.load(&self.graph.weights[id], self.codebooks).await?,
            );
        }
        Ok(())
    }

    /// Loads the quantized weight that `node` reads, in the form that simulates it fastest.
    pub fn load_packed(&mut self, node: &Node, packed: &PackedWeight) {
        let id = node.reads().expect("it has a weight");
        let input = node.inputs.first().and_then(|&edge| self.encoding(edge));
        let resident = Resident::packed(
            &*self.backend,
            &self.graph.weights[id],
            packed,
            input,
            self.codebooks,
        );
        self.weights.insert(id, resident);
    }

    /// Frees the weights and caches of a block that is done with.
    pub fn unload(&mut self) {
        self.weights.clear();
        self.caches.clear();
        self.histories.clear();
    }

    /// Starts a frame from its tokens' rows of the embedding table, or from its samples.
    pub fn start(&self, first_position: usize, mut embeddings: Matrix) -> Frame {
        self.round(self.graph.nodes[0].output, &mut embeddings);
        Frame::before(&self.graph, 1, first_position, embeddings)
    }

    /// Runs the frame's nodes up to, but not including, `until`.
    pub fn run(&mut self, frame: &mut Frame, until: usize, mut monitor: Option<&mut Monitor>) {
        let graph = self.graph.clone();
        while frame.next_node < until {
            let node = &graph.nodes[frame.next_node];
            let mut output = self.compute(node, frame, monitor.as_deref_mut());
            if let Some(monitor) = &mut monitor {
                monitor.watch(&*self.backend, node.output, &output);
            }
            match node.op {
                Op::Cache { head_size } => {
                    output = self.cache(node.output, head_size, frame.first_position, output)
                }
                Op::History { .. } | Op::Search { .. } => {}
                _ => self.round(node.output, &mut output),
            }
            frame
                .values
                .retain(|&edge, _| self.last_reader[edge] > frame.next_node);
            frame.values.insert(node.output, output);
            frame.next_node += 1;
        }
    }

    /// Rounds values to the edge's encoding, when simulating.
    pub fn round(&self, edge: EdgeId, values: &mut Matrix) {
        if let Some(encoding) = self.encoding(edge) {
            self.backend.round_to(values, encoding);
        }
    }

    /// The rows that a weight multiplies: those of its input or, for a convolution, overlapping runs of them.
    pub fn rows_for<'a>(&self, weight: WeightId, input: &'a Matrix) -> View<'a> {
        let weight = &self.graph.weights[weight];
        input.runs(weight.inputs, weight.strides().0 * input.cols)
    }

    /// Applies a loaded weight to such rows.
    pub fn linear(&self, id: WeightId, input: View) -> Matrix {
        let (backend, weight) = (&*self.backend, &self.graph.weights[id]);
        let by_slice = |multiply: &dyn Fn(usize, ViewMut)| {
            let mut output = backend.zeros(input.layout.rows, weight.outputs);
            weight.slices().enumerate().for_each(|(index, cols)| {
                multiply(index, output.part_mut(0..input.layout.rows, cols))
            });
            output
        };
        match &self.weights[&id] {
            Resident::Float(slices) => by_slice(&|index, part| {
                backend.gemm_to(
                    self.accuracy,
                    part,
                    Update::Set,
                    input,
                    slices[index].view(),
                )
            }),
            Resident::Packed(slices) => {
                by_slice(&|index, part| backend.project(part, input, &slices[index]))
            }
            Resident::Integer(weight) => weight.project(input),
            Resident::Codebooks(_) => unreachable!("codebooks are searched"),
        }
    }

    fn encoding(&self, edge: EdgeId) -> Option<Encoding> {
        self.encodings
            .as_ref()
            .map(|encodings| encodings.edge(edge))
    }

    fn compute(&mut self, node: &Node, frame: &mut Frame, monitor: Option<&mut Monitor>) -> Matrix {
        let (backend, input) = (self.backend.clone(), node.inputs[0]);
        match node.op {
            Op::Embed(_) | Op::Audio => unreachable!("frames start after the input"),
            Op::Linear(weight) => {
                let output = self.linear(weight, self.rows_for(weight, frame.value(input)));
                output.reshaped(self.graph.edges[node.output].width)
            }
            Op::History { rows, repeat } => {
                let new = self.owned(frame, input);
                self.padded(node.output, frame.first_position, new, rows, repeat)
            }
            Op::Search { .. } => self.search(node, frame, monitor),
            Op::Lookup { table, first } => self.look_up(table, first, frame.value(input)),
            Op::LayerNorm { epsilon } => {
                let mut centred = self.owned(frame, input);
                let ones = backend.upload(vec![1.0; centred.cols], centred.cols);
                let (sums, share) = (
                    backend.product(ones.view(), centred.view().transposed()),
                    1.0 / ones.cols as f32,
                );
                backend.gemm(
                    centred.view_mut(),
                    Update::Add(-share),
                    sums.view_as(1),
                    ones.view(),
                );
                backend.normalize(&centred, &centred, epsilon)
            }
            Op::Gain(weight) | Op::Bias(weight) => {
                let mut output = self.owned(frame, input);
                let how = if node.op == Op::Bias(weight) {
                    Combine::Add(1.0)
                } else {
                    Combine::Multiply
                };
                backend.combine(&mut output, how, &self.weights[&weight].floats()[0]);
                output
            }
            Op::RmsNorm { epsilon, size } if size < frame.value(input).cols => {
                let runs = self.owned(frame, input).reshaped(size);
                backend
                    .normalize(&runs, &runs, epsilon)
                    .reshaped(self.graph.edges[input].width)
            }
            Op::RmsNorm { epsilon, .. } => {
                backend.normalize(frame.value(input), frame.value(input), epsilon)
            }
            Op::Add | Op::Mul => {
                let mut output = self.owned(frame, input);
                let how = if node.op == Op::Add {
                    Combine::Add(1.0)
                } else {
                    Combine::Multiply
                };
                backend.combine(&mut output, how, frame.value(node.inputs[1]));
                output
            }
            Op::Activation(function) => {
                let mut output = self.owned(frame, input);
                backend.activate(&mut output, function);
                output
            }
            Op::Rotary(phase) => {
                let first = frame.first_position * self.graph.edges[input].rate;
                let positions = first..first + frame.value(input).rows;
                let precision = self.encoding(node.output).map(Encoding::precision);
                backend.scale_runs(
                    frame.value(input),
                    self.rotary_table(phase, precision, positions).view(),
                    phase == Phase::Sine,
                )
            }
            Op::Hadamard { size } => {
                let upload =
                    || backend.upload(rotation::basis_matrix(Basis::Hadamard { size }, 0).0, size);
                let values = self.owned(frame, input);
                backend.hadamard(
                    values,
                    self.hadamards.entry(size).or_insert_with(upload),
                    rotation::sylvester_size(size),
                )
            }
            Op::Attention {
                head_size,
                window,
                scores,
                probabilities,
            } => {
                let [queries, keys, values] =
                    [0, 1, 2].map(|index| frame.value(node.inputs[index]));
                let encodings = self.encoding(scores).zip(self.encoding(probabilities));
                let extremes = monitor.and_then(|monitor| monitor.extremes_of(scores));
                backend.attention(
                    Attention {
                        queries,
                        keys,
                        values,
                        head_size,
                        mask: crate::graph::Mask::Sliding(window),
                        encodings,
                    },
                    extremes,
                )
            }
            Op::Cache { .. } | Op::Convert => self.owned(frame, input),
        }
    }

    /// An edge's values, to be changed in place: the matrix itself if this is its last use, or else a copy.
    fn owned(&self, frame: &mut Frame, edge: EdgeId) -> Matrix {
        match self.last_reader[edge] == frame.next_node {
            true => frame.values.remove(&edge).expect("an input is live"),
            false => self.backend.copy(frame.value(edge).view()),
        }
    }

    fn rotary_table(
        &mut self,
        phase: Phase,
        precision: Option<Precision>,
        positions: Range<usize>,
    ) -> &Matrix {
        if self.rotary_positions != positions {
            self.rotary_tables.clear();
            self.rotary_positions = positions.clone();
        }
        self.rotary_tables
            .entry((phase, precision))
            .or_insert_with(|| {
                let mut table = self.graph.rotary_table(phase, positions);
                if let Some(precision) = precision {
                    precision.rotary_encoding().round_all(&mut table);
                }
                self.backend
                    .upload(table, 2 * self.graph.rotary_frequencies.len())
            })
    }
}
