//! A model's matrices, and how each is made from a checkpoint's tensors.

use std::ops::Range;

use super::Basis;

/// A slice of a weight has about this many elements, which any GPU can bind.
const SLICE_ELEMENTS: usize = 1 << 21;
/// A thinner slice would make slow products.
const LEAST_SLICE_ROWS: usize = 512;
/// Slices end on a multiple of this, so that vectors and tiles come out whole.
const SLICE_ALIGNMENT: usize = 64;

/// A matrix of the model, as `output_basis' * (factor * output_gain * source * gain) * input_basis`.
#[derive(Clone, Debug)]
pub struct Weight {
    pub name: String,
    pub outputs: usize,
    pub inputs: usize,
    /// The checkpoint's tensor. With none, a square weight starts as the identity, and a single row as ones.
    pub source: Option<String>,
    pub form: Form,
    /// A vector of the checkpoint that is folded into the columns, such as the gain of the norm before. A weight that is
    /// itself a gain or a bias has no `source`, and so is a row of ones times this vector.
    pub gain: Option<String>,
    /// With this, only some of the values of `gain` count.
    pub gain_part: Option<GainPart>,
    /// A vector of the checkpoint that is folded into the rows.
    pub output_gain: Option<String>,
    /// A constant for every element, such as attention's scale.
    pub factor: f32,
    pub input_basis: Option<Basis>,
    pub output_basis: Option<Basis>,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum GainPart {
    /// These two are the values on each side of a line, with zeros for the others. The line is halfway, by ratio,
    /// between the median size and the largest.
    Small,
    Large,
    /// The tensor is the kernel of a depthwise convolution, which has `count` values for each channel.
    Tap {
        index: usize,
        count: usize,
    },
}

impl GainPart {
    /// This part of a tensor, with a value for each channel.
    pub fn of(self, tensor: &[f32]) -> Vec<f32> {
        if let Self::Tap { index, count } = self {
            return tensor.chunks(count).map(|taps| taps[index]).collect();
        }
        let mut sizes = Vec::from_iter(tensor.iter().map(|gain| gain.abs()));
        sizes.sort_by(f32::total_cmp);
        let line = (sizes[sizes.len() / 2] * sizes[sizes.len() - 1]).sqrt();
        let is_own = |gain: f32| (gain.abs() > line) == (self == Self::Large);
        let kept = |&gain: &f32| if is_own(gain) { gain } else { 0.0 };
        tensor.iter().map(kept).collect()
    }

    /// Adds this part's values to their places in the whole tensor, which is empty before the first part.
    pub fn add_to(self, tensor: &mut Vec<f32>, values: &[f32]) {
        let (index, count) = match self {
            Self::Tap { index, count } => (index, count),
            Self::Small | Self::Large => (0, 1),
        };
        tensor.resize(count * values.len(), 0.0);
        for (channel, value) in tensor.chunks_mut(count).zip(values) {
            channel[index] += value;
        }
    }
}

/// What a matrix stands for. All forms are solved and stored alike.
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

/// A weight moves on by `input` rows of its input, and writes `output` rows each time.
#[derive(Clone, Copy)]
pub struct Strides {
    pub input: usize,
    pub output: usize,
}

/// A checkpoint stores each entry of a codebook as the sum of a cluster, and the size of that cluster.
pub struct CodebookTensors {
    pub sums: String,
    pub sizes: String,
}

impl CodebookTensors {
    pub fn at(path: &str) -> Self {
        Self {
            sums: format!("{path}.embed_sum"),
            sizes: format!("{path}.cluster_usage"),
        }
    }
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
            gain_part: None,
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

    pub fn elements(&self) -> u64 {
        self.outputs as u64 * self.inputs as u64
    }

    /// How many taps the kernel has, if this weight is one of them.
    pub fn taps(&self) -> Option<usize> {
        match self.gain_part? {
            GainPart::Tap { count, .. } => Some(count),
            GainPart::Small | GainPart::Large => None,
        }
    }

    pub fn strides(&self) -> Strides {
        match self.form {
            Form::Convolution { stride, .. } => Strides {
                input: stride,
                output: 1,
            },
            Form::Transposed { stride, .. } => Strides {
                input: 1,
                output: stride,
            },
            Form::Matrix | Form::Codebooks(_) => Strides {
                input: 1,
                output: 1,
            },
        }
    }

    /// The name and shape of each tensor that it is made from.
    pub fn tensors(&self) -> Vec<(String, Vec<usize>)> {
        let mut tensors = Vec::new();
        if let Form::Codebooks(paths) = &self.form {
            let entries = self.outputs / paths.len();
            for path in paths {
                let CodebookTensors { sums, sizes } = CodebookTensors::at(path);
                tensors.push((sums, vec![entries, self.inputs]));
                tensors.push((sizes, vec![entries]));
            }
            return tensors;
        }
        tensors.extend(self.source.clone().map(|name| (name, self.source_shape())));
        let gain_shape = match self.taps() {
            Some(taps) => vec![self.inputs, 1, taps],
            None => vec![self.inputs],
        };
        tensors.extend(self.gain.clone().map(|name| (name, gain_shape)));
        tensors.extend(
            self.output_gain
                .clone()
                .map(|name| (name, vec![self.outputs])),
        );
        tensors
    }

    /// The shape that PyTorch gives the source tensor.
    pub fn source_shape(&self) -> Vec<usize> {
        let Self {
            outputs, inputs, ..
        } = *self;
        match self.form {
            Form::Matrix | Form::Codebooks(_) => vec![outputs, inputs],
            Form::Convolution { taps, .. } => vec![outputs, inputs / taps, taps],
            Form::Transposed { stride, depthwise } => {
                let outputs_an_input = if depthwise { 1 } else { outputs / stride };
                vec![inputs / 2, outputs_an_input, 2 * stride]
            }
        }
    }

    /// Where an element lies in the source tensor, unless it is a zero that the tensor leaves out.
    pub fn source_index(&self, row: usize, col: usize) -> Option<usize> {
        match self.form {
            Form::Matrix | Form::Codebooks(_) => Some(row * self.inputs + col),
            Form::Convolution { taps, .. } => {
                let channels = self.inputs / taps;
                let channel = col % channels;
                let tap = col / channels;
                Some(row * self.inputs + channel * taps + tap)
            }
            Form::Transposed { stride, depthwise } => {
                let output_channels = self.outputs / stride;
                let input_channels = self.inputs / 2;
                let output = row % output_channels;
                let input = col % input_channels;
                if depthwise && output != input {
                    return None;
                }
                // The earlier of the two input rows reaches these outputs with the kernel's second half.
                let first_tap = if col < input_channels { stride } else { 0 };
                let tap = first_tap + row / output_channels;
                let kernel = if depthwise {
                    input
                } else {
                    input * output_channels + output
                };
                Some(kernel * 2 * stride + tap)
            }
        }
    }

    /// Ranges of rows that are small enough to handle one at a time. Each codebook is a slice of its own.
    pub fn slices(&self) -> impl Iterator<Item = Range<usize>> + use<> {
        let outputs = self.outputs;
        let step = self.slice_rows();
        (0..outputs)
            .step_by(step)
            .map(move |start| start..outputs.min(start + step))
    }

    fn slice_rows(&self) -> usize {
        if let Form::Codebooks(paths) = &self.form {
            return self.outputs / paths.len();
        }
        // The rows that an output basis mixes stay together, unless they are too many.
        let alignment = match self.output_basis.map(Basis::size) {
            Some(size) if size <= LEAST_SLICE_ROWS => size,
            _ => SLICE_ALIGNMENT,
        };
        let rows = (SLICE_ELEMENTS / self.inputs).max(LEAST_SLICE_ROWS);
        rows.next_multiple_of(alignment)
    }
}
