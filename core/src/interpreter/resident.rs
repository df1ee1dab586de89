//! A weight on a backend.

use super::codebooks::Codebook;
use crate::backend::cpu::IntegerWeight;
use crate::backend::{Backend, Matrix, PackedRows};
use crate::graph::{Form, Weight};
use crate::quant::{Encoding, PackedWeight, WeightFormat};

pub enum Resident {
    /// In its [`Weight::slices`], each with a column for each output.
    Float(Vec<Matrix>),
    Packed(Vec<PackedRows>),
    Integer(Box<IntegerWeight>),
    /// Those that are in use.
    Codebooks(Vec<Codebook>),
}

impl Resident {
    /// Keeps a matrix packed. `input` is the encoding of what it will multiply.
    pub(super) fn packed(
        backend: &dyn Backend,
        weight: &Weight,
        packed: &PackedWeight,
        input: Option<Encoding>,
        codebooks: usize,
    ) -> Self {
        // A convolution in fp16 is small, and is used at every sample.
        let is_half_convolution =
            packed.format() == WeightFormat::Half && weight.form != Form::Matrix;
        if weight.source.is_none()
            || matches!(weight.form, Form::Codebooks(_))
            || is_half_convolution
        {
            return Self::unpacked(backend, weight, packed, codebooks);
        }
        if let Some(Encoding::Affine(grid)) = input
            && let Some(integer) = backend.integer_weight(packed, grid)
        {
            return Self::Integer(Box::new(integer));
        }
        Self::Packed(
            weight
                .slices()
                .map(|rows| backend.upload_packed(packed, rows))
                .collect(),
        )
    }

    /// Decodes the weight once, for when it will be used many times.
    pub fn unpacked(
        backend: &dyn Backend,
        weight: &Weight,
        packed: &PackedWeight,
        codebooks: usize,
    ) -> Self {
        if let Form::Codebooks(_) = weight.form {
            let codebook = |rows| Codebook::new(backend, packed.decode(rows), weight.inputs);
            return Self::Codebooks(weight.slices().take(codebooks).map(codebook).collect());
        }
        let unpack = |rows| {
            backend.copy(
                backend
                    .unpack(&backend.upload_packed(packed, rows))
                    .view()
                    .transposed(),
            )
        };
        Self::Float(weight.slices().map(unpack).collect())
    }

    pub fn floats(&self) -> &[Matrix] {
        let Self::Float(slices) = self else {
            unreachable!("it was loaded as floats")
        };
        slices
    }
}
