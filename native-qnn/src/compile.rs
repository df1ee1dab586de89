//! Compiles an artifact into context binaries, a shard at a time.

use std::collections::BTreeMap;
use std::path::Path;

use hexquant_core::Result;
use hexquant_core::artifact::Artifact;
use hexquant_core::export::onnx;
use hexquant_core::graph::{Op, Span};

use crate::compiled::{CompiledGraph, CompiledShard, measure};
use crate::files::{self, DiskFile, names_in};
use crate::layout::ShardLayout;
use crate::session::Sharing;
use crate::{CompileOptions, Compiled, Runtime, Soc, provider_options};

/// This file holds what a compiled folder keeps of the artifact: its tokenizer, embeddings and probe.
pub(crate) const HOST_FILE: &str = "host.bin";

/// Makes a folder that a runner needs nothing but QNN for, in the empty folder `output`. `on_progress` is told the
/// share that is done.
pub async fn compile(
    runtime: &Runtime,
    artifact: &Artifact,
    socs: &[Soc],
    options: CompileOptions,
    output: &Path,
    on_progress: &dyn Fn(f32),
) -> Result<Vec<Compiled>> {
    let layout = options.resolve(artifact)?;
    artifact.verify().await?;
    let host_file = DiskFile::open_or_create(&output.join(HOST_FILE))?;
    artifact.write_stub(&*host_file).await?;
    drop(host_file);

    let mut compiled = Vec::new();
    for (index, &soc) in socs.iter().enumerate() {
        // A chip has several names, so a list may hold it twice.
        if socs[..index].contains(&soc) {
            continue;
        }
        let job = Job {
            runtime,
            artifact,
            soc,
            shared: options.shares_weights(),
        };
        let folder = output.join(soc.part);
        let on_progress = |share: f32| on_progress((index as f32 + share) / socs.len() as f32);
        compiled.push(job.run(&layout.shards, &folder, &on_progress).await?);
    }
    Ok(compiled)
}

/// Compiles for one chip.
pub(crate) struct Job<'a> {
    pub runtime: &'a Runtime,
    pub artifact: &'a Artifact,
    pub soc: Soc,
    /// Whether a shard's graphs share their weights.
    pub shared: bool,
}

impl Job<'_> {
    pub async fn run(
        &self,
        shards: &[ShardLayout],
        folder: &Path,
        on_progress: &dyn Fn(f32),
    ) -> Result<Compiled> {
        files::make_folder(folder)?;
        let mut compiled = Vec::new();
        for (index, shard) in shards.iter().enumerate() {
            on_progress(index as f32 / shards.len() as f32);
            let prefix = format!("shard{}-", index + 1);
            compiled.push(self.shard(&prefix, shard, folder).await?);
        }
        Compiled::seal(
            folder,
            self.artifact,
            self.soc,
            self.runtime,
            self.shared && shards.iter().any(|shard| shard.shapes.len() > 1),
            compiled,
        )
    }

    /// Compiles some nodes for every shape, into files whose names start with `prefix`.
    async fn shard(
        &self,
        prefix: &str,
        shard: &ShardLayout,
        folder: &Path,
    ) -> Result<CompiledShard> {
        let nodes = shard.nodes;
        let mut programs = Vec::new();
        for &shape in &shard.shapes {
            programs.push(onnx::lower(self.artifact, nodes, shape).await?);
        }

        let _turn = self.runtime.turn();
        let options = provider_options(self.soc);
        let mut graphs = Vec::new();
        for (index, (&shape, program)) in shard.shapes.iter().zip(programs).enumerate() {
            let file = format!("{prefix}step{}-context{}.onnx", shape.tokens, shape.past);
            let path = folder.join(&file);
            let sharing = Sharing::of(self.shared, index, shard.shapes.len());
            let audit = self
                .runtime
                .compile(&program.model, &options, &path, sharing)?;
            graphs.push(CompiledGraph {
                file,
                shape,
                inputs: program.inputs,
                outputs: program.outputs,
                audit,
            });
        }

        // The audits wait for the last graph, since sharing that is left open would spoil the process's next compile.
        let lpbq_weights = self.count_lpbq_weights(nodes);
        for graph in &graphs {
            graph.audit.require(lpbq_weights)?;
        }
        Ok(CompiledShard {
            nodes,
            graphs,
            files: measure_files(folder, prefix)?,
        })
    }

    fn count_lpbq_weights(&self, nodes: Span) -> usize {
        let own = self.artifact.plan.nodes_in(nodes);
        own.filter(|(node, _)| matches!(node.op, Op::Linear(_)))
            .filter_map(|(_, choice)| choice.format?.group_len())
            .count()
    }
}

/// The length and checksum of each file whose name starts with `prefix`.
fn measure_files(folder: &Path, prefix: &str) -> Result<BTreeMap<String, (u64, String)>> {
    let mut measures = BTreeMap::new();
    for name in names_in(folder) {
        if name.starts_with(prefix) {
            let measured = measure(&folder.join(&name))
                .map_err(|cause| files::unwritable(folder.display(), cause))?;
            measures.insert(name, measured);
        }
    }
    Ok(measures)
}
