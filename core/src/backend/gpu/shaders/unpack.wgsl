// Decodes weights, an invocation for each word of codes. `block` is zero unless the format is LPBQ.
struct Params { rows: u32, inputs: u32, code_words: u32, multiplier_words: u32, bits: u32, block: u32, is_half: u32 }
@group(0) @binding(0) var<uniform> params: Params;
@group(0) @binding(1) var<storage, read> codes: array<u32>;
@group(0) @binding(2) var<storage, read> multipliers: array<u32>;
@group(0) @binding(3) var<storage, read> scales: array<f32>;
@group(0) @binding(4) var<storage, read_write> output: array<f32>;

@compute @workgroup_size(GROUP)
fn main(@builtin(global_invocation_id) id: vec3u, @builtin(num_workgroups) groups: vec3u) {
    let index = flat(id, groups);
    let row = index / params.code_words;
    if row >= params.rows {
        return;
    }
    let fields = 32u / params.bits;
    let first = index % params.code_words * fields;
    var scale = scales[row];
    if params.block != 0u {
        let block = first / params.block;
        scale *= f32(((multipliers[row * params.multiplier_words + block / 8u] >> (block % 8u * 4u)) & 15u) + 1u);
    }
    let word = codes[index];
    for (var field = 0u; field < min(fields, params.inputs - first); field++) {
        var code = signed_field(word, field, params.bits);
        if params.is_half != 0u {
            code = unpack2x16float(word >> (16u * field)).x;
        }
        output[row * params.inputs + first + field] = code * scale;
    }
}
