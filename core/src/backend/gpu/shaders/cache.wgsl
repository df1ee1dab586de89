// What writing and reading a cache share. `scale_words` is zero unless the cache is per token.
struct Params { encoding: Encoding, position: u32, rows: u32, heads: u32, head_size: u32, bits: u32, scale_words: u32 }
@group(0) @binding(0) var<uniform> params: Params;

// The word that holds a head's zero point.
fn zero_point_word(position: u32, head: u32) -> u32 {
    return position * params.scale_words + params.heads + head / 4u;
}
