//! The memory of a graph's input or output, which QNN reads and writes where it lies.

use hexquant_core::Result;
use hexquant_core::export::onnx::Port;
use hexquant_core::quant::{Encoding, Precision};
use ort::memory::Allocator;
use ort::value::{DynTensor, TensorElementType};

use crate::session::failed;

pub struct Buffer {
    pub port: Port,
    pub tensor: DynTensor,
}

impl Buffer {
    pub fn zeros(allocator: &Allocator, port: &Port) -> Result<Self> {
        let element = match port.encoding.map(Encoding::precision) {
            Some(Precision::Uint8) => TensorElementType::Uint8,
            Some(Precision::Uint16) => TensorElementType::Uint16,
            Some(Precision::Fp16) => TensorElementType::Float32,
            None => TensorElementType::Int32,
        };
        let tensor = DynTensor::new(allocator, element, port.shape.clone()).map_err(failed)?;
        let mut buffer = Self {
            port: port.clone(),
            tensor,
        };
        buffer.clear();
        Ok(buffer)
    }

    pub fn bytes(&mut self) -> &mut [u8] {
        let len = self.port.elements() * self.port.element_bytes();
        #[expect(
            unsafe_code,
            reason = "the tensor was allocated for this port, in memory that the CPU reaches; ort's safe view refuses shared memory"
        )]
        unsafe {
            std::slice::from_raw_parts_mut(self.tensor.data_ptr_mut().cast(), len)
        }
    }

    /// Sets every value to zero, which is seldom the code zero.
    pub fn clear(&mut self) {
        let zero = self.port.encode(&[0.0]);
        fill(self.bytes(), &zero);
    }

    /// Writes the first values, and leaves the rest.
    pub fn write(&mut self, values: &[f32]) {
        let bytes = self.port.encode(values);
        self.bytes()[..bytes.len()].copy_from_slice(&bytes);
    }
}

/// Repeats one element's bytes throughout a buffer.
pub fn fill(bytes: &mut [u8], element: &[u8]) {
    match *element {
        [byte] => bytes.fill(byte),
        [a, b] => bytes.as_chunks_mut().0.fill([a, b]),
        [a, b, c, d] => bytes.as_chunks_mut().0.fill([a, b, c, d]),
        _ => unreachable!("an element has one, two or four bytes"),
    }
}
