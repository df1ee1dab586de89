//! Builds the gated short convolution that some of LFM2's layers have in place of attention.

use super::DecoderBuilder;
use crate::graph::{EdgeId, GainPart, Op, Padding, Weight};
use crate::models::decoder::ConvolutionSpec;

impl DecoderBuilder<'_> {
    pub(super) fn convolution(&mut self, spec: &ConvolutionSpec, stream: EdgeId) -> EdgeId {
        let normed = self.norm_inside_layer(self.names.attention_norm, stream);
        let projections = spec.projections.map(|name| {
            let weight = self.reader(name, &normed, self.config.hidden_size);
            self.graph.linear(weight, normed.edge)
        });
        self.allow_balancing(&normed, &projections);
        let [input_gate, output_gate, values] = projections;

        let gated = self.node("conv.gated", Op::Mul, &[input_gate, values]);
        let convolved = self.depthwise(spec, gated);
        let product = self.node("conv.product", Op::Mul, &[convolved, output_gate]);
        let update = self.mixed_writer("conv", spec.output, product, output_gate);
        self.graph
            .residual(&self.path("conv.residual"), stream, update)
    }

    /// Each channel has a kernel of its own, so each tap is a gain on the rows of some earlier position.
    fn depthwise(&mut self, spec: &ConvolutionSpec, input: EdgeId) -> EdgeId {
        let count = spec.taps;
        let history = Op::History {
            rows: count - 1,
            padding: Padding::Zeros,
        };
        let history = self.node("conv.history", history, &[input]);
        let tensor = format!("{}.weight", self.path(spec.kernel));
        let mut sum = None;
        for index in 0..count {
            let name = format!("{}.{index}", spec.kernel);
            let distance = count - 1 - index;
            let rows = self.node(
                &format!("{name}.rows"),
                Op::Earlier { distance },
                &[history],
            );
            let gain = Weight {
                gain_part: Some(GainPart::Tap { index, count }),
                ..Weight::vector(&self.path(&name), tensor.clone(), self.config.hidden_size)
            };
            let term = self.graph.weighted(Op::Gain, gain, rows);
            sum = Some(match sum {
                Some(sum) => self.node(&format!("{name}.sum"), Op::Add, &[sum, term]),
                None => term,
            });
        }
        sum.expect("a kernel has taps")
    }
}
