//! A network of a shape that no supported model has, built by hand, against the same sums done naively.
//!
//! An encoder turns a source text into a memory. Each of a decoder's two layers attends to its own past, with a RoPE
//! of its own, and then to all of that memory.

use std::ops::Range;
use std::sync::Arc;

use async_trait::async_trait;
use hexquant_core::Result;
use hexquant_core::backend::gpu::Tiling;
use hexquant_core::backend::{Accuracy, Backend, Matrix};
use hexquant_core::graph::{
    AttentionInputs, BlockRole, Builder, EdgeId, Extent, Graph, Mask, Network, Node, Port, Rope,
    Signal, Span, Weight, WeightId,
};
use hexquant_core::interpreter::{Activations, Input, Program, Resident, Stream, WeightSource};
use pollster::block_on;

use crate::support::*;

const WIDTH: usize = 32;
const HEAD_SIZE: usize = 16;
const VOCABULARY: usize = 40;
/// Each of the decoder's layers has one of these as the base of its RoPE.
const ROPE_BASES: [f64; 2] = [10_000.0, 50.0];
/// The two texts differ in length, so the memory has more keys than there are queries.
const SOURCE: [u32; 9] = [3, 17, 0, 39, 8, 8, 21, 30, 5];
const TARGET: [u32; 6] = [1, 25, 12, 12, 38, 6];

/// A matrix, as a list of its rows.
type Rows = Vec<Vec<f64>>;

/// A weight's random values, which follow from its name. They keep a product about as large as its input.
fn values_of(name: &str, outputs: usize) -> Vec<f32> {
    let seed = xxhash_rust::xxh3::xxh3_64(name.as_bytes());
    let scale = (WIDTH as f32).sqrt().recip();
    let values = noise(seed, outputs * WIDTH);
    values.into_iter().map(|value| value * scale).collect()
}

/// An embedding's values are of unit size, so that attention is far from uniform.
fn embeddings(table: &str, tokens: &[u32]) -> Vec<f32> {
    let scale = (WIDTH as f32).sqrt();
    let values = values_of(table, VOCABULARY);
    let row_of = |&token: &u32| &values[token as usize * WIDTH..][..WIDTH];
    let rows = tokens.iter().flat_map(row_of);
    rows.map(|value| value * scale).collect()
}

struct RandomWeights;

#[async_trait(?Send)]
impl WeightSource for RandomWeights {
    async fn resident(&self, program: &Program, node: &Node) -> Result<Resident> {
        let backend = program.backend();
        let weight = &program.network()[node.reads().unwrap()];
        let by_output = backend.upload(values_of(&weight.name, weight.outputs), WIDTH);
        let only_slice = backend.copy(by_output.view().transposed());
        Ok(Resident::Float(vec![only_slice]))
    }

    async fn embed(&self, program: &Program, table: WeightId, tokens: &[u32]) -> Result<Matrix> {
        let rows = embeddings(&program.network()[table].name, tokens);
        Ok(program.backend().upload(rows, WIDTH))
    }
}

fn build_linear(builder: &mut Builder, path: &str, input: EdgeId) -> EdgeId {
    builder.linear(Weight::stored(path, WIDTH, WIDTH), input)
}

fn build_tokens(builder: &mut Builder, table: &str) -> Port {
    let table = builder.add_weight(Weight::stored(table, VOCABULARY, WIDTH));
    builder.tokens(table)
}

/// Adds to `stream` what it finds in `memory`.
fn build_full_attention(
    builder: &mut Builder,
    path: &str,
    stream: EdgeId,
    memory: EdgeId,
) -> EdgeId {
    let inputs = AttentionInputs {
        queries: build_linear(builder, &format!("{path}.q"), stream),
        keys: build_linear(builder, &format!("{path}.k"), memory),
        values: build_linear(builder, &format!("{path}.v"), memory),
    };
    let found = builder.attention(path, inputs, HEAD_SIZE, Mask::Full);
    let update = build_linear(builder, &format!("{path}.o"), found);
    builder.residual(&format!("{path}.sum"), stream, update)
}

/// Adds to `stream` what it finds in its own past.
fn build_causal_attention(
    builder: &mut Builder,
    path: &str,
    stream: EdgeId,
    rope_base: f64,
) -> EdgeId {
    let rope = Rope::new(rope_base, HEAD_SIZE);
    let queries = build_linear(builder, &format!("{path}.q"), stream);
    let keys = build_linear(builder, &format!("{path}.k"), stream);
    let inputs = AttentionInputs {
        queries: builder.rope(&format!("{path}.q_rope"), &rope, queries),
        keys: builder.rope(&format!("{path}.k_rope"), &rope, keys),
        values: build_linear(builder, &format!("{path}.v"), stream),
    };
    let found = builder.cached_attention(path, inputs, HEAD_SIZE, Mask::Causal);
    let update = build_linear(builder, &format!("{path}.o"), found);
    builder.residual(&format!("{path}.sum"), stream, update)
}

fn build_network() -> Network {
    let mut builder = Builder::default();
    builder.start_block(BlockRole::Other);
    let source = build_tokens(&mut builder, "source_table");
    let memory = Port {
        edge: build_full_attention(&mut builder, "encoder", source.edge, source.edge),
        signal: Signal::Features,
    };
    builder.end_graph("encoder", &[source], memory, Extent::Context);

    let layer = |number| BlockRole::Layer {
        stack: "decoder".into(),
        number,
    };
    builder.start_block(layer(0));
    let target = build_tokens(&mut builder, "target_table");
    let mut stream = target.edge;
    for (number, rope_base) in ROPE_BASES.into_iter().enumerate() {
        if number > 0 {
            builder.start_block(layer(number));
        }
        let path = format!("decoder.{number}");
        stream = build_causal_attention(&mut builder, &format!("{path}.own"), stream, rope_base);
        stream = build_full_attention(&mut builder, &format!("{path}.cross"), stream, memory.edge);
    }
    let head = builder.add_weight(Weight::stored("head", VOCABULARY, WIDTH));
    let logits = builder.head("head", head, stream);
    builder.end_graph("decoder", &[target, memory], logits, Extent::Context);
    builder.finish()
}

/// Loads and runs one block at a time, as calibration does, and then any head.
fn run_graph(
    empty: &Program,
    graph: &Graph,
    stream: &mut Stream,
    mut activations: Activations,
) -> Vec<f32> {
    for &id in &graph.blocks {
        let block = &empty.network()[id];
        let program = block_on(empty.loaded(&RandomWeights, block.nodes)).unwrap();
        program.run_block(stream, &mut activations, block, None);
    }
    if let Some(head) = graph.head {
        let program = block_on(empty.loaded(&RandomWeights, Span::single(head))).unwrap();
        program.run(stream, &mut activations, head.next(), None);
    }
    block_on(empty.backend().read(activations.output())).unwrap()
}

/// The logits of the target, which goes through the decoder `step_len` tokens at a time.
fn interpreted_logits(backend: Arc<dyn Backend>, step_len: usize) -> Vec<f32> {
    let program = Program::float(backend, Arc::new(build_network()), Accuracy::Float);
    let encoder = program.network().graph("encoder");
    let source = Input::Tokens(SOURCE.into());
    let started = block_on(source.start(&program, &RandomWeights, encoder, 0)).unwrap();
    let memory = run_graph(&program, encoder, &mut Stream::default(), started);

    let decoder = program.network().graph("decoder");
    let table = decoder.table().unwrap();
    let mut stream = Stream::endless();
    let mut logits = Vec::new();
    for (step, tokens) in TARGET.chunks(step_len).enumerate() {
        let inputs = vec![
            block_on(RandomWeights.embed(&program, table, tokens)).unwrap(),
            program.backend().upload(memory.clone(), WIDTH),
        ];
        let started = program.start(decoder, step * step_len, inputs);
        logits.extend(run_graph(&program, decoder, &mut stream, started));
    }
    logits
}

fn rows(values: &[f32]) -> Rows {
    let widened = |row: &[f32]| row.iter().copied().map(f64::from).collect();
    values.chunks(WIDTH).map(widened).collect()
}

fn dot(a: &[f64], b: &[f64]) -> f64 {
    a.iter().zip(b).map(|(a, b)| a * b).sum()
}

fn naive_linear(name: &str, outputs: usize, input: &Rows) -> Rows {
    let weight = rows(&values_of(name, outputs));
    let product = |row: &Vec<f64>| weight.iter().map(|output| dot(output, row)).collect();
    input.iter().map(product).collect()
}

/// Turns each dimension of a head's first half together with the same one of its second half.
fn naive_rope(input: &mut Rows, base: f64) {
    const PAIRS: usize = HEAD_SIZE / 2;
    for (position, row) in input.iter_mut().enumerate() {
        for head in row.chunks_mut(HEAD_SIZE) {
            for pair in 0..PAIRS {
                let angle = position as f64 * base.powf(-(pair as f64) / PAIRS as f64);
                let x = head[pair];
                let y = head[pair + PAIRS];
                head[pair] = x * angle.cos() - y * angle.sin();
                head[pair + PAIRS] = y * angle.cos() + x * angle.sin();
            }
        }
    }
}

/// What one head of one query finds. `head` is that head's columns.
fn naive_head(query: &[f64], keys: &[Vec<f64>], values: &Rows, head: Range<usize>) -> Vec<f64> {
    let share_of = |key: &Vec<f64>| dot(&query[head.clone()], &key[head.clone()]).exp();
    let shares = Vec::from_iter(keys.iter().map(share_of));
    let total: f64 = shares.iter().sum();
    let mut found = vec![0.0; HEAD_SIZE];
    for (share, row) in shares.iter().zip(values) {
        for (sum, value) in found.iter_mut().zip(&row[head.clone()]) {
            *sum += share / total * value;
        }
    }
    found
}

enum Looks<'a> {
    AtAllOf(&'a Rows),
    AtItsPast { rope_base: f64 },
}

/// Returns `stream` with the result of one attention added.
fn naive_attention(path: &str, stream: &Rows, looks: Looks) -> Rows {
    let linear = |name: &str, input: &Rows| naive_linear(&format!("{path}.{name}"), WIDTH, input);
    let memory = match looks {
        Looks::AtAllOf(memory) => memory,
        Looks::AtItsPast { .. } => stream,
    };
    let mut queries = linear("q", stream);
    let mut keys = linear("k", memory);
    let values = linear("v", memory);
    if let Looks::AtItsPast { rope_base } = looks {
        naive_rope(&mut queries, rope_base);
        naive_rope(&mut keys, rope_base);
    }

    let mut found = Rows::new();
    for (position, query) in queries.iter().enumerate() {
        let seen = match looks {
            Looks::AtAllOf(_) => &keys[..],
            Looks::AtItsPast { .. } => &keys[..=position],
        };
        let mut row = Vec::new();
        for start in (0..WIDTH).step_by(HEAD_SIZE) {
            row.extend(naive_head(query, seen, &values, start..start + HEAD_SIZE));
        }
        found.push(row);
    }

    let mut sum = linear("o", &found);
    for (update, value) in sum.iter_mut().flatten().zip(stream.iter().flatten()) {
        *update += value;
    }
    sum
}

fn naive_logits(rope_bases: [f64; 2]) -> Vec<f32> {
    let source = rows(&embeddings("source_table", &SOURCE));
    let memory = naive_attention("encoder", &source, Looks::AtAllOf(&source));
    let mut stream = rows(&embeddings("target_table", &TARGET));
    for (number, rope_base) in rope_bases.into_iter().enumerate() {
        let own = format!("decoder.{number}.own");
        stream = naive_attention(&own, &stream, Looks::AtItsPast { rope_base });
        let cross = format!("decoder.{number}.cross");
        stream = naive_attention(&cross, &stream, Looks::AtAllOf(&memory));
    }
    let logits = naive_linear("head", VOCABULARY, &stream).concat();
    logits.into_iter().map(|logit| logit as f32).collect()
}

#[test]
fn two_graphs_with_cross_attention_and_two_ropes_match_a_naive_computation() {
    const LEAST_DECIBELS: f64 = 80.0;
    let expected = naive_logits(ROPE_BASES);
    for backend in [cpu(), gpu(Tiling::Registers)] {
        for step_len in [TARGET.len(), 4, 1] {
            let agreement = sqnr(&expected, &interpreted_logits(backend.clone(), step_len));
            let name = backend.info().backend;
            let figures = format!("{name}, in steps of {step_len}: {agreement:.0} dB");
            println!("{figures}");
            assert!(agreement > LEAST_DECIBELS, "{figures}");
        }
    }
    // The comparison would notice if the second layer took the first one's RoPE.
    let with_one_rope = naive_logits([ROPE_BASES[0]; 2]);
    assert!(sqnr(&expected, &with_one_rope) < LEAST_DECIBELS / 2.0);
}

#[test]
fn blocks_that_share_another_graphs_output_are_not_cut_apart() {
    let network = build_network();
    let memory = network.graph("encoder").output.edge;
    let decoder = network.graph("decoder");
    let second_layer = &network[decoder.blocks[1]];
    let live = network.live_before(second_layer.nodes.start);
    assert!(live.contains(&memory));
    assert_eq!(network.segments(decoder), [decoder.nodes]);
}
