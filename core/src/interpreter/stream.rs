//! What one step leaves for the next: keys and values, and the rows that convolutions look back on.

use std::ops::Range;

use super::{Frame, Interpreter, Monitor};
use crate::backend::Matrix;
use crate::graph::EdgeId;
use crate::quant::KvFormat;

impl Interpreter {
    /// Takes a frame through a whole block, in pieces of about `elements` where the block allows it.
    pub fn run_block(
        &mut self,
        frame: &mut Frame,
        block: &Range<usize>,
        elements: usize,
        mut monitor: Option<&mut Monitor>,
    ) {
        let (backend, graph) = (self.backend.clone(), self.graph.clone());
        let Some(len) = graph
            .piece_len(block, elements)
            .filter(|&len| len < frame.positions(&graph))
        else {
            return self.run(frame, block.end, monitor);
        };
        let mut pieces: Vec<Frame> = frame.pieces(&*backend, &graph, len).collect();
        pieces
            .iter_mut()
            .for_each(|piece| self.run(piece, block.end, monitor.as_deref_mut()));
        let outputs: Vec<_> = pieces
            .iter()
            .map(|piece| piece.output(&graph).view())
            .collect();
        *frame = Frame::before(
            &graph,
            block.end,
            frame.first_position,
            backend.stack(&outputs),
        );
    }

    /// Every position reads its keys and values back from the cache, its own included, so that how a
    /// text is split into steps changes nothing.
    pub(super) fn cache(
        &mut self,
        edge: EdgeId,
        head_size: usize,
        position: usize,
        mut rows: Matrix,
    ) -> Matrix {
        let (backend, endless) = (self.backend.clone(), self.graph.is_codec());
        if let Some(encoding) = self
            .encodings
            .as_ref()
            .map(|encodings| encodings.cache(edge))
        {
            if encoding.format() == KvFormat::Int8PerToken {
                self.round(edge, &mut rows);
            }
            let new = |positions| backend.new_cache(encoding, positions, rows.cols, head_size);
            // An endless stream keeps only its window, so its rows just pass through the cache's codes.
            let (cache, start) = match endless {
                true => (&mut new(rows.rows), 0),
                false => (
                    self.caches.entry(edge).or_insert_with(|| new(self.context)),
                    position,
                ),
            };
            backend.cache_store(cache, start, &rows);
            rows = backend.cache_load(cache, start + rows.rows);
        }
        if !endless && (self.encodings.is_some() || self.context == 0) {
            return rows;
        }
        if let Some(past) = self.histories.remove(&edge).filter(|_| position > 0) {
            let seen = past.rows.saturating_sub(self.graph.attention_window() - 1)..past.rows;
            rows = backend.stack(&[past.view().rows(seen), rows.view()]);
        }
        self.histories.insert(edge, backend.copy(rows.view()));
        rows
    }

    /// [`crate::graph::Op::History`]
    pub(super) fn padded(
        &mut self,
        edge: EdgeId,
        position: usize,
        mut new: Matrix,
        rows: usize,
        repeat: bool,
    ) -> Matrix {
        let (backend, rate) = (&*self.backend, self.graph.edges[edge].rate as u64);
        let padding = |new: &Matrix, nearest: usize, count| match repeat {
            true => backend.gather_rows(new.view(), &vec![nearest as u32; count]),
            false => backend.zeros(count, new.cols),
        };
        // The original pads a short last frame at every layer, which is not the same as silence.
        let real = self.stream_len.map(|len| {
            (len * rate).div_ceil(self.graph.input_rate() as u64) - position as u64 * rate
        });
        if let Some(real) = real
            .filter(|&real| real < new.rows as u64)
            .map(|real| real as usize)
        {
            new = backend.stack(&[
                new.view().rows(0..real),
                padding(&new, real - 1, new.rows - real).view(),
            ]);
        }
        let past = self
            .histories
            .remove(&edge)
            .filter(|_| position > 0)
            .unwrap_or_else(|| padding(&new, 0, rows));
        let all = backend.stack(&[past.view(), new.view()]);
        self.histories
            .insert(edge, backend.copy(all.view().rows(new.rows..all.rows)));
        all
    }
}
