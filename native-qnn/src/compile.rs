//! Compiles an artifact into context binaries, a shard at a time.

use std::collections::BTreeMap;
use std::ops::Range;
use std::path::Path;

use hexquant_core::artifact::Artifact;
use hexquant_core::export::onnx::{self, PREFILL_TOKENS, Shape};
use hexquant_core::graph::Op;
use hexquant_core::text::MAX_WINDOW_LEN;
use hexquant_core::{Result, ensure};

use crate::compiled::{CompiledGraph, CompiledShard, measure};
use crate::files::{self, DiskFile, names_in};
use crate::session::Sharing;
use crate::{Compiled, Runtime, Soc, provider_options};

/// What a compiled folder keeps of the artifact: its tokenizer, embeddings and probe.
pub(crate) const HOST_FILE: &str = "host.bin";
pub(crate) const DEFAULT_CONTEXT: usize = 2048;
/// QNN takes about ten times a graph's weights in memory to compile it.
const SHARD_BYTES: u64 = 420_000_000;
/// A phone has far less memory to compile in.
const DEVICE_SHARD_BYTES: u64 = 120_000_000;
/// What weights may take of the 3.5 GB that one process can address on the NPU.
const NPU_WEIGHT_BYTES: u64 = 3_000_000_000;
const LEAST_CONTEXT: usize = 32;
const MAX_PREFILL: usize = 256;

#[derive(Clone, Copy, Debug, Default)]
pub struct CompileOptions {
    /// Keeps prefill's and decode's weights apart, as the emulator needs.
    pub emulator: bool,
    /// Compiles as a Snapdragon must, in small shards and with no weights shared. On one, that is always so.
    pub on_device: bool,
    /// The tokens that the cache holds. The default is 2,048, or the model's limit.
    pub context: Option<usize>,
    /// The tokens of a prefill step. The default is 32.
    pub prefill: Option<usize>,
    /// The default keeps each under about 420 MB.
    pub shards: Option<usize>,
    /// For a codec. The default is 8.
    pub codebooks: Option<usize>,
}

impl CompileOptions {
    fn is_on_device(&self) -> bool {
        self.on_device || cfg!(target_arch = "aarch64")
    }

    /// On ARM, QNN's provider only logs a warning when it is asked to share, and gives each graph a copy.
    pub(crate) fn shares_weights(&self) -> bool {
        !self.emulator && !self.is_on_device()
    }

    /// Each shard's nodes, and the steps that every shard is compiled for.
    pub(crate) fn resolve(&self, artifact: &Artifact) -> Result<(Vec<Range<usize>>, Vec<Shape>)> {
        let graph = &artifact.plan.graph;
        if let Ok(config) = artifact.codec() {
            ensure!(
                self.context.or(self.prefill).or(self.shards).is_none(),
                Input,
                "a codec has no context, prefill or shards to choose"
            );
            let halves = vec![
                0..graph.decoder_start(),
                graph.decoder_start()..graph.nodes.len(),
            ];
            return Ok((
                halves,
                vec![Shape::codec(graph, config.codebooks(self.codebooks)?)],
            ));
        }
        ensure!(
            self.codebooks.is_none(),
            Input,
            "only a codec has codebooks"
        );
        let limit = max_context(artifact);
        let (context, prefill) = (
            self.context.unwrap_or(DEFAULT_CONTEXT.min(limit)),
            self.prefill.unwrap_or(PREFILL_TOKENS),
        );
        ensure!(
            (LEAST_CONTEXT..=limit).contains(&context),
            Input,
            "the context must be from {LEAST_CONTEXT} to {limit} tokens, not {context}"
        );
        ensure!(
            (2..=MAX_PREFILL).contains(&prefill),
            Input,
            "a prefill step must be from 2 to {MAX_PREFILL} tokens, not {prefill}"
        );
        let sizes = stage_sizes(artifact);
        let (shard_bytes, steps) = match self.is_on_device() {
            true => (
                DEVICE_SHARD_BYTES,
                unshared_steps(sizes.iter().sum(), prefill)
                    .map_err(|error| error.at(artifact.name()))?,
            ),
            false => (SHARD_BYTES, vec![prefill, 1]),
        };
        let shapes = steps
            .into_iter()
            .map(|tokens| Shape::language(tokens, context));
        Ok((
            split(graph.stages(), &sizes, self.shards, shard_bytes)?,
            shapes.collect(),
        ))
    }
}

/// The lengths of step to compile for, when each takes its own copy of the weights. Prefill's graph can decode too.
fn unshared_steps(weight_bytes: u64, prefill: usize) -> Result<Vec<usize>> {
    ensure!(
        weight_bytes <= NPU_WEIGHT_BYTES,
        Unsupported,
        "its {} MB of weights are more than one process can hold on the NPU. Quantize it with a smaller budget.",
        weight_bytes / 1_000_000
    );
    Ok(if 2 * weight_bytes <= NPU_WEIGHT_BYTES {
        vec![prefill, 1]
    } else {
        vec![prefill]
    })
}

pub(crate) fn max_context(artifact: &Artifact) -> usize {
    artifact
        .plan
        .config
        .max_positions()
        .clamp(LEAST_CONTEXT, MAX_WINDOW_LEN)
}

fn stage_sizes(artifact: &Artifact) -> Vec<u64> {
    let plan = &artifact.plan;
    let weights = |stage: &Range<usize>| {
        plan.graph.nodes[stage.start.max(1)..stage.end]
            .iter()
            .filter_map(|node| node.weight())
    };
    plan.graph
        .stages()
        .iter()
        .map(|stage| weights(stage).map(|id| plan.weight_bytes(id)).sum())
        .collect()
}

/// Cuts the model between blocks, so that the largest shard is as small as it can be.
fn split(
    stages: Vec<Range<usize>>,
    sizes: &[u64],
    wanted: Option<usize>,
    shard_bytes: u64,
) -> Result<Vec<Range<usize>>> {
    let total: u64 = sizes.iter().sum();
    let count = wanted.unwrap_or(stages.len().min(total.div_ceil(shard_bytes) as usize));
    ensure!(
        (1..=stages.len()).contains(&count),
        Input,
        "this model splits into 1 to {} shards, not {count}",
        stages.len()
    );
    let fill = |limit: u64| {
        let (mut shards, mut held) = (Vec::<Range<usize>>::new(), 0);
        for (index, (stage, size)) in stages.iter().zip(sizes).enumerate() {
            let needed_alone = stages.len() - index <= count.saturating_sub(shards.len());
            match shards.last_mut() {
                Some(shard) if held + size <= limit && !needed_alone => {
                    (shard.end, held) = (stage.end, held + size)
                }
                _ => {
                    shards.push(stage.clone());
                    held = *size;
                }
            }
        }
        shards
    };
    let limits = std::iter::successors(Some(total / count as u64), |limit| {
        Some(limit + limit / 64 + 1)
    });
    Ok(limits
        .map(fill)
        .find(|shards| shards.len() == count)
        .expect("a large enough limit fits"))
}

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
    let ((shards, shapes), mut all) = (options.resolve(artifact)?, Vec::new());
    artifact.verify().await?;
    artifact
        .write_stub(&*DiskFile::open_or_create(&output.join(HOST_FILE))?)
        .await?;
    for (index, &soc) in socs
        .iter()
        .enumerate()
        .filter(|&(index, soc)| !socs[..index].contains(soc))
    {
        let job = Job {
            runtime,
            artifact,
            soc,
            shapes: &shapes,
            shared: options.shares_weights(),
        };
        let on_progress = |share: f32| on_progress((index as f32 + share) / socs.len() as f32);
        all.push(
            job.run(&shards, &output.join(soc.part), &on_progress)
                .await?,
        );
    }
    Ok(all)
}

/// Compiles for one chip.
pub(crate) struct Job<'a> {
    pub runtime: &'a Runtime,
    pub artifact: &'a Artifact,
    pub soc: Soc,
    pub shapes: &'a [Shape],
    pub shared: bool,
}

impl Job<'_> {
    pub async fn run(
        &self,
        shards: &[Range<usize>],
        folder: &Path,
        on_progress: &dyn Fn(f32),
    ) -> Result<Compiled> {
        files::make_folder(folder)?;
        let mut compiled = Vec::new();
        for (index, nodes) in shards.iter().enumerate() {
            on_progress(index as f32 / shards.len() as f32);
            compiled.push(
                self.shard(&format!("shard{}-", index + 1), nodes.clone(), folder)
                    .await?,
            );
        }
        Compiled::seal(
            folder,
            self.artifact,
            self.soc,
            self.runtime,
            self.shared && self.shapes.len() > 1,
            compiled,
        )
    }

    async fn shard(
        &self,
        prefix: &str,
        nodes: Range<usize>,
        folder: &Path,
    ) -> Result<CompiledShard> {
        let own = self.artifact.plan.nodes().take(nodes.end).skip(nodes.start);
        let lpbq = own
            .filter(|(node, _)| matches!(node.op, Op::Linear(_)))
            .filter_map(|(_, choice)| choice.format?.block())
            .count();
        let mut programs = Vec::new();
        for &shape in self.shapes {
            programs.push((
                shape,
                onnx::lower(self.artifact, nodes.clone(), shape).await?,
            ));
        }
        let (_turn, mut graphs) = (self.runtime.turn(), Vec::new());
        for (
            index,
            (
                shape,
                onnx::Program {
                    model,
                    inputs,
                    outputs,
                },
            ),
        ) in programs.into_iter().enumerate()
        {
            let (file, sharing) = (
                format!("{prefix}step{}.onnx", shape.tokens),
                Sharing::of(self.shared, index, self.shapes.len()),
            );
            let audit = self.runtime.compile(
                &model,
                &provider_options(self.soc),
                &folder.join(&file),
                sharing,
            )?;
            graphs.push(CompiledGraph {
                file,
                shape,
                inputs,
                outputs,
                audit,
            });
        }
        // Only now, since a run of sharing that is left open would spoil the process's next one.
        graphs
            .iter()
            .try_for_each(|graph| graph.audit.require(lpbq).map(drop))?;
        let mut files = BTreeMap::new();
        for name in names_in(folder)
            .into_iter()
            .filter(|name| name.starts_with(prefix))
        {
            let measured = measure(&folder.join(&name))
                .map_err(|cause| files::unwritable(folder.display(), cause))?;
            files.insert(name, measured);
        }
        Ok(CompiledShard {
            nodes,
            graphs,
            files,
        })
    }
}

#[cfg(test)]
mod tests {
    use super::unshared_steps;

    #[test]
    fn a_device_compiles_no_more_copies_than_its_npu_can_hold() {
        assert_eq!(unshared_steps(900_000_000, 32).unwrap(), [32, 1]);
        assert_eq!(unshared_steps(1_800_000_000, 32).unwrap(), [32]);
        assert!(
            unshared_steps(4_200_000_000, 32)
                .unwrap_err()
                .message
                .contains("4200 MB")
        );
    }
}
