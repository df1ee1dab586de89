//! Lowers norms, gains, activations, RoPE and Hadamards.

use super::builder::{Builder, Value};
use super::proto::Attribute;
use super::{DECODE_TOKENS, Role};
use crate::Result;
use crate::graph::{Basis, Function, Phase, RopeId};
use crate::quant::{Affine, Encoding, PackedWeight, Precision, WeightBits, WeightFormat};

/// A value is `[1, rows, channels]`, so this is the axis of its channels.
const CHANNELS: usize = 2;

#[derive(Clone, Copy, PartialEq)]
pub enum Norm {
    Layer,
    Rms,
}

/// Normalises each row. ONNX's operators need a gain, which is ones, since ours is a node of its own.
pub fn norm(
    builder: &mut Builder,
    norm: Norm,
    input: &Value,
    epsilon: f32,
    encoding: Encoding,
) -> Value {
    let op = match norm {
        Norm::Layer => "LayerNormalization",
        Norm::Rms => "RMSNormalization",
    };
    let gain_precision = match (norm, encoding.precision()) {
        // The HTP's layer norm refuses an asymmetric 16-bit gain.
        (Norm::Layer, Precision::Uint16) => Precision::Uint8,
        (_, own) => own,
    };
    let gain_encoding = gain_precision.encoding(|max_code| Affine::spanning(0.0, 1.0, max_code));
    let gain = builder.constant(&vec![1.0; input.shape[2]], gain_encoding);
    let attributes = vec![
        Attribute::integer("axis", 2),
        Attribute::float("epsilon", epsilon),
    ];
    builder.op(op, &[input, &gain], attributes, &input.shape, encoding)
}

/// Normalises each run of `size` channels.
pub fn rms_norm(
    builder: &mut Builder,
    input: &Value,
    size: usize,
    epsilon: f32,
    encoding: Encoding,
) -> Value {
    if size == input.shape[2] {
        return norm(builder, Norm::Rms, input, epsilon, encoding);
    }
    let normalize =
        |builder: &mut Builder, run: &Value| norm(builder, Norm::Rms, run, epsilon, encoding);
    for_each_run(builder, input, size, normalize)
}

/// Combines each row with a gain or a bias, which is repeated if it is narrower.
pub fn with_vector(
    builder: &mut Builder,
    op: &str,
    input: &Value,
    vector: &PackedWeight,
    encoding: Encoding,
) -> Value {
    // This is the grid that the vector is stored on, so it is not rounded again.
    let grid =
        |max_code: u16| Affine::symmetric(vector.scales()[0] * f32::from(max_code / 2), max_code);
    let values = vector.decode(0..1).repeat(input.shape[2] / vector.inputs());
    let constant = builder.constant(&values, encoding.precision().encoding(grid));
    builder.binary(op, input, &constant, encoding)
}

pub fn activation(
    builder: &mut Builder,
    function: Function,
    input: &Value,
    encoding: Encoding,
) -> Value {
    let op = match function {
        Function::Sigmoid => "Sigmoid",
        Function::Elu => "Elu",
        // The HTP has only the exact form, from which the other is never further than 0.0005.
        Function::Gelu | Function::TanhGelu => "Gelu",
    };
    builder.op(op, &[input], Vec::new(), &input.shape, encoding)
}

/// One of RoPE's two products. The host supplies the table, since it depends on the step's position.
pub fn rotary(
    builder: &mut Builder,
    input: &Value,
    rope: RopeId,
    head_size: usize,
    phase: Phase,
    encoding: Encoding,
) -> Value {
    let rows = input.shape[1];
    let heads = input.shape[2] / head_size;
    let precision = encoding.precision();
    let name = format!("{phase:?}.{precision:?}").to_lowercase();
    let table = builder.indexed_input(
        name,
        Role::Rotary(phase),
        rope.index(),
        &[1, rows, 1, head_size],
        precision.rotary_encoding(),
    );
    // The table is repeated for each head, which the HTP does far faster than giving the heads an axis of their own.
    let table = builder.reshape(&table, &[1, rows, head_size]);
    let table = builder.concat(&vec![&table; heads], CHANNELS);
    match phase {
        Phase::Cosine => builder.binary("Mul", input, &table, encoding),
        Phase::Sine => {
            let mut halves = slices(builder, input, head_size / 2);
            for head in halves.chunks_mut(2) {
                head.reverse();
            }
            let swapped = builder.concat(&Vec::from_iter(&halves), CHANNELS);
            builder.binary("Mul", &swapped, &table, encoding)
        }
    }
}

/// `tokens` is the length of the step.
pub fn hadamard(
    builder: &mut Builder,
    input: &Value,
    size: usize,
    tokens: usize,
    encoding: Encoding,
) -> Result<Value> {
    let matrix = hadamard_weight(size, encoding.precision())?;
    let rows = input.shape[1];
    let runs = input.shape[CHANNELS] / size;
    if runs > 1 && encoding == Encoding::Half {
        // In fp16, QNN fails to compile the reshapes below between two linear layers.
        let mix = |builder: &mut Builder, run: &Value| builder.linear(run, &matrix, encoding);
        return Ok(for_each_run(builder, input, size, mix));
    }
    if runs > 1 && tokens > DECODE_TOKENS {
        // In a long step, the reshapes below would cost twice as much as all the rest of the layer. A short step waits
        // on memory, and is spared the convolution's larger weight.
        return Ok(builder.grouped_linear(input, &matrix, encoding));
    }
    let by_run = builder.reshape(input, &[1, rows * runs, size]);
    let mixed = builder.linear(&by_run, &matrix, encoding);
    Ok(builder.reshape(&mixed, &input.shape))
}

/// Each run of `size` channels, as a value of its own.
fn slices(builder: &mut Builder, input: &Value, size: usize) -> Vec<Value> {
    let starts = (0..input.shape[CHANNELS]).step_by(size);
    starts
        .map(|start| builder.slice(input, CHANNELS, start..start + size))
        .collect()
}

/// Applies `operator` to each run of `size` channels, and puts the results side by side.
fn for_each_run(
    builder: &mut Builder,
    input: &Value,
    size: usize,
    operator: impl Fn(&mut Builder, &Value) -> Value,
) -> Value {
    let runs = slices(builder, input, size);
    let results = Vec::from_iter(runs.iter().map(|run| operator(builder, run)));
    builder.concat(&Vec::from_iter(&results), CHANNELS)
}

/// A Hadamard matrix has one magnitude, so int8 holds it exactly.
fn hadamard_weight(size: usize, precision: Precision) -> Result<PackedWeight> {
    const LARGEST_CODE: f32 = i8::MAX as f32;
    let values = Basis::hadamard_matrix(size);
    if precision == Precision::Fp16 {
        return PackedWeight::from_floats(size, &values);
    }
    let mut codes = Vec::new();
    for row in values.chunks(size) {
        codes.extend(
            row.iter()
                .map(|value| (LARGEST_CODE * value.signum()) as i8 as u8),
        );
        // Each row of a packed weight fills whole words.
        codes.resize(codes.len().next_multiple_of(size_of::<u32>()), 0);
    }
    let scales = vec![values[0] / LARGEST_CODE; size];
    PackedWeight::new(
        WeightFormat::PerTensor(WeightBits::Eight),
        size,
        codes,
        Vec::new(),
        scales,
    )
}
