//! The numbers by which the parts of a [`Network`](super::Network) refer to one another.

use serde::{Deserialize, Serialize};

macro_rules! id {
    ($(#[$doc:meta])* $name:ident) => {
        $(#[$doc])*
        #[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
        #[derive(Serialize, Deserialize)]
        pub struct $name(pub(super) usize);

        impl $name {
            /// Its place in a list that has one item for each of its kind.
            pub fn index(self) -> usize {
                self.0
            }
        }
    };
}

id!(
    /// Names a value that one node makes and others read.
    EdgeId
);
id!(
    /// Names a matrix or a vector of parameters.
    WeightId
);
id!(
    /// Names an operation. Nodes are numbered in the order in which they run.
    NodeId
);
id!(
    /// Names a block. Blocks are numbered across all of a model's graphs.
    BlockId
);
id!(
    /// Names a set of RoPE frequencies.
    RopeId
);

impl NodeId {
    /// The node that runs after this one.
    pub fn next(self) -> Self {
        Self(self.0 + 1)
    }
}

/// Consecutive nodes, from `start` up to but not including `end`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Span {
    pub start: NodeId,
    pub end: NodeId,
}

impl Span {
    pub fn new(start: NodeId, end: NodeId) -> Self {
        Self { start, end }
    }

    pub fn single(node: NodeId) -> Self {
        Self::new(node, node.next())
    }

    pub fn ids(self) -> impl DoubleEndedIterator<Item = NodeId> + Clone {
        (self.start.0..self.end.0).map(NodeId)
    }

    pub fn contains(self, node: NodeId) -> bool {
        (self.start..self.end).contains(&node)
    }

    pub fn last(self) -> NodeId {
        NodeId(self.end.0 - 1)
    }
}
