//! What the calibration data says about the inputs of some linear layers.
//!
//! Below, `X` holds the inputs that the quantized layers before have made, with a row for each position. `F` holds
//! those of the float model, `W` is a weight, and `'` transposes.

use std::ops::Range;
use std::sync::Arc;

use super::panels::{Panel, Panels};
use crate::Result;
use crate::backend::{Backend, Combine, Matrix};

/// What one window adds.
pub struct Rows {
    pub inputs: Arc<Matrix>,
    /// The matrix that `X'` is multiplied by, in one of the forms.
    pub drift: Option<(DriftForm, Matrix)>,
    /// How much each row counts for.
    pub emphasis: f32,
}

/// Drift is how far the quantized model has strayed from the float one. It is summed in whichever form is cheapest.
#[derive(Clone, Copy)]
pub enum DriftForm {
    /// The sum is `X'(F - X)`.
    Inputs,
    /// The sum is `X'(F - X)W`, which is smaller if the weight has few outputs.
    Outputs,
    /// The sum is `X'T`, where `T` is what the layer must add for the residual stream to equal the float model's.
    Targets,
}

pub struct Statistics {
    /// The Hessian is `X'X`. It says what any error in the weights costs on these inputs.
    pub hessian: Panels,
    /// This is the Hessian's diagonal, once that is finished.
    pub diagonal: Vec<f32>,
    pub rows: usize,
    drift: Option<(DriftForm, Panels)>,
}

/// A part of the sums that one thread can add to.
enum Part<'a> {
    Hessian(Panel<'a>),
    Drift(Panel<'a>),
}

impl Statistics {
    pub fn new(backend: &dyn Backend, inputs: usize) -> Self {
        Self {
            hessian: Panels::zeros(backend, inputs, inputs),
            diagonal: Vec::new(),
            rows: 0,
            drift: None,
        }
    }

    /// Threads take different parts of the sums, and each adds the windows in order. So the number of threads
    /// changes no bit.
    pub fn add(&mut self, backend: &dyn Backend, windows: &[Rows]) {
        for window in windows {
            self.rows += window.inputs.rows;
            if let Some((form, drift)) = &window.drift {
                self.drift.get_or_insert_with(|| {
                    (
                        *form,
                        Panels::zeros(backend, window.inputs.cols, drift.cols),
                    )
                });
            }
        }
        let mut parts = Vec::from_iter(self.hessian.each_mut().map(Part::Hessian));
        if let Some((_, drift)) = &mut self.drift {
            parts.extend(drift.each_mut().map(Part::Drift));
        }
        backend.side_by_side(parts, |mut part| {
            for Rows {
                inputs,
                drift,
                emphasis,
            } in windows
            {
                match (&mut part, drift) {
                    (Part::Hessian(panel), _) => panel.add_upper_square(backend, *emphasis, inputs),
                    (Part::Drift(panel), Some((_, drift))) => {
                        panel.add_product(backend, *emphasis, inputs, drift);
                    }
                    (Part::Drift(_), None) => {}
                }
            }
        });
    }

    /// Completes the Hessian, of which only the upper half has been summed.
    pub async fn finish(&mut self, backend: &dyn Backend) -> Result<()> {
        self.hessian.mirror_upper(backend);
        self.diagonal = backend.read(&self.hessian.diagonal(backend)).await?;
        Ok(())
    }

    /// `strength * X'(T - XW)` for the columns `outputs` of a weight, where `T` is the output that it should give.
    /// Multiplied by the Hessian's inverse, this is the change of the weight that undoes the drift.
    pub fn drift_term(
        &self,
        backend: &dyn Backend,
        weights: &Matrix,
        outputs: Range<usize>,
        strength: f32,
    ) -> Option<Matrix> {
        let (form, sum) = self.drift.as_ref()?;
        let mut drift_term = backend.zeros(weights.rows, weights.cols);
        match form {
            DriftForm::Inputs => sum.multiply_into(backend, &mut drift_term, strength, weights),
            DriftForm::Outputs => backend.combine(
                &mut drift_term,
                Combine::Add(strength),
                &sum.columns(backend, outputs),
            ),
            DriftForm::Targets => {
                self.hessian
                    .multiply_into(backend, &mut drift_term, -strength, weights);
                backend.combine(
                    &mut drift_term,
                    Combine::Add(strength),
                    &sum.columns(backend, outputs),
                );
            }
        }
        Some(drift_term)
    }
}
