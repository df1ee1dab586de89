//! Builds a QDQ (quantize and dequantize) graph: each operator stands between a dequantize node and a quantize node,
//! which QNN folds into it.

use std::cmp::Ordering;
use std::collections::HashMap;
use std::ops::Range;

use prost::Message;

use super::proto::{
    self, Attribute, FLOAT, INT4, INT8, INT16, INT32, INT64, UINT8, UINT16, ValueInfo,
};
use super::{Port, Role};
use crate::quant::{Affine, Encoding, PackedWeight, Precision, WeightFormat};

/// RMSNormalization needs this operator set.
const OPSET: i64 = 23;
const IR_VERSION: i64 = 11;
/// Protobuf allows no longer message than this.
const MAX_MODEL_BYTES: usize = i32::MAX as usize;

/// A tensor of codes or, for fp16, of floats, which the HTP computes with in half precision.
#[derive(Clone)]
pub struct Value {
    name: String,
    pub shape: Vec<usize>,
    pub encoding: Encoding,
}

/// A tensor of integers, such as one codebook's codes.
pub struct Indices {
    name: String,
    frames: usize,
}

#[derive(Default)]
pub struct Builder {
    /// What new tensors are named after, so that QNN's messages point at a node of our graph.
    pub scope: String,
    pub inputs: Vec<Port>,
    pub outputs: Vec<Port>,
    graph: proto::Graph,
    /// The names of the small constants, so that each is written once.
    constants: HashMap<Constant, String>,
}

/// The type, shape and contents of a constant tensor.
#[derive(PartialEq, Eq, Hash)]
struct Constant {
    data_type: i32,
    shape: Vec<usize>,
    bytes: Vec<u8>,
    /// QNN gives a tensor one grid, so equal codes that stand for other values must be a tensor of their own.
    grid: Option<(u32, u16)>,
}

/// A weight's scales, as the DequantizeLinear node that applies them wants them.
struct Scales {
    values: Vec<f32>,
    shape: Vec<usize>,
    attributes: Vec<Attribute>,
}

fn element_type(encoding: Encoding) -> i32 {
    match encoding.precision() {
        Precision::Uint8 => UINT8,
        Precision::Uint16 => UINT16,
        Precision::Fp16 => FLOAT,
    }
}

impl Builder {
    /// Declares an input. Asking for the same name again gives the same input.
    pub fn input(
        &mut self,
        name: String,
        role: Role,
        shape: &[usize],
        encoding: Encoding,
    ) -> Value {
        self.declare(&name, role, shape, Some(encoding));
        Value {
            name,
            shape: shape.into(),
            encoding,
        }
    }

    fn declare(&mut self, name: &str, role: Role, shape: &[usize], encoding: Option<Encoding>) {
        if self.inputs.iter().any(|port| port.name == name) {
            return;
        }
        let info = ValueInfo::new(name, encoding.map_or(INT32, element_type), shape);
        self.graph.input.push(info);
        self.inputs.push(Port {
            index: 0,
            name: name.into(),
            role,
            shape: shape.into(),
            encoding,
        });
    }

    /// Declares the input for one of a network's RoPEs or masks. Only those after the first have it in their names.
    pub fn indexed_input(
        &mut self,
        name: String,
        role: Role,
        index: usize,
        shape: &[usize],
        encoding: Encoding,
    ) -> Value {
        let name = if index == 0 {
            name
        } else {
            format!("{name}.{index}")
        };
        let value = self.input(name, role, shape, encoding);
        let port = self.inputs.iter_mut().find(|port| port.name == value.name);
        port.expect("it was just declared").index = index;
        value
    }

    /// Makes `value` an output called `name`, and returns it under that name.
    pub fn output(&mut self, name: String, role: Role, value: Value) -> Value {
        self.rename(&value.name, &name);
        let info = ValueInfo::new(&name, element_type(value.encoding), &value.shape);
        self.graph.output.push(info);
        self.outputs.push(Port {
            index: 0,
            name: name.clone(),
            role,
            shape: value.shape.clone(),
            encoding: Some(value.encoding),
        });
        Value { name, ..value }
    }

    pub fn constant(&mut self, values: &[f32], encoding: Encoding) -> Value {
        let bytes = encoding.to_bytes(values);
        let grid = match encoding {
            Encoding::Affine(grid) => Some((grid.scale().to_bits(), grid.zero_point())),
            Encoding::Half => None,
        };
        let name = self.named(Constant {
            data_type: element_type(encoding),
            shape: vec![values.len()],
            bytes,
            grid,
        });
        Value {
            name,
            shape: vec![values.len()],
            encoding,
        }
    }

    /// Adds a constant row, on the finest grid of this precision that holds it.
    pub fn fitted_constant(&mut self, values: &[f32], precision: Precision) -> Value {
        let magnitude = largest_magnitude(values);
        let encoding = precision.encoding(|max_code| Affine::symmetric(magnitude, max_code));
        self.constant(values, encoding)
    }

    /// Declares an input of 32-bit integers, whose last axis has one for each row. Asking for the same name again gives
    /// the same input.
    pub fn indices_input(&mut self, name: String, role: Role, shape: &[usize]) -> Indices {
        self.declare(&name, role, shape, None);
        let frames = shape[shape.len() - 1];
        Indices { name, frames }
    }

    /// Makes the place of each row's largest score an output.
    pub fn codes_output(&mut self, codebook: usize, scores: &Value) -> Indices {
        let name = format!("codes.{codebook}");
        let frames = scores.shape[1];

        let floats = self.dequantize(scores);
        let over_each_row = vec![
            Attribute::integer("axis", 2),
            Attribute::integer("keepdims", 0),
        ];
        let wide = self.node("ArgMax", vec![floats], over_each_row);
        let to_int32 = vec![Attribute::integer("to", INT32 as usize)];
        let narrow = self.node("Cast", vec![wide], to_int32);
        self.rename(&narrow, &name);

        self.graph
            .output
            .push(ValueInfo::new(&name, INT32, &[1, frames]));
        self.outputs.push(Port {
            index: 0,
            name: name.clone(),
            role: Role::Codes { codebook },
            shape: vec![1, frames],
            encoding: None,
        });
        Indices { name, frames }
    }

    /// Looks up rows of a table. The table gets one 16-bit scale, because the HTP's Gather refuses one for each row.
    pub fn gather(&mut self, table: &[f32], width: usize, rows: &Indices) -> Value {
        let encoding = Encoding::Affine(Affine::symmetric(largest_magnitude(table), u16::MAX));
        let shape = vec![table.len() / width, width];
        let name = self.initializer(UINT16, &shape, encoding.to_bytes(table));
        let floats = self.dequantize(&Value {
            name,
            shape,
            encoding,
        });
        let gathered = self.node("Gather", vec![floats, rows.name.clone()], Vec::new());
        self.quantize(gathered, &[1, rows.frames, width], encoding)
    }

    /// Picks rows of an activation.
    pub fn gather_rows(&mut self, value: &Value, rows: &Indices) -> Value {
        let inputs = vec![self.dequantize(value), rows.name.clone()];
        let gathered = self.node("Gather", inputs, vec![Attribute::integer("axis", 1)]);
        self.quantize(gathered, &[1, rows.frames, value.shape[2]], value.encoding)
    }

    /// Adds an operator on activations.
    pub fn op(
        &mut self,
        op: &str,
        inputs: &[&Value],
        attributes: Vec<Attribute>,
        shape: &[usize],
        encoding: Encoding,
    ) -> Value {
        let inputs = inputs.iter().map(|input| self.dequantize(input)).collect();
        let result = self.node(op, inputs, attributes);
        self.quantize(result, shape, encoding)
    }

    /// Adds an element-wise operator, whose result has the shape of the larger operand.
    pub fn binary(&mut self, op: &str, left: &Value, right: &Value, encoding: Encoding) -> Value {
        let shape = broadcast(&left.shape, &right.shape);
        self.op(op, &[left, right], Vec::new(), &shape, encoding)
    }

    /// Multiplies two activations.
    pub fn matmul(&mut self, left: &Value, right: &Value, encoding: Encoding) -> Value {
        if let Encoding::Affine(grid) = right.encoding {
            assert!(
                grid.max_code() < u16::MAX || grid.is_symmetric(),
                "the HTP misreads an asymmetric 16-bit right operand"
            );
        }
        let shape = with_last(&left.shape, right.shape[3]);
        self.op("MatMul", &[left, right], Vec::new(), &shape, encoding)
    }

    /// Reduces the last axis to one.
    pub fn reduce(&mut self, op: &str, value: &Value, encoding: Encoding) -> Value {
        let axes = [value.shape.len() - 1];
        let shape = with_last(&value.shape, 1);
        self.with_integers(op, value, &[&axes], &shape, encoding)
    }

    pub fn convert(&mut self, value: &Value, encoding: Encoding) -> Value {
        if value.encoding == encoding {
            return value.clone();
        }
        let floats = self.dequantize(value);
        self.quantize(floats, &value.shape, encoding)
    }

    pub fn reshape(&mut self, value: &Value, shape: &[usize]) -> Value {
        if value.shape == shape {
            return value.clone();
        }
        self.with_integers("Reshape", value, &[shape], shape, value.encoding)
    }

    pub fn transpose(&mut self, value: &Value, axes: [usize; 4]) -> Value {
        let shape = axes.map(|axis| value.shape[axis]);
        let attributes = vec![Attribute::integers("perm", &axes)];
        self.op("Transpose", &[value], attributes, &shape, value.encoding)
    }

    pub fn slice(&mut self, value: &Value, axis: usize, part: Range<usize>) -> Value {
        let mut shape = value.shape.clone();
        shape[axis] = part.len();
        let operands: [&[usize]; 3] = [&[part.start], &[part.end], &[axis]];
        self.with_integers("Slice", value, &operands, &shape, value.encoding)
    }

    pub fn concat(&mut self, parts: &[&Value], axis: usize) -> Value {
        let mut shape = parts[0].shape.clone();
        shape[axis] = parts.iter().map(|part| part.shape[axis]).sum();
        let attributes = vec![Attribute::integer("axis", axis)];
        self.op("Concat", parts, attributes, &shape, parts[0].encoding)
    }

    pub fn linear(&mut self, input: &Value, weight: &PackedWeight, encoding: Encoding) -> Value {
        let inputs = vec![self.dequantize(input), self.weight(weight)];
        let result = self.node("MatMul", inputs, Vec::new());
        self.quantize(result, &with_last(&input.shape, weight.outputs()), encoding)
    }

    /// Multiplies each run of a row by a square weight with one 8-bit scale, as a grouped convolution of one tap.
    pub fn grouped_linear(
        &mut self,
        input: &Value,
        square: &PackedWeight,
        encoding: Encoding,
    ) -> Value {
        const CHANNELS_FIRST: [usize; 4] = [0, 3, 1, 2];
        const CHANNELS_LAST: [usize; 4] = [0, 2, 3, 1];
        let size = square.inputs();
        let width = input.shape[2];
        let groups = width / size;
        let image = self.reshape(input, &[1, 1, input.shape[1], width]);
        let image = self.transpose(&image, CHANNELS_FIRST);

        let rows = (0..size).flat_map(|row| &square.code_bytes(row..row + 1)[..size]);
        let codes = Vec::from_iter(rows.copied()).repeat(groups);
        let kernel = vec![
            self.shared(INT8, &[width, size, 1, 1], codes),
            self.shared(FLOAT, &[], square.scales()[0].to_le_bytes().into()),
            self.shared(INT8, &[], vec![0]),
        ];
        let inputs = vec![
            self.dequantize(&image),
            self.node("DequantizeLinear", kernel, Vec::new()),
        ];
        let result = self.node("Conv", inputs, vec![Attribute::integer("group", groups)]);
        let result = self.quantize(result, &image.shape, encoding);
        let result = self.transpose(&result, CHANNELS_LAST);
        self.reshape(&result, &input.shape)
    }

    /// Returns the serialized model, or its length if that is more than protobuf allows.
    pub fn finish(self, name: &str) -> Result<Vec<u8>, usize> {
        let model = proto::Model {
            ir_version: IR_VERSION,
            producer_name: "hexquant".into(),
            graph: Some(proto::Graph {
                name: name.into(),
                ..self.graph
            }),
            opset_import: vec![proto::OperatorSet {
                domain: Some(String::new()),
                version: OPSET,
            }],
        };
        let len = model.encoded_len();
        if len > MAX_MODEL_BYTES {
            return Err(len);
        }
        Ok(model.encode_to_vec())
    }

    /// Gives the tensor that a node computes a new name, there and in every node that reads it.
    fn rename(&mut self, old: &str, new: &str) {
        let nodes = &mut self.graph.node;
        let producer = nodes
            .iter()
            .rposition(|node| node.output[0] == old)
            .expect("an output is computed");
        for node in &mut nodes[producer..] {
            for mention in node.input.iter_mut().chain(&mut node.output) {
                if mention == old {
                    *mention = new.into();
                }
            }
        }
    }

    /// Adds a weight, and returns the name of its floats, whose shape is `[inputs, outputs]`.
    fn weight(&mut self, weight: &PackedWeight) -> String {
        let shape = [weight.inputs(), weight.outputs()];
        let scales = match weight.format() {
            WeightFormat::Half => {
                return self.initializer(FLOAT, &shape, transposed_floats(weight));
            }
            WeightFormat::PerTensor(_) => Scales::per_tensor(weight),
            WeightFormat::PerChannel(_) => Scales::per_channel(weight),
            WeightFormat::Lpbq(size) => Scales::per_block(weight, size as usize),
        };
        let bits = weight.format().bits();
        let code_type = match bits {
            4 => INT4,
            8 => INT8,
            _ => INT16,
        };
        let scale_bytes = bytemuck::cast_slice(&scales.values).to_vec();
        let zero_points = vec![0; (scales.values.len() * bits).div_ceil(8)];
        let operands = vec![
            self.initializer(code_type, &shape, transposed_codes(weight)),
            self.initializer(FLOAT, &scales.shape, scale_bytes),
            self.initializer(code_type, &scales.shape, zero_points),
        ];
        self.node("DequantizeLinear", operands, scales.attributes)
    }

    /// Adds an operator whose first operand is `value`, and whose others are constant lists of integers.
    fn with_integers(
        &mut self,
        op: &str,
        value: &Value,
        operands: &[&[usize]],
        shape: &[usize],
        encoding: Encoding,
    ) -> Value {
        let mut inputs = vec![self.dequantize(value)];
        for operand in operands {
            let bytes = bytemuck::cast_slice(&proto::dimensions(operand)).to_vec();
            inputs.push(self.shared(INT64, &[operand.len()], bytes));
        }
        let result = self.node(op, inputs, Vec::new());
        self.quantize(result, shape, encoding)
    }

    fn dequantize(&mut self, value: &Value) -> String {
        self.with_grid("DequantizeLinear", value.name.clone(), value.encoding)
    }

    fn quantize(&mut self, floats: String, shape: &[usize], encoding: Encoding) -> Value {
        Value {
            name: self.with_grid("QuantizeLinear", floats, encoding),
            shape: shape.into(),
            encoding,
        }
    }

    /// Adds a quantize or dequantize node. Floats have no grid, so they pass through unchanged.
    fn with_grid(&mut self, op: &str, input: String, encoding: Encoding) -> String {
        let Encoding::Affine(grid) = encoding else {
            return input;
        };
        let scale = self.shared(FLOAT, &[], grid.scale().to_le_bytes().into());
        let zero_point = self.shared(element_type(encoding), &[], encoding.to_bytes(&[0.0]));
        self.node(op, vec![input, scale, zero_point], Vec::new())
    }

    /// Adds a node, and returns the name of its output.
    fn node(&mut self, op: &str, input: Vec<String>, attribute: Vec<Attribute>) -> String {
        let name = format!("{}/{op}_{}", self.scope, self.graph.node.len());
        let output = format!("{name}_out");
        self.graph.node.push(proto::Node {
            input,
            output: vec![output.clone()],
            name,
            op_type: op.into(),
            attribute,
        });
        output
    }

    /// Returns the name of a constant that has no grid, or always the same one.
    fn shared(&mut self, data_type: i32, shape: &[usize], bytes: Vec<u8>) -> String {
        self.named(Constant {
            data_type,
            shape: shape.to_vec(),
            bytes,
            grid: None,
        })
    }

    /// Returns a constant's name, and adds the constant if it is new.
    fn named(&mut self, constant: Constant) -> String {
        if let Some(name) = self.constants.get(&constant) {
            return name.clone();
        }
        let name = self.initializer(constant.data_type, &constant.shape, constant.bytes.clone());
        self.constants.insert(constant, name.clone());
        name
    }

    fn initializer(&mut self, data_type: i32, shape: &[usize], raw_data: Vec<u8>) -> String {
        let name = format!("{}/constant_{}", self.scope, self.graph.initializer.len());
        self.graph.initializer.push(proto::Tensor {
            dims: proto::dimensions(shape),
            data_type,
            name: name.clone(),
            raw_data,
        });
        name
    }
}

impl Scales {
    fn per_tensor(weight: &PackedWeight) -> Self {
        Self {
            values: vec![weight.scales()[0]],
            shape: Vec::new(),
            attributes: Vec::new(),
        }
    }

    fn per_channel(weight: &PackedWeight) -> Self {
        Self {
            values: weight.scales().to_vec(),
            shape: vec![weight.outputs()],
            attributes: vec![Attribute::integer("axis", 1)],
        }
    }

    /// LPBQ (low-power block quantization) is written as one scale for each block, from which the QNN provider recovers
    /// the channel scales and the multipliers.
    fn per_block(weight: &PackedWeight, block_size: usize) -> Self {
        let blocks = weight.inputs() / block_size;
        let mut values = Vec::with_capacity(blocks * weight.outputs());
        for block in 0..blocks {
            for (output, scale) in weight.scales().iter().enumerate() {
                values.push(scale * f32::from(weight.multiplier(output, block)));
            }
        }
        Self {
            values,
            shape: vec![blocks, weight.outputs()],
            attributes: vec![
                Attribute::integer("axis", 0),
                Attribute::integer("block_size", block_size),
            ],
        }
    }
}

fn largest_magnitude(values: &[f32]) -> f32 {
    values
        .iter()
        .fold(0.0, |largest, value| value.abs().max(largest))
}

/// Returns the shape of an element-wise result. Of two operands that differ in rank, the one with more axes decides it.
fn broadcast(left: &[usize], right: &[usize]) -> Vec<usize> {
    match left.len().cmp(&right.len()) {
        Ordering::Greater => left.to_vec(),
        Ordering::Less => right.to_vec(),
        Ordering::Equal => left.iter().zip(right).map(|(a, b)| *a.max(b)).collect(),
    }
}

/// Returns `shape` with the size of its last axis replaced.
fn with_last(shape: &[usize], last: usize) -> Vec<usize> {
    let mut changed = shape.to_vec();
    changed[shape.len() - 1] = last;
    changed
}

/// Returns the bytes of the weight's floats, by input rather than by output, as ONNX wants them.
fn transposed_floats(weight: &PackedWeight) -> Vec<u8> {
    let inputs = weight.inputs();
    let outputs = weight.outputs();
    let values = weight.decode(0..outputs);
    let mut bytes = Vec::with_capacity(values.len() * size_of::<f32>());
    for input in 0..inputs {
        for output in 0..outputs {
            bytes.extend(values[output * inputs + input].to_le_bytes());
        }
    }
    bytes
}

/// Returns the codes by input rather than by output, packed with no padding, as ONNX wants them.
fn transposed_codes(weight: &PackedWeight) -> Vec<u8> {
    /// This many rows are transposed at once, so that both sides stay in cache.
    const STRIP: usize = 64;

    let bits = weight.format().bits();
    let inputs = weight.inputs();
    let outputs = weight.outputs();
    let mut bytes = vec![0; (inputs * outputs * bits).div_ceil(8)];
    for first in (0..outputs).step_by(STRIP) {
        let strip = first..outputs.min(first + STRIP);
        let rows: Vec<_> = strip.map(|row| weight.code_bytes(row..row + 1)).collect();
        for input in 0..inputs {
            let start = input * outputs + first;
            for (index, row) in (start..).zip(&rows) {
                match bits {
                    4 => {
                        let code = (row[input / 2] >> (input % 2 * 4)) & 0xf;
                        bytes[index / 2] |= code << (index % 2 * 4);
                    }
                    8 => bytes[index] = row[input],
                    _ => bytes[2 * index..][..2].copy_from_slice(&row[2 * input..][..2]),
                }
            }
        }
    }
    bytes
}
