//! Lowers what a codec adds: convolutions with their histories, and codebooks.

use super::Role;
use super::builder::{Builder, Value};
use crate::graph::{Form, Weight};
use crate::interpreter::score_offsets;
use crate::quant::{Affine, Encoding, PackedWeight, Precision};

pub fn history(builder: &mut Builder, input: &Value, rows: usize, repeat: bool) -> Value {
    let (scope, encoding, new_rows) = (builder.scope.clone(), input.encoding, input.shape[1]);
    let mut past = builder.input(
        format!("{scope}.past"),
        Role::History,
        &[1, rows, input.shape[2]],
        encoding,
    );
    if repeat {
        let flag = encoding
            .precision()
            .encoding(|max_code| Affine::spanning(0.0, 1.0, max_code));
        let (start, first) = (
            builder.input("start".into(), Role::Start, &[1, 1, 1], flag),
            builder.slice(input, 1, 0..1),
        );
        let padding = builder.binary("Mul", &first, &start, encoding);
        past = builder.binary("Add", &past, &padding, encoding);
    }
    let all = builder.concat(&[&past, input], 1);
    let next = builder.slice(&all, 1, new_rows..new_rows + rows);
    builder.output(format!("{scope}.new"), Role::History, next);
    all
}

/// The rows that a weight multiplies. A convolution's are shifted copies of its input, side by side.
pub fn rows_for(builder: &mut Builder, input: &Value, weight: &Weight) -> Value {
    let (stride, width) = (weight.strides().0, input.shape[2]);
    let copies = weight.inputs / (stride * width);
    if weight.form == Form::Matrix || copies == 1 {
        return input.clone();
    }
    let steps = builder.reshape(input, &[1, input.shape[1] / stride, stride * width]);
    let rows = steps.shape[1] + 1 - copies;
    let shifted: Vec<_> = (0..copies)
        .map(|shift| builder.slice(&steps, 1, shift..shift + rows))
        .collect();
    builder.concat(&Vec::from_iter(&shifted), 2)
}

/// `stages` has, for each codebook in use, the encodings of its scores and of the residual that it leaves.
pub fn search(
    builder: &mut Builder,
    mut residuals: [Value; 2],
    weight: &Weight,
    table: &PackedWeight,
    stages: &[[Encoding; 2]],
) {
    for (index, (rows, &[scores, left])) in weight.slices().zip(stages).enumerate() {
        let (residual, entries) = (&mut residuals[index.min(1)], table.decode(rows.clone()));
        let products = builder.linear(residual, &table.rows(rows), scores);
        let offsets =
            builder.fitted_constant(&score_offsets(&entries, weight.inputs), Precision::Uint16);
        let scores = builder.binary("Add", &products, &offsets, scores);
        let codes = builder.codes_output(index, &scores);
        if (1..stages.len() - 1).contains(&index) {
            let entry = builder.gather(&entries, weight.inputs, &codes);
            *residual = builder.binary("Sub", residual, &entry, left);
        }
    }
}

/// Sums the entries of the `used` codebooks. Of none, the sum is a constant.
pub fn look_up(
    builder: &mut Builder,
    weight: &Weight,
    table: &PackedWeight,
    used: std::ops::Range<usize>,
    frames: usize,
    encoding: Encoding,
) -> Value {
    let mut sum = None;
    for (index, rows) in weight
        .slices()
        .enumerate()
        .filter(|(index, _)| used.contains(index))
    {
        let codes = builder.codes_input(index, frames);
        let entry = builder.gather(&table.decode(rows), weight.inputs, &codes);
        sum = Some(sum.map_or(entry.clone(), |sum| {
            builder.binary("Add", &sum, &entry, encoding)
        }));
    }
    match sum {
        Some(sum) => builder.convert(&sum, encoding),
        // As an input, because QNN refuses a product of two constants.
        None => builder.input(
            "no_codes".into(),
            Role::Zeros,
            &[1, frames, weight.inputs],
            encoding,
        ),
    }
}
