//! Lowers what a codec adds: convolutions with their histories, and codebooks.

use std::ops::Range;

use super::Role;
use super::builder::{Builder, Value};
use crate::graph::{Form, Padding, SearchEdges, Weight};
use crate::interpreter::score_offsets;
use crate::quant::{Affine, Encoding, Encodings, PackedWeight, Precision};

/// The two inputs of a search.
pub struct Latents {
    /// The first codebook codes this one.
    pub first: Value,
    pub others: Value,
}

/// Puts the stream's last `rows` rows before the input, and hands the host those for the next step.
pub fn history(builder: &mut Builder, input: &Value, rows: usize, padding: Padding) -> Value {
    let scope = builder.scope.clone();
    let encoding = input.encoding;
    let mut past = builder.input(
        format!("{scope}.past"),
        Role::History,
        &[1, rows, input.shape[2]],
        encoding,
    );
    if padding == Padding::NearestRow {
        // A stream's history starts as zeros, to which only its first step adds the first row.
        let flag = encoding
            .precision()
            .encoding(|max_code| Affine::spanning(0.0, 1.0, max_code));
        let is_start = builder.input("start".into(), Role::Start, &[1, 1, 1], flag);
        let first_row = builder.slice(input, 1, 0..1);
        let padding = builder.binary("Mul", &first_row, &is_start, encoding);
        past = builder.binary("Add", &past, &padding, encoding);
    }
    let all = builder.concat(&[&past, input], 1);
    let new_rows = input.shape[1];
    let latest = builder.slice(&all, 1, new_rows..new_rows + rows);
    builder.output(format!("{scope}.new"), Role::History, latest);
    all
}

/// The rows that a weight multiplies. A convolution's are shifted copies of its input, side by side.
pub fn rows_for(builder: &mut Builder, input: &Value, weight: &Weight) -> Value {
    let stride = weight.strides().input;
    let step_width = stride * input.shape[2];
    let copies = weight.inputs / step_width;
    if weight.form == Form::Matrix || copies == 1 {
        return input.clone();
    }
    let steps = builder.reshape(input, &[1, input.shape[1] / stride, step_width]);
    let rows = steps.shape[1] + 1 - copies;
    let shifted =
        Vec::from_iter((0..copies).map(|shift| builder.slice(&steps, 1, shift..shift + rows)));
    builder.concat(&Vec::from_iter(&shifted), 2)
}

/// Makes an output of codes for each codebook in use. `edges` has an item for each of them.
pub fn search(
    builder: &mut Builder,
    mut latents: Latents,
    weight: &Weight,
    table: &PackedWeight,
    edges: &[SearchEdges],
    encodings: &Encodings,
) {
    for (index, (rows, own)) in weight.slices().zip(edges).enumerate() {
        let residual = if index == 0 {
            &mut latents.first
        } else {
            &mut latents.others
        };
        let entries = table.decode(rows.clone());
        let score_encoding = encodings.edge(own.scores);
        let products = builder.linear(residual, &table.rows(rows), score_encoding);
        let offsets =
            builder.fitted_constant(&score_offsets(&entries, weight.inputs), Precision::Uint16);
        let scores = builder.binary("Add", &products, &offsets, score_encoding);
        let codes = builder.codes_output(index, &scores);
        // Nothing reads what the first and the last codebook leave.
        if index > 0 && index + 1 < edges.len() {
            let entry = builder.gather(&entries, weight.inputs, &codes);
            *residual = builder.binary("Sub", residual, &entry, encodings.edge(own.residual));
        }
    }
}

/// Sums the entries of the `used` codebooks.
pub fn look_up(
    builder: &mut Builder,
    weight: &Weight,
    table: &PackedWeight,
    used: Range<usize>,
    frames: usize,
    encoding: Encoding,
) -> Value {
    let mut sum = None;
    for (index, rows) in weight.slices().enumerate().take(used.end).skip(used.start) {
        let codes = builder.indices_input(
            format!("codes.{index}"),
            Role::Codes { codebook: index },
            &[1, frames],
        );
        let entry = builder.gather(&table.decode(rows), weight.inputs, &codes);
        sum = Some(match sum {
            Some(sum) => builder.binary("Add", &sum, &entry, encoding),
            None => entry,
        });
    }
    match sum {
        Some(sum) => builder.convert(&sum, encoding),
        // The sum of no entries is an input, because QNN refuses a product of two constants.
        None => builder.input(
            "no_codes".into(),
            Role::Zeros,
            &[1, frames, weight.inputs],
            encoding,
        ),
    }
}
