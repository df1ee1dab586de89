//! A run of positions on its way through the graph.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use crate::backend::{Backend, Matrix};
use crate::graph::{EdgeId, Graph};

/// It can pause before any node.
pub struct Frame {
    pub(super) next_node: usize,
    pub(super) first_position: usize,
    /// The edges that a later node still needs.
    pub(super) values: BTreeMap<EdgeId, Matrix>,
}

/// A frame without its values, which are kept elsewhere.
#[derive(Clone, Serialize, Deserialize)]
pub struct FrameShape {
    next_node: usize,
    first_position: usize,
    /// Each live edge, with its rows and columns.
    edges: Vec<(EdgeId, usize, usize)>,
}

impl Frame {
    /// A frame that is about to run `node`, with `values` on the one edge that is live there.
    pub fn before(graph: &Graph, node: usize, first_position: usize, values: Matrix) -> Self {
        Self {
            next_node: node,
            first_position,
            values: [(graph.nodes[node - 1].output, values)].into(),
        }
    }

    pub fn value(&self, edge: EdgeId) -> &Matrix {
        &self.values[&edge]
    }

    /// What the last node that ran made.
    pub fn output(&self, graph: &Graph) -> &Matrix {
        self.value(graph.nodes[self.next_node - 1].output)
    }

    /// Its last position alone, between two blocks.
    pub fn last_row(&self, backend: &dyn Backend, graph: &Graph) -> Self {
        let values = self.output(graph);
        Self::before(
            graph,
            self.next_node,
            0,
            backend.copy(values.view().rows(values.rows - 1..values.rows)),
        )
    }

    /// How many positions it holds, between two blocks.
    pub fn positions(&self, graph: &Graph) -> usize {
        self.output(graph).rows / graph.edges[graph.nodes[self.next_node - 1].output].rate
    }

    /// Copies of it, between two blocks, of `len` positions each.
    pub fn pieces<'a>(
        &'a self,
        backend: &'a dyn Backend,
        graph: &'a Graph,
        len: usize,
    ) -> impl Iterator<Item = Self> + 'a {
        let (values, positions) = (self.output(graph), self.positions(graph));
        (0..positions).step_by(len).map(move |start| {
            let [first, end] = [start, positions.min(start + len)]
                .map(|position| values.rows / positions * position);
            Self::before(
                graph,
                self.next_node,
                self.first_position + start,
                backend.copy(values.view().rows(first..end)),
            )
        })
    }

    pub fn duplicate(&self, backend: &dyn Backend) -> Self {
        let values = self
            .values
            .iter()
            .map(|(&edge, matrix)| (edge, backend.copy(matrix.view())))
            .collect();
        Self { values, ..*self }
    }

    pub fn shape(&self) -> FrameShape {
        let edges = self
            .values
            .iter()
            .map(|(&edge, matrix)| (edge, matrix.rows, matrix.cols))
            .collect();
        FrameShape {
            next_node: self.next_node,
            first_position: self.first_position,
            edges,
        }
    }

    /// In the order that [`FrameShape::upload`] takes them.
    pub fn matrices(&self) -> impl Iterator<Item = &Matrix> {
        self.values.values()
    }
}

impl FrameShape {
    pub fn elements(&self) -> usize {
        self.edges.iter().map(|(_, rows, cols)| rows * cols).sum()
    }

    /// Makes the frame again, taking its values from the front of `bytes`.
    pub fn upload(&self, backend: &dyn Backend, bytes: &mut &[u8]) -> Frame {
        let values = self.edges.iter().map(|&(edge, rows, cols)| {
            let own = bytes
                .split_off(..4 * rows * cols)
                .expect("the bytes were written with this shape");
            (
                edge,
                backend.upload(bytemuck::pod_collect_to_vec(own), cols),
            )
        });
        Frame {
            next_node: self.next_node,
            first_position: self.first_position,
            values: values.collect(),
        }
    }
}
