//! What the calibration text says about the inputs of a group of linear layers.

use std::ops::Range;

use super::panels::Panels;
use crate::Result;
use crate::backend::{Backend, Combine, Matrix};

/// Keeps a token whose residual is all zeros from getting an infinite weight.
const EPSILON: f32 = 1e-6;

/// Sums over tokens, where `X` holds the inputs that the quantized layers before have made.
pub struct Statistics {
    /// `X'X`
    pub hessian: Panels,
    /// The Hessian's, once it is finished.
    pub diagonal: Vec<f32>,
    pub rows: usize,
    /// What the rows that are added next count for.
    pub weight: f32,
    drift: Option<Drift>,
}

/// How far the quantized model has strayed from the float one, in whichever form is cheaper to sum.
enum Drift {
    /// `X'(F - X)`, where `F` holds the float model's inputs.
    Inputs(Panels),
    /// `X'T`, where `T` is what the layer must add for the residual stream to equal the float model's.
    Targets(Panels),
    /// `X'(F - X)W`, for a convolution, which has far more inputs than outputs.
    Outputs(Panels),
}

impl Statistics {
    pub fn new(backend: &dyn Backend, inputs: usize) -> Self {
        Self {
            hessian: Panels::zeros(backend, inputs, inputs),
            diagonal: Vec::new(),
            rows: 0,
            weight: 1.0,
            drift: None,
        }
    }

    pub fn add(&mut self, backend: &dyn Backend, inputs: &Matrix, float_inputs: Option<&Matrix>) {
        self.hessian.add_upper_square(backend, self.weight, inputs);
        self.rows += inputs.rows;
        if let Some(float_inputs) = float_inputs {
            let difference = backend.difference(float_inputs, inputs);
            self.add_drift(backend, Drift::Inputs, inputs, &difference);
        }
    }

    /// `errors` is what the float layer makes of the difference between the two models' inputs.
    pub fn add_errors(&mut self, backend: &dyn Backend, inputs: &Matrix, errors: &Matrix) {
        self.add(backend, inputs, None);
        self.add_drift(backend, Drift::Outputs, inputs, errors);
    }

    /// For a layer that adds to the residual stream. Each token is weighed by the size of the stream that it
    /// lands in, as the next norm will; otherwise the first token's huge activations own the Hessian.
    pub fn add_landing(
        &mut self,
        backend: &dyn Backend,
        inputs: &Matrix,
        landed: &Matrix,
        stream: Option<&Matrix>,
    ) {
        let inputs = backend.normalize(inputs, landed, EPSILON);
        self.add(backend, &inputs, None);
        if let Some(stream) = stream {
            let targets = backend.normalize(&backend.difference(landed, stream), landed, EPSILON);
            self.add_drift(backend, Drift::Targets, &inputs, &targets);
        }
    }

    /// Completes the Hessian, of which only the upper half has been summed.
    pub async fn finish(&mut self, backend: &dyn Backend) -> Result<()> {
        self.hessian.mirror_upper(backend);
        self.diagonal = backend.read(&self.hessian.diagonal(backend)).await?;
        Ok(())
    }

    /// `strength * X'(T - X W)` for the columns `outputs` of a weight: times `H^-1`, the move that undoes the drift.
    pub fn pull(
        &self,
        backend: &dyn Backend,
        weights: &Matrix,
        outputs: Range<usize>,
        strength: f32,
    ) -> Option<Matrix> {
        let drift = self.drift.as_ref()?;
        let mut pull = backend.zeros(weights.rows, weights.cols);
        match drift {
            Drift::Inputs(cross) => cross.multiply_into(backend, &mut pull, strength, weights),
            Drift::Outputs(cross) => {
                backend.combine(
                    &mut pull,
                    Combine::Add(strength),
                    &cross.columns(backend, outputs),
                );
            }
            Drift::Targets(cross) => {
                self.hessian
                    .multiply_into(backend, &mut pull, -strength, weights);
                backend.combine(
                    &mut pull,
                    Combine::Add(strength),
                    &cross.columns(backend, outputs),
                );
            }
        }
        Some(pull)
    }

    fn add_drift(
        &mut self,
        backend: &dyn Backend,
        form: fn(Panels) -> Drift,
        inputs: &Matrix,
        other: &Matrix,
    ) {
        let (Drift::Inputs(cross) | Drift::Targets(cross) | Drift::Outputs(cross)) = self
            .drift
            .get_or_insert_with(|| form(Panels::zeros(backend, inputs.cols, other.cols)));
        cross.add_product(backend, self.weight, inputs, other);
    }
}
