//! Checks the graph that QNN really built. The provider may put LPBQ weights on a slow and less exact
//! fp16 path without a word, and its JSON dump is the only place where that shows.

use std::collections::BTreeMap;
use std::path::Path;

use hexquant_core::{Error, Result, ensure, error};
use serde::{Deserialize, Serialize};

/// Values of QNN's `Qnn_QuantizationEncoding_t`.
const LPBQ: i64 = 5;
const FLOAT_BLOCKS: i64 = 11;
/// The high byte of `Qnn_DataType_t` for floats of every width.
const FLOAT: i64 = 2;
/// QNN's operators that multiply matrices.
const PRODUCTS: [&str; 3] = ["MatMul", "FullyConnected", "Conv2d"];

#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct GraphAudit {
    pub lpbq_tensors: usize,
    pub fp16_block_tensors: usize,
    /// Matrix products whose result is not quantized. Only a recipe that asks for fp16 has any.
    pub float_products: usize,
}

#[derive(Deserialize)]
struct Dump {
    /// Beside each graph, the provider writes a log of tensors, in which this is missing.
    graph: Option<Graph>,
}

#[derive(Deserialize)]
struct Graph {
    tensors: BTreeMap<String, Tensor>,
    nodes: BTreeMap<String, Node>,
}

#[derive(Deserialize)]
struct Node {
    #[serde(rename = "type")]
    kind: String,
    output_names: Vec<String>,
}

#[derive(Deserialize)]
struct Tensor {
    data_type: i64,
    quant_params: Option<Quantization>,
}

#[derive(Deserialize)]
struct Quantization {
    encoding: Option<i64>,
}

impl Tensor {
    fn is_float(&self) -> bool {
        self.data_type >> 8 == FLOAT
    }

    fn encoding(&self) -> Option<i64> {
        self.quant_params.as_ref()?.encoding
    }
}

fn unreadable(cause: impl std::error::Error) -> Error {
    error!(Device, "QNN's graph dump can't be read: {cause}")
}

impl GraphAudit {
    /// Counts the encodings in a folder of dumps.
    pub(crate) fn read(folder: &Path) -> Result<Self> {
        let mut audit = Self::default();
        for entry in folder.read_dir().map_err(unreadable)? {
            let path = entry.map_err(unreadable)?.path();
            let json = std::fs::read(path).map_err(unreadable)?;
            let dump: Dump = serde_json::from_slice(&json).map_err(unreadable)?;
            if let Some(graph) = dump.graph {
                audit.count(&graph);
            }
        }
        Ok(audit)
    }

    fn count(&mut self, graph: &Graph) {
        for node in graph.nodes.values() {
            let result = node
                .output_names
                .first()
                .and_then(|name| graph.tensors.get(name));
            if PRODUCTS.contains(&node.kind.as_str()) && result.is_some_and(Tensor::is_float) {
                self.float_products += 1;
            }
        }
        for tensor in graph.tensors.values() {
            match tensor.encoding() {
                Some(LPBQ) => self.lpbq_tensors += 1,
                Some(FLOAT_BLOCKS) => self.fp16_block_tensors += 1,
                _ => {}
            }
        }
    }

    /// Fails unless QNN kept this many weights as LPBQ, and put none on its fp16 path.
    pub fn require(self, lpbq_weights: usize) -> Result<Self> {
        ensure!(
            self.fp16_block_tensors == 0 && self.lpbq_tensors >= lpbq_weights,
            Device,
            "QNN kept {} of {lpbq_weights} block weights as LPBQ, and put {} on its slow fp16 path. \
             Quantize with a per-channel recipe, such as 16a4w.",
            self.lpbq_tensors,
            self.fp16_block_tensors
        );
        Ok(self)
    }
}
