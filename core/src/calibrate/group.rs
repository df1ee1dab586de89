//! Layers that share their statistics, and what each window adds to them.

use std::ops::Range;

use super::statistics::Statistics;
use super::windows::Window;
use crate::backend::Combine;
use crate::graph::{EdgeId, Form, Graph, Op, WeightId};
use crate::interpreter::{Frame, Interpreter};

/// The size of the pieces in which audio goes through convolutions.
pub const PIECE_ELEMENTS: usize = 1 << 20;
/// More rows than this for each of a convolution's inputs teach nothing new.
const ROWS_AN_INPUT: usize = 64;

/// Linear layers that read one edge, and so share its statistics.
pub struct Group {
    pub nodes: Range<usize>,
    pub input: EdgeId,
    /// For a layer that adds to the residual stream: the node that adds, and the stream before it.
    pub landing: Option<(usize, EdgeId)>,
}

pub fn groups(graph: &Graph, block: Range<usize>) -> Vec<Group> {
    let mut groups: Vec<Group> = Vec::new();
    for index in block
        .clone()
        .filter(|&index| matches!(graph.nodes[index].op, Op::Linear(_)))
    {
        let node = &graph.nodes[index];
        let landing = (index..block.end)
            .filter(|&add| graph.nodes[add].op == Op::Add)
            .find_map(|add| {
                let [stream, update] = [0, 1].map(|input| graph.nodes[add].inputs[input]);
                // A conversion of the stream may have yet to run when the layer does.
                let pending = graph.nodes[index..add]
                    .iter()
                    .any(|later| later.output == stream);
                (graph.unconverted(update) == node.output
                    && graph.weights[graph.weight_of(node.output)].form == Form::Matrix)
                    .then(|| {
                        (
                            add,
                            if pending {
                                graph.unconverted(stream)
                            } else {
                                stream
                            },
                        )
                    })
            });
        match groups.last_mut() {
            Some(last)
                if (last.nodes.end, last.input, last.landing, landing)
                    == (index, node.inputs[0], None, None) =>
            {
                last.nodes.end += 1;
            }
            _ => groups.push(Group {
                nodes: index..index + 1,
                input: node.inputs[0],
                landing,
            }),
        }
    }
    groups
}

impl Group {
    pub fn first_weight(&self, graph: &Graph) -> WeightId {
        graph.nodes[self.nodes.start]
            .weight()
            .expect("it is linear")
    }

    /// Adds a window to the statistics, once its quantized frame has reached the group.
    pub fn gather(
        &self,
        float: &mut Interpreter,
        window: &mut Window,
        statistics: &mut Statistics,
    ) {
        let (backend, graph) = (&*float.backend.clone(), float.graph.clone());
        let (id, inputs) = (
            self.first_weight(&graph),
            window.quantized.value(self.input),
        );
        if graph.weights[id].form != Form::Matrix {
            let inputs = backend.copy(float.rows_for(id, inputs));
            let Some(frame) = &mut window.float else {
                return statistics.add(backend, &inputs, None);
            };
            float.run(frame, self.nodes.start, None);
            let float_inputs = backend.copy(float.rows_for(id, frame.value(self.input)));
            if self.nodes.len() > 1 || graph.weights[id].outputs > inputs.cols {
                return statistics.add(backend, &inputs, Some(&float_inputs));
            }
            let errors = float.linear(id, backend.difference(&float_inputs, &inputs).view());
            return statistics.add_errors(backend, &inputs, &errors);
        }
        match (self.landing, &mut window.float) {
            (None, None) => statistics.add(backend, inputs, None),
            (None, Some(frame)) => {
                float.run(frame, self.nodes.start, None);
                statistics.add(backend, inputs, Some(frame.value(self.input)));
            }
            (Some((_, stream)), None) => {
                let mut landed = float.linear(id, inputs.view());
                backend.combine(
                    &mut landed,
                    Combine::Add(1.0),
                    window.quantized.value(stream),
                );
                statistics.add_landing(backend, inputs, &landed, None);
            }
            (Some((add, stream)), Some(frame)) => {
                float.run(frame, add + 1, None);
                statistics.add_landing(
                    backend,
                    inputs,
                    frame.output(&graph),
                    Some(window.quantized.value(stream)),
                );
            }
        }
    }

    /// The same for a window that waits at the block's start, since inside it audio is too large to keep. Only
    /// as much is taken through to the group as its share, one in `windows`, of the rows that are needed.
    pub fn replay(
        &self,
        [quantized, float]: [&mut Interpreter; 2],
        window: &Window,
        piece_len: usize,
        windows: usize,
        statistics: &mut Statistics,
    ) {
        let (backend, graph) = (&*float.backend.clone(), &*float.graph.clone());
        let enough = statistics.rows
            + (ROWS_AN_INPUT * graph.weights[self.first_weight(graph)].inputs).div_ceil(windows);
        let mut float_pieces = window
            .float
            .iter()
            .flat_map(|frame: &Frame| frame.pieces(backend, graph, piece_len));
        for mut piece in window.quantized.pieces(backend, graph, piece_len) {
            quantized.run(&mut piece, self.nodes.start, None);
            self.gather(
                float,
                &mut Window {
                    quantized: piece,
                    float: float_pieces.next(),
                    fitted: true,
                },
                statistics,
            );
            if statistics.rows >= enough {
                break;
            }
        }
    }
}
