//! A weight that is loaded on a backend.

use std::ops::Range;

use super::Program;
use super::codebooks::Codebook;
use crate::backend::cpu::IntegerWeight;
use crate::backend::{Matrix, PackedRows};
use crate::graph::{Form, Node, Weight, WeightId};
use crate::quant::{Encoding, PackedWeight, WeightFormat};

pub enum Resident {
    /// The weight is in its [`Weight::slices`], each with a column for each output.
    Float(Vec<Matrix>),
    /// The slices stay packed, and are decoded for each product.
    Packed(Vec<PackedRows>),
    /// The weight multiplies the codes of its input, in integers.
    Integer(Box<IntegerWeight>),
    /// These are the codebooks in use.
    Codebooks(Vec<Codebook>),
}

impl Resident {
    /// The weight that `node` reads, in the form that simulates it fastest.
    pub fn packed(program: &Program, node: &Node, packed: &PackedWeight) -> Self {
        let backend = program.backend();
        let id = node.reads().expect("the node has a weight");
        let weight = &program.network()[id];
        // A convolution in fp16 is small, and is used at every sample.
        let is_half_convolution =
            packed.format() == WeightFormat::Half && weight.form != Form::Matrix;
        if weight.source.is_none()
            || matches!(weight.form, Form::Codebooks(_))
            || is_half_convolution
        {
            return Self::unpacked(program, id, packed);
        }
        if let Some(Encoding::Affine(grid)) = program.encoding(node.inputs[0])
            && let Some(integer) = backend.integer_weight(packed, grid)
        {
            return Self::Integer(Box::new(integer));
        }
        let upload = |rows| backend.upload_packed(packed, rows);
        Self::Packed(weight.slices().map(upload).collect())
    }

    /// Decodes a weight once, for when it will be used many times.
    pub fn unpacked(program: &Program, id: WeightId, packed: &PackedWeight) -> Self {
        let backend = program.backend();
        let weight = &program.network()[id];
        if let Form::Codebooks(_) = weight.form {
            let codebook = |rows| Codebook::new(backend, packed.decode(rows), weight.inputs);
            return Self::Codebooks(
                codebooks_in_use(program, weight)
                    .into_iter()
                    .map(codebook)
                    .collect(),
            );
        }
        let unpack = |rows| backend.unpack_transposed(packed, rows);
        Self::Float(weight.slices().map(unpack).collect())
    }

    pub fn floats(&self) -> &[Matrix] {
        let Self::Float(slices) = self else {
            unreachable!("the weight was loaded as floats")
        };
        slices
    }

    pub(super) fn codebooks(&self) -> &[Codebook] {
        let Self::Codebooks(codebooks) = self else {
            unreachable!("the weight is a table of codebooks")
        };
        codebooks
    }
}

/// The rows of each codebook that a program loads of a table.
pub(super) fn codebooks_in_use(program: &Program, table: &Weight) -> Vec<Range<usize>> {
    let mut codebooks = Vec::from_iter(table.slices());
    if let Some(count) = program.codebooks() {
        codebooks.truncate(count);
    }
    codebooks
}
