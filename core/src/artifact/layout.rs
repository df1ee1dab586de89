//! What a `.hexq` file holds, and where. docs/artifact.md describes the format.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};
use xxhash_rust::xxh3::xxh3_64;

use crate::backend::DeviceInfo;
use crate::graph::Weight;
use crate::models::{ModelConfig, Transforms};
use crate::quant::{StoredEncodings, WeightFormat};
use crate::recipe::Plan;
use crate::report::Report;
use crate::runtime::Probe;
use crate::safetensors::Header;
use crate::text::ChatConfig;
use crate::{Result, ensure, error};

pub const FORMAT_VERSION: u32 = 2;
pub(super) const MANIFEST_KEY: &str = "hexquant";
pub(super) const TOKENIZER: &str = "tokenizer";
pub(super) const TRAILER: &str = "trailer";
const CHECKSUM_LEN: usize = 16;
/// Two sets of figures, a sample answer in which every byte needs escaping, and the verdict fit in this.
const REPORT_BYTES: usize = 8192;
/// What a file has after the header's length. The metadata's key sorts before every tensor's name.
const SIGNATURE: &[u8] = br#"{"__metadata__":{"hexquant":"#;

/// What is known before the first weight is written. It is the header's metadata.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Manifest {
    pub format_version: u32,
    pub model: ModelConfig,
    pub recipe: serde_json::Value,
    /// With the model and the recipe, these decide the graph.
    pub transforms: Transforms,
    pub chat: ChatConfig,
    pub provenance: Provenance,
    /// The model's licence file, or what its card says.
    pub licence: Option<String>,
}

/// How the file was made. It names no path and no time, so that equal inputs give equal bytes.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Provenance {
    pub hexquant_version: String,
    pub device: DeviceInfo,
    pub seed: u64,
    pub effort: String,
    pub calibration_windows: usize,
    /// How many of those are of the user's own data. Version 1 did not say.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub own_windows: Option<usize>,
    pub calibration_window_len: usize,
    /// Of the calibration tokens, or samples.
    pub calibration_checksum: String,
    /// Of the source's weights, as floats. Version 1 had none.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub weights_checksum: Option<String>,
    /// Of a learned rotation, if one was given.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub rotation_checksum: Option<String>,
    /// How the checkpoint had been quantized already, if it had.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub imported_from: Option<String>,
}

/// What is known only at the end. It is the last tensor: its own checksum, JSON, then spaces.
#[derive(Default, Serialize, Deserialize)]
pub(super) struct Trailer {
    pub header_checksum: String,
    pub checksums: BTreeMap<String, String>,
    pub encodings: StoredEncodings,
    pub probe: Probe,
    pub report: Option<Report>,
}

/// Whether a file that starts with these bytes was written as an artifact, whatever has become of the rest.
pub fn has_signature(start: &[u8]) -> bool {
    start
        .get(8..)
        .is_some_and(|header| header.starts_with(SIGNATURE))
}

pub fn checksum(bytes: &[u8]) -> String {
    format!("{:016x}", xxh3_64(bytes))
}

/// A tokenizer's JSON shrinks to a third, which is 1.5% of a small model's file.
pub fn compress_tokenizer(definition: &str) -> Vec<u8> {
    miniz_oxide::deflate::compress_to_vec_zlib(definition.as_bytes(), 4)
}

/// The names of a weight's scales, multipliers and codes, in the file's order.
pub(super) fn tensor_names(weight: &Weight) -> [String; 3] {
    ["scales", "multipliers", "codes"].map(|part| format!("{}.{part}", weight.name))
}

/// The header, which follows from the plan alone, so that the file can be written front to back.
pub(super) fn header(plan: &Plan, manifest: String, tokenizer_len: usize) -> Header {
    let mut header = Header {
        metadata: [(MANIFEST_KEY.into(), manifest)].into(),
        ..Header::default()
    };
    for (id, _, choice) in plan.weights() {
        let (weight, format): (_, WeightFormat) = (
            &plan.graph.weights[id],
            choice.format.expect("it has a weight"),
        );
        let ([scales, multipliers, codes], (code_words, multiplier_words)) =
            (tensor_names(weight), format.row_words(weight.inputs));
        header.push(scales, "F32", &[weight.outputs]);
        if multiplier_words > 0 {
            header.push(multipliers, "U8", &[weight.outputs, 4 * multiplier_words]);
        }
        header.push(codes, "U8", &[weight.outputs, 4 * code_words]);
    }
    header.push(TOKENIZER.into(), "U8", &[tokenizer_len]);
    header
}

/// Room for every checksum and encoding at its longest, and for a report.
pub(super) fn trailer_len(plan: &Plan, header: &Header) -> usize {
    let checksums: usize = header
        .tensors
        .keys()
        .map(|name| name.len() + CHECKSUM_LEN + 6)
        .sum();
    let encodings: usize = plan
        .graph
        .edges
        .iter()
        .map(|edge| edge.name.len() + 28)
        .sum();
    checksums
        + encodings
        + Probe::room(&plan.config)
        + REPORT_BYTES
        + 128 * plan.graph.blocks().len()
}

impl Trailer {
    pub fn to_bytes(&self, len: usize) -> Vec<u8> {
        let mut json = serde_json::to_vec(self).expect("a trailer is plain data");
        assert!(
            json.len() + CHECKSUM_LEN <= len,
            "the trailer outgrew its room"
        );
        json.resize(len - CHECKSUM_LEN, b' ');
        [checksum(&json).into_bytes(), json].concat()
    }

    pub fn from_bytes(bytes: &[u8]) -> Result<Self> {
        let (stored, json) = bytes.split_at(CHECKSUM_LEN.min(bytes.len()));
        ensure!(
            stored == checksum(json).as_bytes(),
            Artifact,
            "its trailer fails its checksum"
        );
        serde_json::from_slice(json)
            .map_err(|cause| error!(Artifact, "its trailer is malformed ({cause})"))
    }
}
