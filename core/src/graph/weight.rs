//! A graph's matrices, and how each is made from a checkpoint's tensors.

use std::ops::Range;

/// A matrix of the graph, as `output_basis' * (factor * output_gain * source * gain) * input_basis`.
#[derive(Clone, Debug)]
pub struct Weight {
    pub name: String,
    pub outputs: usize,
    pub inputs: usize,
    /// The checkpoint's tensor. With none, a square weight starts as the identity and a single row as ones.
    pub source: Option<String>,
    pub form: Form,
    /// A vector of the checkpoint, folded into the columns: a norm's gain, or all there is of a gain or a bias.
    pub gain: Option<String>,
    /// A vector of the checkpoint, folded into the rows.
    pub output_gain: Option<String>,
    pub factor: f32,
    pub input_basis: Option<Basis>,
    pub output_basis: Option<Basis>,
}

/// What a matrix stands for. All are solved and stored alike.
#[derive(Clone, Debug, PartialEq)]
pub enum Form {
    Matrix,
    /// It reads `taps` neighbouring rows as one, and moves on by `stride`.
    Convolution {
        taps: usize,
        stride: usize,
    },
    /// A transposed convolution whose kernel is twice its stride. It reads two neighbouring rows, and writes
    /// `stride` rows as one. A depthwise one is written out in full.
    Transposed {
        stride: usize,
        depthwise: bool,
    },
    /// Codebooks, one under another, by their paths in the checkpoint.
    Codebooks(Vec<String>),
}

/// An orthogonal matrix, applied to each run of `size` channels.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Basis {
    /// Drawn from the seed and `id`. Both of its sides are folded into weights, so it is free at run time.
    Random { id: usize, size: usize },
    /// The counterpart of an [`super::Op::Hadamard`].
    Hadamard { size: usize },
}

impl Basis {
    pub fn size(self) -> usize {
        let (Self::Random { size, .. } | Self::Hadamard { size }) = self;
        size
    }
}

/// A codebook is stored as the sum of each entry's cluster, and the cluster's size.
pub fn codebook_tensors(path: &str) -> [String; 2] {
    ["embed_sum", "cluster_usage"].map(|part| format!("{path}.{part}"))
}

impl Weight {
    /// The checkpoint's `{path}.weight`, unchanged.
    pub fn stored(path: &str, outputs: usize, inputs: usize) -> Self {
        Self {
            name: path.into(),
            outputs,
            inputs,
            source: Some(format!("{path}.weight")),
            form: Form::Matrix,
            gain: None,
            output_gain: None,
            factor: 1.0,
            input_basis: None,
            output_basis: None,
        }
    }

    /// The checkpoint's vector `tensor`, as one row.
    pub fn vector(name: &str, tensor: String, width: usize) -> Self {
        Self {
            source: None,
            gain: Some(tensor),
            ..Self::stored(name, 1, width)
        }
    }

    /// How many input rows it moves on by, and how many output rows it then writes.
    pub fn strides(&self) -> (usize, usize) {
        match self.form {
            Form::Convolution { stride, .. } => (stride, 1),
            Form::Transposed { stride, .. } => (1, stride),
            Form::Matrix | Form::Codebooks(_) => (1, 1),
        }
    }

    /// The name and shape of each tensor that it is made from.
    pub fn tensors(&self) -> Vec<(String, Vec<usize>)> {
        let Self {
            outputs, inputs, ..
        } = *self;
        let shape = match self.form {
            Form::Matrix => vec![outputs, inputs],
            Form::Convolution { taps, .. } => vec![outputs, inputs / taps, taps],
            Form::Transposed { stride, depthwise } => {
                vec![
                    inputs / 2,
                    if depthwise { 1 } else { outputs / stride },
                    2 * stride,
                ]
            }
            Form::Codebooks(ref paths) => {
                let shapes = [
                    vec![outputs / paths.len(), inputs],
                    vec![outputs / paths.len()],
                ];
                return paths
                    .iter()
                    .flat_map(|path| codebook_tensors(path).into_iter().zip(shapes.clone()))
                    .collect();
            }
        };
        let parts = [
            (&self.source, shape),
            (&self.gain, vec![inputs]),
            (&self.output_gain, vec![outputs]),
        ];
        parts
            .into_iter()
            .filter_map(|(name, shape)| Some((name.clone()?, shape)))
            .collect()
    }

    /// Where an element lies in the source tensor, unless it is a zero that the tensor leaves out.
    pub fn source_index(&self, row: usize, col: usize) -> Option<usize> {
        match self.form {
            Form::Matrix | Form::Codebooks(_) => Some(row * self.inputs + col),
            Form::Convolution { taps, .. } => {
                let channels = self.inputs / taps;
                Some(row * self.inputs + col % channels * taps + col / channels)
            }
            Form::Transposed { stride, depthwise } => {
                let (made, read) = (self.outputs / stride, self.inputs / 2);
                // The earlier row reaches this far with the kernel's second half.
                let (output, input, tap) = (
                    row % made,
                    col % read,
                    row / made + (1 - col / read) * stride,
                );
                let kernel = if depthwise {
                    (output == input).then_some(input)?
                } else {
                    input * made + output
                };
                Some(kernel * 2 * stride + tap)
            }
        }
    }

    /// Row ranges that are small enough to handle one at a time, and to bind on any GPU. A codebook is one.
    pub fn slices(&self) -> impl Iterator<Item = Range<usize>> + use<> {
        const SLICE_ELEMENTS: usize = 1 << 21;
        const MIN_ROWS: usize = 512;
        // The rows that an output basis mixes stay together, unless they are too many.
        let run = self
            .output_basis
            .map(Basis::size)
            .filter(|&size| size <= MIN_ROWS)
            .unwrap_or(64);
        let (outputs, step) = match &self.form {
            Form::Codebooks(paths) => (self.outputs, self.outputs / paths.len()),
            _ => (
                self.outputs,
                (SLICE_ELEMENTS / self.inputs)
                    .max(MIN_ROWS)
                    .next_multiple_of(run),
            ),
        };
        (0..outputs)
            .step_by(step)
            .map(move |start| start..outputs.min(start + step))
    }
}
