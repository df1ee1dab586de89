// What writing and reading a cache share. Heads are counted across positions.
struct Params { encoding: Encoding, first_head: u32, end_head: u32, head_size: u32, bits: u32, per_token: u32 }
@group(0) @binding(0) var<uniform> params: Params;

fn scale_word(head: u32) -> u32 {
    return head / 4u * 5u + head % 4u;
}

fn zero_point_word(head: u32) -> u32 {
    return head / 4u * 5u + 4u;
}
