//! Hugging Face's layout: `config.json`, and weights in one file or in shards.

use std::collections::{BTreeMap, BTreeSet};
use std::rc::Rc;

use serde::Deserialize;
use serde_json::Value;

use super::tensor::{Stored, Tensor};
use super::{Layout, Tensors, kyutai, mistakes, names, optional, require, torch};
use crate::io::{Folder, Source, read_json};
use crate::models::ModelConfig;
use crate::safetensors::Header;
use crate::{ErrorKind, Result, ensure, error};

/// In the order that `transformers` prefers them.
const WEIGHTS: [&str; 2] = ["model.safetensors", "pytorch_model.bin"];

/// The names of the files that should hold the weights, or `None` if the folder is not in this layout.
pub async fn weight_files(folder: &dyn Folder) -> Result<Option<BTreeSet<String>>> {
    if let Some(config) = optional(folder, "config.json").await?
        && let Some(named) = read_json::<Value>(&*config).await?["transformers_weights"].as_str()
    {
        require_inside(named, &*config)?;
        let file = require(folder, named).await?;
        let files = if named.ends_with(".json") {
            shards(&*file).await?
        } else {
            [named.into()].into()
        };
        return Ok(Some(files));
    }
    for single in WEIGHTS {
        if folder.open(single).await?.is_some() {
            return Ok(Some([single.into()].into()));
        }
        if let Some(index) = optional(folder, &format!("{single}.index.json")).await? {
            return shards(&*index).await.map(Some);
        }
    }
    Ok(None)
}

async fn shards(index: &dyn Source) -> Result<BTreeSet<String>> {
    #[derive(Deserialize)]
    struct Index {
        weight_map: BTreeMap<String, String>,
    }
    let shards = BTreeSet::from_iter(read_json::<Index>(index).await?.weight_map.into_values());
    shards
        .iter()
        .try_for_each(|shard| require_inside(shard, index))?;
    Ok(shards)
}

fn require_inside(file: &str, named_by: &dyn Source) -> Result<()> {
    ensure!(
        !file.contains(['/', '\\', ':']),
        Input,
        "{}: {file:?} lies outside the folder",
        named_by.name()
    );
    Ok(())
}

pub async fn read(
    folder: &dyn Folder,
    files: Option<BTreeSet<String>>,
) -> Result<(ModelConfig, Layout, Tensors)> {
    if folder.open("config.json").await?.is_none()
        && let Some(found) = kyutai::find(folder).await?
    {
        return Ok(found);
    }
    let config_file = require(folder, "config.json").await?;
    let settings: Value = read_json(&*config_file).await?;
    let config = ModelConfig::from_hugging_face(settings.clone())
        .map_err(|error| error.at(config_file.name()))?;
    let files = files.ok_or_else(|| mistakes::missing(folder, WEIGHTS[0]))?;
    let mut tensors = Tensors::new();
    for name in &files {
        let file = optional(folder, name).await?.ok_or_else(|| {
            let (folder, count) = (folder.name(), files.len());
            error!(
                Io,
                "{folder}: the shard {name} is missing. The weights are split over {count} files; bring them all."
            )
        })?;
        let stored = if name.ends_with(".bin") {
            torch::read(file).await?
        } else {
            read_safetensors(file).await?
        };
        tensors.extend(
            stored
                .into_iter()
                .map(|(name, stored)| (name, Tensor::plain(stored))),
        );
    }
    mistakes::refuse_altered_weights(&settings, &tensors)
        .map_err(|error| error.at(folder.name()))?;
    let tensors = match &config {
        ModelConfig::Llama(llama) => names::standardized(tensors, llama),
        ModelConfig::Mimi(mimi) => kyutai::renamed(tensors, mimi),
    };
    Ok((config, Layout::HuggingFace, tensors))
}

pub async fn read_safetensors(file: Rc<dyn Source>) -> Result<BTreeMap<String, Stored>> {
    let (header, raw) = Header::read(&*file)
        .await
        .map_err(|error| match error.kind {
            ErrorKind::Input => error!(Input, "{}: {error}. Download the file again.", file.name()),
            _ => error,
        })?;
    let tensors = header.tensors.into_iter().map(|(name, info)| {
        let (file, start) = (file.clone(), raw.len() as u64 + info.data_offsets[0]);
        (
            name,
            Stored {
                file,
                start,
                dtype: info.dtype,
                shape: info.shape,
                column_major: false,
                crc: None,
            },
        )
    });
    Ok(tensors.collect())
}
