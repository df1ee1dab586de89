//! The encoding of every edge of a network.

use std::collections::{BTreeMap, HashMap};

use super::{CacheEncoding, Encoding};
use crate::graph::EdgeId;

/// The scale and zero point of each calibrated edge, by name. All other encodings follow from these.
pub type StoredEncodings = BTreeMap<String, (f32, u16)>;

/// An edge is in fp16 until it is given a grid.
#[derive(Default)]
pub struct Encodings {
    edges: HashMap<EdgeId, Encoding>,
    caches: HashMap<EdgeId, CacheEncoding>,
}

impl Encodings {
    pub fn edge(&self, edge: EdgeId) -> Encoding {
        self.edges.get(&edge).copied().unwrap_or(Encoding::Half)
    }

    /// The encoding of the cache whose output is `edge`.
    pub fn cache(&self, edge: EdgeId) -> CacheEncoding {
        self.caches[&edge]
    }

    pub fn set_edge(&mut self, edge: EdgeId, encoding: Encoding) {
        self.edges.insert(edge, encoding);
    }

    pub fn set_cache(&mut self, edge: EdgeId, encoding: CacheEncoding) {
        self.caches.insert(edge, encoding);
    }
}
