//! Compares the HTP with the simulator piece by piece. Each piece gets the simulator's input, so no error carries on.

use std::ops::Range;

use hexquant_core::Result;
use hexquant_core::artifact::Artifact;
use hexquant_core::quant::Precision;
use hexquant_core::runtime::decibels;
use serde::Serialize;

use crate::compile::Job;
use crate::output::Scratch;
use crate::{CompileOptions, Compiled, Runtime, Soc};

#[derive(Clone, Debug, Serialize)]
pub struct Comparison {
    /// Such as "block 3 (model.layers.2.input_layernorm to model.layers.2.mlp.residual)".
    pub name: String,
    /// Signal to noise, at the median position. An encoder's codes have none.
    pub decibels: Option<f64>,
    pub agrees: bool,
}

/// Compares each block or, if `compiled` is given, each of its shards. It stops after the first that diverges.
pub async fn verify(
    runtime: &'static Runtime,
    artifact: &Artifact,
    soc: Soc,
    compiled: Option<&Compiled>,
    on_result: &dyn Fn(&Comparison),
) -> Result<Vec<Comparison>> {
    let (graph, stages) = (&artifact.plan.graph, artifact.plan.graph.stages());
    let context = artifact.language().ok().map(|_| 32);
    let shapes = &CompileOptions {
        context,
        ..Default::default()
    }
    .resolve(artifact)?
    .1[..1];
    compiled.map_or(Ok(()), Compiled::check_files)?;
    let trace = artifact
        .probe
        .trace(
            artifact,
            compiled.map_or(shapes[0], Compiled::shape).codebooks,
        )
        .await?;
    let pieces: Vec<_> = match compiled {
        Some(compiled) => compiled
            .manifest
            .shards
            .iter()
            .map(|shard| shard.nodes.clone())
            .collect(),
        None => stages.clone(),
    };
    let coarse = artifact
        .plan
        .choices
        .iter()
        .any(|choice| choice.kv.is_none() && choice.precision != Precision::Uint16);
    let mut comparisons = Vec::new();
    for (index, nodes) in pieces.iter().enumerate() {
        let scratch = Scratch::new()?;
        let mut shard = match compiled {
            Some(compiled) => compiled.load(runtime, artifact, index)?,
            None => {
                let job = Job {
                    runtime,
                    artifact,
                    soc,
                    shapes,
                    shared: false,
                };
                job.run(std::slice::from_ref(nodes), scratch.path(), &|_| ())
                    .await?
                    .load(runtime, artifact, 0)?
            }
        };
        let signal = |node: usize| {
            &trace.1[stages
                .iter()
                .take_while(|stage: &&Range<usize>| stage.end <= node)
                .count()]
        };
        let ((input, expected), positions, mut found) = (
            (signal(nodes.start), signal(nodes.end)),
            trace.0,
            Vec::new(),
        );
        let each = input.len() / positions;
        for (position, input) in (0..)
            .step_by(shard.width())
            .zip(input.chunks(shard.width() * each))
        {
            found.extend(shard.run(position, input.len() / each, input, 0..input.len() / each)?);
        }
        let rows = expected
            .chunks(expected.len() / positions)
            .zip(found.chunks(expected.len() / positions));
        let (decibels, agrees) = if graph.is_codec() && nodes.end == graph.decoder_start() {
            (
                None,
                2 * rows
                    .filter(|(expected, found)| expected[0] == found[0])
                    .count()
                    >= positions,
            )
        } else {
            let mut all: Vec<f64> = rows
                .map(|(expected, found)| decibels(expected, found))
                .collect();
            all.sort_by(f64::total_cmp);
            (
                Some(all[positions / 2]),
                all[positions / 2] >= if coarse { 10.0 } else { 20.0 },
            )
        };
        let [first, last] = [nodes.start, nodes.end - 1].map(|node| &graph.nodes[node].path);
        let name = format!(
            "{} {} ({first} to {last})",
            if compiled.is_some() { "shard" } else { "block" },
            index + 1
        );
        comparisons.push(Comparison {
            name,
            decibels,
            agrees,
        });
        on_result(&comparisons[index]);
        if !agrees {
            break;
        }
    }
    Ok(comparisons)
}
