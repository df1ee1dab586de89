//! A network with the weights of some of its nodes, ready to run.

use std::collections::HashMap;
use std::sync::Arc;

use async_trait::async_trait;

use super::operators::Execution;
use super::{Activations, Monitor, Resident, Stream};
use crate::Result;
use crate::backend::{Accuracy, Backend, Matrix, Update, View, ViewMut};
use crate::graph::{
    Basis, Block, EdgeId, Graph, Network, Node, NodeId, NodeRole, Op, Span, WeightId,
};
use crate::quant::{Encoding, Encodings};

/// A program starts with no weights. Loading some gives another program, and dropping that one frees them, which is
/// how memory follows one block. A clone is cheap, since it shares all that it holds.
#[derive(Clone)]
pub struct Program {
    backend: Arc<dyn Backend>,
    network: Arc<Network>,
    arithmetic: Arithmetic,
    /// How many codebooks of a table to load, if not all.
    codebooks: Option<usize>,
    weights: HashMap<WeightId, Arc<Resident>>,
    /// For each edge, the last node that reads it.
    last_readers: Arc<[Option<NodeId>]>,
    /// The matrix of each size of Hadamard that the network has.
    hadamards: Arc<HashMap<usize, Matrix>>,
}

#[derive(Clone)]
enum Arithmetic {
    /// Linear layers are computed to this accuracy, and all else in f32.
    Float(Accuracy),
    /// Every edge is rounded to its encoding, as on the HTP.
    Simulated(Arc<Encodings>),
}

/// Where a program's weights come from: a checkpoint or an artifact.
#[async_trait(?Send)]
pub trait WeightSource {
    /// The weight that `node` reads, in the form in which `program` runs it fastest.
    async fn resident(&self, program: &Program, node: &Node) -> Result<Resident>;

    /// The rows of an embedding table for `tokens`.
    async fn embed(&self, program: &Program, table: WeightId, tokens: &[u32]) -> Result<Matrix>;
}

impl Program {
    pub fn float(backend: Arc<dyn Backend>, network: Arc<Network>, accuracy: Accuracy) -> Self {
        Self::new(backend, network, Arithmetic::Float(accuracy))
    }

    pub fn simulated(
        backend: Arc<dyn Backend>,
        network: Arc<Network>,
        encodings: Arc<Encodings>,
    ) -> Self {
        Self::new(backend, network, Arithmetic::Simulated(encodings))
    }

    fn new(backend: Arc<dyn Backend>, network: Arc<Network>, arithmetic: Arithmetic) -> Self {
        let mut last_readers = vec![None; network.edges().count()];
        let mut hadamards = HashMap::new();
        for id in network.all_nodes().ids() {
            for input in &network[id].inputs {
                last_readers[input.index()] = Some(id);
            }
            if let Op::Hadamard { size } = network[id].op {
                let upload = || backend.upload(Basis::hadamard_matrix(size), size);
                hadamards.entry(size).or_insert_with(upload);
            }
        }
        Self {
            backend,
            network,
            arithmetic,
            codebooks: None,
            weights: HashMap::new(),
            last_readers: last_readers.into(),
            hadamards: Arc::new(hadamards),
        }
    }

    /// The same program, which will load only this many codebooks of a table.
    pub fn with_codebooks(self, codebooks: Option<usize>) -> Self {
        Self { codebooks, ..self }
    }

    /// The same program, with every weight that `nodes` read.
    pub async fn loaded(&self, source: &dyn WeightSource, nodes: Span) -> Result<Self> {
        let mut loaded = self.clone();
        for node in &self.network[nodes] {
            if let Some(id) = node.reads()
                && !loaded.weights.contains_key(&id)
            {
                loaded = loaded.with_weight(id, source.resident(self, node).await?);
            }
        }
        Ok(loaded)
    }

    /// The same program, with one weight added or replaced.
    pub fn with_weight(mut self, id: WeightId, resident: impl Into<Arc<Resident>>) -> Self {
        self.weights.insert(id, resident.into());
        self
    }

    /// The same program, without the weights of `nodes`.
    pub fn without(mut self, nodes: Span) -> Self {
        for id in self.network[nodes].iter().filter_map(Node::weight) {
            self.weights.remove(&id);
        }
        self
    }

    pub fn backend(&self) -> &(dyn Backend + 'static) {
        &*self.backend
    }

    pub fn network(&self) -> &Network {
        &self.network
    }

    pub fn codebooks(&self) -> Option<usize> {
        self.codebooks
    }

    /// A weight, if it is loaded.
    pub fn weight(&self, id: WeightId) -> Option<&Resident> {
        self.weights.get(&id).map(|resident| &**resident)
    }

    /// Starts some positions through a graph, from a matrix for each of its inputs.
    pub fn start(&self, graph: &Graph, position: usize, inputs: Vec<Matrix>) -> Activations {
        let positions = inputs[0].rows / self.network.rate_of(graph);
        let mut values = Vec::new();
        for (port, mut input) in graph.inputs.iter().zip(inputs) {
            // What another graph made has been rounded already.
            if self.network[self.network.producer(port.edge)].role == NodeRole::Entry {
                self.round(port.edge, &mut input);
            }
            values.push((port.edge, input));
        }
        Activations::new(
            self.network.start_of(graph),
            position..position + positions,
            values,
        )
    }

    /// Runs the nodes that `activations` have yet to pass, up to but not including `until`.
    pub fn run(
        &self,
        stream: &mut Stream,
        activations: &mut Activations,
        until: NodeId,
        monitor: Option<&mut Monitor>,
    ) {
        let mut execution = Execution {
            program: self,
            stream,
            activations,
            monitor,
        };
        execution.run(until);
    }

    /// Runs a whole block. If the block allows it, positions go through in pieces that suit the backend.
    pub fn run_block(
        &self,
        stream: &mut Stream,
        activations: &mut Activations,
        block: &Block,
        mut monitor: Option<&mut Monitor>,
    ) {
        let piece_len = self.network.piece_len(block, self.backend.batch_elements());
        let Some(len) = piece_len.filter(|&len| len < activations.positions().len()) else {
            return self.run(stream, activations, block.nodes.end, monitor);
        };
        let mut pieces = Vec::new();
        for mut piece in activations.pieces(self.backend(), len) {
            self.run(stream, &mut piece, block.nodes.end, monitor.as_deref_mut());
            pieces.push(piece);
        }
        *activations = Activations::joined(self.backend(), &pieces);
    }

    /// Takes runs that have nothing to do with one another through a block, on as many threads as there are.
    pub fn run_block_for_all<'a>(
        &self,
        runs: impl IntoIterator<Item = &'a mut Activations>,
        block: &Block,
    ) {
        self.backend.side_by_side(runs, |activations| {
            self.run_block(&mut Stream::default(), activations, block, None);
        });
    }

    /// Rounds values to an edge's encoding, if the program simulates the HTP.
    pub fn round(&self, edge: EdgeId, values: &mut Matrix) {
        if let Some(encoding) = self.encoding(edge) {
            self.backend.round_to(values, encoding);
        }
    }

    /// An edge's encoding, if the program simulates the HTP.
    pub fn encoding(&self, edge: EdgeId) -> Option<Encoding> {
        self.encodings().map(|encodings| encodings.edge(edge))
    }

    /// The rows that a weight multiplies: those of its input or, for a convolution, overlapping runs of them.
    pub fn rows_for<'a>(&self, id: WeightId, input: &'a Matrix) -> View<'a> {
        let weight = &self.network[id];
        input.runs(weight.inputs, weight.strides().input * input.cols)
    }

    /// Multiplies such rows by a loaded weight.
    pub fn linear(&self, id: WeightId, input: View) -> Matrix {
        let backend = self.backend();
        let weight = &self.network[id];
        let by_slice = |multiply: &dyn Fn(usize, ViewMut)| {
            let rows = input.layout.rows;
            let mut output = backend.zeros(rows, weight.outputs);
            for (slice, cols) in weight.slices().enumerate() {
                multiply(slice, output.part_mut(0..rows, cols));
            }
            output
        };
        match self.resident(id) {
            Resident::Float(slices) => by_slice(&|slice, output| {
                backend.gemm_to(
                    self.accuracy(),
                    output,
                    Update::Set,
                    input,
                    slices[slice].view(),
                );
            }),
            Resident::Packed(slices) => {
                by_slice(&|slice, output| backend.project(output, input, &slices[slice]))
            }
            Resident::Integer(weight) => weight.project(input),
            Resident::Codebooks(_) => unreachable!("codebooks are searched, not multiplied"),
        }
    }

    fn accuracy(&self) -> Accuracy {
        match self.arithmetic {
            Arithmetic::Float(accuracy) => accuracy,
            Arithmetic::Simulated(_) => Accuracy::Float,
        }
    }

    pub(super) fn encodings(&self) -> Option<&Encodings> {
        match &self.arithmetic {
            Arithmetic::Float(_) => None,
            Arithmetic::Simulated(encodings) => Some(encodings),
        }
    }

    pub(super) fn resident(&self, id: WeightId) -> &Resident {
        self.weight(id)
            .expect("a node's weight is loaded before it runs")
    }

    pub(super) fn hadamard(&self, size: usize) -> &Matrix {
        &self.hadamards[&size]
    }

    pub(super) fn is_read_after(&self, edge: EdgeId, node: NodeId) -> bool {
        self.last_readers[edge.index()].is_some_and(|reader| reader > node)
    }
}
