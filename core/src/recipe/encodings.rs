//! Works out the encoding of every edge from those that calibration stored.

use super::Plan;
use crate::graph::{Bounds, Edge};
use crate::quant::{Affine, CacheEncoding, Encoding, Encodings, StoredEncodings};
use crate::{Result, error};

impl Plan {
    pub fn encodings(&self, stored: &StoredEncodings) -> Result<Encodings> {
        let mut encodings = Encodings::default();
        for (node, choice) in self.nodes() {
            let Some(max_code) = choice.precision.max_code() else {
                continue;
            };
            for id in node.edges() {
                let edge = &self.network[id];
                if edge.bounds == Bounds::Codes {
                    continue;
                }
                let unsound = || {
                    error!(
                        Artifact,
                        "the encoding of {} is missing or is one that the HTP misreads", edge.name
                    )
                };
                let grid = grid(edge, max_code, stored, &encodings).ok_or_else(unsound)?;
                encodings.set_edge(id, Encoding::Affine(grid));
                if let Some(format) = choice.kv {
                    encodings.set_cache(id, CacheEncoding::new(format, grid).ok_or_else(unsound)?);
                }
            }
        }
        Ok(encodings)
    }
}

/// `earlier` has the encodings of the edges before this one.
fn grid(
    edge: &Edge,
    max_code: u16,
    stored: &StoredEncodings,
    earlier: &Encodings,
) -> Option<Affine> {
    let grid_of = |other| match earlier.edge(other) {
        Encoding::Affine(grid) => Some(grid),
        Encoding::Half => None,
    };
    match edge.bounds {
        Bounds::Codes => None,
        Bounds::Same(other) => grid_of(other),
        Bounds::Unit => Some(Affine::unit(max_code)),
        Bounds::Within(other) => Some(Affine::symmetric(grid_of(other)?.magnitude(), max_code)),
        Bounds::Observed | Bounds::Symmetric | Bounds::Scores => {
            let &(scale, zero_point) = stored.get(&edge.name)?;
            Affine::from_parts(scale, zero_point, max_code)
        }
    }
}
