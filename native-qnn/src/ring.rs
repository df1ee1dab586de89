//! The KV cache as a ring of `past` places, in which row `r` of the stream has the place `r % past`.

use std::ops::Range;

use crate::buffer::{Buffer, fill};

/// This is far below any score, and still finite in fp16 after a score is added. Integer masks saturate.
const MASKED: f32 = -30_000.0;

/// Lets each row of a step see itself and the rows before it, up to `window` rows in all if there is one.
/// A line of the mask has an element for each place in the ring, and then one for each row of the step.
pub fn write_mask(mask: &mut Buffer, step: Range<usize>, past: usize, window: Option<usize>) {
    let seen = mask.port.encode(&[0.0]);
    let hidden = mask.port.encode(&[MASKED]);
    let element_bytes = seen.len();
    let line_bytes = (past + step.len()) * element_bytes;
    for (index, line) in mask.bytes().chunks_mut(line_bytes).enumerate() {
        // The step's rows repeat, once for each head that shares the keys.
        let row = step.start + index % step.len();
        let oldest = window.map_or(0, |window| (row + 1).saturating_sub(window));

        let cached_start = oldest % past;
        let cached_end = cached_start + step.start.saturating_sub(oldest).min(past);
        let before_wrapping = cached_start..cached_end.min(past);
        let after_wrapping = 0..cached_end.saturating_sub(past);
        let fresh_start = past + oldest.saturating_sub(step.start);
        let fresh_end = past + (row - step.start) + 1;

        fill(line, &hidden);
        for places in [before_wrapping, after_wrapping, fresh_start..fresh_end] {
            let bytes = places.start * element_bytes..places.end * element_bytes;
            fill(&mut line[bytes], &seen);
        }
    }
}

/// Writes the first rows of a step into the cache, as `rows` of the stream. A step never straddles the ring's end.
pub fn append(cache: &mut Buffer, new: &mut Buffer, position_axis: usize, rows: Range<usize>) {
    let past = cache.port.shape[position_axis];
    let step_len = new.port.shape[position_axis];
    let row_elements: usize = new.port.shape[position_axis + 1..].iter().product();
    let row_bytes = row_elements * new.port.element_bytes();
    let start = rows.start % past * row_bytes;
    let len = rows.len() * row_bytes;

    let stored_lines = cache.bytes().chunks_exact_mut(past * row_bytes);
    let new_lines = new.bytes().chunks_exact(step_len * row_bytes);
    let lines = stored_lines.zip(new_lines);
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
