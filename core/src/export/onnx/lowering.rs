//! Walks some nodes of a graph, and lowers each in turn.

use std::collections::HashMap;

use super::attention::{self, AttentionEncodings, Cached};
use super::builder::{Builder, Value};
use super::operators::{self, Norm};
use super::{Port, Quantized, Role, Shape, codec, past};
use crate::graph::{Bounds, CacheKind, EdgeId, Extent, Mask, Network, Node, Op, Signal, Span};
use crate::quant::{Affine, Encoding, Precision};
use crate::{Result, error};

/// An ONNX model, and its ports.
pub struct Lowered {
    pub model: Vec<u8>,
    pub inputs: Vec<Port>,
    pub outputs: Vec<Port>,
}

/// Lowers a whole graph, or some of its [`Network::segments`].
pub async fn lower(source: &dyn Quantized, nodes: Span, shape: Shape) -> Result<Lowered> {
    let network = &*source.plan().network;
    let mut lowering = Lowering {
        source,
        network,
        shape,
        builder: Builder::default(),
        values: HashMap::new(),
        caches: HashMap::new(),
    };
    lowering.add_hidden_input(nodes)?;
    for node in &network[nodes] {
        lowering.node(node).await?;
    }
    lowering.add_output(nodes);

    let builder = lowering.builder;
    let inputs = builder.inputs.clone();
    let outputs = builder.outputs.clone();
    let name = format!(
        "nodes_{}_to_{}_for_{}",
        nodes.start.index(),
        nodes.end.index(),
        shape.tokens
    );
    let model = builder.finish(&name).map_err(|len| {
        error!(
            Unsupported,
            "{}: its graph takes {len} bytes, and ONNX allows 2 GB. Split it with `hexquant compile`.",
            source.name()
        )
    })?;
    Ok(Lowered {
        model,
        inputs,
        outputs,
    })
}

struct Lowering<'a> {
    source: &'a dyn Quantized,
    network: &'a Network,
    shape: Shape,
    builder: Builder,
    /// Each value is `[1, rows, width]`.
    values: HashMap<EdgeId, Value>,
    caches: HashMap<EdgeId, Cached>,
}

impl Lowering<'_> {
    fn shape_of(&self, edge: EdgeId) -> [usize; 3] {
        let edge = &self.network[edge];
        [1, self.shape.tokens * edge.rate, edge.width]
    }

    /// Takes in the edge that earlier nodes made, if there is one. Codes have ports of their own.
    fn add_hidden_input(&mut self, nodes: Span) -> Result<()> {
        let mut live = self.network.live_before(nodes.start);
        live.retain(|&edge| self.network[edge].bounds != Bounds::Codes);
        match live[..] {
            [] => {}
            [edge] => {
                let encoding = self.source.encodings().edge(edge);
                let value = self.builder.input(
                    "hidden.in".into(),
                    Role::Hidden,
                    &self.shape_of(edge),
                    encoding,
                );
                self.values.insert(edge, value);
            }
            _ => return Err(self.unsupported("a graph with several inputs")),
        }
        Ok(())
    }

    fn add_output(&mut self, nodes: Span) {
        let signal = self.network.output_of(nodes).unwrap_or(Signal::Features);
        let (name, role) = match signal {
            // The search has made an output of each codebook's codes.
            Signal::Codes => return,
            Signal::Samples => ("audio", Role::Audio),
            Signal::Logits => ("logits", Role::Logits),
            Signal::Features | Signal::Tokens { .. } => ("hidden.out", Role::Hidden),
        };
        let value = self.values[&self.network[nodes.last()].output].clone();
        self.builder.output(name.into(), role, value);
    }

    fn unsupported(&self, what: &str) -> crate::Error {
        error!(
            Unsupported,
            "{}: {what} can't be lowered for the HTP",
            self.source.name()
        )
    }

    async fn node(&mut self, node: &Node) -> Result<()> {
        self.builder.scope.clone_from(&node.path);
        match node.op {
            Op::Search(search) => {
                let table = self.source.weight(search.table).await?;
                let latents = codec::Latents {
                    first: self.values[&node.inputs[0]].clone(),
                    others: self.values[&node.inputs[1]].clone(),
                };
                let edges = Vec::from_iter(
                    (0..self.shape.codebooks).map(|codebook| search.edges(codebook)),
                );
                codec::search(
                    &mut self.builder,
                    latents,
                    &self.network[search.table],
                    &table,
                    &edges,
                    self.source.encodings(),
                );
            }
            Op::Cache {
                head_size,
                holds,
                mask,
            } => {
                let input = &self.values[&node.inputs[0]];
                let encoding = self.source.encodings().cache(node.output);
                let is_keys = holds == CacheKind::Keys;
                let cached = attention::cache(
                    &mut self.builder,
                    self.shape.cache_len(mask),
                    input,
                    encoding,
                    head_size,
                    is_keys,
                );
                self.caches.insert(node.output, cached);
            }
            Op::Attention {
                mask,
                cap,
                scores,
                probabilities,
                ..
            } => {
                let output = self.attention(node, mask, cap, scores, probabilities)?;
                self.values.insert(node.output, output);
            }
            _ => {
                let output = self.plain_node(node).await?;
                self.values.insert(node.output, output);
            }
        }
        Ok(())
    }

    /// Lowers a node that reads plain values and makes one.
    async fn plain_node(&mut self, node: &Node) -> Result<Value> {
        let shape = self.shape_of(node.output);
        let Self {
            source,
            network,
            builder,
            values,
            ..
        } = self;
        let encoding = source.encodings().edge(node.output);
        let input = |index: usize| &values[&node.inputs[index]];
        Ok(match node.op {
            Op::Embed(_) => builder.input("embeddings".into(), Role::Embeddings, &shape, encoding),
            Op::Audio => builder.input("audio".into(), Role::Audio, &shape, encoding),
            Op::Linear(weight) => {
                let mut rows = codec::rows_for(builder, input(0), &network[weight]);
                if source.plan().rough_head() == Some(weight) {
                    rows = builder.output("head_input".into(), Role::HeadInput, rows);
                }
                let packed = source.plan().for_npu(weight, source.weight(weight).await?);
                let product = builder.linear(&rows, &packed, encoding);
                builder.reshape(&product, &shape)
            }
            Op::History { rows, padding } => match network.first_graph().extent {
                Extent::Context => past::cached_history(builder, input(0), rows),
                Extent::Endless => codec::history(builder, input(0), rows, padding),
            },
            Op::Earlier { distance } => {
                past::earlier(builder, input(0), distance, self.shape.tokens)
            }
            Op::Lookup { table, codebooks } => {
                let packed = source.weight(table).await?;
                let used = codebooks.among(self.shape.codebooks);
                codec::look_up(
                    builder,
                    &network[table],
                    &packed,
                    used,
                    self.shape.tokens,
                    encoding,
                )
            }
            Op::LayerNorm { epsilon } => {
                operators::norm(builder, Norm::Layer, input(0), epsilon, encoding)
            }
            Op::RmsNorm { epsilon, size } => {
                operators::rms_norm(builder, input(0), size, epsilon, encoding)
            }
            Op::Gain(weight) => operators::with_vector(
                builder,
                "Mul",
                input(0),
                &source.weight(weight).await?,
                encoding,
            ),
            Op::Bias(weight) => operators::with_vector(
                builder,
                "Add",
                input(0),
                &source.weight(weight).await?,
                encoding,
            ),
            Op::Add => builder.binary("Add", input(0), input(1), encoding),
            Op::Mul => builder.binary("Mul", input(0), input(1), encoding),
            Op::Activation(function) => {
                operators::activation(builder, function, input(0), encoding)
            }
            Op::Convert => builder.convert(input(0), encoding),
            Op::Rotary { rope, phase } => operators::rotary(
                builder,
                input(0),
                rope,
                network[rope].head_size(),
                phase,
                encoding,
            ),
            Op::Hadamard { size } => {
                operators::hadamard(builder, input(0), size, self.shape.tokens, encoding)?
            }
            Op::Search(_) | Op::Cache { .. } | Op::Attention { .. } => {
                unreachable!("these are lowered apart")
            }
        })
    }

    fn attention(
        &mut self,
        node: &Node,
        mask: Mask,
        cap: Option<f32>,
        scores: EdgeId,
        probabilities: EdgeId,
    ) -> Result<Value> {
        let keys = self.caches.get(&node.inputs[1]);
        let values = self.caches.get(&node.inputs[2]);
        let (Some(keys), Some(values)) = (keys, values) else {
            return Err(self.unsupported("attention that has no cache"));
        };
        if mask == Mask::Full {
            return Err(self.unsupported("attention that sees later positions"));
        }
        let encodings = self.source.encodings();
        let scores = encodings.edge(scores);
        let encodings = AttentionEncodings {
            scores,
            probabilities: encodings.edge(probabilities),
            output: encodings.edge(node.output),
            mask: self.mask_encoding(scores.precision()),
            cap,
        };
        let mask_index = self
            .network
            .masks()
            .iter()
            .position(|&known| known == mask)
            .expect("every mask is listed");
        let queries = &self.values[&node.inputs[0]];
        Ok(attention::attention(
            &mut self.builder,
            queries,
            [keys, values],
            mask_index,
            self.shape,
            encodings,
        ))
    }

    /// Layers share a mask, so it must reach from the top of any layer's scores to the bottom.
    fn mask_encoding(&self, precision: Precision) -> Encoding {
        let mut depth = 0.0_f32;
        for (id, edge) in self.network.edges() {
            if edge.bounds == Bounds::Scores
                && let Encoding::Affine(grid) = self.source.encodings().edge(id)
            {
                let (lowest, highest) = grid.range();
                depth = depth.max(highest - lowest);
            }
        }
        precision.encoding(|max_code| Affine::spanning(-depth, 0.0, max_code))
    }
}
