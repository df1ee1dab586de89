//! Mimi's graph: convolutions and a transformer from audio to codes, and their mirror image back.

use super::{Mimi, STEPS_A_FRAME};
use crate::graph::{Basis, Bounds, EdgeId, Form, Function, Graph, Op, Weight};
use crate::models::{Transforms, rotary_frequencies};

const QUANTIZERS: [&str; 2] = [
    "quantizer.semantic_residual_vector_quantizer",
    "quantizer.acoustic_residual_vector_quantizer",
];

impl Mimi {
    pub(in crate::models) fn graph(&self, transforms: &Transforms) -> Graph {
        let rotary_frequencies = rotary_frequencies(self.rope_theta, self.head_dim).collect();
        let graph = Graph {
            rotary_frequencies,
            ..Graph::default()
        };
        let mut builder = Builder {
            config: self,
            transforms,
            graph,
            block: 0,
        };
        let audio = builder.node("audio", Op::Audio, &[]);
        builder.graph.edges[audio].rate = self.frame_len();
        let codes = builder.encoder(audio);
        builder.decoder(codes);
        builder.graph
    }
}

/// Blocks end only where the signal is compact, since calibration keeps it there for all of its audio.
struct Builder<'a> {
    config: &'a Mimi,
    transforms: &'a Transforms,
    graph: Graph,
    block: usize,
}

impl Builder<'_> {
    fn encoder(&mut self, audio: EdgeId) -> EdgeId {
        let Mimi {
            num_filters,
            kernel_size,
            last_kernel_size,
            hidden_size,
            codebook_dim,
            ..
        } = *self.config;
        let (ratios, layer) = (&self.config.upsampling_ratios, |index| {
            format!("encoder.layers.{index}")
        });
        let mut signal = self.convolution(&layer(0), audio, num_filters, kernel_size, 1);
        for (stage, &ratio) in ratios.iter().rev().enumerate() {
            self.block += usize::from(stage + 1 == ratios.len());
            signal = self.residual_unit(&layer(3 * stage + 1), signal);
            signal = self.elu(&layer(3 * stage + 2), signal);
            signal = self.convolution(
                &layer(3 * stage + 3),
                signal,
                2 * self.width(signal),
                2 * ratio,
                ratio,
            );
        }
        signal = self.elu(&layer(3 * ratios.len() + 1), signal);
        signal = self.convolution(
            &layer(3 * ratios.len() + 2),
            signal,
            hidden_size,
            last_kernel_size,
            1,
        );
        signal = self.transformer("encoder_transformer", signal);

        self.block += 1;
        signal = self.node(
            "downsample.history",
            Op::History {
                rows: STEPS_A_FRAME,
                repeat: true,
            },
            &[signal],
        );
        signal = self.product(
            "downsample.conv",
            signal,
            hidden_size,
            2 * STEPS_A_FRAME,
            STEPS_A_FRAME,
        );
        let latents = QUANTIZERS
            .map(|path| self.product(&format!("{path}.input_proj"), signal, codebook_dim, 1, 1));
        self.search(latents)
    }

    fn search(&mut self, latents: [EdgeId; 2]) -> EdgeId {
        const PATH: &str = "quantizer.codebooks";
        let Mimi {
            num_quantizers: codebooks,
            codebook_size,
            codebook_dim,
            ..
        } = *self.config;
        let path = |index: usize| {
            format!(
                "{}.layers.{}.codebook",
                QUANTIZERS[index.min(1)],
                index.max(1) - 1
            )
        };
        let form = Form::Codebooks((0..codebooks).map(path).collect());
        let table = self.graph.add_weight(Weight {
            form,
            ..Weight::stored(PATH, codebooks * codebook_size, codebook_dim)
        });
        let first_edge = self.graph.edges.len();
        for index in 0..codebooks {
            self.graph.add_edge(
                format!("{PATH}.{index}.scores"),
                codebook_size,
                Bounds::Observed,
            );
            self.graph.add_edge(
                format!("{PATH}.{index}.residual"),
                codebook_dim,
                Bounds::Observed,
            );
        }
        self.node(
            PATH,
            Op::Search {
                table,
                codebooks,
                first_edge,
            },
            &latents,
        )
    }

    fn decoder(&mut self, codes: EdgeId) {
        let Mimi {
            num_filters,
            kernel_size,
            last_kernel_size,
            hidden_size,
            upsample_groups,
            ..
        } = *self.config;
        let (ratios, layer) = (&self.config.upsampling_ratios, |index| {
            format!("decoder.layers.{index}")
        });
        self.block += 1;
        let table = self.graph.weight_of(codes);
        let parts = QUANTIZERS.map(|path| {
            let sum = self.node(
                &format!("{path}.lookup"),
                Op::Lookup {
                    table,
                    first: path == QUANTIZERS[0],
                },
                &[codes],
            );
            self.product(&format!("{path}.output_proj"), sum, hidden_size, 1, 1)
        });
        let mut signal = self.node("quantizer.sum", Op::Add, &parts);
        signal = self.transposed(
            "upsample",
            signal,
            hidden_size,
            STEPS_A_FRAME,
            upsample_groups > 1,
        );
        signal = self.transformer("decoder_transformer", signal);

        self.block += 1;
        signal = self.convolution(
            &layer(0),
            signal,
            num_filters << ratios.len(),
            kernel_size,
            1,
        );
        for (stage, &ratio) in ratios.iter().enumerate() {
            self.block += usize::from(stage == 1);
            signal = self.elu(&layer(3 * stage + 1), signal);
            signal = self.transposed(
                &layer(3 * stage + 2),
                signal,
                self.width(signal) / 2,
                ratio,
                false,
            );
            signal = self.bias(&format!("{}.conv", layer(3 * stage + 2)), signal);
            signal = self.residual_unit(&layer(3 * stage + 3), signal);
        }
        signal = self.elu(&layer(3 * ratios.len() + 1), signal);
        self.convolution(&layer(3 * ratios.len() + 2), signal, 1, last_kernel_size, 1);
    }

    fn residual_unit(&mut self, path: &str, input: EdgeId) -> EdgeId {
        let (width, taps) = (self.width(input), self.config.residual_kernel_size);
        let mut update = self.elu(&format!("{path}.block.0"), input);
        update = self.convolution(
            &format!("{path}.block.1"),
            update,
            width / self.config.compress,
            taps,
            1,
        );
        update = self.elu(&format!("{path}.block.2"), update);
        update = self.convolution(&format!("{path}.block.3"), update, width, 1, 1);
        self.node(&format!("{path}.residual"), Op::Add, &[input, update])
    }

    fn convolution(
        &mut self,
        path: &str,
        input: EdgeId,
        outputs: usize,
        taps: usize,
        stride: usize,
    ) -> EdgeId {
        let stored = Weight::stored(&format!("{path}.conv"), outputs, taps * self.width(input));
        let output = self.causal(
            path,
            input,
            taps - stride,
            Weight {
                form: Form::Convolution { taps, stride },
                ..stored
            },
        );
        self.bias(&format!("{path}.conv"), output)
    }

    /// A convolution whose input has its history already.
    fn product(
        &mut self,
        path: &str,
        input: EdgeId,
        outputs: usize,
        taps: usize,
        stride: usize,
    ) -> EdgeId {
        let stored = Weight::stored(path, outputs, taps * self.width(input));
        self.linear(
            Weight {
                form: Form::Convolution { taps, stride },
                ..stored
            },
            input,
        )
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
            2 * self.width(input),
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

    /// Applies a convolution that looks `rows` back. A few of its weights dwarf the rest, and a Hadamard spreads them
    /// where it costs little beside the convolution itself.
    fn causal(&mut self, path: &str, input: EdgeId, rows: usize, weight: Weight) -> EdgeId {
        let (width, stride) = (self.width(input), weight.strides().0);
        let work = weight.inputs * weight.outputs / (stride * width);
        let dense = !matches!(
            weight.form,
            Form::Transposed {
                depthwise: true,
                ..
            }
        );
        let cheap = work >= self.transforms.hadamards.min_convolution_work;
        let (mut input, input_basis) = self.hadamard(
            path,
            input,
            width,
            self.transforms.rotate_feed_forward && cheap && dense,
        );
        if rows > 0 {
            input = self.node(
                &format!("{path}.history"),
                Op::History {
                    rows,
                    repeat: false,
                },
                &[input],
            );
        }
        self.linear(
            Weight {
                input_basis,
                ..weight
            },
            input,
        )
    }

    fn transformer(&mut self, path: &str, mut stream: EdgeId) -> EdgeId {
        for layer in 0..self.config.num_hidden_layers {
            self.block += 1;
            let prefix = format!("{path}.layers.{layer}.");
            stream = self.attention(&prefix, stream);
            stream = self.feed_forward(&prefix, stream);
        }
        stream
    }

    fn attention(&mut self, prefix: &str, stream: EdgeId) -> EdgeId {
        let Mimi {
            head_dim: size,
            num_attention_heads: heads,
            num_key_value_heads: key_heads,
            ..
        } = *self.config;
        let reader = |name, heads| {
            Weight::stored(
                &format!("{prefix}self_attn.{name}"),
                heads * size,
                self.width(stream),
            )
        };
        let value_basis = self.transforms.rotate_residual.then_some(Basis::Random {
            id: self.block,
            size,
        });
        let readers = [
            Weight {
                factor: (size as f32).sqrt().recip(),
                ..reader("q_proj", heads)
            },
            reader("k_proj", key_heads),
            Weight {
                output_basis: value_basis,
                ..reader("v_proj", key_heads)
            },
        ];
        let [query, key, value] = self.normed(&format!("{prefix}input_layernorm"), stream, readers);
        let [query, key] = [("q", query), ("k", key)].map(|(name, edge)| {
            let path = format!("{prefix}self_attn.{name}_rope");
            let turned = self.graph.add_rope(self.block, &path, edge);
            self.hadamard(&path, turned, size, self.transforms.rotate_keys)
                .0
        });
        let (path, window) = (format!("{prefix}self_attn"), self.config.sliding_window);
        let mixed =
            self.graph
                .add_attention(self.block, &format!("{path}."), [query, key, value], window);
        let update = self.writer(&path, "o_proj", mixed, value_basis);
        self.node(&format!("{path}.residual"), Op::Add, &[stream, update])
    }

    fn feed_forward(&mut self, prefix: &str, stream: EdgeId) -> EdgeId {
        let (path, width) = (format!("{prefix}mlp"), self.config.intermediate_size);
        let reader = Weight::stored(&format!("{path}.fc1"), width, self.width(stream));
        let [hidden] = self.normed(
            &format!("{prefix}post_attention_layernorm"),
            stream,
            [reader],
        );
        let hidden = self.node(
            &format!("{path}.gelu"),
            Op::Activation(Function::Gelu),
            &[hidden],
        );
        let wanted = self.transforms.rotate_feed_forward;
        // A GELU can't be rescaled through, so balancing gets a gain of its own.
        let ones = Weight {
            source: None,
            ..Weight::stored(&format!("{path}.balance"), 1, width)
        };
        let gained = if wanted {
            self.graph.add_weighted(self.block, Op::Gain, ones, hidden)
        } else {
            hidden
        };
        let (mixed, basis) = self.hadamard(&path, gained, width, wanted);
        let update = self.writer(&path, "fc2", mixed, basis);
        if wanted {
            self.graph.add_balance(gained, &[gained], &[update]);
        }
        self.node(&format!("{path}.residual"), Op::Add, &[stream, update])
    }

    /// What `readers` make of the stream through a layer norm.
    fn normed<const N: usize>(
        &mut self,
        path: &str,
        stream: EdgeId,
        readers: [Weight; N],
    ) -> [EdgeId; N] {
        let width = self.width(stream);
        let normed = self.node(
            path,
            Op::LayerNorm {
                epsilon: self.config.norm_eps as f32,
            },
            &[stream],
        );
        let gain = Weight::vector(&format!("{path}.gain"), format!("{path}.weight"), width);
        let gained = self.graph.add_weighted(self.block, Op::Gain, gain, normed);
        let shifted = self.bias(path, gained);
        let (input, input_basis) =
            self.hadamard(path, shifted, width, self.transforms.rotate_residual);
        let outputs = readers.map(|reader| {
            self.linear(
                Weight {
                    input_basis,
                    ..reader
                },
                input,
            )
        });
        if input_basis.is_some() {
            self.graph
                .add_balance(shifted, &[gained, shifted], &outputs);
        }
        outputs
    }

    /// A layer that writes to the stream, with its layer scale folded in.
    fn writer(
        &mut self,
        path: &str,
        name: &str,
        input: EdgeId,
        input_basis: Option<Basis>,
    ) -> EdgeId {
        let stored = Weight::stored(
            &format!("{path}.{name}"),
            self.config.hidden_size,
            self.width(input),
        );
        self.linear(
            Weight {
                output_gain: Some(format!("{path}_layer_scale.scale")),
                input_basis,
                ..stored
            },
            input,
        )
    }

    /// Mixes within runs that divide `width`, if that is `wanted`, and says what basis the result is in.
    fn hadamard(
        &mut self,
        path: &str,
        input: EdgeId,
        width: usize,
        wanted: bool,
    ) -> (EdgeId, Option<Basis>) {
        match self.transforms.hadamards.inner(width) {
            size @ 2.. if wanted => (
                self.node(&format!("{path}.hadamard"), Op::Hadamard { size }, &[input]),
                Some(Basis::Hadamard { size }),
            ),
            _ => (input, None),
        }
    }

    fn bias(&mut self, path: &str, input: EdgeId) -> EdgeId {
        let name = format!("{path}.bias");
        self.graph.add_weighted(
            self.block,
            Op::Bias,
            Weight::vector(&name, name.clone(), self.width(input)),
            input,
        )
    }

    fn linear(&mut self, weight: Weight, input: EdgeId) -> EdgeId {
        self.graph
            .add_weighted(self.block, Op::Linear, weight, input)
    }

    fn elu(&mut self, path: &str, input: EdgeId) -> EdgeId {
        self.node(
            &format!("{path}.elu"),
            Op::Activation(Function::Elu),
            &[input],
        )
    }

    fn width(&self, edge: EdgeId) -> usize {
        self.graph.edges[edge].width
    }

    fn node(&mut self, path: &str, op: Op, inputs: &[EdgeId]) -> EdgeId {
        self.graph.add_node(self.block, path.into(), op, inputs)
    }
}
