//! The encoding of every edge of a plan's graph.

use std::collections::{BTreeMap, HashMap};

use super::{Affine, CacheEncoding, Encoding};
use crate::graph::{Bounds, EdgeId};
use crate::recipe::Plan;
use crate::{Result, error};

/// The scale and zero point of each calibrated edge, by name. All other encodings follow from these.
pub type StoredEncodings = BTreeMap<String, (f32, u16)>;

pub struct Encodings {
    edges: Vec<Encoding>,
    caches: HashMap<EdgeId, CacheEncoding>,
}

impl Encodings {
    pub fn new(plan: &Plan, stored: &StoredEncodings) -> Result<Self> {
        let mut encodings = Self {
            edges: vec![Encoding::Half; plan.graph.edges.len()],
            caches: HashMap::new(),
        };
        for (node, choice) in plan.nodes() {
            let Some(max_code) = choice.precision.max_code() else {
                continue;
            };
            for id in node.edges() {
                let edge = &plan.graph.edges[id];
                let unsound = || {
                    error!(
                        Artifact,
                        "the encoding of {} is missing or is one that the HTP misreads", edge.name
                    )
                };
                let grid = match (edge.bounds, &encodings.edges) {
                    (Bounds::Codes, _) => continue,
                    (Bounds::Same(other), edges) => {
                        let Encoding::Affine(other) = edges[other] else {
                            return Err(unsound());
                        };
                        other
                    }
                    (Bounds::Unit, _) => Affine::unit(max_code),
                    (Bounds::Within(other), edges) => {
                        let Encoding::Affine(other) = edges[other] else {
                            return Err(unsound());
                        };
                        Affine::symmetric(other.magnitude(), max_code)
                    }
                    _ => (stored.get(&edge.name))
                        .and_then(|&(scale, zero_point)| {
                            Affine::from_parts(scale, zero_point, max_code)
                        })
                        .ok_or_else(unsound)?,
                };
                encodings.edges[id] = Encoding::Affine(grid);
                if let Some(format) = choice.kv {
                    encodings
                        .caches
                        .insert(id, CacheEncoding::new(format, grid).ok_or_else(unsound)?);
                }
            }
        }
        Ok(encodings)
    }

    pub fn edge(&self, edge: EdgeId) -> Encoding {
        self.edges[edge]
    }

    /// The encoding of the cache whose output is `edge`.
    pub fn cache(&self, edge: EdgeId) -> CacheEncoding {
        self.caches[&edge]
    }
}
