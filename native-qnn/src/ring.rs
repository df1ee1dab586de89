//! The KV cache as a ring of `past` places, in which row `r` of the stream has the place `r % past`.

use std::ops::Range;

use hexquant_core::export::onnx::{Port, Role};
use hexquant_core::runtime::Tree;

use crate::buffer::{Buffer, fill};

/// This is far below any score, and still finite in fp16 after a score is added. Integer masks saturate.
const MASKED: f32 = -30_000.0;

/// The rows of attention that a graph computes in one step.
#[derive(Clone, Copy)]
pub struct Rows<'a> {
    /// The first is this row of the stream.
    pub start: usize,
    pub len: usize,
    /// The first rows may form a tree. Any other row follows the one before it.
    pub tree: Option<&'a Tree>,
    /// The length of text that RoPE's frequencies are chosen for.
    pub text_len: usize,
}

impl Rows<'_> {
    /// The rows of the step that lead to `row` and include it, if it is in a tree.
    fn path(&self, row: usize) -> Option<&[usize]> {
        let tree = self.tree.filter(|tree| row < tree.tokens().len())?;
        Some(tree.path(row))
    }

    /// Which row of the stream each one stands for.
    pub fn in_stream(&self) -> impl Iterator<Item = usize> {
        let depth = |row| self.path(row).map_or(row, |path| path.len() - 1);
        (0..self.len).map(move |row| self.start + depth(row))
    }

    /// For each row, where the one is that lies `distance` before it: among a ring's `places`, or after them in the step.
    pub fn earlier(&self, distance: usize, places: usize) -> impl Iterator<Item = usize> {
        self.in_stream().enumerate().map(move |(row, stream_row)| {
            match (stream_row - self.start).checked_sub(distance) {
                Some(depth) => places + self.path(row).map_or(depth, |path| path[depth]),
                // Before the stream's start, this comes to a place that still holds zeros.
                None => (stream_row + places - distance) % places,
            }
        })
    }
}

/// Lets each row of a step see itself and the rows that lead to it, up to `window` rows in all if there is one.
/// A line of the mask has an element for each place in the ring, and then one for each row of the step.
pub fn write_mask(mask: &mut Buffer, step: Rows, window: Option<usize>) {
    let past = mask.port.shape[mask.port.shape.len() - 1] - step.len;
    let seen = mask.port.encode(&[0.0]);
    let hidden = mask.port.encode(&[MASKED]);
    let element_bytes = seen.len();
    let lines = mask.bytes().chunks_mut((past + step.len) * element_bytes);
    // The step's rows repeat, once for each head that shares the keys.
    let rows = Vec::from_iter(step.in_stream().enumerate());
    for (line, &(row, stream_row)) in lines.zip(rows.iter().cycle()) {
        fill(line, &hidden);
        let mut show = |places: Range<usize>| {
            let bytes = places.start * element_bytes..places.end * element_bytes;
            fill(&mut line[bytes], &seen);
        };
        let oldest = window.map_or(0, |window| (stream_row + 1).saturating_sub(window));

        let cached_start = oldest % past;
        let cached_end = cached_start + step.start.saturating_sub(oldest).min(past);
        show(cached_start..cached_end.min(past));
        // The rest has wrapped round.
        show(0..cached_end.saturating_sub(past));

        let least_depth = oldest.saturating_sub(step.start);
        match step.path(row) {
            Some(path) => {
                for ancestor in &path[least_depth..] {
                    show(past + ancestor..past + ancestor + 1);
                }
            }
            None => show(past + least_depth..past + row + 1),
        }
    }
}

/// The axis along which a cache has its places.
pub fn position_axis(cache: &Port) -> usize {
    let Role::Cache { position_axis } = cache.role else {
        unreachable!("only a cache has positions");
    };
    position_axis
}

pub fn places(cache: &Port) -> usize {
    cache.shape[position_axis(cache)]
}

/// A cache is a stack of lines, each with all of its places. This gives the first `len` places of each, or all it has.
pub fn line_starts(cache: &mut Buffer, len: usize) -> impl Iterator<Item = &mut [u8]> {
    let past = places(&cache.port);
    let row_bytes = row_bytes(&cache.port);
    let lines = cache.bytes().chunks_exact_mut(past * row_bytes);
    lines.map(move |line| &mut line[..len.min(past) * row_bytes])
}

fn row_bytes(cache: &Port) -> usize {
    let row_elements: usize = cache.shape[position_axis(cache) + 1..].iter().product();
    row_elements * cache.element_bytes()
}

/// Writes some `rows` of `source` into the cache, as the stream's rows from `first` on. They must all fit in it.
pub fn append(cache: &mut Buffer, source: &mut Buffer, rows: Range<usize>, first: usize) {
    let past = places(&cache.port);
    let wrap = rows.end.min(rows.start + past - first % past);
    copy_rows(cache, source, rows.start..wrap, first);
    if wrap < rows.end {
        copy_rows(cache, source, wrap..rows.end, 0);
    }
}

/// Does the same for rows that end before the ring does.
fn copy_rows(cache: &mut Buffer, new: &mut Buffer, rows: Range<usize>, first: usize) {
    let past = places(&cache.port);
    let step_len = places(&new.port);
    let row_bytes = row_bytes(&new.port);
    let start = first % past * row_bytes;
    let len = rows.len() * row_bytes;

    let stored_lines = cache.bytes().chunks_exact_mut(past * row_bytes);
    let new_lines = new.bytes().chunks_exact(step_len * row_bytes);
    let lines = stored_lines.zip(new_lines.map(|line| &line[rows.start * row_bytes..]));
    match len {
        // A key is one value in each of thousands of lines. A copy of a fixed length spares a call for each.
        1 => lines.for_each(|(stored, new)| stored[start] = new[0]),
        2 => lines.for_each(|(stored, new)| stored[start..start + 2].copy_from_slice(&new[..2])),
        _ => {
            for (stored, new) in lines {
                stored[start..start + len].copy_from_slice(&new[..len]);
            }
        }
    }
}
