//! Checks the graph that QNN really built. The provider may put LPBQ weights on a slow and less exact
//! fp16 path without a word, and its JSON dump is the only place where that shows.

use std::collections::BTreeMap;
use std::path::Path;

use hexquant_core::{Result, ensure, error};
use serde::{Deserialize, Serialize};

/// Values of QNN's `Qnn_QuantizationEncoding_t`.
const LPBQ: i64 = 5;
const FLOAT_BLOCKS: i64 = 11;
/// The high byte of `Qnn_DataType_t` for floats of every width.
const FLOAT: i64 = 2;

#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct GraphAudit {
    pub lpbq_tensors: usize,
    pub fp16_block_tensors: usize,
    /// Matrix products whose result is not quantized. Only a recipe that asks for fp16 has any.
    pub float_products: usize,
}

#[derive(Deserialize)]
struct Dump {
    /// The provider writes a log of tensors beside each graph, which has none.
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

impl GraphAudit {
    /// Counts the encodings in a folder of dumps.
    pub(crate) fn read(folder: &Path) -> Result<Self> {
        let unreadable = |cause: &dyn std::error::Error| {
            error!(Device, "QNN's graph dump can't be read: {cause}")
        };
        let mut audit = Self::default();
        for entry in folder.read_dir().map_err(|cause| unreadable(&cause))? {
            let json = entry
                .and_then(|entry| std::fs::read(entry.path()))
                .map_err(|cause| unreadable(&cause))?;
            let dump: Dump = serde_json::from_slice(&json).map_err(|cause| unreadable(&cause))?;
            let Some(Graph { tensors, nodes }) = dump.graph else {
                continue;
            };
            let products = nodes.values().filter(|node| {
                ["MatMul", "FullyConnected", "Conv2d"].contains(&node.kind.as_str())
            });
            let results = products.filter_map(|node| tensors.get(node.output_names.first()?));
            audit.float_products += results
                .filter(|tensor| tensor.data_type >> 8 == FLOAT)
                .count();
            for encoding in tensors
                .values()
                .filter_map(|tensor| tensor.quant_params.as_ref()?.encoding)
            {
                audit.lpbq_tensors += usize::from(encoding == LPBQ);
                audit.fp16_block_tensors += usize::from(encoding == FLOAT_BLOCKS);
            }
        }
        Ok(audit)
    }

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
