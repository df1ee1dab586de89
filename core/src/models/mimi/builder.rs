//! Builds Mimi's graphs. The encoder takes audio to codes through convolutions and a transformer, and the decoder is
//! its mirror image.
//!
//! Blocks end only where the signal is compact, since calibration keeps it there for all of its audio.

use super::{DECODER, ENCODER, Mimi, STEPS_A_FRAME};
use crate::graph::{
    AttentionInputs, Basis, BlockRole, Builder, Codebooks, EdgeId, EdgeRole, Extent, Form,
    Function, Mask, Network, Op, Padding, Port, Rope, Signal, Weight,
};
use crate::models::Transforms;

/// The first codebook has a quantizer to itself.
const SEMANTIC: &str = "quantizer.semantic_residual_vector_quantizer";
const ACOUSTIC: &str = "quantizer.acoustic_residual_vector_quantizer";

impl Mimi {
    pub(in crate::models) fn network(&self, transforms: &Transforms) -> Network {
        let mut builder = MimiBuilder {
            config: self,
            transforms,
            graph: Builder::default(),
        };
        let codes = builder.encoder();
        builder.decoder(codes);
        let mut network = builder.graph.finish();

        let fast_edges = network
            .edges()
            .filter(|(_, edge)| edge.rate > STEPS_A_FRAME);
        for edge in Vec::from_iter(fast_edges.map(|(id, _)| id)) {
            network.edge_mut(edge).role = EdgeRole::Waveform;
        }
        network
    }
}

struct MimiBuilder<'a> {
    config: &'a Mimi,
    transforms: &'a Transforms,
    graph: Builder,
}

/// An edge, and the basis that a weight must be in to read it.
#[derive(Clone, Copy)]
struct Mixed {
    edge: EdgeId,
    basis: Option<Basis>,
}

/// A convolution reads `taps` rows, and then moves on by `stride`.
#[derive(Clone, Copy)]
struct Kernel {
    taps: usize,
    stride: usize,
}

impl Kernel {
    fn sliding(taps: usize) -> Self {
        Self { taps, stride: 1 }
    }

    /// It divides the rate by `stride`, and each step overlaps half of the last.
    fn downsampling(stride: usize) -> Self {
        Self {
            taps: 2 * stride,
            stride,
        }
    }
}

/// Yields the paths of a list of layers, in which activations have numbers too.
fn numbered(list: &'static str) -> impl FnMut() -> String {
    let mut numbers = 0..;
    move || format!("{list}.layers.{}", numbers.next().expect("they never end"))
}

impl MimiBuilder<'_> {
    fn encoder(&mut self) -> Port {
        let Mimi {
            num_filters,
            kernel_size,
            last_kernel_size,
            hidden_size,
            ..
        } = *self.config;
        let ratios = &self.config.upsampling_ratios;
        let mut layer = numbered("encoder");

        self.graph.start_block(BlockRole::Convolutions);
        let audio = self.graph.samples("audio", self.config.frame_len());
        let mut signal = self.convolution(
            &layer(),
            audio.edge,
            num_filters,
            Kernel::sliding(kernel_size),
        );
        for (stage, &ratio) in ratios.iter().rev().enumerate() {
            if stage + 1 == ratios.len() {
                self.graph.start_block(BlockRole::Convolutions);
            }
            signal = self.residual_unit(&layer(), signal);
            signal = self.elu(&layer(), signal);
            let outputs = 2 * self.graph.width(signal);
            signal = self.convolution(&layer(), signal, outputs, Kernel::downsampling(ratio));
        }
        signal = self.elu(&layer(), signal);
        signal = self.convolution(
            &layer(),
            signal,
            hidden_size,
            Kernel::sliding(last_kernel_size),
        );
        signal = self.transformer("encoder_transformer.layers", signal);

        self.graph.start_block(BlockRole::Convolutions);
        let history = Op::History {
            rows: STEPS_A_FRAME,
            padding: Padding::NearestRow,
        };
        signal = self.graph.node("downsample.history", history, &[signal]);
        signal = self.product(
            "downsample.conv",
            signal,
            hidden_size,
            Kernel::downsampling(STEPS_A_FRAME),
        );
        let codes = self.search(signal);
        self.graph
            .end_graph(ENCODER, &[audio], codes, Extent::Endless);
        codes
    }

    fn search(&mut self, signal: EdgeId) -> Port {
        let Mimi {
            num_quantizers,
            codebook_size,
            codebook_dim,
            ..
        } = *self.config;
        let latents = [SEMANTIC, ACOUSTIC].map(|quantizer| {
            let path = format!("{quantizer}.input_proj");
            self.product(&path, signal, codebook_dim, Kernel::sliding(1))
        });
        let mut paths = vec![format!("{SEMANTIC}.layers.0.codebook")];
        paths.extend(
            (0..num_quantizers - 1).map(|index| format!("{ACOUSTIC}.layers.{index}.codebook")),
        );
        let stored = Weight::stored(
            "quantizer.codebooks",
            num_quantizers * codebook_size,
            codebook_dim,
        );
        self.graph.search(
            Weight {
                form: Form::Codebooks(paths),
                ..stored
            },
            latents,
        )
    }

    fn decoder(&mut self, codes: Port) {
        let Mimi {
            num_filters,
            kernel_size,
            last_kernel_size,
            hidden_size,
            upsample_groups,
            ..
        } = *self.config;
        let ratios = &self.config.upsampling_ratios;
        let mut layer = numbered("decoder");

        self.graph.start_block(BlockRole::Convolutions);
        let semantic = self.look_up(SEMANTIC, Codebooks::First, codes.edge);
        let acoustic = self.look_up(ACOUSTIC, Codebooks::Others, codes.edge);
        let mut signal = self
            .graph
            .node("quantizer.sum", Op::Add, &[semantic, acoustic]);
        let is_depthwise = upsample_groups > 1;
        signal = self.transposed("upsample", signal, hidden_size, STEPS_A_FRAME, is_depthwise);
        signal = self.transformer("decoder_transformer.layers", signal);

        self.graph.start_block(BlockRole::Convolutions);
        signal = self.convolution(
            &layer(),
            signal,
            num_filters << ratios.len(),
            Kernel::sliding(kernel_size),
        );
        for (stage, &ratio) in ratios.iter().enumerate() {
            if stage == 1 {
                self.graph.start_block(BlockRole::Convolutions);
            }
            signal = self.elu(&layer(), signal);
            let path = layer();
            signal = self.transposed(&path, signal, self.graph.width(signal) / 2, ratio, false);
            signal = self.bias(&format!("{path}.conv"), signal);
            signal = self.residual_unit(&layer(), signal);
        }
        signal = self.elu(&layer(), signal);
        let edge = self.convolution(&layer(), signal, 1, Kernel::sliding(last_kernel_size));
        let audio = Port {
            edge,
            signal: Signal::Samples,
        };
        self.graph
            .end_graph(DECODER, &[codes], audio, Extent::Endless);
    }

    fn look_up(&mut self, quantizer: &str, codebooks: Codebooks, codes: EdgeId) -> EdgeId {
        let table = self.graph.weight_of(codes);
        let sum = self.graph.node(
            &format!("{quantizer}.lookup"),
            Op::Lookup { table, codebooks },
            &[codes],
        );
        self.product(
            &format!("{quantizer}.output_proj"),
            sum,
            self.config.hidden_size,
            Kernel::sliding(1),
        )
    }

    fn residual_unit(&mut self, path: &str, input: EdgeId) -> EdgeId {
        let width = self.graph.width(input);
        let inner_width = width / self.config.compress;
        let kernel = Kernel::sliding(self.config.residual_kernel_size);
        let mut update = self.elu(&format!("{path}.block.0"), input);
        update = self.convolution(&format!("{path}.block.1"), update, inner_width, kernel);
        update = self.elu(&format!("{path}.block.2"), update);
        update = self.convolution(
            &format!("{path}.block.3"),
            update,
            width,
            Kernel::sliding(1),
        );
        self.graph
            .node(&format!("{path}.residual"), Op::Add, &[input, update])
    }

    fn convolution(&mut self, path: &str, input: EdgeId, outputs: usize, kernel: Kernel) -> EdgeId {
        let name = format!("{path}.conv");
        let weight = self.kernel_weight(&name, input, outputs, kernel);
        let output = self.causal(path, input, kernel.taps - kernel.stride, weight);
        self.bias(&name, output)
    }

    /// A convolution that has no bias, and whose input has all the history that it needs.
    fn product(&mut self, path: &str, input: EdgeId, outputs: usize, kernel: Kernel) -> EdgeId {
        let weight = self.kernel_weight(path, input, outputs, kernel);
        self.graph.linear(weight, input)
    }

    fn kernel_weight(
        &self,
        path: &str,
        input: EdgeId,
        outputs: usize,
        Kernel { taps, stride }: Kernel,
    ) -> Weight {
        let stored = Weight::stored(path, outputs, taps * self.graph.width(input));
        Weight {
            form: Form::Convolution { taps, stride },
            ..stored
        }
    }

    fn transposed(
        &mut self,
        path: &str,
        input: EdgeId,
        outputs: usize,
        stride: usize,
        depthwise: bool,
    ) -> EdgeId {
        let stored = Weight::stored(
            &format!("{path}.conv"),
            stride * outputs,
            2 * self.graph.width(input),
        );
        self.causal(
            path,
            input,
            1,
            Weight {
                form: Form::Transposed { stride, depthwise },
                ..stored
            },
        )
    }

    /// Applies a convolution that looks `rows` back. A few of its weights dwarf the rest, so a Hadamard spreads them
    /// where it costs little beside the convolution itself.
    fn causal(&mut self, path: &str, input: EdgeId, rows: usize, weight: Weight) -> EdgeId {
        let width = self.graph.width(input);
        let work_for_each_value = weight.inputs * weight.outputs / (weight.strides().input * width);
        let is_cheap = work_for_each_value >= self.transforms.hadamards.min_convolution_work;
        let is_dense = !matches!(
            weight.form,
            Form::Transposed {
                depthwise: true,
                ..
            }
        );
        let is_wanted = self.transforms.rotate_feed_forward && is_cheap && is_dense;
        let Mixed { mut edge, basis } = self.hadamard(path, input, width, is_wanted);
        if rows > 0 {
            let history = Op::History {
                rows,
                padding: Padding::Zeros,
            };
            edge = self
                .graph
                .node(&format!("{path}.history"), history, &[edge]);
        }
        self.graph.linear(
            Weight {
                input_basis: basis,
                ..weight
            },
            edge,
        )
    }

    fn transformer(&mut self, stack: &str, mut stream: EdgeId) -> EdgeId {
        for number in 0..self.config.num_hidden_layers {
            self.graph.start_block(BlockRole::Layer {
                stack: stack.into(),
                number,
            });
            let layer = format!("{stack}.{number}");
            stream = self.attention(&layer, stream);
            stream = self.feed_forward(&layer, stream);
        }
        stream
    }

    fn attention(&mut self, layer: &str, stream: EdgeId) -> EdgeId {
        let Mimi {
            hidden_size,
            head_dim,
            num_attention_heads,
            num_key_value_heads,
            ..
        } = *self.config;
        let path = format!("{layer}.self_attn");
        let rotation = Basis::Random {
            id: self.graph.block().index(),
            size: head_dim,
        };
        let value_basis = self.transforms.rotate_residual.then_some(rotation);
        let reader =
            |name, heads| Weight::stored(&format!("{path}.{name}"), heads * head_dim, hidden_size);
        let readers = [
            Weight {
                factor: (head_dim as f32).sqrt().recip(),
                ..reader("q_proj", num_attention_heads)
            },
            reader("k_proj", num_key_value_heads),
            Weight {
                output_basis: value_basis,
                ..reader("v_proj", num_key_value_heads)
            },
        ];
        let [queries, keys, values] =
            self.normed(&format!("{layer}.input_layernorm"), stream, readers);
        let inputs = AttentionInputs {
            queries: self.rope_and_hadamard(&format!("{path}.q_rope"), queries),
            keys: self.rope_and_hadamard(&format!("{path}.k_rope"), keys),
            values,
        };
        let mask = Mask::Sliding(self.config.sliding_window);
        let edge = self.graph.cached_attention(&path, inputs, head_dim, mask);
        self.add_to_stream(
            &path,
            "o_proj",
            Mixed {
                edge,
                basis: value_basis,
            },
            stream,
        )
        .sum
    }

    /// Applies RoPE, and then any Hadamard. Queries and keys both get it, so their product stays the same.
    fn rope_and_hadamard(&mut self, path: &str, input: EdgeId) -> EdgeId {
        let rope = Rope::new(self.config.rope_theta, self.config.head_dim);
        let turned = self.graph.rope(path, &rope, input);
        self.hadamard(
            path,
            turned,
            self.config.head_dim,
            self.transforms.rotate_keys,
        )
        .edge
    }

    fn feed_forward(&mut self, layer: &str, stream: EdgeId) -> EdgeId {
        let path = format!("{layer}.mlp");
        let width = self.config.intermediate_size;
        let reader = Weight::stored(&format!("{path}.fc1"), width, self.config.hidden_size);
        let [hidden] = self.normed(
            &format!("{layer}.post_attention_layernorm"),
            stream,
            [reader],
        );
        let hidden = self.graph.node(
            &format!("{path}.gelu"),
            Op::Activation(Function::Gelu),
            &[hidden],
        );
        if !self.transforms.rotate_feed_forward {
            return self
                .add_to_stream(
                    &path,
                    "fc2",
                    Mixed {
                        edge: hidden,
                        basis: None,
                    },
                    stream,
                )
                .sum;
        }
        // A scale can't pass through a GELU, so balancing gets a gain of its own.
        let ones = Weight {
            source: None,
            ..Weight::stored(&format!("{path}.balance"), 1, width)
        };
        let gained = self.graph.weighted(Op::Gain, ones, hidden);
        let mixed = self.hadamard(&path, gained, width, true);
        let written = self.add_to_stream(&path, "fc2", mixed, stream);
        self.graph
            .allow_balancing(gained, &[gained], &[written.update]);
        written.sum
    }

    /// What `readers` make of the stream through a layer norm.
    fn normed<const N: usize>(
        &mut self,
        path: &str,
        stream: EdgeId,
        readers: [Weight; N],
    ) -> [EdgeId; N] {
        let width = self.graph.width(stream);
        let epsilon = self.config.norm_eps as f32;
        let normed = self.graph.node(path, Op::LayerNorm { epsilon }, &[stream]);
        let gain = Weight::vector(&format!("{path}.gain"), format!("{path}.weight"), width);
        let gained = self.graph.weighted(Op::Gain, gain, normed);
        let shifted = self.bias(path, gained);
        let Mixed { edge, basis } =
            self.hadamard(path, shifted, width, self.transforms.rotate_residual);
        let outputs = readers.map(|reader| {
            self.graph.linear(
                Weight {
                    input_basis: basis,
                    ..reader
                },
                edge,
            )
        });
        if basis.is_some() {
            self.graph
                .allow_balancing(shifted, &[gained, shifted], &outputs);
        }
        outputs
    }

    /// A linear layer, with its layer scale folded in, whose output is added to the residual stream.
    fn add_to_stream(&mut self, path: &str, name: &str, input: Mixed, stream: EdgeId) -> Written {
        let stored = Weight::stored(
            &format!("{path}.{name}"),
            self.config.hidden_size,
            self.graph.width(input.edge),
        );
        let output_gain = Some(format!("{path}_layer_scale.scale"));
        let update = self.graph.linear(
            Weight {
                output_gain,
                input_basis: input.basis,
                ..stored
            },
            input.edge,
        );
        let sum = self
            .graph
            .residual(&format!("{path}.residual"), stream, update);
        Written { update, sum }
    }

    /// Mixes within runs that divide `width`, if that is wanted and there is such a Hadamard matrix.
    fn hadamard(&mut self, path: &str, input: EdgeId, width: usize, is_wanted: bool) -> Mixed {
        let size = self.transforms.hadamards.inner(width);
        if !is_wanted || size == 1 {
            return Mixed {
                edge: input,
                basis: None,
            };
        }
        let edge = self
            .graph
            .node(&format!("{path}.hadamard"), Op::Hadamard { size }, &[input]);
        Mixed {
            edge,
            basis: Some(Basis::Hadamard { size }),
        }
    }

    fn bias(&mut self, path: &str, input: EdgeId) -> EdgeId {
        let name = format!("{path}.bias");
        let bias = Weight::vector(&name, name.clone(), self.graph.width(input));
        self.graph.weighted(Op::Bias, bias, input)
    }

    fn elu(&mut self, path: &str, input: EdgeId) -> EdgeId {
        self.graph.node(
            &format!("{path}.elu"),
            Op::Activation(Function::Elu),
            &[input],
        )
    }
}

/// What a linear layer added to the residual stream, and the stream after that.
struct Written {
    update: EdgeId,
    sum: EdgeId,
}
