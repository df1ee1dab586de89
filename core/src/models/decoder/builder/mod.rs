//! Builds a language model's graph from its family's specs, with the rotations that [`Transforms`] asks for.
//!
//! The paths of nodes are part of the file format, since recipes select by them and encodings are stored under them.

mod convolution;

use super::{Activation, Decoder, LayerSpec, ModelSpec, Names, TEXT_GRAPH};
use crate::graph::{
    AttentionInputs, Basis, BlockRole, Bounds, Builder, EdgeId, Extent, Function, GainPart,
    Network, Op, Port, Weight, WeightId,
};
use crate::models::Transforms;

impl Decoder {
    pub(in crate::models) fn network(&self, transforms: &Transforms) -> Network {
        let builder = DecoderBuilder {
            config: self,
            names: &self.family.names,
            spec: self.spec(),
            transforms,
            stream_basis: self.stream_basis(transforms),
            graph: Builder::default(),
            prefix: String::new(),
        };
        builder.build()
    }

    /// The bases that SpinQuant learns, by their keys in its `R.bin`.
    pub(in crate::models) fn learned_bases(&self) -> Vec<(String, Basis)> {
        let mut bases = vec![("R1".into(), self.dense_basis())];
        for layer in 0..self.num_hidden_layers {
            bases.push((
                format!("model.layers.{layer}.self_attn.R2"),
                self.value_basis(layer),
            ));
        }
        bases
    }

    /// A Hadamard is cheap enough to undo around each gain at run time. A dense rotation is not, so gains are folded.
    fn stream_basis(&self, transforms: &Transforms) -> Option<Basis> {
        if !transforms.rotate_residual {
            return None;
        }
        let size = transforms.hadamards.residual(self.hidden_size);
        let hadamard = size.map(|size| Basis::Hadamard { size });
        if self.family.names.output_norms.is_some() {
            // The gain of a norm that ends a branch can't be folded into anything.
            return hadamard;
        }
        let separate = hadamard.filter(|_| transforms.separate_gains);
        Some(separate.unwrap_or(self.dense_basis()))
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
}

struct DecoderBuilder<'a> {
    config: &'a Decoder,
    names: &'a Names,
    /// Our residual stream is the model's divided by its embeddings' factor, so that a tied table serves both ends.
    spec: ModelSpec,
    transforms: &'a Transforms,
    /// The basis of the residual stream, unless it is the checkpoint's own.
    stream_basis: Option<Basis>,
    graph: Builder,
    /// What goes before each path in the layer that is being built.
    prefix: String,
}

/// The residual stream after a norm, ready for linear layers to read.
struct Normed {
    edge: EdgeId,
    basis: Option<Basis>,
    gain: Gain,
}

/// What became of a norm's gain.
enum Gain {
    /// It is a node of its own, with this output.
    Applied(EdgeId),
    /// Each reader must fold in this tensor, and this factor.
    ToFold(String, f32),
}

impl DecoderBuilder<'_> {
    fn build(mut self) -> Network {
        let Decoder {
            vocab_size,
            hidden_size,
            num_hidden_layers,
            ..
        } = *self.config;
        let stored = Weight::stored(self.names.embedding, vocab_size, hidden_size);
        let table = self.graph.add_weight(Weight {
            input_basis: self.stream_basis,
            ..stored
        });

        self.start_layer(0);
        let tokens = self.graph.tokens(table);
        let mut stream = tokens.edge;
        for layer in 0..num_hidden_layers {
            if layer > 0 {
                self.start_layer(layer);
            }
            let spec = (self.config.family.layer)(self.config, layer)
                .expect("the configuration was validated");
            stream = match &spec.convolution {
                Some(convolution) => self.convolution(convolution, stream),
                None => self.attention(layer, &spec, stream),
            };
            stream = self.feed_forward(stream);
        }

        self.graph.start_block(BlockRole::Other);
        self.prefix.clear();
        let logits = self.head(table, stream);
        self.graph
            .end_graph(TEXT_GRAPH, &[tokens], logits, Extent::Context);
        let mut network = self.graph.finish();
        network.graphs[0].logit_cap = self.spec.logit_cap;
        network
    }

    fn start_layer(&mut self, number: usize) {
        let stack = self.names.layers;
        self.graph.start_block(BlockRole::Layer {
            stack: stack.into(),
            number,
        });
        self.prefix = format!("{stack}.{number}.");
    }

    fn head(&mut self, table: WeightId, stream: EdgeId) -> Port {
        let Names {
            final_norm,
            head: path,
            ..
        } = *self.names;
        // The head may share the embedding's table, and so must share its basis.
        let output_hadamard = self.stream_basis.map_or(1, Basis::size);
        let normed = self.norm(final_norm, stream, output_hadamard, self.spec.logit_factor);

        let tied = self.config.tied_tensors();
        if tied.is_none() || !self.transforms.share_table {
            let mut head = self.reader(path, &normed, self.config.vocab_size);
            if let Some(tied) = tied {
                head.source = Some(tied.table);
            }
            let head = self.graph.add_weight(head);
            return self.graph.head(path, head, normed.edge);
        }
        let mut input = normed.edge;
        if let Gain::ToFold(..) = normed.gain {
            // The gain can't be folded into a table that also embeds, so it becomes a small matrix of its own.
            let reader = self.reader(
                &format!("{final_norm}_gain"),
                &normed,
                self.config.hidden_size,
            );
            let gain = Weight {
                source: None,
                output_basis: self.stream_basis,
                ..reader
            };
            input = self.graph.linear(gain, input);
        }
        self.graph.head(path, table, input)
    }

    fn attention(&mut self, layer: usize, spec: &LayerSpec, stream: EdgeId) -> EdgeId {
        let head_size = self.config.head_dim;
        let value_basis = self.stream_basis.map(|_| self.config.value_basis(layer));
        let normed = self.norm_inside_layer(self.names.attention_norm, stream);
        let mut inputs = self.projections(spec, &normed, value_basis);
        inputs.queries = self.rope_and_hadamard("self_attn.q_rope", spec, inputs.queries);
        inputs.keys = self.rope_and_hadamard("self_attn.k_rope", spec, inputs.keys);
        let mixed =
            self.graph
                .cached_attention(&self.path("self_attn"), inputs, head_size, spec.mask);
        self.graph.cap_scores(mixed, spec.score_cap);
        let product = self.writer(self.names.attention_output, mixed, value_basis);
        let update = self.output_norm(self.names.output_norms.map(|[own, _]| own), product);
        self.graph
            .residual(&self.path("self_attn.residual"), stream, update)
    }

    /// Queries, keys and values, before RoPE.
    fn projections(
        &mut self,
        spec: &LayerSpec,
        normed: &Normed,
        value_basis: Option<Basis>,
    ) -> AttentionInputs {
        let Decoder {
            head_dim,
            num_attention_heads,
            num_key_value_heads,
            ..
        } = *self.config;
        let mut query = self.reader(self.names.query, normed, num_attention_heads * head_dim);
        let key = self.reader(self.names.key, normed, num_key_value_heads * head_dim);
        let mut value = self.reader(self.names.value, normed, num_key_value_heads * head_dim);
        value.output_basis = value_basis;
        // Attention's scale, with RoPE's amplitude, is folded into the queries' weight, where it costs nothing. A norm on the queries would
        // cancel it, so it then goes into that norm's gain.
        let scale = spec.score_factor * spec.rope_amplitude.powi(2);
        if !spec.has_head_norms {
            query.factor = scale;
        }

        let weights = [query, key, value];
        let products = weights
            .clone()
            .map(|weight| self.graph.linear(weight, normed.edge));
        self.allow_balancing(normed, &products);
        let mut outputs = products;
        if spec.has_biases {
            for (output, weight) in outputs.iter_mut().zip(&weights) {
                *output = self.bias(weight, *output);
            }
        }
        let [mut queries, mut keys, values] = outputs;
        if spec.has_head_norms {
            queries = self.head_norm(self.names.query_norm, queries, scale);
            keys = self.head_norm(self.names.key_norm, keys, 1.0);
            self.allow_key_balancing(&[queries], &[keys]);
        } else if spec.has_biases {
            let [query_product, key_product, _] = products;
            self.allow_key_balancing(&[query_product, queries], &[key_product, keys]);
        }
        AttentionInputs {
            queries,
            keys,
            values,
        }
    }

    /// Adds a linear layer's bias to its output, in the same basis and with the same factor.
    fn bias(&mut self, linear: &Weight, output: EdgeId) -> EdgeId {
        let name = format!("{}.bias", linear.name);
        let vector = Weight::vector(&name, name.clone(), linear.outputs);
        let bias = Weight {
            factor: linear.factor,
            input_basis: linear.output_basis,
            ..vector
        };
        self.graph.weighted(Op::Bias, bias, output)
    }

    fn head_norm(&mut self, name: &str, input: EdgeId, factor: f32) -> EdgeId {
        let size = self.config.head_dim;
        let normed = self.rms_norm(name, input, size);
        self.gain(name, normed, size, factor)
    }

    /// Applies any RoPE, and then any Hadamard. Queries and keys both get it, so their product stays the same.
    fn rope_and_hadamard(&mut self, name: &str, spec: &LayerSpec, mut edge: EdgeId) -> EdgeId {
        if let Some(rope) = &spec.rope {
            edge = self.graph.rope(&self.path(name), rope, edge);
        }
        if self.transforms.rotate_keys {
            let size = self.transforms.hadamards.inner(self.config.head_dim);
            edge = self.node(&format!("{name}.hadamard"), Op::Hadamard { size }, &[edge]);
        }
        edge
    }

    fn feed_forward(&mut self, stream: EdgeId) -> EdgeId {
        let width = self.config.intermediate_size;
        let normed = self.norm_inside_layer(self.names.feed_forward_norm, stream);
        let gate = self
            .graph
            .linear(self.reader(self.names.gate, &normed, width), normed.edge);
        let up = self
            .graph
            .linear(self.reader(self.names.up, &normed, width), normed.edge);
        self.allow_balancing(&normed, &[gate, up]);
        let activated = match self.config.family.activation {
            Activation::Silu => {
                let sigmoid = self.node("mlp.sigmoid", Op::Activation(Function::Sigmoid), &[gate]);
                self.node("mlp.silu", Op::Mul, &[gate, sigmoid])
            }
            Activation::Gelu => self.node("mlp.gelu", Op::Activation(Function::TanhGelu), &[gate]),
        };
        let product = self.node("mlp.product", Op::Mul, &[activated, up]);

        let update = self.mixed_writer("mlp", self.names.down, product, up);
        let update = self.output_norm(self.names.output_norms.map(|[_, own]| own), update);
        self.graph
            .residual(&self.path("mlp.residual"), stream, update)
    }

    /// The writer of a branch that ends in a product, after any Hadamard. `linear_factor` is the one of the product's
    /// two factors that comes straight from a linear layer.
    fn mixed_writer(
        &mut self,
        branch: &str,
        name: &str,
        product: EdgeId,
        linear_factor: EdgeId,
    ) -> EdgeId {
        let size = self.transforms.hadamards.inner(self.graph.width(product));
        if !self.transforms.rotate_feed_forward || size == 1 {
            return self.writer(name, product, None);
        }
        let mixed = self.node(
            &format!("{branch}.hadamard"),
            Op::Hadamard { size },
            &[product],
        );
        let update = self.writer(name, mixed, Some(Basis::Hadamard { size }));
        self.graph
            .allow_balancing(product, &[linear_factor], &[update]);
        update
    }

    /// Applies the norm that ends a branch, if there is one, and takes the result into the stream's basis.
    fn output_norm(&mut self, name: Option<&str>, product: EdgeId) -> EdgeId {
        let Some(name) = name else { return product };
        let width = self.config.hidden_size;
        self.graph.declare_normed_writer(product);
        let normed = self.rms_norm(name, product, width);
        let factor = self.update_factor();
        let Some(Basis::Hadamard { size }) = self.stream_basis else {
            return self.gain(name, normed, width, factor);
        };
        // A few of these gains are thousands of times the rest, and one 16-bit grid for both would drown the rest.
        // So each kind has a grid of its own, until the Hadamard has spread the large ones out.
        let tensor = format!("{}.weight", self.path(name));
        let parts =
            [("small", GainPart::Small), ("large", GainPart::Large)].map(|(label, part)| {
                let path = self.path(&format!("{name}.{label}"));
                let gain = Weight {
                    factor,
                    gain_part: Some(part),
                    ..Weight::vector(&path, tensor.clone(), width)
                };
                let gained = self.graph.weighted(Op::Gain, gain, normed);
                self.graph.edge(gained).bounds = Bounds::Symmetric;
                self.graph
                    .node(&format!("{path}.rotate"), Op::Hadamard { size }, &[gained])
            });
        self.node(&format!("{name}.sum"), Op::Add, &parts)
    }

    fn update_factor(&self) -> f32 {
        self.spec.update_factor / self.spec.embedding_factor
    }

    fn norm_inside_layer(&mut self, name: &str, stream: EdgeId) -> Normed {
        let output_hadamard = self.transforms.hadamards.inner(self.config.hidden_size);
        self.norm(name, stream, output_hadamard, 1.0)
    }

    /// The gain is multiplied by `factor`. If it is applied here, the result is mixed by a Hadamard of `output_hadamard`.
    fn norm(&mut self, name: &str, stream: EdgeId, output_hadamard: usize, factor: f32) -> Normed {
        let width = self.config.hidden_size;
        let epsilon = self.config.rms_norm_eps as f32 / self.spec.embedding_factor.powi(2);
        let normed = self.node(
            name,
            Op::RmsNorm {
                epsilon,
                size: width,
            },
            &[stream],
        );
        let Some(Basis::Hadamard { size }) = self.stream_basis else {
            let gain = Gain::ToFold(format!("{}.weight", self.path(name)), factor);
            return Normed {
                edge: normed,
                basis: self.stream_basis,
                gain,
            };
        };
        // The gain belongs to the original basis, and a Hadamard is its own inverse.
        let original = self.node(
            &format!("{name}.unrotate"),
            Op::Hadamard { size },
            &[normed],
        );
        let gained = self.gain(name, original, width, factor);
        // One outlier channel sets these ranges, and in late layers it may have either sign. So they are centred on zero.
        self.graph.edge(original).bounds = Bounds::Symmetric;
        self.graph.edge(gained).bounds = Bounds::Symmetric;
        let size = output_hadamard;
        Normed {
            edge: self.node(&format!("{name}.rotate"), Op::Hadamard { size }, &[gained]),
            basis: Some(Basis::Hadamard { size }),
            gain: Gain::Applied(gained),
        }
    }

    fn rms_norm(&mut self, name: &str, input: EdgeId, size: usize) -> EdgeId {
        let epsilon = self.config.rms_norm_eps as f32;
        self.node(name, Op::RmsNorm { epsilon, size }, &[input])
    }

    fn gain(&mut self, norm: &str, input: EdgeId, width: usize, factor: f32) -> EdgeId {
        let path = self.path(norm);
        let vector = Weight::vector(&path, format!("{path}.weight"), width);
        let gain = self.graph.add_weight(Weight { factor, ..vector });
        self.graph
            .node(&format!("{path}.gain"), Op::Gain(gain), &[input])
    }

    /// Lets calibration rescale a norm's output, if its gain is a node of its own.
    fn allow_balancing(&mut self, normed: &Normed, readers: &[EdgeId]) {
        if let Gain::Applied(gained) = normed.gain {
            self.graph.allow_balancing(gained, &[gained], readers);
        }
    }

    /// Lets calibration take large biases or gains out of the keys. Its factors suit only keys that a Hadamard mixes.
    fn allow_key_balancing(&mut self, queries: &[EdgeId], keys: &[EdgeId]) {
        if self.transforms.rotate_keys {
            self.graph
                .allow_key_balancing(queries, keys, self.config.head_dim);
        }
    }

    /// A weight that reads the residual stream through a norm.
    fn reader(&self, name: &str, normed: &Normed, outputs: usize) -> Weight {
        let mut weight = Weight::stored(&self.path(name), outputs, self.config.hidden_size);
        weight.input_basis = normed.basis;
        if let Gain::ToFold(tensor, factor) = &normed.gain {
            weight.gain = Some(tensor.clone());
            weight.factor = *factor;
        }
        weight
    }

    /// The linear layer that ends a branch. Unless a norm follows, its output is ready for the residual stream.
    fn writer(&mut self, name: &str, input: EdgeId, input_basis: Option<Basis>) -> EdgeId {
        let stored = Weight::stored(
            &self.path(name),
            self.config.hidden_size,
            self.graph.width(input),
        );
        let mut weight = Weight {
            input_basis,
            ..stored
        };
        if self.names.output_norms.is_none() {
            weight.output_basis = self.stream_basis;
            weight.factor = self.update_factor();
        }
        self.graph.linear(weight, input)
    }

    fn node(&mut self, name: &str, op: Op, inputs: &[EdgeId]) -> EdgeId {
        self.graph.node(&self.path(name), op, inputs)
    }

    fn path(&self, name: &str) -> String {
        format!("{}{name}", self.prefix)
    }
}
