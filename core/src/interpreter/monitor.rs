//! Records the extremes, and on request a histogram, of edges as the interpreter makes them.

use std::collections::HashMap;

use crate::Result;
use crate::backend::{Backend, HISTOGRAM_BINS, Matrix};
use crate::graph::EdgeId;

pub struct Monitor {
    /// Which of the passes is running. Extremes are kept apart for each.
    pub pass: usize,
    passes: usize,
    slots: HashMap<EdgeId, usize>,
    extremes: Matrix,
    /// Each histogram's row, and how many passes it counts.
    histogram_slots: HashMap<EdgeId, (usize, usize)>,
    histograms: Matrix,
}

/// What one edge held.
pub struct Observation {
    /// The lowest and highest value of each pass, always including zero.
    pub extremes: Vec<(f32, f32)>,
    /// Empty unless it was asked for.
    pub histogram: Vec<u32>,
}

impl Observation {
    /// The lowest and highest value of all, or `None` if any was not finite.
    pub fn range(&self) -> Option<(f32, f32)> {
        self.extremes
            .iter()
            .try_fold((0.0_f32, 0.0_f32), |(lowest, highest), &(low, high)| {
                (low.is_finite() && high.is_finite()).then(|| (lowest.min(low), highest.max(high)))
            })
    }
}

impl Monitor {
    /// An edge with a histogram comes with the number of passes that it counts.
    pub fn new(
        backend: &dyn Backend,
        edges: &[EdgeId],
        with_histogram: &[(EdgeId, usize)],
        passes: usize,
    ) -> Self {
        Self {
            pass: 0,
            passes,
            slots: edges.iter().copied().zip(0..).collect(),
            extremes: backend.zeros(edges.len() * passes, 2),
            histogram_slots: with_histogram
                .iter()
                .zip(0..)
                .map(|(&(edge, passes), row)| (edge, (row, passes)))
                .collect(),
            histograms: backend.zeros(with_histogram.len(), HISTOGRAM_BINS),
        }
    }

    pub fn watch(&mut self, backend: &dyn Backend, edge: EdgeId, values: &Matrix) {
        if let Some((extremes, row)) = self.extremes_of(edge) {
            backend.observe(values, extremes, row);
        }
        if let Some(&(row, _)) = self
            .histogram_slots
            .get(&edge)
            .filter(|(_, passes)| self.pass < *passes)
        {
            backend.histogram(values, &mut self.histograms, row);
        }
    }

    pub(super) fn extremes_of(&mut self, edge: EdgeId) -> Option<(&mut Matrix, usize)> {
        self.slots
            .get(&edge)
            .map(|slot| (&mut self.extremes, slot * self.passes + self.pass))
    }

    pub async fn finish(self, backend: &dyn Backend) -> Result<HashMap<EdgeId, Observation>> {
        let counted = (!self.histogram_slots.is_empty()).then_some(&self.histograms);
        let mut read = backend
            .read_each(&Vec::from_iter([&self.extremes].into_iter().chain(counted)))
            .await?;
        let (extremes, counts) = (read.remove(0), read.concat());
        let observation = |(&edge, slot): (&EdgeId, &usize)| {
            let passes = &extremes.as_chunks().0[slot * self.passes..][..self.passes];
            let bins = self.histogram_slots.get(&edge).map_or(&[][..], |(row, _)| {
                &counts[row * HISTOGRAM_BINS..][..HISTOGRAM_BINS]
            });
            let extremes = passes
                .iter()
                .map(|&[negative, positive]| (-negative, positive))
                .collect();
            (
                edge,
                Observation {
                    extremes,
                    histogram: bytemuck::cast_slice(bins).to_vec(),
                },
            )
        };
        Ok(self.slots.iter().map(observation).collect())
    }
}
