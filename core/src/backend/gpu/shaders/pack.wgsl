// Packs each column of whole numbers into a row of words. An invocation makes one word.

struct PackParams {
    // Each channel has `count` codes, which fill `words` words.
    count: u32,
    channels: u32,
    words: u32,
    bits: u32,
}

@group(0) @binding(0) var<uniform> params: PackParams;
@group(0) @binding(1) var<storage, read> codes: array<f32>;
@group(0) @binding(2) var<storage, read> order: array<u32>;
@group(0) @binding(3) var<storage, read_write> output: array<u32>;

@compute @workgroup_size(GROUP)
fn main(@builtin(global_invocation_id) id: vec3u, @builtin(num_workgroups) groups: vec3u) {
    let index = invocation_index(id, groups);
    let channel = index % params.channels;
    let word_index = index / params.channels;
    if word_index >= params.words {
        return;
    }
    let fields = WORD_BITS / params.bits;
    let first = word_index * fields;
    var word = 0u;
    for (var field = 0u; field < min(fields, params.count - first); field++) {
        let row = order[first + field];
        word |= as_field(codes[row * params.channels + channel], field, params.bits);
    }
    output[channel * params.words + word_index] = word;
}
