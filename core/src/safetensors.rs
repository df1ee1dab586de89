//! The safetensors header, shared by checkpoints, artifacts and the Hugging Face export.
//!
//! The `safetensors` crate wants a whole file in one buffer and keeps offsets in `usize`, which is
//! 32 bits in WebAssembly. Neither suits a checkpoint of several gigabytes.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use crate::io::Source;
use crate::{Result, ensure, error};

const MAX_HEADER_BYTES: u64 = 100_000_000;
const METADATA_KEY: &str = "__metadata__";

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct TensorInfo {
    pub dtype: String,
    pub shape: Vec<u64>,
    /// Start and end, counted from the end of the header.
    pub data_offsets: [u64; 2],
}

impl TensorInfo {
    pub fn byte_len(&self) -> u64 {
        self.data_offsets[1] - self.data_offsets[0]
    }
}

/// `None` for the types that hexquant never reads.
pub fn element_bytes(dtype: &str) -> Option<u64> {
    match dtype {
        "U8" | "I8" => Some(1),
        "F16" | "BF16" => Some(2),
        "F32" => Some(4),
        "F64" => Some(8),
        _ => None,
    }
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Header {
    pub metadata: BTreeMap<String, String>,
    pub tensors: BTreeMap<String, TensorInfo>,
    /// The length of everything after the header.
    pub data_len: u64,
}

impl Header {
    /// Lays a tensor out after those before it.
    pub fn push(&mut self, name: String, dtype: &str, shape: &[usize]) {
        let shape: Vec<u64> = shape.iter().map(|&size| size as u64).collect();
        let start = self.data_len;
        self.data_len +=
            shape.iter().product::<u64>() * element_bytes(dtype).expect("a type that we write");
        self.tensors.insert(
            name,
            TensorInfo {
                dtype: dtype.into(),
                shape,
                data_offsets: [start, self.data_len],
            },
        );
    }

    /// The length prefix and the JSON, padded so that the data is aligned for memory mapping.
    pub fn to_bytes(&self) -> Vec<u8> {
        let mut object = serde_json::json!(self.tensors);
        object[METADATA_KEY] = serde_json::json!(self.metadata);
        let mut json = object.to_string().into_bytes();
        json.resize((json.len() + 8).next_multiple_of(64) - 8, b' ');
        [&(json.len() as u64).to_le_bytes()[..], &json].concat()
    }

    /// Reads and checks a header, and returns it with its raw bytes, whose length is where the data starts.
    /// Errors give the cause alone: the caller knows the file's name and the remedy.
    pub async fn read(source: &dyn Source) -> Result<(Self, Vec<u8>)> {
        let size = source.size();
        ensure!(size >= 10, Input, "it is only {size} bytes long");
        let start = source.read(0, 9).await?;
        let json_len = u64::from_le_bytes(start[..8].try_into().expect("eight bytes"));
        ensure!(
            start[8] == b'{' && json_len <= MAX_HEADER_BYTES,
            Input,
            "it has no safetensors header"
        );
        ensure!(
            8 + json_len <= size,
            Input,
            "it is truncated inside its header"
        );
        let raw = source.read(0, 8 + json_len as usize).await?;
        let header = Self::parse(&raw[8..])?;
        let expected = header.data_len.saturating_add(8 + json_len);
        ensure!(
            size >= expected,
            Input,
            "it is truncated: it has {size} bytes of {expected}"
        );
        ensure!(
            size == expected,
            Input,
            "it has {} stray bytes at its end",
            size - expected
        );
        Ok((header, raw))
    }

    fn parse(json: &[u8]) -> Result<Self> {
        let malformed = |cause| error!(Input, "its header is malformed ({cause})");
        let mut entries: BTreeMap<String, serde_json::Value> =
            serde_json::from_slice(json).map_err(malformed)?;
        let metadata = entries
            .remove(METADATA_KEY)
            .filter(|metadata| !metadata.is_null());
        let metadata = metadata
            .map(serde_json::from_value)
            .transpose()
            .map_err(malformed)?
            .unwrap_or_default();
        let mut header = Self {
            metadata,
            ..Self::default()
        };
        for (name, entry) in entries {
            let info: TensorInfo = serde_json::from_value(entry).map_err(malformed)?;
            let [start, end] = info.data_offsets;
            let fits = |bytes| {
                info.shape
                    .iter()
                    .try_fold(bytes, |total: u64, &size| total.checked_mul(size))
            };
            let consistent = start <= end
                && element_bytes(&info.dtype).is_none_or(|b| fits(b) == Some(end - start));
            ensure!(
                consistent,
                Input,
                "the offsets of {name:?} do not match its shape"
            );
            header.data_len = header.data_len.max(end);
            header.tensors.insert(name, info);
        }
        Ok(header)
    }
}
