//! Takes several windows through a block at once, each on a thread of its own.

use super::windows::{Window, WindowSet};
use super::{Context, ranges};
use crate::Result;
use crate::backend::Backend;
use crate::graph::Block;
use crate::interpreter::{Monitor, Stream};

/// What one thread needs to run a window. No result depends on which lane ran which window.
pub struct Lane {
    pub quantized: Stream,
    pub float: Stream,
    /// It watches the quantized model.
    pub monitor: Monitor,
}

pub struct Lanes<'a> {
    backend: &'a dyn Backend,
    lanes: Vec<Lane>,
}

impl<'a> Lanes<'a> {
    pub fn new(context: &Context<'a>, block: &Block) -> Self {
        let backend = &**context.backend;
        let windows = context.dataset.windows.len();
        let lane = |_| Lane {
            quantized: Stream::default(),
            float: Stream::default(),
            monitor: ranges::monitor(context, block.nodes, windows),
        };
        Self {
            backend,
            lanes: (0..backend.threads().min(windows)).map(lane).collect(),
        }
    }

    /// Lets `visit` change every window, whose index it is told. After each batch of windows, `collect` gets their
    /// results in order.
    pub async fn each<Found: Send>(
        &mut self,
        windows: &mut WindowSet<'_>,
        visit: impl Fn(&mut Lane, usize, &mut Window) -> Found + Sync,
        mut collect: impl FnMut(Vec<Found>),
    ) -> Result<()> {
        let batch_len = self.lanes.len();
        let visit_batch = |first: usize, batch: &mut [Window]| {
            let jobs = self.lanes.iter_mut().zip(first..).zip(batch);
            collect(self.backend.side_by_side(jobs, |((lane, index), window)| {
                lane.monitor.turn_to(index);
                visit(lane, index, window)
            }));
        };
        windows.each_batch(batch_len, &mut { visit_batch }).await
    }

    pub fn into_monitors(self) -> Vec<Monitor> {
        self.lanes.into_iter().map(|lane| lane.monitor).collect()
    }
}
