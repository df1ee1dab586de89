//! Builds a QDQ graph: each operator stands between dequantize and quantize nodes, which QNN folds into it.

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

/// A tensor of codes or, for fp16, of floats, which the HTP computes with in half precision.
#[derive(Clone)]
pub struct Value {
    name: String,
    pub shape: Vec<usize>,
    pub encoding: Encoding,
}

/// A tensor of one codebook's codes.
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
    /// Small constants, by type, shape and contents.
    constants: HashMap<(i32, Vec<usize>, Vec<u8>), String>,
}

fn element_type(encoding: Encoding) -> i32 {
    match encoding.precision() {
        Precision::Uint8 => UINT8,
        Precision::Uint16 => UINT16,
        Precision::Fp16 => FLOAT,
    }
}

impl Builder {
    pub fn input(
        &mut self,
        name: String,
        role: Role,
        shape: &[usize],
        encoding: Encoding,
    ) -> Value {
        if self.inputs.iter().all(|port| port.name != name) {
            self.graph
                .input
                .push(ValueInfo::new(&name, element_type(encoding), shape));
            self.inputs.push(Port {
                name: name.clone(),
                role,
                shape: shape.into(),
                encoding: Some(encoding),
            });
        }
        Value {
            name,
            shape: shape.into(),
            encoding,
        }
    }

    /// Makes `value` an output called `name`, and returns it under that name.
    pub fn output(&mut self, name: String, role: Role, value: Value) -> Value {
        let producer = self
            .graph
            .node
            .iter()
            .rposition(|node| node.output[0] == value.name);
        let later = &mut self.graph.node[producer.expect("an output is computed")..];
        let mentions = later
            .iter_mut()
            .flat_map(|node| node.input.iter_mut().chain(&mut node.output));
        mentions
            .filter(|mention| **mention == value.name)
            .for_each(|mention| mention.clone_from(&name));
        self.graph.output.push(ValueInfo::new(
            &name,
            element_type(value.encoding),
            &value.shape,
        ));
        self.outputs.push(Port {
            name: name.clone(),
            role,
            shape: value.shape.clone(),
            encoding: Some(value.encoding),
        });
        Value { name, ..value }
    }

    pub fn constant(&mut self, values: &[f32], encoding: Encoding) -> Value {
        let name = self.shared(
            element_type(encoding),
            &[values.len()],
            encoding.to_bytes(values),
        );
        Value {
            name,
            shape: vec![values.len()],
            encoding,
        }
    }

    /// A constant row, on the finest grid of this precision that holds it.
    pub fn fitted_constant(&mut self, values: &[f32], precision: Precision) -> Value {
        let magnitude = values
            .iter()
            .fold(0.0, |largest, value| value.abs().max(largest));
        self.constant(
            values,
            precision.encoding(|max_code| Affine::symmetric(magnitude, max_code)),
        )
    }

    /// An input of one code for each of `frames`.
    pub fn codes_input(&mut self, codebook: usize, frames: usize) -> Indices {
        let (name, shape) = (format!("codes.{codebook}"), vec![1, frames]);
        self.graph.input.push(ValueInfo::new(&name, INT32, &shape));
        self.inputs.push(Port {
            name: name.clone(),
            role: Role::Codes { codebook },
            shape,
            encoding: None,
        });
        Indices { name, frames }
    }

    /// Makes the place of each row's largest score an output.
    pub fn codes_output(&mut self, codebook: usize, scores: &Value) -> Indices {
        let (name, frames, input) = (
            format!("codes.{codebook}"),
            scores.shape[1],
            vec![self.dequantize(scores)],
        );
        let wide = self.node(
            "ArgMax",
            input,
            vec![
                Attribute::integer("axis", 2),
                Attribute::integer("keepdims", 0),
            ],
        );
        self.node(
            "Cast",
            vec![wide],
            vec![Attribute::integer("to", INT32 as usize)],
        );
        self.graph.node.last_mut().expect("just made").output[0].clone_from(&name);
        self.graph
            .output
            .push(ValueInfo::new(&name, INT32, &[1, frames]));
        self.outputs.push(Port {
            name: name.clone(),
            role: Role::Codes { codebook },
            shape: vec![1, frames],
            encoding: None,
        });
        Indices { name, frames }
    }

    /// Rows of a table. It gets one 16-bit scale, because the HTP's Gather refuses one for each row.
    pub fn gather(&mut self, table: &[f32], width: usize, rows: &Indices) -> Value {
        let magnitude = table
            .iter()
            .fold(0.0, |largest, value| value.abs().max(largest));
        let (encoding, shape) = (
            Encoding::Affine(Affine::symmetric(magnitude, u16::MAX)),
            vec![table.len() / width, width],
        );
        let name = self.initializer(UINT16, &shape, encoding.to_bytes(table));
        let inputs = vec![
            self.dequantize(&Value {
                name,
                shape,
                encoding,
            }),
            rows.name.clone(),
        ];
        let gathered = self.node("Gather", inputs, Vec::new());
        self.quantize(gathered, &[1, rows.frames, width], encoding)
    }

    /// An operator on activations.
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

    /// An element-wise operator, whose result has the shape of the larger operand.
    pub fn binary(&mut self, op: &str, left: &Value, right: &Value, encoding: Encoding) -> Value {
        let shape = match left.shape.len() == right.shape.len() {
            true => left
                .shape
                .iter()
                .zip(&right.shape)
                .map(|(a, b)| *a.max(b))
                .collect(),
            false => if left.shape.len() > right.shape.len() {
                &left.shape
            } else {
                &right.shape
            }
            .clone(),
        };
        self.op(op, &[left, right], Vec::new(), &shape, encoding)
    }

    /// The product of two activations.
    pub fn matmul(&mut self, left: &Value, right: &Value, encoding: Encoding) -> Value {
        let misread = matches!(right.encoding, Encoding::Affine(grid) if grid.max_code() == u16::MAX && !grid.is_symmetric());
        assert!(
            !misread,
            "the HTP misreads an asymmetric 16-bit right operand"
        );
        self.op(
            "MatMul",
            &[left, right],
            Vec::new(),
            &with_last(&left.shape, right.shape[3]),
            encoding,
        )
    }

    /// Reduces the last axis to one.
    pub fn reduce(&mut self, op: &str, value: &Value, encoding: Encoding) -> Value {
        self.with_integers(
            op,
            value,
            &[&[value.shape.len() - 1]],
            &with_last(&value.shape, 1),
            encoding,
        )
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
        self.op(
            "Transpose",
            &[value],
            vec![Attribute::integers("perm", &axes)],
            &shape,
            value.encoding,
        )
    }

    pub fn slice(&mut self, value: &Value, axis: usize, part: Range<usize>) -> Value {
        let mut shape = value.shape.clone();
        shape[axis] = part.len();
        self.with_integers(
            "Slice",
            value,
            &[&[part.start], &[part.end], &[axis]],
            &shape,
            value.encoding,
        )
    }

    pub fn concat(&mut self, parts: &[&Value], axis: usize) -> Value {
        let mut shape = parts[0].shape.clone();
        shape[axis] = parts.iter().map(|part| part.shape[axis]).sum();
        self.op(
            "Concat",
            parts,
            vec![Attribute::integer("axis", axis)],
            &shape,
            parts[0].encoding,
        )
    }

    pub fn linear(&mut self, input: &Value, weight: &PackedWeight, encoding: Encoding) -> Value {
        let inputs = vec![self.dequantize(input), self.weight(weight)];
        let result = self.node("MatMul", inputs, Vec::new());
        self.quantize(result, &with_last(&input.shape, weight.outputs()), encoding)
    }

    /// The serialized model, or its length if that is more than protobuf allows.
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
        match model.encoded_len() {
            len if len > i32::MAX as usize => Err(len),
            _ => Ok(model.encode_to_vec()),
        }
    }

    /// The weight as floats, `[inputs, outputs]`. LPBQ is a single blocked DequantizeLinear, from whose
    /// scales the provider recovers the channel scales and multipliers.
    fn weight(&mut self, weight: &PackedWeight) -> String {
        let (format, inputs, outputs) = (weight.format(), weight.inputs(), weight.outputs());
        let (scales, scale_shape, attributes) = match format {
            WeightFormat::Half => {
                let values = weight.decode(0..outputs);
                let transposed = (0..inputs * outputs)
                    .map(|index| values[index % outputs * inputs + index / outputs]);
                return self.initializer(
                    FLOAT,
                    &[inputs, outputs],
                    transposed.flat_map(f32::to_le_bytes).collect(),
                );
            }
            WeightFormat::PerTensor(_) => (weight.scales()[..1].to_vec(), vec![], vec![]),
            WeightFormat::PerChannel(_) => (
                weight.scales().to_vec(),
                vec![outputs],
                vec![Attribute::integer("axis", 1)],
            ),
            WeightFormat::Lpbq(size) => {
                let blocks = inputs / size as usize;
                let scale = |index| {
                    weight.scales()[index % outputs]
                        * f32::from(weight.multiplier(index % outputs, index / outputs))
                };
                let attributes = vec![
                    Attribute::integer("axis", 0),
                    Attribute::integer("block_size", size as usize),
                ];
                (
                    (0..blocks * outputs).map(scale).collect(),
                    vec![blocks, outputs],
                    attributes,
                )
            }
        };
        let code_type = match format.bits() {
            4 => INT4,
            8 => INT8,
            _ => INT16,
        };
        let operands = vec![
            self.initializer(code_type, &[inputs, outputs], transposed_codes(weight)),
            self.initializer(FLOAT, &scale_shape, bytemuck::cast_slice(&scales).to_vec()),
            self.initializer(
                code_type,
                &scale_shape,
                vec![0; (scales.len() * format.bits()).div_ceil(8)],
            ),
        ];
        self.node("DequantizeLinear", operands, attributes)
    }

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
            inputs.push(self.shared(
                INT64,
                &[operand.len()],
                bytemuck::cast_slice(&proto::dimensions(operand)).to_vec(),
            ));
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

    fn with_grid(&mut self, op: &str, input: String, encoding: Encoding) -> String {
        let Encoding::Affine(grid) = encoding else {
            return input;
        };
        let scale = self.shared(FLOAT, &[], grid.scale().to_le_bytes().into());
        let zero_point = self.shared(element_type(encoding), &[], encoding.to_bytes(&[0.0]));
        self.node(op, vec![input, scale, zero_point], Vec::new())
    }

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

    fn shared(&mut self, data_type: i32, shape: &[usize], bytes: Vec<u8>) -> String {
        let key = (data_type, shape.to_vec(), bytes);
        if !self.constants.contains_key(&key) {
            let name = self.initializer(data_type, shape, key.2.clone());
            self.constants.insert(key.clone(), name);
        }
        self.constants[&key].clone()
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

fn with_last(shape: &[usize], last: usize) -> Vec<usize> {
    [&shape[..shape.len() - 1], &[last]].concat()
}

/// The codes by input rather than by output, packed with no padding, as ONNX wants them.
fn transposed_codes(weight: &PackedWeight) -> Vec<u8> {
    /// Rows to transpose at once, so that both sides stay in cache.
    const STRIP: usize = 64;
    let (bits, inputs, outputs) = (weight.format().bits(), weight.inputs(), weight.outputs());
    let mut bytes = vec![0; (inputs * outputs * bits).div_ceil(8)];
    for first in (0..outputs).step_by(STRIP) {
        let rows: Vec<_> = (first..outputs.min(first + STRIP))
            .map(|row| weight.code_bytes(row..row + 1))
            .collect();
        for input in 0..inputs {
            for (index, row) in (input * outputs + first..).zip(&rows) {
                match bits {
                    4 => {
                        bytes[index / 2] |=
                            ((row[input / 2] >> (input % 2 * 4)) & 15) << (index % 2 * 4)
                    }
                    8 => bytes[index] = row[input],
                    _ => bytes[2 * index..][..2].copy_from_slice(&row[2 * input..][..2]),
                }
            }
        }
    }
    bytes
}
