//! One chip's context binaries, with a manifest that says what they were made from and for.

use std::collections::BTreeMap;
use std::fs::File;
use std::io::Read;
use std::ops::Range;
use std::path::{Path, PathBuf};

use hexquant_core::artifact::{Artifact, checksum};
use hexquant_core::export::onnx::{Port, Shape};
use hexquant_core::{Result, ensure, error};
use serde::{Deserialize, Serialize};
use xxhash_rust::xxh3::Xxh3;

use crate::files::{self, names_in};
use crate::shard::Shard;
use crate::{EMULATED, GraphAudit, Runtime, Soc, is_newer};

/// It is written last, so a folder without it is unfinished.
const MANIFEST: &str = "manifest.json";
const FORMAT: u32 = 1;

#[derive(Serialize, Deserialize)]
pub(crate) struct Manifest {
    pub format: u32,
    pub artifact: String,
    pub soc: String,
    pub qnn_version: String,
    /// Whether prefill and decode share their weights, which only a device can load.
    pub shared: bool,
    pub shards: Vec<CompiledShard>,
    /// Of the rest of this manifest.
    pub checksum: String,
}

#[derive(Serialize, Deserialize)]
pub(crate) struct CompiledShard {
    pub nodes: Range<usize>,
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

pub(crate) fn measure(path: &Path) -> std::io::Result<(u64, String)> {
    let (mut file, mut hasher, mut buffer, mut len) =
        (File::open(path)?, Xxh3::new(), vec![0; 1 << 20], 0);
    while let count @ 1.. = file.read(&mut buffer)? {
        hasher.update(&buffer[..count]);
        len += count as u64;
    }
    Ok((len, format!("{:016x}", hasher.digest())))
}

impl Manifest {
    fn own_checksum(&self) -> String {
        let mut json = serde_json::json!(self);
        json["checksum"] = "".into();

        checksum(json.to_string().as_bytes())
    }
}

impl Compiled {
    pub(crate) fn seal(
        folder: &Path,
        artifact: &Artifact,
        soc: Soc,
        runtime: &Runtime,
        shared: bool,
        shards: Vec<CompiledShard>,
    ) -> Result<Self> {
        let (artifact, qnn_version) = (artifact.id.clone(), runtime.version.clone());
        let mut manifest = Manifest {
            format: FORMAT,
            artifact,
            soc: soc.part.into(),
            qnn_version,
            shared,
            shards,
            checksum: String::new(),
        };
        manifest.checksum = manifest.own_checksum();
        files::write(
            &folder.join(MANIFEST),
            serde_json::json!(manifest).to_string(),
        )?;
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
        let manifest: Manifest = std::fs::read(folder.join(MANIFEST))
            .ok()
            .and_then(|json| serde_json::from_slice(&json).ok())
            .ok_or_else(damaged)?;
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

    /// Changes whenever its files are copied or made anew, or QNN is.
    pub(crate) fn fingerprint(&self, runtime: &Runtime) -> String {
        let files = self
            .manifest
            .shards
            .iter()
            .flat_map(|shard| shard.files.keys());
        let stamps = files.map(|name| {
            self.folder
                .join(name)
                .metadata()
                .ok()
                .map(|file| (file.len(), file.modified().ok()))
        });
        checksum(
            format!(
                "{}{}{:?}",
                self.manifest.checksum,
                runtime.version,
                Vec::from_iter(stamps)
            )
            .as_bytes(),
        )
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
        let audits = || {
            self.manifest
                .shards
                .iter()
                .filter_map(|shard| Some(shard.graphs.last()?.audit))
        };
        GraphAudit {
            lpbq_tensors: audits().map(|audit| audit.lpbq_tensors).sum(),
            fp16_block_tensors: audits().map(|audit| audit.fp16_block_tensors).sum(),
            float_products: audits().map(|audit| audit.float_products).sum(),
        }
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
            artifact.plan.graph.clone(),
        )
    }
}
