//! Lowers an artifact to static-shape QDQ ONNX, in the forms that QNN's HTP backend computes correctly.

mod attention;
mod builder;
mod codec;
mod port;
mod proto;

use std::collections::HashMap;
use std::ops::Range;
use std::rc::Rc;

use serde::{Deserialize, Serialize};
use serde_json::json;

use self::attention::{AttentionEncodings, Cached};
use self::builder::{Builder, Value};
pub use self::port::{Port, Role};
use self::proto::Attribute;
use crate::artifact::Artifact;
use crate::graph::{Basis, Bounds, EdgeId, Function, Graph, Node, Op, Phase};
use crate::interpreter::rotation::basis_matrix;
use crate::io::Sink;
use crate::quant::{Affine, Encoding, PackedWeight, Precision, WeightBits, WeightFormat};
use crate::safetensors::Header;
use crate::text::MAX_WINDOW_LEN;
use crate::{Result, ensure, error};

/// The tokens that the prefill graph takes at once.
pub const PREFILL_TOKENS: usize = 32;

/// Prefill and decode differ only in `tokens`, so they read the same cache buffers.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Shape {
    /// The positions of a step: tokens, or frames.
    pub tokens: usize,
    /// The rows that the cache inputs hold.
    pub past: usize,
    /// How many of a codec's are in use.
    pub codebooks: usize,
}

impl Shape {
    pub fn language(tokens: usize, past: usize) -> Self {
        Self {
            tokens,
            past,
            codebooks: 0,
        }
    }

    /// One frame, with a cache that holds the attention window.
    pub fn codec(graph: &Graph, codebooks: usize) -> Self {
        Self {
            tokens: 1,
            past: graph.attention_window().next_multiple_of(32),
            codebooks,
        }
    }
}

pub struct Program {
    pub model: Vec<u8>,
    pub inputs: Vec<Port>,
    pub outputs: Vec<Port>,
}

/// Lowers whole blocks: a language model or a shard of it, or a codec's encoder or decoder.
pub async fn lower(artifact: &Artifact, nodes: Range<usize>, shape: Shape) -> Result<Program> {
    let (graph, mut builder, mut values) =
        (&artifact.plan.graph, Builder::default(), HashMap::new());
    if let Some(edge) = graph.nodes[..nodes.start]
        .last()
        .map(|node| node.output)
        .filter(|&edge| graph.edges[edge].bounds != Bounds::Codes)
    {
        let (size, encoding) = (
            [
                1,
                shape.tokens * graph.edges[edge].rate,
                graph.edges[edge].width,
            ],
            artifact.encodings.edge(edge),
        );
        values.insert(
            edge,
            builder.input("hidden.in".into(), Role::Hidden, &size, encoding),
        );
    }
    let mut lowering = Lowering {
        artifact,
        shape,
        builder,
        values,
        caches: HashMap::new(),
    };
    for node in &graph.nodes[nodes.clone()] {
        lowering.node(node).await?;
    }
    let Lowering {
        mut builder,
        mut values,
        ..
    } = lowering;
    let (name, role) = match (graph.is_codec(), nodes.end == graph.nodes.len()) {
        (true, true) => ("audio", Role::Audio),
        (false, true) => ("logits", Role::Logits),
        (_, false) => ("hidden.out", Role::Hidden),
    };
    // An encoder ends in codes, which are outputs already.
    if let Some(value) = values.remove(&graph.nodes[nodes.end - 1].output) {
        builder.output(name.into(), role, value);
    }
    let (inputs, outputs) = (builder.inputs.clone(), builder.outputs.clone());
    let model =
        builder.finish(&format!("nodes_{}_to_{}_for_{}", nodes.start, nodes.end, shape.tokens)).map_err(|len| {
            error!(
                Unsupported,
                "{}: its graph takes {len} bytes, and ONNX allows 2 GB. Split it with `hexquant compile`.",
                artifact.name()
            )
        })?;
    Ok(Program {
        model,
        inputs,
        outputs,
    })
}

/// Writes both graphs, what their ports mean, and what the host needs to feed them.
pub async fn export(
    artifact: &Artifact,
    context: usize,
    codebooks: Option<usize>,
    create: &dyn Fn(&str) -> Result<Rc<dyn Sink>>,
) -> Result<()> {
    ensure!(
        (1..=MAX_WINDOW_LEN).contains(&context),
        Input,
        "the context must be from 1 to {MAX_WINDOW_LEN}"
    );
    let (graph, end) = (&artifact.plan.graph, artifact.plan.graph.nodes.len());
    let mut interface = json!({ "rotary_frequencies": graph.rotary_frequencies });
    interface["attention_window"] =
        json!(Some(graph.attention_window()).filter(|&window| window < usize::MAX));
    let (parts, tokenizer) = match artifact.codec() {
        Ok(config) => {
            let (shape, middle) = (
                Shape::codec(graph, config.codebooks(codebooks)?),
                graph.decoder_start(),
            );
            (
                [
                    ("encoder", 0..middle, shape),
                    ("decoder", middle..end, shape),
                ],
                None,
            )
        }
        Err(_) => {
            let part = |(name, tokens)| (name, 0..end, Shape::language(tokens, context));
            (
                [("prefill", PREFILL_TOKENS), ("decode", 1)].map(part),
                Some(artifact.tokenizer().await?),
            )
        }
    };
    for (name, nodes, shape) in parts {
        let Program {
            model,
            inputs,
            outputs,
        } = lower(artifact, nodes, shape).await?;
        create(&format!("{name}.onnx"))?.append(&model).await?;
        interface[name] = json!({ "tokens": shape.tokens, "past": shape.past, "inputs": inputs, "outputs": outputs });
    }
    tokenizer
        .iter()
        .for_each(|tokenizer| interface["chat"] = json!(tokenizer.chat));
    create("interface.json")?
        .append(format!("{interface:#}\n").as_bytes())
        .await?;
    let Some(tokenizer) = tokenizer else {
        return Ok(());
    };
    create("tokenizer.json")?
        .append(tokenizer.definition.as_bytes())
        .await?;

    let (id, sink, mut header) = (
        graph.embedding_weight(),
        create("embeddings.safetensors")?,
        Header::default(),
    );
    let table = artifact.weight(id).await?;
    header.push(
        "embeddings".into(),
        "F32",
        &[table.outputs(), table.inputs()],
    );
    sink.append(&header.to_bytes()).await?;
    for rows in graph.weights[id].slices() {
        sink.append(bytemuck::cast_slice(&table.decode(rows)))
            .await?;
    }
    Ok(())
}

struct Lowering<'a> {
    artifact: &'a Artifact,
    shape: Shape,
    builder: Builder,
    /// Each is `[1, rows, width]`.
    values: HashMap<EdgeId, Value>,
    caches: HashMap<EdgeId, Cached>,
}

impl Lowering<'_> {
    async fn node(&mut self, node: &Node) -> Result<()> {
        let (graph, encodings) = (&self.artifact.plan.graph, &self.artifact.encodings);
        let (encoding, edge) = (encodings.edge(node.output), &graph.edges[node.output]);
        let shape = [1, self.shape.tokens * edge.rate, edge.width];
        let (builder, input) = (&mut self.builder, |index: usize| {
            &self.values[&node.inputs[index]]
        });
        builder.scope.clone_from(&node.path);
        let output = match node.op {
            Op::Embed(_) => builder.input("embeddings".into(), Role::Embeddings, &shape, encoding),
            Op::Audio => builder.input("audio".into(), Role::Audio, &shape, encoding),
            Op::Linear(weight) => {
                let rows = codec::rows_for(builder, input(0), &graph.weights[weight]);
                let product = builder.linear(&rows, &self.artifact.weight(weight).await?, encoding);
                builder.reshape(&product, &shape)
            }
            Op::History { rows, repeat } => codec::history(builder, input(0), rows, repeat),
            Op::Search {
                table, first_edge, ..
            } => {
                let stage =
                    |index| [0, 1].map(|part| encodings.edge(first_edge + 2 * index + part));
                let (stages, packed) = (
                    Vec::from_iter((0..self.shape.codebooks).map(stage)),
                    self.artifact.weight(table).await?,
                );
                codec::search(
                    builder,
                    [0, 1].map(|index| input(index).clone()),
                    &graph.weights[table],
                    &packed,
                    &stages,
                );
                return Ok(());
            }
            Op::Lookup { table, first } => {
                let (used, packed) = (
                    if first { 0..1 } else { 1..self.shape.codebooks },
                    self.artifact.weight(table).await?,
                );
                codec::look_up(
                    builder,
                    &graph.weights[table],
                    &packed,
                    used,
                    shape[1],
                    encoding,
                )
            }
            Op::LayerNorm { epsilon } => {
                norm(builder, "LayerNormalization", input(0), epsilon, encoding)
            }
            Op::Gain(weight) | Op::Bias(weight) => {
                let row = self.artifact.weight(weight).await?;
                let grid = |max_code: u16| {
                    Affine::symmetric(row.scales()[0] * f32::from(max_code / 2), max_code)
                };
                let values = row.decode(0..1).repeat(shape[2] / row.inputs());
                let constant = builder.constant(&values, encoding.precision().encoding(grid));
                builder.binary(
                    if node.op == Op::Bias(weight) {
                        "Add"
                    } else {
                        "Mul"
                    },
                    input(0),
                    &constant,
                    encoding,
                )
            }
            Op::RmsNorm { epsilon, size } if size < shape[2] => {
                let runs = builder.reshape(input(0), &[1, shape[1] * shape[2] / size, size]);
                let normed = norm(builder, "RMSNormalization", &runs, epsilon, encoding);
                builder.reshape(&normed, &shape)
            }
            Op::RmsNorm { epsilon, .. } => {
                norm(builder, "RMSNormalization", input(0), epsilon, encoding)
            }
            Op::Add => builder.binary("Add", input(0), input(1), encoding),
            Op::Mul => builder.binary("Mul", input(0), input(1), encoding),
            Op::Activation(function) => {
                let op = match function {
                    Function::Sigmoid => "Sigmoid",
                    Function::Elu => "Elu",
                    Function::Gelu => "Gelu",
                };
                builder.op(op, &[input(0)], Vec::new(), &shape, encoding)
            }
            Op::Convert => builder.convert(input(0), encoding),
            Op::Rotary(phase) => rotary(
                builder,
                input(0),
                phase,
                2 * graph.rotary_frequencies.len(),
                encoding,
            ),
            Op::Hadamard { size } => mix_runs(
                builder,
                input(0),
                &hadamard(size, encoding.precision())?,
                encoding,
            ),
            Op::Cache { head_size } => {
                let keys = graph.nodes.iter().any(|reader| {
                    matches!(reader.op, Op::Attention { .. }) && reader.inputs[1] == node.output
                });
                let cached = attention::cache(
                    builder,
                    self.shape,
                    input(0),
                    encodings.cache(node.output),
                    head_size,
                    keys,
                );
                self.caches.insert(node.output, cached);
                return Ok(());
            }
            Op::Attention {
                scores,
                probabilities,
                ..
            } => {
                let (scores, probabilities) =
                    (encodings.edge(scores), encodings.edge(probabilities));
                let mask = mask_encoding(self.artifact, scores.precision());
                let cached = [1, 2].map(|index| &self.caches[&node.inputs[index]]);
                attention::attention(
                    builder,
                    input(0),
                    cached,
                    AttentionEncodings {
                        scores,
                        probabilities,
                        output: encoding,
                        mask,
                    },
                )
            }
        };
        self.values.insert(node.output, output);
        Ok(())
    }
}

fn norm(builder: &mut Builder, op: &str, input: &Value, epsilon: f32, encoding: Encoding) -> Value {
    // LayerNormalization refuses an asymmetric 16-bit gain.
    let precision = match encoding.precision() {
        Precision::Uint16 if op == "LayerNormalization" => Precision::Uint8,
        own => own,
    };
    let gain = precision.encoding(|max_code| Affine::spanning(0.0, 1.0, max_code));
    let gain = builder.constant(&vec![1.0; input.shape[2]], gain);
    let attributes = vec![
        Attribute::integer("axis", 2),
        Attribute::float("epsilon", epsilon),
    ];
    builder.op(op, &[input, &gain], attributes, &input.shape, encoding)
}

fn rotary(
    builder: &mut Builder,
    input: &Value,
    phase: Phase,
    head_size: usize,
    encoding: Encoding,
) -> Value {
    let (tokens, precision) = (input.shape[1], encoding.precision());
    let mut heads = builder.reshape(input, &[1, tokens, input.shape[2] / head_size, head_size]);
    if phase == Phase::Sine {
        let [first, second] =
            [0..head_size / 2, head_size / 2..head_size].map(|half| builder.slice(&heads, 3, half));
        heads = builder.concat(&[&second, &first], 3);
    }
    let name = format!("{phase:?}.{precision:?}").to_lowercase();
    let table = builder.input(
        name,
        Role::Rotary(phase),
        &[1, tokens, 1, head_size],
        precision.rotary_encoding(),
    );
    let product = builder.binary("Mul", &heads, &table, encoding);
    builder.reshape(&product, &input.shape)
}

fn mix_runs(
    builder: &mut Builder,
    input: &Value,
    square: &PackedWeight,
    encoding: Encoding,
) -> Value {
    let (tokens, width, size) = (input.shape[1], input.shape[2], square.inputs());
    if encoding == Encoding::Half && width > size {
        // In fp16, QNN fails to compile the reshapes below between two linear layers.
        let mix = |start| {
            let run = builder.slice(input, 2, start..start + size);
            builder.linear(&run, square, encoding)
        };
        let mixed: Vec<_> = (0..width).step_by(size).map(mix).collect();
        return builder.concat(&Vec::from_iter(&mixed), 2);
    }
    let runs = builder.reshape(input, &[1, tokens * width / size, size]);
    let mixed = builder.linear(&runs, square, encoding);
    builder.reshape(&mixed, &input.shape)
}

/// A Hadamard matrix has one magnitude, so int8 holds it exactly.
fn hadamard(size: usize, precision: Precision) -> Result<PackedWeight> {
    let (values, _) = basis_matrix(Basis::Hadamard { size }, 0);
    if precision == Precision::Fp16 {
        return PackedWeight::from_floats(size, &values);
    }
    let row = |row: &[f32]| {
        let mut codes: Vec<u8> = row
            .iter()
            .map(|value| (127.0 * value.signum()) as i8 as u8)
            .collect();
        codes.resize(size.next_multiple_of(4), 0);
        codes
    };
    let codes = values.chunks(size).flat_map(row).collect();
    PackedWeight::new(
        WeightFormat::PerTensor(WeightBits::Eight),
        size,
        codes,
        Vec::new(),
        vec![values[0] / 127.0; size],
    )
}

/// All layers share a mask, which must reach from the top of any layer's scores to the bottom.
fn mask_encoding(artifact: &Artifact, precision: Precision) -> Encoding {
    let scores = (0..)
        .zip(&artifact.plan.graph.edges)
        .filter(|(_, edge)| edge.bounds == Bounds::Scores);
    let spans = scores.filter_map(|(id, _)| match artifact.encodings.edge(id) {
        Encoding::Affine(grid) => Some(grid.range().1 - grid.range().0),
        Encoding::Half => None,
    });
    let depth = spans.fold(0.0, f32::max);
    precision.encoding(|max_code| Affine::spanning(-depth, 0.0, max_code))
}
