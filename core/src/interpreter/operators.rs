//! What each operator computes, in terms of a backend's kernels.

use super::{Activations, Monitor, Program, Stream};
use crate::backend::{Attention, Backend, Combine, Matrix, Update};
use crate::graph::{EdgeId, Node, NodeId, Op, Phase, RopeId, WeightId, sylvester_size};
use crate::quant::Encoding;

/// One call of [`Program::run`].
pub(super) struct Execution<'a> {
    pub program: &'a Program,
    pub stream: &'a mut Stream,
    pub activations: &'a mut Activations,
    pub monitor: Option<&'a mut Monitor>,
}

impl<'a> Execution<'a> {
    pub fn run(&mut self, until: NodeId) {
        let program = self.program;
        while self.activations.next_node() < until {
            let id = self.activations.next_node();
            let node = &program.network()[id];
            let mut output = self.compute(node);
            match node.op {
                Op::Cache {
                    head_size, mask, ..
                } => {
                    self.watch(node.output, &output);
                    output = self.cache(node.output, head_size, mask, output);
                }
                // A history holds values that were rounded before, and codes are whole numbers.
                Op::History { .. } | Op::Search(_) => self.watch(node.output, &output),
                _ => self.settle(node.output, &mut output),
            }
            self.activations
                .pass(node.output, output, |edge| program.is_read_after(edge, id));
        }
    }

    pub fn backend(&self) -> &'a dyn Backend {
        self.program.backend()
    }

    /// Shows an edge's values to the monitor, and then rounds them as the HTP would.
    pub fn settle(&mut self, edge: EdgeId, values: &mut Matrix) {
        self.watch(edge, values);
        self.program.round(edge, values);
    }

    fn watch(&mut self, edge: EdgeId, values: &Matrix) {
        if let Some(monitor) = &mut self.monitor {
            monitor.watch(self.program.backend(), edge, values);
        }
    }

    fn compute(&mut self, node: &Node) -> Matrix {
        let backend = self.backend();
        let program = self.program;
        let input = node.inputs[0];
        match node.op {
            Op::Embed(_) | Op::Audio => unreachable!("a run starts after its graph's entries"),
            Op::Linear(weight) => {
                let rows = program.rows_for(weight, self.activations.value(input));
                program
                    .linear(weight, rows)
                    .reshaped(program.network()[node.output].width)
            }
            Op::History { rows, padding } => {
                let new = self.owned(input);
                self.with_history(node.output, rows, padding, new)
            }
            Op::Earlier { distance } => {
                let history = self.activations.value(input);
                let end = history.rows - distance;
                let start = end - self.activations.positions().len();
                backend.copy(history.view().rows(start..end))
            }
            Op::Search(search) => self.search(search, &node.inputs),
            Op::Lookup { table, codebooks } => self.look_up(table, codebooks, input),
            Op::LayerNorm { epsilon } => self.layer_norm(input, epsilon),
            Op::RmsNorm { epsilon, size } => self.rms_norm(input, epsilon, size),
            Op::Gain(weight) => self.with_vector(input, Combine::Multiply, weight),
            Op::Bias(weight) => self.with_vector(input, Combine::Add(1.0), weight),
            Op::Add => self.with_edge(input, Combine::Add(1.0), node.inputs[1]),
            Op::Mul => self.with_edge(input, Combine::Multiply, node.inputs[1]),
            Op::Activation(function) => {
                let mut output = self.owned(input);
                backend.activate(&mut output, function);
                output
            }
            Op::Rotary { rope, phase } => self.rotary(node, rope, phase),
            Op::Hadamard { size } => backend.hadamard(
                self.owned(input),
                program.hadamard(size),
                sylvester_size(size),
            ),
            Op::Attention {
                head_size,
                mask,
                cap,
                scores,
                probabilities,
            } => {
                let attention = Attention {
                    queries: self.activations.value(node.inputs[0]),
                    keys: self.activations.value(node.inputs[1]),
                    values: self.activations.value(node.inputs[2]),
                    head_size,
                    mask,
                    cap,
                    encodings: program
                        .encoding(scores)
                        .zip(program.encoding(probabilities)),
                };
                let extremes = self
                    .monitor
                    .as_mut()
                    .and_then(|monitor| monitor.extremes_of(scores));
                backend.attention(attention, extremes)
            }
            // All that these two do is to round, which happens after every node.
            Op::Cache { .. } | Op::Convert => self.owned(input),
        }
    }

    /// An input's values, to be changed in place. They are a copy if a later node reads them too.
    fn owned(&mut self, edge: EdgeId) -> Matrix {
        if self
            .program
            .is_read_after(edge, self.activations.next_node())
        {
            self.backend().copy(self.activations.value(edge).view())
        } else {
            self.activations.take(self.program.backend(), edge)
        }
    }

    fn with_vector(&mut self, input: EdgeId, how: Combine, vector: WeightId) -> Matrix {
        let mut output = self.owned(input);
        let vector = &self.program.resident(vector).floats()[0];
        self.backend().combine(&mut output, how, vector);
        output
    }

    fn with_edge(&mut self, input: EdgeId, how: Combine, other: EdgeId) -> Matrix {
        let mut output = self.owned(input);
        self.backend()
            .combine(&mut output, how, self.activations.value(other));
        output
    }

    fn layer_norm(&mut self, input: EdgeId, epsilon: f32) -> Matrix {
        let backend = self.backend();
        let mut centred = self.owned(input);
        let width = centred.cols;
        // Two products with a row of ones find each row's mean and take it away, so no kernel is needed for it.
        let ones = backend.upload(vec![1.0; width], width);
        let sums = backend.product(ones.view(), centred.view().transposed());
        let subtract_mean = Update::Add(-1.0 / width as f32);
        backend.gemm(
            centred.view_mut(),
            subtract_mean,
            sums.view_as(1),
            ones.view(),
        );
        backend.normalize(&centred, &centred, epsilon)
    }

    fn rms_norm(&mut self, input: EdgeId, epsilon: f32, size: usize) -> Matrix {
        let backend = self.backend();
        let values = self.activations.value(input);
        let width = values.cols;
        if size == width {
            return backend.normalize(values, values, epsilon);
        }
        let runs = self.owned(input).reshaped(size);
        backend.normalize(&runs, &runs, epsilon).reshaped(width)
    }

    fn rotary(&mut self, node: &Node, rope: RopeId, phase: Phase) -> Matrix {
        let program = self.program;
        let input = self.activations.value(node.inputs[0]);
        let first_row = self.activations.positions().start * program.network()[node.output].rate;
        let precision = program.encoding(node.output).map(Encoding::precision);
        let table = self.stream.rotary_table(
            program,
            rope,
            phase,
            precision,
            first_row..first_row + input.rows,
        );
        program
            .backend()
            .scale_runs(input, table.view(), phase == Phase::Sine)
    }
}
