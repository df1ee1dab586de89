// Decodes the start of a cache. An invocation takes one value.

struct CacheLoadParams {
    heads: u32,
    head_size: u32,
    bits: u32,
    is_per_token: u32,
    // A per-token cache has no use for this.
    scale: f32,
}

@group(0) @binding(0) var<uniform> params: CacheLoadParams;
@group(0) @binding(1) var<storage, read> codes: array<u32>;
@group(0) @binding(2) var<storage, read> token_scales: array<u32>;
@group(0) @binding(3) var<storage, read_write> output: array<f32>;

@compute @workgroup_size(GROUP)
fn main(@builtin(global_invocation_id) id: vec3u, @builtin(num_workgroups) groups: vec3u) {
    let index = invocation_index(id, groups);
    let head = index / params.head_size;
    if head >= params.heads {
        return;
    }
    let fields = WORD_BITS / params.bits;
    let code = signed_field(codes[index / fields], index % fields, params.bits);
    if params.is_per_token == 0u {
        output[index] = code * params.scale;
        return;
    }
    let zero_points = token_scales[zero_point_word(head)];
    let zero_point = signed_field(zero_points, head % SCALE_ROW_HEADS, ZERO_POINT_BITS);
    let scale = bitcast<f32>(token_scales[scale_word(head)]);
    output[index] = (code - zero_point) * scale;
}
