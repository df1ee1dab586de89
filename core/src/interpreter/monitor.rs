//! Records the extremes of edges as a program makes them and, on request, a histogram.

use std::collections::HashMap;

use crate::Result;
use crate::backend::{Backend, HISTOGRAM_BINS, Matrix};
use crate::graph::EdgeId;

/// Each thread has a monitor of its own. [`Monitor::finish`] merges them exactly, so it does not matter which one saw
/// which window.
pub struct Monitor {
    /// The window that is running. Extremes are kept apart for each.
    window: usize,
    windows: usize,
    slots: HashMap<EdgeId, Slot>,
    /// Each edge has a row for each window, which holds its largest negative and positive magnitudes.
    extremes: Matrix,
    histograms: Option<Matrix>,
}

/// An edge to record.
#[derive(Clone, Copy)]
pub struct Watched {
    pub edge: EdgeId,
    /// Its histogram counts the values of this many windows, from the first on.
    pub counted_windows: usize,
}

#[derive(Clone, Copy)]
struct Slot {
    index: usize,
    counted_windows: usize,
}

/// The lowest and the highest of some values and zero.
#[derive(Clone, Copy, Default)]
pub struct Extremes {
    pub low: f32,
    pub high: f32,
}

/// What one edge held.
pub struct Observation {
    pub by_window: Vec<Extremes>,
    /// It is empty unless some edge asked for one.
    pub histogram: Vec<u32>,
}

impl Extremes {
    pub fn magnitude(self) -> f32 {
        self.high.max(-self.low)
    }
}

impl Observation {
    /// The extremes of all windows, or `None` if any value was not finite.
    pub fn extremes(&self) -> Option<Extremes> {
        let mut all = Extremes::default();
        for &Extremes { low, high } in &self.by_window {
            if !low.is_finite() || !high.is_finite() {
                return None;
            }
            all = Extremes {
                low: all.low.min(low),
                high: all.high.max(high),
            };
        }
        Some(all)
    }
}

impl Monitor {
    pub fn new(backend: &dyn Backend, watched: &[Watched], windows: usize) -> Self {
        let mut slots = HashMap::new();
        for (
            index,
            &Watched {
                edge,
                counted_windows,
            },
        ) in watched.iter().enumerate()
        {
            slots.insert(
                edge,
                Slot {
                    index,
                    counted_windows,
                },
            );
        }
        let counts_any = watched.iter().any(|edge| edge.counted_windows > 0);
        Self {
            window: 0,
            windows,
            slots,
            extremes: backend.zeros(watched.len() * windows, 2),
            histograms: counts_any.then(|| backend.zeros(watched.len(), HISTOGRAM_BINS)),
        }
    }

    /// Says which window the values that follow belong to.
    pub fn turn_to(&mut self, window: usize) {
        self.window = window;
    }

    pub fn watch(&mut self, backend: &dyn Backend, edge: EdgeId, values: &Matrix) {
        if let Some((extremes, row)) = self.extremes_of(edge) {
            backend.observe(values, extremes, row);
        }
        if let Some(slot) = self.slots.get(&edge)
            && let Some(histograms) = &mut self.histograms
            && self.window < slot.counted_windows
        {
            backend.histogram(values, histograms, slot.index);
        }
    }

    /// The matrix and the row in which a kernel may record an edge's extremes itself.
    pub(super) fn extremes_of(&mut self, edge: EdgeId) -> Option<(&mut Matrix, usize)> {
        let row = self.slots.get(&edge)?.index * self.windows + self.window;
        Some((&mut self.extremes, row))
    }

    /// Merges monitors that were made with the same arguments.
    pub async fn finish(
        backend: &dyn Backend,
        monitors: &[Self],
    ) -> Result<HashMap<EdgeId, Observation>> {
        let mut matrices = Vec::from_iter(monitors.iter().map(|monitor| &monitor.extremes));
        matrices.extend(
            monitors
                .iter()
                .filter_map(|monitor| monitor.histograms.as_ref()),
        );
        let read = backend.read_each(&matrices).await?;
        let (extremes, histograms) = read.split_at(monitors.len());
        // Magnitudes are in the same order as their bits, with NaN above all others.
        let magnitudes = merged(extremes, u32::max);
        let counts = merged(histograms, u32::saturating_add);

        let Self { slots, windows, .. } = &monitors[0];
        let mut observations = HashMap::new();
        for (&edge, slot) in slots {
            let rows = &magnitudes.as_chunks().0[slot.index * windows..][..*windows];
            let to_extremes = |&[negative, positive]: &[u32; 2]| Extremes {
                low: -f32::from_bits(negative),
                high: f32::from_bits(positive),
            };
            let histogram = counts
                .chunks(HISTOGRAM_BINS)
                .nth(slot.index)
                .unwrap_or_default();
            observations.insert(
                edge,
                Observation {
                    by_window: rows.iter().map(to_extremes).collect(),
                    histogram: histogram.into(),
                },
            );
        }
        Ok(observations)
    }
}

/// Combines lists of 32-bit words, element by element.
fn merged(lists: &[Vec<f32>], combine: fn(u32, u32) -> u32) -> Vec<u32> {
    let mut totals = vec![0; lists.first().map_or(0, Vec::len)];
    for list in lists {
        for (total, word) in totals.iter_mut().zip(list) {
            *total = combine(*total, word.to_bits());
        }
    }
    totals
}
