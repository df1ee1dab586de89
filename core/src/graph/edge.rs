//! The values that pass between nodes.

use super::EdgeId;

/// A matrix whose rows are time. On the HTP, each edge has an encoding of its own.
#[derive(Clone, Debug)]
pub struct Edge {
    /// An artifact stores the edge's encoding under this name.
    pub name: String,
    pub width: usize,
    /// How many rows it has for each position. Text has one, and audio has many.
    pub rate: usize,
    pub bounds: Bounds,
    pub role: EdgeRole,
}

/// What an edge is to the model. It decides how much spare range the edge is given.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum EdgeRole {
    Activation,
    /// The residual stream, to which each layer adds its result.
    Residual,
    /// Audio, or what convolutions make of it, at a rate above that of any transformer.
    Waveform,
}

/// Where an edge's static range comes from.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Bounds {
    /// Calibration observes the range.
    Observed,
    /// Calibration observes the range, and centres it on zero.
    Symmetric,
    /// The values lie between zero and one.
    Unit,
    /// The values are never larger in magnitude than those of this other edge.
    Within(EdgeId),
    /// The edge holds the values of this other edge, and so shares its range.
    Same(EdgeId),
    /// The values are whole numbers, which are never rounded.
    Codes,
    /// The values are attention's scores, which need room underneath for masked positions.
    Scores,
}
