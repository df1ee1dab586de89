//! What every task's probe shares: how an output is sampled and checked, and a trace of the probe through the simulator.

use std::sync::Arc;

use crate::artifact::Artifact;
use crate::backend::cpu::Cpu;
use crate::graph::NodeId;
use crate::interpreter::{Input, Stream};
use crate::report::decibels;
use crate::{Result, ensure, error};

/// A probe keeps at most this many values of each output.
const SAMPLES: usize = 48;
/// A sound device agrees with the simulator to 20 dB or more, even with 8-bit activations, and a faulty one to about 0 dB.
const LEAST_DECIBELS: f64 = 10.0;

/// The sizes that a task's probes have.
pub(super) struct ProbeShape {
    /// The symbols are tokens, or a codec's codes.
    pub symbols: usize,
    /// Every symbol is below this.
    pub alphabet: usize,
    pub outputs: usize,
}

impl ProbeShape {
    /// The most bytes that such a probe takes as JSON.
    #[cfg(feature = "quantizer")]
    pub fn bytes(&self) -> usize {
        /// This holds the keys, and the few tokens of a language model's probe.
        const FIXED_BYTES: usize = 128;
        const FLOAT_BYTES: usize = 17;
        /// Each output may bring a codebook's codes, and has its brackets.
        const OUTPUT_BYTES: usize = 40;
        FIXED_BYTES + self.outputs * (FLOAT_BYTES * SAMPLES + OUTPUT_BYTES)
    }

    /// Refuses a file whose probe its model could not have.
    pub fn check(&self, artifact: &Artifact) -> Result<()> {
        let probe = &artifact.probe;
        let has_sizes = probe.symbols.len() == self.symbols && probe.expected.len() == self.outputs;
        if has_sizes
            && probe
                .symbols
                .iter()
                .all(|&symbol| (symbol as usize) < self.alphabet)
        {
            return Ok(());
        }
        Err(artifact.damaged(error!(Artifact, "its probe does not fit its model")))
    }
}

/// Some of an output's values. They are centred, since a shift means nothing in logits and would pass for agreement.
pub(super) fn sampled(values: &[f32]) -> Vec<f32> {
    // An odd step does not fall in with any pattern that has a power of two as its period.
    let step = values.len().div_ceil(SAMPLES) | 1;
    let kept: Vec<f32> = values.iter().step_by(step).copied().collect();
    let mean = kept.iter().sum::<f32>() / kept.len() as f32;
    kept.into_iter().map(|value| value - mean).collect()
}

pub(super) fn check_output(expected: &[f32], output: &[f32]) -> Result<()> {
    let agreement = decibels(expected, &sampled(output));
    ensure!(
        agreement >= LEAST_DECIBELS,
        Device,
        "the probe agrees with its expected output to only {agreement:.0} dB"
    );
    Ok(())
}

/// What the simulator makes of a probe's input, wherever a runner may cut the network.
pub struct Trace {
    pub positions: usize,
    signals: Vec<(NodeId, Vec<f32>)>,
}

impl Trace {
    /// The values that flow into a node at which one of [`crate::graph::Network::segments`] starts or ends.
    pub fn before(&self, node: NodeId) -> &[f32] {
        let signal = self.signals.iter().find(|(cut, _)| *cut == node);
        &signal.expect("a segment starts or ends there").1
    }
}

pub async fn trace(artifact: &Artifact, codebooks: usize) -> Result<Trace> {
    let network = &artifact.plan.network;
    let first = network.first_graph();
    let input = super::of(&artifact.plan.config).probe_input(artifact)?;
    // A runner rounds its input by itself.
    let unrounded = match &input {
        Input::Tokens(tokens) => {
            artifact
                .rows(first.table().expect("the graph reads tokens"), tokens)
                .await?
        }
        Input::Samples(samples) => samples.clone(),
    };
    let mut signals = vec![(first.nodes.start, unrounded)];

    let empty = artifact
        .program(Arc::new(Cpu))
        .with_codebooks(Some(codebooks));
    let mut activations = input.start(&empty, artifact, first, 0).await?;
    for segment in network.all_segments() {
        let program = empty.loaded(artifact, segment).await?;
        program.run(&mut Stream::default(), &mut activations, segment.end, None);
        signals.push((
            segment.end,
            empty.backend().read(activations.output()).await?,
        ));
    }
    Ok(Trace {
        positions: input.positions(network),
        signals,
    })
}
