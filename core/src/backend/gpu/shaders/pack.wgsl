// Packs each column of whole numbers into a row of words, an invocation for each word.
struct Params { count: u32, channels: u32, words: u32, bits: u32 }
@group(0) @binding(0) var<uniform> params: Params;
@group(0) @binding(1) var<storage, read> codes: array<f32>;
@group(0) @binding(2) var<storage, read> order: array<u32>;
@group(0) @binding(3) var<storage, read_write> output: array<u32>;

@compute @workgroup_size(GROUP)
fn main(@builtin(global_invocation_id) id: vec3u, @builtin(num_workgroups) groups: vec3u) {
    let channel = flat(id, groups) % params.channels;
    let index = flat(id, groups) / params.channels;
    if index >= params.words {
        return;
    }
    let fields = 32u / params.bits;
    var word = 0u;
    for (var field = 0u; field < min(fields, params.count - index * fields); field++) {
        word |= as_field(codes[order[index * fields + field] * params.channels + channel], field, params.bits);
    }
    output[channel * params.words + index] = word;
}
