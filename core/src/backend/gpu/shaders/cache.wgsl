// Storing and loading share this layout of a per-token cache's scales. Heads are counted across positions.

// A row holds the scales of four heads, and then a word of their zero points.
const SCALE_ROW_HEADS = 4u;
const SCALE_ROW_WORDS = SCALE_ROW_HEADS + 1u;
const ZERO_POINT_BITS = 8u;

fn scale_word(head: u32) -> u32 {
    return head / SCALE_ROW_HEADS * SCALE_ROW_WORDS + head % SCALE_ROW_HEADS;
}

fn zero_point_word(head: u32) -> u32 {
    return head / SCALE_ROW_HEADS * SCALE_ROW_WORDS + SCALE_ROW_HEADS;
}
