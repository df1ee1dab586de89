//! A float32 checkpoint that `transformers` loads, so that anyone can score our weights with their own tools.
//!
//! It stays in the rotated basis, with gains of one. What the graph does at run time and `transformers`
//! does not, a Hadamard or the final gain, is folded into the weight that follows it.

use std::collections::BTreeSet;
use std::rc::Rc;

use serde_json::json;

use crate::Result;
use crate::artifact::Artifact;
use crate::backend::cpu::Cpu;
use crate::backend::{Backend, Matrix};
use crate::graph::{Basis, Node, Op};
use crate::interpreter::rotation::basis_matrix;
use crate::io::Sink;
use crate::safetensors::Header;

/// Writes the checkpoint's files to the sinks that `create` makes.
pub async fn export(artifact: &Artifact, create: &dyn Fn(&str) -> Result<Rc<dyn Sink>>) -> Result<()> {
    let tokenizer = artifact.tokenizer().await?;
    let chat = &tokenizer.chat;
    let mut config = artifact.plan.config.to_hugging_face();
    config["eos_token_id"] = json!(chat.stop_tokens);
    let tokenizer_config = json!({
        "tokenizer_class": "PreTrainedTokenizerFast",
        "chat_template": chat.template,
        "bos_token": chat.bos_token,
        "eos_token": chat.eos_token,
    });
    create("config.json")?.append(format!("{config:#}\n").as_bytes()).await?;
    create("tokenizer_config.json")?.append(format!("{tokenizer_config:#}\n").as_bytes()).await?;
    create("tokenizer.json")?.append(tokenizer.definition.as_bytes()).await?;
    write_weights(artifact, &*create("model.safetensors")?).await
}

async fn write_weights(artifact: &Artifact, sink: &dyn Sink) -> Result<()> {
    let (backend, graph): (&dyn Backend, _) = (&Cpu, &artifact.plan.graph);
    let trained = || {
        graph
            .nodes
            .iter()
            .filter_map(|node| Some((node, node.weight()?)))
            .filter(|&(_, id)| graph.weights[id].source.is_some())
    };
    let gains: BTreeSet<_> =
        graph.weights.iter().filter_map(|weight| Some((weight.gain.clone()?, weight.inputs))).collect();
    let mut header = Header { metadata: [("format".into(), "pt".into())].into(), ..Header::default() };
    for (node, id) in trained() {
        header.push(format!("{}.weight", node.path), "F32", &[graph.weights[id].outputs, graph.weights[id].inputs]);
    }
    gains.iter().for_each(|(name, width)| header.push(name.clone(), "F32", &[*width]));
    sink.append(&header.to_bytes()).await?;

    for (node, id) in trained() {
        let (weight, packed, before) =
            (&graph.weights[id], artifact.weight(id).await?, mixing_before(artifact, node).await?);
        for rows in weight.slices() {
            let values = packed.decode(rows).into_iter().map(|value| value / weight.factor).collect();
            let values = backend.upload(values, weight.inputs);
            let values = if let Some(square) = &before { backend.mix_runs(&values, square.view()) } else { values };
            sink.append(bytemuck::cast_slice(&backend.read(&values).await?)).await?;
        }
    }
    for (_, width) in gains {
        sink.append(bytemuck::cast_slice(&vec![1.0_f32; width])).await?;
    }
    Ok(())
}

/// The square matrix that the graph applies to this node's input, and the original model does not.
async fn mixing_before(artifact: &Artifact, node: &Node) -> Result<Option<Matrix>> {
    let graph = &artifact.plan.graph;
    let (values, size) = match node.inputs.first().map(|&input| graph.producer(graph.unconverted(input)).op) {
        Some(Op::Hadamard { size }) => basis_matrix(Basis::Hadamard { size }, 0),
        Some(Op::Linear(id)) if graph.weights[id].source.is_none() => {
            let packed = artifact.weight(id).await?;
            (packed.decode(0..packed.outputs()), packed.inputs())
        }
        _ => return Ok(None),
    };
    Ok(Some(Cpu.upload(values, size)))
}
