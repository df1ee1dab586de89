//! The host's side of a graph's inputs and outputs.

use hexquant_core::Result;
use hexquant_core::export::onnx::Port;
use hexquant_core::quant::Precision;
use ort::session::SessionInputValue;
use ort::value::{DynValue, TensorRef};

use crate::session::failed;

/// An input's memory, which ONNX Runtime reads where it lies.
pub struct Buffer {
    /// Words, so that it is aligned for every element type.
    words: Vec<u32>,
    len: usize,
}

impl Buffer {
    pub fn zeros(port: &Port) -> Self {
        let len = port.shape.iter().product::<usize>() * port.encoding.element_bytes();
        Self { words: vec![0; len.div_ceil(4)], len }
    }

    /// `values` in the port's encoding, padded with zero bytes to its shape.
    pub fn encode(port: &Port, values: &[f32]) -> Self {
        let (mut buffer, bytes) = (Self::zeros(port), port.encoding.to_bytes(values));
        buffer.bytes_mut()[..bytes.len()].copy_from_slice(&bytes);
        buffer
    }

    pub fn bytes_mut(&mut self) -> &mut [u8] {
        &mut bytemuck::cast_slice_mut(&mut self.words)[..self.len]
    }

    pub fn as_input(&self, port: &Port) -> Result<SessionInputValue<'_>> {
        let (bytes, shape): (&[u8], _) = (&bytemuck::cast_slice(&self.words)[..self.len], port.shape.clone());
        match port.encoding.precision() {
            Precision::Uint8 => TensorRef::from_array_view((shape, bytes)).map(Into::into),
            Precision::Uint16 => {
                TensorRef::<u16>::from_array_view((shape, bytemuck::cast_slice(bytes))).map(Into::into)
            }
            Precision::Fp16 => TensorRef::<f32>::from_array_view((shape, bytemuck::cast_slice(bytes))).map(Into::into),
        }
        .map_err(failed)
    }
}

pub fn output_bytes<'a>(port: &Port, value: &'a DynValue) -> Result<&'a [u8]> {
    match port.encoding.precision() {
        Precision::Uint8 => value.try_extract_tensor::<u8>().map(|(_, data)| data),
        Precision::Uint16 => value.try_extract_tensor::<u16>().map(|(_, data)| bytemuck::cast_slice(data)),
        Precision::Fp16 => value.try_extract_tensor::<f32>().map(|(_, data)| bytemuck::cast_slice(data)),
    }
    .map_err(failed)
}
