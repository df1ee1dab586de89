//! A float32 checkpoint that `transformers` loads, so that anyone can score our weights with their own tools.
//!
//! Hadamards, which the graph applies at run time and `transformers` does not, are undone. Rotations that
//! are folded into weights on both sides stay, and a gain that was folded in becomes ones.

use std::collections::BTreeMap;
use std::rc::Rc;

use serde_json::json;

use crate::Result;
use crate::artifact::Artifact;
use crate::backend::cpu::Cpu;
use crate::backend::{Backend, Combine, Matrix};
use crate::graph::{Basis, Form, Graph, Node, Op, Weight, WeightId, codebook_tensors};
use crate::interpreter::rotation::basis_matrix;
use crate::io::Sink;
use crate::safetensors::Header;

/// Writes the checkpoint's files to the sinks that `create` makes.
pub async fn export(
    artifact: &Artifact,
    create: &dyn Fn(&str) -> Result<Rc<dyn Sink>>,
) -> Result<()> {
    /// Node holds no file of more than 4 GiB.
    const SHARD_BYTES: u64 = 4_000_000_000;
    export_in_shards(artifact, SHARD_BYTES, create).await
}

pub async fn export_in_shards(
    artifact: &Artifact,
    shard_bytes: u64,
    create: &dyn Fn(&str) -> Result<Rc<dyn Sink>>,
) -> Result<()> {
    let mut config = artifact.plan.config.to_hugging_face();
    if !artifact.plan.graph.is_codec() {
        let tokenizer = artifact.tokenizer().await?;
        let chat = &tokenizer.chat;
        config["eos_token_id"] = json!(chat.stop_tokens);
        let mut tokenizer_config = json!({ "tokenizer_class": "PreTrainedTokenizerFast" });
        tokenizer_config["chat_template"] = match &chat.tool_template {
            Some(for_tools) => json!([
                { "name": "default", "template": chat.template },
                { "name": "tool_use", "template": for_tools },
            ]),
            None => json!(chat.template),
        };
        for (name, token) in chat.tokens_by_name() {
            tokenizer_config[name] = json!(token);
        }
        let mut generation_config = chat.sampling.to_generation_config();
        generation_config["eos_token_id"] = json!(chat.stop_tokens);
        create("generation_config.json")?
            .append(format!("{generation_config:#}\n").as_bytes())
            .await?;
        create("tokenizer_config.json")?
            .append(format!("{tokenizer_config:#}\n").as_bytes())
            .await?;
        create("tokenizer.json")?
            .append(tokenizer.definition.as_bytes())
            .await?;
    }
    create("config.json")?
        .append(format!("{config:#}\n").as_bytes())
        .await?;
    let (shards, mut places) = (shards(&artifact.plan.graph, shard_bytes), BTreeMap::new());
    for (number, shard) in (1..).zip(&shards) {
        let file = match shards.len() {
            1 => "model.safetensors".into(),
            count => format!("model-{number:05}-of-{count:05}.safetensors"),
        };
        let gains = if number == 1 {
            gains(artifact).await?
        } else {
            BTreeMap::new()
        };
        let header = write_weights(artifact, shard, &gains, &*create(&file)?).await?;
        places.extend(header.tensors.into_keys().map(|name| (name, file.clone())));
    }
    if shards.len() > 1 {
        let index = json!({ "metadata": {}, "weight_map": places });
        create("model.safetensors.index.json")?
            .append(format!("{index:#}\n").as_bytes())
            .await?;
    }
    Ok(())
}

/// The trained weights, in order, in runs that each fill a file.
fn shards(graph: &Graph, shard_bytes: u64) -> Vec<Vec<(&Node, WeightId)>> {
    let (mut shards, mut room) = (Vec::<Vec<_>>::new(), 0);
    let weighted = graph
        .nodes
        .iter()
        .filter_map(|node| Some((node, node.weight()?)));
    for (node, id) in weighted.filter(|&(_, id)| graph.weights[id].source.is_some()) {
        let bytes = 4 * graph.weights[id].inputs as u64 * graph.weights[id].outputs as u64;
        match shards.last_mut().filter(|_| bytes <= room) {
            Some(shard) => shard.push((node, id)),
            None => {
                shards.push(vec![(node, id)]);
                room = shard_bytes;
            }
        }
        room = room.saturating_sub(bytes);
    }
    shards
}

async fn write_weights(
    artifact: &Artifact,
    trained: &[(&Node, WeightId)],
    gains: &BTreeMap<String, Vec<f32>>,
    sink: &dyn Sink,
) -> Result<Header> {
    let (backend, graph): (&dyn Backend, _) = (&Cpu, &artifact.plan.graph);
    let mut header = Header {
        metadata: [("format".into(), "pt".into())].into(),
        ..Header::default()
    };
    for &(node, id) in trained {
        match &graph.weights[id].form {
            Form::Codebooks(paths) => {
                let shape = [
                    graph.weights[id].outputs / paths.len(),
                    graph.weights[id].inputs,
                ];
                paths
                    .iter()
                    .for_each(|path| header.push(codebook_tensors(path)[0].clone(), "F32", &shape));
            }
            _ => header.push(
                format!("{}.weight", node.path),
                "F32",
                &dense(&graph.weights[id]).tensors()[0].1,
            ),
        }
    }
    gains
        .iter()
        .for_each(|(name, gain)| header.push(name.clone(), "F32", &[gain.len()]));
    sink.append(&header.to_bytes()).await?;

    for &(node, id) in trained {
        let (weight, packed) = (&graph.weights[id], artifact.weight(id).await?);
        let before = match gain_matrix_before(graph, node) {
            Some(id) => Some(backend.upload(
                artifact.weight(id).await?.decode(0..weight.inputs),
                weight.inputs,
            )),
            None => hadamard(weight.input_basis),
        };
        // A convolution's elements are in another order in a checkpoint, so it is gathered whole.
        let (reordered, mut whole) = (
            matches!(
                weight.form,
                Form::Convolution { .. } | Form::Transposed { .. }
            ),
            Vec::new(),
        );
        let balance = graph.balances.iter().find(|balance| {
            balance.readers == [id] && graph.weights[balance.makers[0]].tensors().is_empty()
        });
        let balance = match balance {
            Some(balance) => Some(backend.upload(
                artifact.weight(balance.makers[0]).await?.decode(0..1),
                weight.inputs,
            )),
            None => None,
        };
        for rows in weight.slices() {
            let values = packed
                .decode(rows)
                .into_iter()
                .map(|value| value / weight.factor)
                .collect();
            let mut values = backend.upload(values, weight.inputs);
            if let Some(square) = &before {
                values = backend.mix_runs(&values, square.view());
            }
            balance
                .iter()
                .for_each(|gain| backend.combine(&mut values, Combine::Multiply, gain));
            if let Some(square) = hadamard(weight.output_basis) {
                let by_input =
                    backend.mix_runs(&backend.copy(values.view().transposed()), square.view());
                values = backend.copy(by_input.view().transposed());
            }
            whole.extend(backend.read(&values).await?);
            if !reordered {
                sink.append(bytemuck::cast_slice(&std::mem::take(&mut whole)))
                    .await?;
            }
        }
        let (weight, mut stored) = (dense(weight), vec![0.0_f32; whole.len()]);
        for (index, value) in whole.into_iter().enumerate() {
            stored[weight
                .source_index(index / weight.inputs, index % weight.inputs)
                .expect("it is dense")] = value;
        }
        sink.append(bytemuck::cast_slice(&stored)).await?;
    }
    for gain in gains.values() {
        sink.append(bytemuck::cast_slice(gain)).await?;
    }
    Ok(header)
}

fn dense(weight: &Weight) -> Weight {
    match weight.form {
        Form::Transposed { stride, .. } => Weight {
            form: Form::Transposed {
                stride,
                depthwise: false,
            },
            ..weight.clone()
        },
        _ => weight.clone(),
    }
}

/// Each gain and bias, by its name in the checkpoint.
async fn gains(artifact: &Artifact) -> Result<BTreeMap<String, Vec<f32>>> {
    let (graph, mut gains) = (&artifact.plan.graph, BTreeMap::new());
    for (id, node, _) in artifact.plan.weights() {
        let gain = match node.op {
            Op::Gain(_) | Op::Bias(_) => Vec::from_iter(
                artifact
                    .weight(id)
                    .await?
                    .decode(0..1)
                    .iter()
                    .map(|value| value / graph.weights[id].factor),
            ),
            _ => vec![1.0; graph.weights[id].inputs],
        };
        let weight = &graph.weights[id];
        gains.extend(weight.gain.clone().map(|name| (name, gain)));
        gains.extend(
            weight
                .output_gain
                .clone()
                .map(|name| (name, vec![1.0; weight.outputs])),
        );
        if let Form::Codebooks(paths) = &weight.form {
            for path in paths {
                gains.insert(
                    codebook_tensors(path)[1].clone(),
                    vec![1.0; weight.outputs / paths.len()],
                );
                gains.insert(format!("{path}.initialized"), vec![1.0]);
            }
        }
    }
    Ok(gains)
}

/// The matrix that stands for the last gain before a shared table, when gains are folded.
fn gain_matrix_before(graph: &Graph, node: &Node) -> Option<usize> {
    match graph.producer(graph.unconverted(*node.inputs.first()?)).op {
        Op::Linear(id) if graph.weights[id].source.is_none() => Some(id),
        _ => None,
    }
}

fn hadamard(basis: Option<Basis>) -> Option<Matrix> {
    let (values, size) = basis_matrix(
        basis.filter(|basis| matches!(basis, Basis::Hadamard { .. }))?,
        0,
    );
    Some(Cpu.upload(values, size))
}
