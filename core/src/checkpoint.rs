//! A Hugging Face model folder. Opening it reads headers; tensors are read when asked for.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;
use std::rc::Rc;

use half::slice::HalfFloatSliceExt;
use serde::Deserialize;

use crate::io::{Folder, Source, read_json};
use crate::models::ModelConfig;
use crate::safetensors::{Header, TensorInfo, element_bytes};
use crate::{ErrorKind, Result, ensure, error};

pub struct Checkpoint {
    pub folder: Rc<dyn Folder>,
    pub config: ModelConfig,
    tensors: BTreeMap<String, StoredTensor>,
}

struct StoredTensor {
    file: Rc<dyn Source>,
    start: u64,
    info: TensorInfo,
}

impl Checkpoint {
    pub async fn open(folder: Rc<dyn Folder>) -> Result<Self> {
        let config_file = require(&*folder, "config.json").await?;
        let config = ModelConfig::from_hugging_face(read_json(&*config_file).await?);
        let config = config.map_err(|error| error.at(config_file.name()))?;
        let mut tensors = BTreeMap::new();
        for shard in shard_names(&*folder).await? {
            let file = require(&*folder, &shard).await?;
            let (header, raw) = Header::read(&*file).await.map_err(|error| match error.kind {
                ErrorKind::Input => error!(Input, "{}: {error}. Download the file again.", file.name()),
                _ => error,
            })?;
            for (name, info) in header.tensors {
                let start = raw.len() as u64 + info.data_offsets[0];
                tensors.insert(name, StoredTensor { file: file.clone(), start, info });
            }
        }
        let checkpoint = Self { folder, config, tensors };
        checkpoint.check_tensors()?;
        Ok(checkpoint)
    }

    /// Finds a missing, misshapen or unexpected tensor now, rather than minutes into a run.
    fn check_tensors(&self) -> Result<()> {
        let expected = self.config.float_graph().checkpoint_tensors();
        for (name, shape) in &expected {
            let StoredTensor { file, info, .. } = self.tensors.get(name).ok_or_else(|| {
                error!(Input, "{}: the weights lack {name}. Is config.json this model's own?", self.folder.name())
            })?;
            let (file, dtype, found) = (file.name(), &info.dtype, &info.shape);
            ensure!(
                matches!(dtype.as_str(), "F32" | "F16" | "BF16"),
                Unsupported,
                "{file}: {name} is {dtype:?}. Bring the original bf16, f16 or f32 checkpoint."
            );
            ensure!(
                found == shape,
                Input,
                "{file}: {name} has shape {found:?}, but config.json implies {shape:?}. Bring the matching files."
            );
        }
        for (name, tensor) in &self.tensors {
            ensure!(
                expected.contains_key(name) || self.config.is_redundant_tensor(name),
                Unsupported,
                "{}: the tensor {name:?} is no part of the model that config.json describes, and ignoring it would \
                 change the model. Bring a plain Llama checkpoint with its own config.json.",
                tensor.file.name()
            );
        }
        Ok(())
    }

    /// Reads rows of a matrix, or the elements of a vector, as finite `f32`.
    pub async fn read_rows(&self, name: &str, rows: Range<usize>) -> Result<Vec<f32>> {
        let StoredTensor { file, start, info } = &self.tensors[name];
        let row_bytes = info.shape[1..].iter().product::<u64>() * element_bytes(&info.dtype).expect("checked on open");
        let bytes = file.read(start + rows.start as u64 * row_bytes, rows.len() * row_bytes as usize).await?;
        let values = match info.dtype.as_str() {
            "F32" => bytemuck::pod_collect_to_vec(&bytes),
            "F16" => bytemuck::pod_collect_to_vec::<u8, half::f16>(&bytes).to_f32_vec(),
            _ => (bytes.as_chunks().0.iter()).map(|&[low, high]| f32::from_le_bytes([0, 0, low, high])).collect(),
        };
        ensure!(
            values.iter().fold(true, |finite, value: &f32| finite & value.is_finite()),
            Input,
            "{}: {name} holds NaN or infinite values. The checkpoint is damaged; download or save it again.",
            file.name()
        );
        Ok(values)
    }

    /// Reads scattered rows of a matrix. Neighbours are read together, since each read has a fixed cost.
    pub async fn gather_rows(&self, name: &str, rows: &[u32]) -> Result<Vec<f32>> {
        const NEIGHBOURHOOD: usize = 64;
        let width = self.tensors[name].info.shape[1] as usize;
        let mut wanted: Vec<(usize, usize)> = rows.iter().map(|&row| row as usize).zip(0..).collect();
        wanted.sort_unstable();
        let mut values = vec![0.0; rows.len() * width];
        for near in wanted.chunk_by(|a, b| a.0 / NEIGHBOURHOOD == b.0 / NEIGHBOURHOOD) {
            let first = near[0].0;
            let span = self.read_rows(name, first..near[near.len() - 1].0 + 1).await?;
            for &(row, place) in near {
                values[place * width..][..width].copy_from_slice(&span[(row - first) * width..][..width]);
            }
        }
        Ok(values)
    }
}

pub(crate) async fn require(folder: &dyn Folder, file: &str) -> Result<Rc<dyn Source>> {
    folder.open(file).await?.ok_or_else(|| {
        error!(
            Io,
            "{}: {file} is missing. A model needs config.json, tokenizer.json and all of its .safetensors files.",
            folder.name()
        )
    })
}

async fn shard_names(folder: &dyn Folder) -> Result<BTreeSet<String>> {
    #[derive(Deserialize)]
    struct Index {
        weight_map: BTreeMap<String, String>,
    }
    const SINGLE: &str = "model.safetensors";
    // `transformers` too prefers the single file where a folder has both.
    let (None, Some(index)) = (folder.open(SINGLE).await?, folder.open("model.safetensors.index.json").await?) else {
        return Ok([SINGLE.into()].into());
    };
    let shards: BTreeSet<String> = read_json::<Index>(&*index).await?.weight_map.into_values().collect();
    for shard in &shards {
        ensure!(!shard.contains(['/', '\\', ':']), Input, "{}: {shard:?} lies outside the folder", index.name());
    }
    Ok(shards)
}
