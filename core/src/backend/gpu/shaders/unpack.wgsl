// Decodes weights. An invocation takes one word of codes.

// A row has integer codes and one scale.
const PLAIN = 0u;
// Each block of a row also has a multiplier.
const BLOCKS = 1u;
const FP16 = 2u;

struct UnpackParams {
    rows: u32,
    inputs: u32,
    // A row has this many words of codes, and of multipliers.
    code_words: u32,
    multiplier_words: u32,
    bits: u32,
    format: u32,
    // Only BLOCKS uses this.
    block: u32,
}

@group(0) @binding(0) var<uniform> params: UnpackParams;
@group(0) @binding(1) var<storage, read> codes: array<u32>;
@group(0) @binding(2) var<storage, read> multipliers: array<u32>;
@group(0) @binding(3) var<storage, read> scales: array<f32>;
@group(0) @binding(4) var<storage, read_write> output: array<f32>;

const MULTIPLIER_BITS = 4u;
const MULTIPLIERS_A_WORD = WORD_BITS / MULTIPLIER_BITS;

// A multiplier is stored less one.
fn multiplier_of(row: u32, block: u32) -> f32 {
    let word = multipliers[row * params.multiplier_words + block / MULTIPLIERS_A_WORD];
    let shift = block % MULTIPLIERS_A_WORD * MULTIPLIER_BITS;
    return f32(((word >> shift) & 0xfu) + 1u);
}

@compute @workgroup_size(GROUP)
fn main(@builtin(global_invocation_id) id: vec3u, @builtin(num_workgroups) groups: vec3u) {
    let index = invocation_index(id, groups);
    let row = index / params.code_words;
    if row >= params.rows {
        return;
    }
    let fields = WORD_BITS / params.bits;
    let first = index % params.code_words * fields;
    var scale = scales[row];
    if params.format == BLOCKS {
        scale *= multiplier_of(row, first / params.block);
    }
    let word = codes[index];
    for (var field = 0u; field < min(fields, params.inputs - first); field++) {
        var code = signed_field(word, field, params.bits);
        if params.format == FP16 {
            code = unpack2x16float(word >> (params.bits * field)).x;
        }
        output[row * params.inputs + first + field] = code * scale;
    }
}
