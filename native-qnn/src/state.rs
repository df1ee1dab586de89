//! The buffers of a shard's ports, and the state that they carry from one step to the next.
//!
//! Each cache has a *record*, which is as long as the context. A graph that sees less, because of a short context, an
//! attention window or a convolution, reads a *view*. That is a ring of the latest positions, which is brought up to date
//! from the record before the graph runs. So a step may go back to any position, whatever the NPU holds.

use std::ops::Range;

use hexquant_core::Result;
use hexquant_core::export::onnx::{Port, Role};
use ort::memory::Allocator;

use crate::buffer::Buffer;
use crate::ring;

#[derive(Default)]
pub struct State {
    /// Graphs share the buffer of any port that they have in common. Elsewhere a buffer is known by its place here.
    pub buffers: Vec<Buffer>,
    /// There is an entry for each buffer.
    views: Vec<Option<View>>,
}

#[derive(Clone, Copy)]
struct View {
    record: usize,
    /// It holds the positions before this one, unless the record has changed under it.
    end: Option<usize>,
}

/// Whether a port carries something from one step to the next.
pub fn is_state(port: &Port) -> bool {
    matches!(port.role, Role::Cache { .. } | Role::History)
}

impl State {
    /// The buffer of a port, which is added if it is new.
    pub fn buffer_for(&mut self, allocator: &Allocator, port: &Port) -> Result<usize> {
        let is_same =
            |buffer: &Buffer| buffer.port.name == port.name && buffer.port.shape == port.shape;
        if let Some(index) = self.buffers.iter().position(is_same) {
            return Ok(index);
        }
        self.buffers.push(Buffer::zeros(allocator, port)?);
        self.views.push(None);
        Ok(self.buffers.len() - 1)
    }

    /// Does the same for an input, and gives a cache that is shorter than `context` its record. The graph with the
    /// longest context must come first, so that a record that no graph reads takes none of the NPU's memory.
    pub fn input_for(
        &mut self,
        allocator: &Allocator,
        port: &Port,
        context: usize,
    ) -> Result<usize> {
        let index = self.buffer_for(allocator, port)?;
        if let Role::Cache { position_axis } = port.role
            && ring::places(port) < context
        {
            let mut whole = port.clone();
            whole.shape[position_axis] = context;
            let record = self.buffer_for(&Allocator::default(), &whole)?;
            self.views[index] = Some(View { record, end: None });
        }
        Ok(index)
    }

    /// Those of some buffers that carry state. A graph's inputs and outputs list them in the same order.
    fn among(&self, places: &[usize]) -> Vec<usize> {
        let mut places = places.to_vec();
        places.retain(|&index| is_state(&self.buffers[index].port));
        places
    }

    /// Where the state is kept that a graph's `inputs` show.
    pub fn records(&self, inputs: &[usize]) -> Vec<usize> {
        let record = |index: usize| self.views[index].map_or(index, |view| view.record);
        self.among(inputs).into_iter().map(record).collect()
    }

    /// Makes an input, if it is a view, hold the rows just before `position`.
    pub fn catch_up(&mut self, input: usize, position: usize) {
        let Some(view) = &mut self.views[input] else {
            return;
        };
        let [shown, record] = self
            .buffers
            .get_disjoint_mut([input, view.record])
            .expect("a view is no record");
        let held = view.end.filter(|&end| end <= position);
        if held.is_none() {
            shown.clear();
        }
        let oldest = position.saturating_sub(ring::places(&shown.port));
        let first = oldest.max(held.unwrap_or(0));
        if first < position {
            ring::append(shown, record, first..position, first);
        }
        view.end = Some(position);
    }

    /// Says that the records have changed, from `position` on.
    pub fn outdate_views(&mut self, position: usize) {
        for view in self.views.iter_mut().flatten() {
            view.end.take_if(|end| *end > position);
        }
    }

    /// Keeps some `rows` of a graph's `outputs`, as the stream's rows from `position` on.
    pub fn keep(
        &mut self,
        inputs: &[usize],
        outputs: &[usize],
        rows: Range<usize>,
        position: usize,
    ) {
        for (record, output) in self.records(inputs).into_iter().zip(self.among(outputs)) {
            let [record, new] = self
                .buffers
                .get_disjoint_mut([record, output])
                .expect("an input is no output");
            if record.port.role == Role::History {
                record.bytes().copy_from_slice(new.bytes());
            } else {
                ring::append(record, new, rows.clone(), position);
            }
        }
        self.outdate_views(position);
    }
}
