//! What a run tells its caller while it works.

use serde::Serialize;

#[derive(Clone, Copy, Debug, PartialEq, Serialize)]
#[cfg_attr(test, derive(ts_rs::TS))]
#[serde(rename_all = "lowercase")]
pub enum Stage {
    /// Only a model on the Hub has this stage.
    Download,
    /// This stage finds which linear layers need the most bits. Only a budget has it.
    Measure,
    Quantize,
    Report,
}

#[derive(Clone, Copy, Debug, Serialize)]
#[cfg_attr(test, derive(ts_rs::TS))]
pub struct Progress {
    pub stage: Stage,
    /// The share of this stage that is done.
    pub fraction: f32,
    /// Whether this goes on from where an earlier run stopped.
    pub resumed: bool,
    /// While quantizing, this is the block that has just been finished, if one has.
    pub block: Option<BlockProgress>,
}

#[derive(Clone, Copy, Debug, Serialize)]
#[cfg_attr(test, derive(ts_rs::TS), ts(rename = "Block"))]
pub struct BlockProgress {
    pub index: usize,
    pub count: usize,
    /// The error that it adds to a few positions, as a share of their size. The block that ends a codec's
    /// encoder has none, since its output is codebook indices.
    pub error: Option<f32>,
}

pub(super) struct Reporter<'a> {
    listener: &'a dyn Fn(Progress),
    pub resumed: bool,
}

impl<'a> Reporter<'a> {
    pub fn new(listener: &'a dyn Fn(Progress)) -> Self {
        Self {
            listener,
            resumed: false,
        }
    }

    /// A listener for the share of one stage that is done.
    pub fn of(&self, stage: Stage) -> impl Fn(f32) + use<'a> {
        let Self { listener, resumed } = *self;
        move |fraction| {
            listener(Progress {
                stage,
                fraction,
                resumed,
                block: None,
            });
        }
    }

    pub fn quantized(&self, done: usize, milestones: usize, block: Option<BlockProgress>) {
        let fraction = done as f32 / milestones as f32;
        (self.listener)(Progress {
            stage: Stage::Quantize,
            fraction,
            resumed: self.resumed,
            block,
        });
    }
}
