//! Writes a folder of ONNX graphs, with all that a host needs to feed them.

use serde_json::{Value, json};

use super::{PREFILL_TOKENS, Shape, lower};
use crate::artifact::Artifact;
use crate::export::{Create, write_json};
use crate::graph::{Extent, Network, WeightId};
use crate::safetensors::Header;
use crate::text::MAX_WINDOW_LEN;
use crate::{Result, ensure};

pub async fn export(
    artifact: &Artifact,
    context: usize,
    codebooks: Option<usize>,
    create: &Create<'_>,
) -> Result<()> {
    ensure!(
        (1..=MAX_WINDOW_LEN).contains(&context),
        Input,
        "the context must be from 1 to {MAX_WINDOW_LEN}"
    );
    let codebooks = artifact.plan.config.codebooks(codebooks)?;
    let network = &artifact.plan.network;
    let mut interface = positions_interface(network);
    for graph in &network.graphs {
        let steps = match graph.extent {
            Extent::Context => vec![
                ("prefill", Shape::in_context(PREFILL_TOKENS, context)),
                ("decode", Shape::in_context(1, context)),
            ],
            Extent::Endless => vec![(graph.name, Shape::endless(network, codebooks))],
        };
        for (name, shape) in steps {
            let lowered = lower(artifact, graph.nodes, shape).await?;
            create(&format!("{name}.onnx"))?
                .append(&lowered.model)
                .await?;
            interface[name] = json!({
                "tokens": shape.tokens,
                "past": shape.past,
                "inputs": lowered.inputs,
                "outputs": lowered.outputs,
            });
        }
        if let Some(table) = graph.table() {
            let tokenizer = artifact.tokenizer().await?;
            interface["chat"] = json!(tokenizer.chat);
            create("tokenizer.json")?
                .append(tokenizer.definition.as_bytes())
                .await?;
            write_embeddings(artifact, table, create).await?;
        }
    }
    write_json(create, "interface.json", &interface).await
}

/// What a host needs to fill the ports of RoPE and of the masks. A port's `index` is a place in the two lists.
fn positions_interface(network: &Network) -> Value {
    let ropes = Vec::from_iter(network.ropes.iter().map(|rope| &rope.frequencies));
    let windows = Vec::from_iter(network.masks().into_iter().map(|mask| mask.window()));
    json!({
        "rotary_frequencies": ropes.first(),
        "attention_window": windows.first(),
        "ropes": ropes,
        "attention_windows": windows,
    })
}

async fn write_embeddings(artifact: &Artifact, id: WeightId, create: &Create<'_>) -> Result<()> {
    let table = artifact.weight(id).await?;
    let mut header = Header::default();
    header.push(
        "embeddings".into(),
        "F32",
        &[table.outputs(), table.inputs()],
    );
    let sink = create("embeddings.safetensors")?;
    sink.append(&header.to_bytes()).await?;
    for rows in artifact.plan.network[id].slices() {
        sink.append(bytemuck::cast_slice(&table.decode(rows)))
            .await?;
    }
    Ok(())
}
