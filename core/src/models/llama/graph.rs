//! The Llama family's graph: pre-norm blocks of grouped-query attention with RoPE, and a gated SiLU network.

use super::{Architecture, Llama};
use crate::graph::{Basis, Bounds, EdgeId, Function, Graph, Op, Weight};
use crate::models::Transforms;

const EMBEDDING: &str = "model.embed_tokens";
const HEAD: &str = "lm_head";

impl Llama {
    /// The bases that SpinQuant learns, by their keys in its `R.bin`.
    pub(in crate::models) fn learned_bases(&self) -> Vec<(String, Basis)> {
        let values = |layer| {
            (
                format!("model.layers.{layer}.self_attn.R2"),
                self.value_basis(layer),
            )
        };
        [("R1".into(), self.dense_basis())]
            .into_iter()
            .chain((0..self.num_hidden_layers).map(values))
            .collect()
    }

    fn dense_basis(&self) -> Basis {
        Basis::Random {
            id: 0,
            size: self.hidden_size,
        }
    }

    fn value_basis(&self, layer: usize) -> Basis {
        Basis::Random {
            id: 1 + layer,
            size: self.head_dim,
        }
    }

    pub(in crate::models) fn graph(&self, transforms: &Transforms) -> Graph {
        let graph = Graph {
            rotary_frequencies: self.rotary_frequencies(),
            ..Graph::default()
        };
        let residual = transforms.rotate_residual.then_some(
            match transforms.hadamards.residual(self.hidden_size) {
                Some(size) if transforms.separate_gains => Basis::Hadamard { size },
                _ => self.dense_basis(),
            },
        );
        let mut builder = Builder {
            config: self,
            transforms,
            residual,
            graph,
            block: 0,
            prefix: String::new(),
        };
        builder.model();
        builder.graph
    }
}

struct Builder<'a> {
    config: &'a Llama,
    transforms: &'a Transforms,
    /// The basis of the residual stream.
    residual: Option<Basis>,
    graph: Graph,
    block: usize,
    prefix: String,
}

impl Builder<'_> {
    fn model(&mut self) {
        let Llama {
            vocab_size,
            hidden_size,
            num_hidden_layers,
            tie_word_embeddings,
            ..
        } = *self.config;
        let table = Weight {
            input_basis: self.residual,
            ..Weight::stored(EMBEDDING, vocab_size, hidden_size)
        };
        let table_id = self.graph.add_weight(table.clone());
        let mut stream = self.node(EMBEDDING, Op::Embed(table_id), &[]);
        for layer in 0..num_hidden_layers {
            (self.block, self.prefix) = (layer, format!("model.layers.{layer}."));
            stream = self.attention(stream);
            stream = self.feed_forward(stream);
        }
        (self.block, self.prefix) = (num_hidden_layers, String::new());
        let normed = self.norm("model.norm", stream);
        let head = self.reader(HEAD, "model.norm", vocab_size);
        let shared = tie_word_embeddings && self.transforms.share_table;
        if shared && head.gain.is_none() {
            self.node(HEAD, Op::Linear(table_id), &[normed]);
        } else if shared {
            // The gain can't be folded into a table that also embeds, so it becomes a small matrix of its own.
            let gain = self.reader("model.norm_gain", "model.norm", hidden_size);
            let gained = self.linear(
                Weight {
                    source: None,
                    output_basis: self.residual,
                    ..gain
                },
                normed,
            );
            self.node(HEAD, Op::Linear(table_id), &[gained]);
        } else {
            let source = if tie_word_embeddings {
                table.source
            } else {
                head.source.clone()
            };
            self.linear(Weight { source, ..head }, normed);
        }
    }

    fn attention(&mut self, stream: EdgeId) -> EdgeId {
        let Llama {
            hidden_size,
            head_dim: head_size,
            num_attention_heads,
            num_key_value_heads,
            ..
        } = *self.config;
        let (query_width, key_width) = (
            num_attention_heads * head_size,
            num_key_value_heads * head_size,
        );
        let value_basis = self.residual.map(|_| self.config.value_basis(self.block));
        let normed = self.norm("input_layernorm", stream);
        let query = self.reader("self_attn.q_proj", "input_layernorm", query_width);
        let key = self.reader("self_attn.k_proj", "input_layernorm", key_width);
        let value = self.reader("self_attn.v_proj", "input_layernorm", key_width);
        // Attention's 1 / sqrt(head size) costs nothing here, and would be a pass over the scores later.
        let (architecture, factor) = (self.config.architecture, (head_size as f32).sqrt().recip());
        let query = if architecture == Architecture::Qwen3 {
            query
        } else {
            Weight { factor, ..query }
        };
        let projections = [
            query,
            key,
            Weight {
                output_basis: value_basis,
                ..value
            },
        ]
        .map(|weight| self.linear(weight, normed));
        self.balance_gain(normed, &projections);
        let [query, key, value] = match (architecture, projections) {
            (Architecture::Qwen2, _) => projections.map(|projection| self.bias(projection)),
            (Architecture::Qwen3, [query, key, value]) => [
                self.head_norm("self_attn.q_norm", query, factor),
                self.head_norm("self_attn.k_norm", key, 1.0),
                value,
            ],
            (Architecture::Llama | Architecture::Mistral, _) => projections,
        };
        let query = self.rope("self_attn.q_rope", query);
        let key = self.rope("self_attn.k_rope", key);
        let window = self.config.sliding_window.unwrap_or(usize::MAX);
        let mixed = self.graph.add_attention(
            self.block,
            &format!("{}self_attn.", self.prefix),
            [query, key, value],
            window,
        );
        let output = Weight::stored(
            &format!("{}self_attn.o_proj", self.prefix),
            hidden_size,
            query_width,
        );
        let update = self.linear(
            Weight {
                input_basis: value_basis,
                output_basis: self.residual,
                ..output
            },
            mixed,
        );
        self.node("self_attn.residual", Op::Add, &[stream, update])
    }

    /// Adds its bias to a linear layer's output, in the same basis and with the same factor.
    fn bias(&mut self, output: EdgeId) -> EdgeId {
        let linear = &self.graph.weights[self.graph.weight_of(output)];
        let (
            path,
            &Weight {
                factor,
                output_basis,
                outputs,
                ..
            },
        ) = (format!("{}.bias", linear.name), linear);
        let bias = Weight {
            factor,
            input_basis: output_basis,
            ..Weight::vector(&path, path.clone(), outputs)
        };
        self.graph.add_weighted(self.block, Op::Bias, bias, output)
    }

    fn head_norm(&mut self, path: &str, input: EdgeId, factor: f32) -> EdgeId {
        let (epsilon, size) = (self.config.rms_norm_eps as f32, self.config.head_dim);
        let normed = self.node(path, Op::RmsNorm { epsilon, size }, &[input]);
        self.gain(path, normed, size, factor)
    }

    fn gain(&mut self, norm: &str, input: EdgeId, width: usize, factor: f32) -> EdgeId {
        let name = format!("{}{norm}", self.prefix);
        let gain = self.graph.add_weight(Weight {
            factor,
            ..Weight::vector(&name, format!("{name}.weight"), width)
        });
        self.node(&format!("{norm}.gain"), Op::Gain(gain), &[input])
    }

    fn rope(&mut self, path: &str, input: EdgeId) -> EdgeId {
        let sum = self
            .graph
            .add_rope(self.block, &format!("{}{path}", self.prefix), input);
        let size = self.transforms.hadamards.inner(self.config.head_dim);
        match self.transforms.rotate_keys {
            true => self.node(&format!("{path}.hadamard"), Op::Hadamard { size }, &[sum]),
            false => sum,
        }
    }

    fn feed_forward(&mut self, stream: EdgeId) -> EdgeId {
        let Llama {
            hidden_size,
            intermediate_size,
            ..
        } = *self.config;
        let normed = self.norm("post_attention_layernorm", stream);
        let gate = self.linear(
            self.reader(
                "mlp.gate_proj",
                "post_attention_layernorm",
                intermediate_size,
            ),
            normed,
        );
        let up = self.linear(
            self.reader("mlp.up_proj", "post_attention_layernorm", intermediate_size),
            normed,
        );
        self.balance_gain(normed, &[gate, up]);
        let sigmoid = self.node("mlp.sigmoid", Op::Activation(Function::Sigmoid), &[gate]);
        let silu = self.node("mlp.silu", Op::Mul, &[gate, sigmoid]);
        let product = self.node("mlp.product", Op::Mul, &[silu, up]);
        let mut hidden = product;
        let mut down = Weight::stored(
            &format!("{}mlp.down_proj", self.prefix),
            hidden_size,
            intermediate_size,
        );
        let size = self.transforms.hadamards.inner(intermediate_size);
        if self.transforms.rotate_feed_forward && size > 1 {
            hidden = self.node("mlp.hadamard", Op::Hadamard { size }, &[hidden]);
            down.input_basis = Some(Basis::Hadamard { size });
        }
        let update = self.linear(
            Weight {
                output_basis: self.residual,
                ..down
            },
            hidden,
        );
        if hidden != product {
            self.graph.add_balance(product, &[up], &[update]);
        }
        self.node("mlp.residual", Op::Add, &[stream, update])
    }

    /// Lets calibration rescale a norm's output, if its gain is a node of its own.
    fn balance_gain(&mut self, normed: EdgeId, readers: &[EdgeId]) {
        if self.hadamards().is_some() {
            let gained = self.graph.producer(normed).inputs[0];
            self.graph.add_balance(gained, &[gained], readers);
        }
    }

    /// A weight that reads the residual stream through the norm at `norm`.
    fn reader(&self, path: &str, norm: &str, outputs: usize) -> Weight {
        let stored = Weight::stored(
            &format!("{}{path}", self.prefix),
            outputs,
            self.config.hidden_size,
        );
        match self.hadamards() {
            Some((_, size)) => Weight {
                input_basis: Some(Basis::Hadamard { size }),
                ..stored
            },
            None => Weight {
                gain: Some(format!("{}{norm}.weight", self.prefix)),
                input_basis: self.residual,
                ..stored
            },
        }
    }

    fn linear(&mut self, weight: Weight, input: EdgeId) -> EdgeId {
        self.graph
            .add_weighted(self.block, Op::Linear, weight, input)
    }

    fn norm(&mut self, path: &str, input: EdgeId) -> EdgeId {
        let (epsilon, size) = (self.config.rms_norm_eps as f32, self.config.hidden_size);
        let normed = self.node(path, Op::RmsNorm { epsilon, size }, &[input]);
        let Some((before, after)) = self.hadamards() else {
            return normed;
        };
        // The gain belongs to the original basis, and a Hadamard is its own inverse.
        let original = self.node(
            &format!("{path}.unrotate"),
            Op::Hadamard { size: before },
            &[normed],
        );
        let gained = self.gain(path, original, size, 1.0);
        // Here one outlier channel sets the range, and late layers cancel it so nearly that it may take either sign.
        [original, gained]
            .into_iter()
            .for_each(|edge| self.graph.edges[edge].bounds = Bounds::Symmetric);
        self.node(
            &format!("{path}.rotate"),
            Op::Hadamard { size: after },
            &[gained],
        )
    }

    /// The sizes of the Hadamards before and after a gain, unless gains are folded.
    fn hadamards(&self) -> Option<(usize, usize)> {
        let Some(Basis::Hadamard { size }) = self.residual else {
            return None;
        };
        // The head may share the embedding's table, and so must share its basis.
        let before_head = self.block == self.config.num_hidden_layers;
        Some((
            size,
            if before_head {
                size
            } else {
                self.transforms.hadamards.inner(self.config.hidden_size)
            },
        ))
    }

    fn node(&mut self, path: &str, op: Op, inputs: &[EdgeId]) -> EdgeId {
        self.graph
            .add_node(self.block, format!("{}{path}", self.prefix), op, inputs)
    }
}
