//! Lowers what a step reads of earlier positions: a KV cache, or the last rows before a convolution.
//!
//! Earlier positions are inputs and the new ones are outputs, so the host updates its cache in place.

use super::Role;
use super::builder::{Builder, Value};

/// A value is `[1, rows, channels]`, so this is the axis of its rows.
const ROWS: usize = 1;

/// A tensor that the cache holds, in two parts that have yet to be joined.
pub struct Positions {
    pub past: Value,
    pub new: Value,
    pub axis: usize,
}

impl Positions {
    pub fn joined(&self, builder: &mut Builder) -> Value {
        builder.concat(&[&self.past, &self.new], self.axis)
    }
}

/// Hands the new positions to the host, and takes a cache of `places` earlier ones from it.
pub fn append(
    builder: &mut Builder,
    places: usize,
    name: &str,
    new: Value,
    position_axis: usize,
) -> Positions {
    let name = format!("{}.{name}", builder.scope);
    let role = Role::Cache { position_axis };
    let new = builder.output(format!("{name}.new"), role, new);
    let mut past_shape = new.shape.clone();
    past_shape[position_axis] = places;
    let past = builder.input(format!("{name}.past"), role, &past_shape, new.encoding);
    Positions {
        past,
        new,
        axis: position_axis,
    }
}

/// Puts a cache of `places` rows before a step's own. Unlike a codec's history, it lets the host keep only some rows.
pub fn cached_history(builder: &mut Builder, input: &Value, places: usize) -> Value {
    append(builder, places, "rows", input.clone(), ROWS).joined(builder)
}

/// The row of such a history that lies `distance` positions before each of a step's `tokens`. The host says where that
/// is, since the rows of a step may form a tree of guesses.
pub fn earlier(builder: &mut Builder, history: &Value, distance: usize, tokens: usize) -> Value {
    let places = history.shape[ROWS] - tokens;
    if distance == 0 {
        return builder.slice(history, ROWS, places..places + tokens);
    }
    let role = Role::Earlier { distance, places };
    let rows = builder.indices_input(format!("earlier.{distance}"), role, &[tokens]);
    builder.gather_rows(history, &rows)
}
