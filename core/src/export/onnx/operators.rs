//! Lowers norms, gains, activations, RoPE and Hadamards.

use super::Role;
use super::builder::{Builder, Value};
use super::proto::Attribute;
use crate::Result;
use crate::graph::{Basis, Function, Phase, RopeId};
use crate::quant::{Affine, Encoding, PackedWeight, Precision, WeightBits, WeightFormat};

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
    let runs = as_runs(builder, input, size);
    let normed = norm(builder, Norm::Rms, &runs, epsilon, encoding);
    builder.reshape(&normed, &input.shape)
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
        Function::Gelu => "Gelu",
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
    const HEAD_AXIS: usize = 3;
    let rows = input.shape[1];
    let mut heads = builder.reshape(input, &[1, rows, input.shape[2] / head_size, head_size]);
    if phase == Phase::Sine {
        let first_half = builder.slice(&heads, HEAD_AXIS, 0..head_size / 2);
        let second_half = builder.slice(&heads, HEAD_AXIS, head_size / 2..head_size);
        heads = builder.concat(&[&second_half, &first_half], HEAD_AXIS);
    }
    let precision = encoding.precision();
    let name = format!("{phase:?}.{precision:?}").to_lowercase();
    let table = builder.indexed_input(
        name,
        Role::Rotary(phase),
        rope.index(),
        &[1, rows, 1, head_size],
        precision.rotary_encoding(),
    );
    let product = builder.binary("Mul", &heads, &table, encoding);
    builder.reshape(&product, &input.shape)
}

pub fn hadamard(
    builder: &mut Builder,
    input: &Value,
    size: usize,
    encoding: Encoding,
) -> Result<Value> {
    let matrix = hadamard_weight(size, encoding.precision())?;
    let width = input.shape[2];
    if encoding == Encoding::Half && width > size {
        // In fp16, QNN fails to compile the reshapes below between two linear layers.
        let mut mixed = Vec::new();
        for start in (0..width).step_by(size) {
            let run = builder.slice(input, 2, start..start + size);
            mixed.push(builder.linear(&run, &matrix, encoding));
        }
        return Ok(builder.concat(&Vec::from_iter(&mixed), 2));
    }
    let runs = as_runs(builder, input, size);
    let mixed = builder.linear(&runs, &matrix, encoding);
    Ok(builder.reshape(&mixed, &input.shape))
}

/// The same values, in rows of `size`.
fn as_runs(builder: &mut Builder, input: &Value, size: usize) -> Value {
    builder.reshape(input, &[1, input.shape[1] * input.shape[2] / size, size])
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
