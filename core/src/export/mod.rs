//! An artifact in other tools' formats.

pub mod hugging_face;
pub mod onnx;
