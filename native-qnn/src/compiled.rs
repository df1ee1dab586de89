//! One chip's context binaries, with a manifest that says what they were made from and for.

use std::collections::BTreeMap;
use std::fs::File;
use std::io::Read;
use std::path::{Path, PathBuf};

use hexquant_core::artifact::Artifact;
use hexquant_core::checksum::checksum;
use hexquant_core::export::onnx::{Port, Shape};
use hexquant_core::graph::Span;
use hexquant_core::{Result, ensure, error};
use serde::{Deserialize, Serialize};
use xxhash_rust::xxh3::Xxh3;

use crate::files::{self, names_in};
use crate::shard::Shard;
use crate::{EMULATED, GraphAudit, Runtime, Soc, is_newer};

/// The manifest is written last, so a folder without it is unfinished.
const MANIFEST: &str = "manifest.json";
const FORMAT: u32 = 2;
/// A binary is hashed in pieces of this many bytes, since it may be larger than a phone's free memory.
const READ_LEN: usize = 1 << 20;

#[derive(Serialize, Deserialize)]
pub(crate) struct Manifest {
    pub format: u32,
    pub artifact: String,
    pub soc: String,
    pub qnn_version: String,
    /// Whether prefill and decode share their weights, which only a device can load.
    pub shared: bool,
    pub shards: Vec<CompiledShard>,
    /// The checksum covers the rest of this manifest.
    pub checksum: String,
}

#[derive(Serialize, Deserialize)]
pub(crate) struct CompiledShard {
    pub nodes: Span,
    pub graphs: Vec<CompiledGraph>,
    /// Each file's length and checksum.
    pub files: BTreeMap<String, (u64, String)>,
}

#[derive(Serialize, Deserialize)]
pub(crate) struct CompiledGraph {
    pub file: String,
    pub shape: Shape,
    pub inputs: Vec<Port>,
    pub outputs: Vec<Port>,
    pub audit: GraphAudit,
}

/// A folder of one chip's context binaries.
pub struct Compiled {
    pub folder: PathBuf,
    pub(crate) manifest: Manifest,
}

/// A file's length and checksum.
pub(crate) fn measure(path: &Path) -> std::io::Result<(u64, String)> {
    let mut file = File::open(path)?;
    let mut hasher = Xxh3::new();
    let mut buffer = vec![0; READ_LEN];
    let mut len = 0;
    loop {
        let count = file.read(&mut buffer)?;
        if count == 0 {
            break;
        }
        hasher.update(&buffer[..count]);
        len += count as u64;
    }
    Ok((len, format!("{:016x}", hasher.digest())))
}

impl Manifest {
    fn read(folder: &Path) -> Option<Self> {
        let json = std::fs::read(folder.join(MANIFEST)).ok()?;
        serde_json::from_slice(&json).ok()
    }

    fn own_checksum(&self) -> String {
        let mut json = serde_json::json!(self);
        json["checksum"] = "".into();
        checksum(json.to_string().as_bytes())
    }
}

impl Compiled {
    /// Finishes a folder of binaries by writing its manifest.
    pub(crate) fn seal(
        folder: &Path,
        artifact: &Artifact,
        soc: Soc,
        runtime: &Runtime,
        shared: bool,
        shards: Vec<CompiledShard>,
    ) -> Result<Self> {
        let mut manifest = Manifest {
            format: FORMAT,
            artifact: artifact.id.clone(),
            soc: soc.part.into(),
            qnn_version: runtime.version.clone(),
            shared,
            shards,
            checksum: String::new(),
        };
        manifest.checksum = manifest.own_checksum();
        let json = serde_json::json!(manifest).to_string();
        files::write(&folder.join(MANIFEST), json)?;
        Ok(Self {
            folder: folder.into(),
            manifest,
        })
    }

    /// The chips that a folder from `hexquant compile` holds binaries for.
    pub fn socs_in(folder: &Path) -> Vec<Soc> {
        names_in(folder)
            .iter()
            .filter(|name| folder.join(name).is_dir())
            .filter_map(|name| name.parse().ok())
            .collect()
    }

    /// Opens one chip's folder, if it is for this artifact, chip and QNN, and this machine can load it.
    pub fn open(folder: &Path, artifact: &Artifact, soc: Soc, qnn_version: &str) -> Result<Self> {
        let name = folder.display();
        let damaged = || {
            error!(
                Artifact,
                "{name}: {MANIFEST} is missing or damaged. Copy the folder again, or compile again."
            )
        };
        let manifest = Manifest::read(folder).ok_or_else(damaged)?;
        ensure!(
            manifest.format == FORMAT,
            Unsupported,
            "{name} is from another release of hexquant. Compile it again."
        );
        ensure!(
            manifest.soc == soc.part,
            Unsupported,
            "{name} was compiled for {}, not for {1}. Compile it with --soc {1}.",
            manifest.soc,
            soc.part
        );
        ensure!(
            !is_newer(&manifest.qnn_version, qnn_version),
            Unsupported,
            "{name} was compiled with QNN {}, but this is QNN {qnn_version}, which is older. Compile it again, or use the bundle's own libraries.",
            manifest.qnn_version
        );
        ensure!(
            manifest.artifact == artifact.id,
            Input,
            "{name} was not compiled from {}. Compile that again.",
            artifact.name()
        );
        ensure!(
            !(manifest.shared && EMULATED),
            Unsupported,
            "{name} shares weights between prefill and decode, which only a device can load. For the emulator, compile with --emulator."
        );
        if manifest.checksum != manifest.own_checksum() || manifest.shards.is_empty() {
            return Err(damaged());
        }
        Ok(Self {
            folder: folder.into(),
            manifest,
        })
    }

    /// Reads every binary, since QNN may crash on a damaged one.
    pub fn check_files(&self) -> Result<()> {
        for (index, shard) in self.manifest.shards.iter().enumerate() {
            for (name, expected) in &shard.files {
                let path = self.folder.join(name);
                ensure!(
                    measure(&path).is_ok_and(|found| found == *expected),
                    Artifact,
                    "shard {} of {} is damaged: {} is missing or fails its checksum. Copy the folder again, or compile again.",
                    index + 1,
                    self.manifest.shards.len(),
                    path.display()
                );
            }
        }
        Ok(())
    }

    /// The fingerprint changes whenever the files are copied or made anew, or QNN's release changes.
    pub(crate) fn fingerprint(&self, runtime: &Runtime) -> String {
        let mut stamps = Vec::new();
        for shard in &self.manifest.shards {
            for name in shard.files.keys() {
                let metadata = self.folder.join(name).metadata().ok();
                stamps.push(metadata.map(|file| (file.len(), file.modified().ok())));
            }
        }
        let facts = format!("{}{}{stamps:?}", self.manifest.checksum, runtime.version);
        checksum(facts.as_bytes())
    }

    /// The longest step, the context, and the codebooks.
    pub fn shape(&self) -> Shape {
        self.manifest.shards[0].graphs[0].shape
    }

    /// The bytes of each shard.
    pub fn sizes(&self) -> Vec<u64> {
        self.manifest
            .shards
            .iter()
            .map(|shard| shard.files.values().map(|(len, _)| len).sum())
            .collect()
    }

    /// What QNN made of the weights, in the graphs of the shortest step.
    pub fn audit(&self) -> GraphAudit {
        let mut total = GraphAudit::default();
        for shard in &self.manifest.shards {
            if let Some(graph) = shard.graphs.last() {
                total.lpbq_tensors += graph.audit.lpbq_tensors;
                total.fp16_block_tensors += graph.audit.fp16_block_tensors;
                total.float_products += graph.audit.float_products;
            }
        }
        total
    }

    pub(crate) fn load(
        &self,
        runtime: &'static Runtime,
        artifact: &Artifact,
        index: usize,
    ) -> Result<Shard> {
        let runs = EMULATED || runtime.libraries.platform.is_device();
        ensure!(
            runs,
            Unsupported,
            "this machine can compile for the HTP, but has neither one nor its emulator. Use --device cpu."
        );
        Shard::open(
            runtime,
            &self.folder,
            &self.manifest,
            &self.manifest.shards[index],
            artifact.plan.network.clone(),
        )
    }
}
