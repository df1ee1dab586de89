//! A float32 checkpoint that `transformers` loads, so that anyone can score our weights with their own tools.
//!
//! Hadamards, which the graph applies at run time and `transformers` does not, are undone. Rotations that
//! are folded into weights on both sides stay, and a gain that was folded in becomes ones.

use std::collections::BTreeMap;

use serde_json::{Value, json};

use super::{Create, write_json};
use crate::Result;
use crate::artifact::Artifact;
use crate::backend::cpu::Cpu;
use crate::backend::{Backend, Combine, Matrix};
use crate::graph::{Basis, CodebookTensors, Form, Network, Node, Op, Weight, WeightId};
use crate::io::Sink;
use crate::models::Placement;
use crate::order::map_of;
use crate::safetensors::Header;

/// Gains, biases and other vectors, by their names in the checkpoint.
type Vectors = BTreeMap<String, Vec<f32>>;

/// A matrix that came from the checkpoint, and the node that uses it. A tied table is listed once for each use.
#[derive(Clone, Copy)]
struct Trained<'a> {
    node: &'a Node,
    id: WeightId,
}

/// The matrices that a checkpoint stores as one tensor, one under another.
struct Fused<'a> {
    name: String,
    parts: Vec<(Trained<'a>, Option<&'a Placement>)>,
}

type Placements = BTreeMap<String, Placement>;

pub async fn export(artifact: &Artifact, create: &Create<'_>) -> Result<()> {
    /// Node holds no file of more than 4 GiB.
    const SHARD_BYTES: u64 = 4_000_000_000;
    export_in_shards(artifact, SHARD_BYTES, create).await
}

pub async fn export_in_shards(
    artifact: &Artifact,
    shard_bytes: u64,
    create: &Create<'_>,
) -> Result<()> {
    let network = &artifact.plan.network;
    let mut config = artifact.plan.config.to_hugging_face();
    if network.graphs.iter().any(|graph| graph.table().is_some()) {
        write_tokenizer(artifact, &mut config, create).await?;
    }
    write_json(create, "config.json", &config).await?;

    let placements = artifact.plan.config.placements();
    let shards = shards(network, fused(network, &placements), shard_bytes);
    let mut vectors = vectors(artifact).await?;
    for (name, vector) in &mut vectors {
        if let Some(placement) = placements.get(name) {
            *vector = placement.as_stored(vector);
        }
    }
    let mut places = BTreeMap::new();
    for (number, shard) in (1..).zip(&shards) {
        let file = match shards.len() {
            1 => "model.safetensors".into(),
            count => format!("model-{number:05}-of-{count:05}.safetensors"),
        };
        // The first file takes all of the vectors.
        let header = write_shard(
            artifact,
            shard,
            &std::mem::take(&mut vectors),
            &*create(&file)?,
        )
        .await?;
        places.extend(header.tensors.into_keys().map(|name| (name, file.clone())));
    }
    if shards.len() > 1 {
        let index = json!({ "metadata": {}, "weight_map": places });
        write_json(create, "model.safetensors.index.json", &index).await?;
    }
    Ok(())
}

/// Writes the tokenizer's files, and adds its stop tokens to `config`.
async fn write_tokenizer(
    artifact: &Artifact,
    config: &mut Value,
    create: &Create<'_>,
) -> Result<()> {
    let tokenizer = artifact.tokenizer().await?;
    let chat = &tokenizer.chat;
    config["eos_token_id"] = json!(chat.stop_tokens);

    let mut generation_config = chat.sampling.to_generation_config();
    generation_config["eos_token_id"] = json!(chat.stop_tokens);
    write_json(create, "generation_config.json", &generation_config).await?;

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
    write_json(create, "tokenizer_config.json", &tokenizer_config).await?;
    create("tokenizer.json")?
        .append(tokenizer.definition.as_bytes())
        .await
}

/// The trained matrices, in order.
fn fused<'a>(network: &'a Network, placements: &'a Placements) -> Vec<Fused<'a>> {
    let mut tensors: Vec<Fused> = Vec::new();
    for node in network.nodes() {
        let Some(id) = node.weight().filter(|&id| network[id].source.is_some()) else {
            continue;
        };
        let own_name = format!("{}.weight", node.path);
        let placement = placements.get(&own_name);
        let name = placement.map_or(own_name, |placement| placement.stored.clone());
        let part = (Trained { node, id }, placement);
        match tensors.last_mut() {
            Some(last) if last.name == name => last.parts.push(part),
            _ => tensors.push(Fused {
                name,
                parts: vec![part],
            }),
        }
    }
    tensors
}

/// Cuts the tensors into runs that each fill a file.
fn shards<'a>(network: &Network, tensors: Vec<Fused<'a>>, shard_bytes: u64) -> Vec<Vec<Fused<'a>>> {
    let mut shards: Vec<Vec<Fused>> = Vec::new();
    let mut room = 0;
    for tensor in tensors {
        let elements = tensor
            .parts
            .iter()
            .map(|(part, _)| network[part.id].elements());
        let bytes = elements.sum::<u64>() * size_of::<f32>() as u64;
        match shards.last_mut() {
            Some(shard) if bytes <= room => shard.push(tensor),
            _ => {
                shards.push(vec![tensor]);
                room = shard_bytes;
            }
        }
        room = room.saturating_sub(bytes);
    }
    shards
}

async fn write_shard(
    artifact: &Artifact,
    tensors: &[Fused<'_>],
    vectors: &Vectors,
    sink: &dyn Sink,
) -> Result<Header> {
    let mut header = Header {
        metadata: map_of([("format".into(), "pt".into())]),
        ..Header::default()
    };
    for Fused { name, parts } in tensors {
        let (first, placement) = parts[0];
        let weight = &artifact.plan.network[first.id];
        if let Form::Codebooks(paths) = &weight.form {
            let shape = [weight.outputs / paths.len(), weight.inputs];
            for path in paths {
                header.push(CodebookTensors::at(path).sums, "F32", &shape);
            }
        } else {
            let mut shape = dense(weight).source_shape();
            shape[0] = placement.map_or(shape[0], |placement| placement.stored_rows);
            header.push(name.clone(), "F32", &shape);
        }
    }
    let weights = artifact.plan.network.weights();
    for (name, vector) in vectors {
        let reader = weights
            .iter()
            .find(|weight| weight.gain.as_ref() == Some(name));
        match reader.and_then(Weight::taps) {
            Some(taps) => header.push(name.clone(), "F32", &[vector.len() / taps, 1, taps]),
            None => header.push(name.clone(), "F32", &[vector.len()]),
        }
    }
    sink.append(&header.to_bytes()).await?;
    for &(matrix, placement) in tensors.iter().flat_map(|tensor| &tensor.parts) {
        write_matrix(artifact, matrix, placement, sink).await?;
    }
    for vector in vectors.values() {
        sink.append(bytemuck::cast_slice(vector)).await?;
    }
    Ok(header)
}

async fn write_matrix(
    artifact: &Artifact,
    trained: Trained<'_>,
    placement: Option<&Placement>,
    sink: &dyn Sink,
) -> Result<()> {
    let weight = &artifact.plan.network[trained.id];
    let packed = artifact.weight(trained.id).await?;
    let undoing = Undoing::new(artifact, trained).await?;
    let restored = async |rows| undoing.apply(weight, packed.decode(rows)).await;
    if let Form::Convolution { .. } | Form::Transposed { .. } = weight.form {
        // A checkpoint has a convolution's elements in another order, so it is gathered whole.
        let dense = dense(weight);
        let mut stored = vec![0.0_f32; dense.outputs * dense.inputs];
        for rows in weight.slices() {
            let values = restored(rows.clone()).await?;
            for (row, values) in rows.zip(values.chunks(weight.inputs)) {
                for (col, &value) in values.iter().enumerate() {
                    stored[dense.source_index(row, col).expect("it leaves nothing out")] = value;
                }
            }
        }
        return sink.append(bytemuck::cast_slice(&stored)).await;
    }
    if let Some(placement) = placement.filter(|placement| placement.head.is_some()) {
        // A slice may end inside a head, whose rows change places.
        let stored = placement.as_stored(&restored(0..weight.outputs).await?);
        return sink.append(bytemuck::cast_slice(&stored)).await;
    }
    for rows in weight.slices() {
        sink.append(bytemuck::cast_slice(&restored(rows).await?))
            .await?;
    }
    Ok(())
}

/// What our graph does around a matrix at run time, and `transformers` does not. It is folded into the matrix.
struct Undoing {
    /// A Hadamard, or the matrix that stands for the last gain before a shared table.
    input_mixing: Option<Matrix>,
    /// A gain that exists only for balancing.
    input_gain: Option<Matrix>,
    output_mixing: Option<Matrix>,
}

impl Undoing {
    async fn new(artifact: &Artifact, Trained { node, id }: Trained<'_>) -> Result<Self> {
        let network = &artifact.plan.network;
        let weight = &network[id];
        let whole = async |id| -> Result<Matrix> {
            let packed = artifact.weight(id).await?;
            let values = packed.decode(0..packed.outputs());
            let unscaled = values.iter().map(|value| value / network[id].factor);
            Ok(Cpu.upload(unscaled.collect(), packed.inputs()))
        };
        let input_mixing = match gain_matrix_before(network, node) {
            Some(gain) => Some(whole(gain).await?),
            None => hadamard(weight.input_basis),
        };
        let input_gain = match balancing_gain_before(network, id) {
            Some(gain) => Some(whole(gain).await?),
            None => None,
        };
        Ok(Self {
            input_mixing,
            input_gain,
            output_mixing: hadamard(weight.output_basis),
        })
    }

    async fn apply(&self, weight: &Weight, mut rows: Vec<f32>) -> Result<Vec<f32>> {
        let backend: &dyn Backend = &Cpu;
        for value in &mut rows {
            *value /= weight.factor;
        }
        let mut rows = backend.upload(rows, weight.inputs);
        if let Some(square) = &self.input_mixing {
            rows = backend.mix_runs(&rows, square.view());
        }
        if let Some(gain) = &self.input_gain {
            backend.combine(&mut rows, Combine::Multiply, gain);
        }
        if let Some(square) = &self.output_mixing {
            let by_input = backend.copy(rows.view().transposed());
            let mixed = backend.mix_runs(&by_input, square.view());
            rows = backend.copy(mixed.view().transposed());
        }
        backend.read(&rows).await
    }
}

fn gain_matrix_before(network: &Network, node: &Node) -> Option<WeightId> {
    let input = network.unconverted(*node.inputs.first()?);
    match network[network.producer(input)].op {
        Op::Linear(id) if network[id].source.is_none() => Some(id),
        _ => None,
    }
}

/// The gain that balances this weight's input, if the checkpoint has no tensor to hold it.
fn balancing_gain_before(network: &Network, id: WeightId) -> Option<WeightId> {
    let balances = network
        .balances
        .iter()
        .filter(|balance| balance.readers == [id]);
    balances
        .map(|balance| balance.makers[0])
        .find(|&maker| network[maker].tensors().is_empty())
}

fn hadamard(basis: Option<Basis>) -> Option<Matrix> {
    let Basis::Hadamard { size } = basis? else {
        return None;
    };
    Some(Cpu.upload(Basis::hadamard_matrix(size), size))
}

/// The solver spreads a depthwise convolution's error over all channels, so it is exported as a full one.
fn dense(weight: &Weight) -> Weight {
    let mut dense = weight.clone();
    if let Form::Transposed { depthwise, .. } = &mut dense.form {
        *depthwise = false;
    }
    dense
}

async fn vectors(artifact: &Artifact) -> Result<Vectors> {
    let mut vectors = Vectors::new();
    for (id, node, _) in artifact.plan.weights() {
        let weight = &artifact.plan.network[id];
        if let Some(name) = &weight.gain {
            let mut vector = vec![1.0; weight.inputs];
            if let Op::Gain(_) | Op::Bias(_) = node.op {
                let values = artifact.weight(id).await?.decode(0..1);
                vector = values.iter().map(|value| value / weight.factor).collect();
            }
            match weight.gain_part {
                Some(part) => part.add_to(vectors.entry(name.clone()).or_default(), &vector),
                None => _ = vectors.insert(name.clone(), vector),
            }
        }
        if let Some(name) = &weight.output_gain {
            vectors.insert(name.clone(), vec![1.0; weight.outputs]);
        }
        if let Form::Codebooks(paths) = &weight.form {
            for path in paths {
                // With clusters of size one, the sums are the entries themselves.
                vectors.insert(
                    CodebookTensors::at(path).sizes,
                    vec![1.0; weight.outputs / paths.len()],
                );
                vectors.insert(format!("{path}.initialized"), vec![1.0]);
            }
        }
    }
    Ok(vectors)
}
