//! The speech that a codec is calibrated on, and how the method is tuned for it.

use async_trait::async_trait;

use super::report::CodecExaminer;
use super::{Codec, probe};
use crate::Result;
use crate::artifact::Extras;
use crate::backend::Accuracy;
use crate::calibrate::cost::Workload;
use crate::calibrate::{Effort, ErrorMeasure, Headroom, Tuning};
use crate::checkpoint::Checkpoint;
use crate::data::{Dataset, InputWindow, speech};
use crate::graph::{EdgeRole, WeightId};
use crate::interpreter::Input;
use crate::recipe::Plan;
use crate::tasks::{DataRequest, Prepared, Quantizing};

/// The windows are decoded from this many codebooks, in turn. Eight are usual.
const CODEBOOKS: [usize; 8] = [8, 32, 8, 8, 16, 8, 8, 3];

#[async_trait(?Send)]
impl Quantizing for Codec<'_> {
    fn tuning(&self) -> Tuning {
        Tuning {
            accuracy: Accuracy::Float,
            // A codec's inputs are so correlated that most of what the solver gains lies where damping would hide it.
            damping: 0.25,
            headroom,
            error_measure: ErrorMeasure::Pooled,
            trial_len: 32,
            outlier_len: None,
        }
    }

    async fn extras(&self, _checkpoint: &Checkpoint) -> Result<Extras> {
        Ok(Extras {
            probe_bytes: probe::shape(self.0).bytes(),
            ..Extras::default()
        })
    }

    fn workload(&self, request: &DataRequest) -> Workload {
        let windows = request
            .windows
            .count
            .unwrap_or(default_windows(request.effort));
        Workload::new(
            windows,
            request.windows.len.unwrap_or(speech::DEFAULT_WINDOW_LEN),
        )
    }

    fn report_window_len(&self) -> usize {
        speech::DEFAULT_WINDOW_LEN
    }

    fn report_memory(&self, plan: &Plan) -> u64 {
        // A stream needs every layer at each step, so the whole original is held beside the whole artifact.
        let whole = |id: WeightId| {
            size_of::<f32>() as u64 * plan.network[id].elements() + plan.weight_bytes(id)
        };
        plan.weights().map(|(id, ..)| whole(id)).sum()
    }

    async fn prepare(
        &self,
        checkpoint: &Checkpoint,
        request: &DataRequest<'_>,
    ) -> Result<Prepared> {
        let shape = speech::Shape::new(self.0, request.windows, default_windows(request.effort))?;
        let is_own = !request.own.is_empty();
        let (recorded, held_out) = if is_own {
            speech::read(request.own, shape, request.held_out_windows).await?
        } else {
            speech::read(&[request.built_in.open("calibration.ogg").await?], shape, 0).await?
        };
        let mut windows = speech::windows(&recorded, shape, request.seed)?;
        let fitted = windows.len();
        windows.extend([speech::extremes(&windows[0]), speech::faults(&windows[0])]);
        let input_window = |(index, samples)| InputWindow {
            input: Input::Samples(samples),
            emphasis: speech::emphasis(index),
            codebooks: Some(CODEBOOKS[index % CODEBOOKS.len()]),
        };
        let dataset = Dataset {
            windows: windows.into_iter().enumerate().map(input_window).collect(),
            fitted_count: fitted,
            own_count: if is_own { fitted } else { 0 },
            distinct_rows: None,
        };
        Ok(Prepared {
            dataset,
            extras: self.extras(checkpoint).await?,
            examiner: Box::new(CodecExaminer { held_out }),
        })
    }
}

fn headroom(role: EdgeRole) -> Headroom {
    match role {
        // Calibration has seen full scale, and inside the convolutions a quiet voice needs every step.
        EdgeRole::Waveform => Headroom::fixed(1.1),
        // This covers RoPE, which at later positions may make a value larger by the square root of two.
        EdgeRole::Activation | EdgeRole::Residual => Headroom::fixed(1.5),
    }
}

fn default_windows(effort: Effort) -> usize {
    match effort {
        Effort::Fast => 6,
        Effort::Standard => 24,
        Effort::Max => 96,
    }
}
