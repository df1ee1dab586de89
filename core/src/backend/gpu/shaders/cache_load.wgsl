@group(0) @binding(1) var<storage, read> codes: array<u32>;
@group(0) @binding(2) var<storage, read> token_scales: array<u32>;
@group(0) @binding(3) var<storage, read_write> output: array<f32>;

@compute @workgroup_size(GROUP)
fn main(@builtin(global_invocation_id) id: vec3u, @builtin(num_workgroups) groups: vec3u) {
    let index = flat(id, groups);
    let head = index / params.head_size;
    if head >= params.end_head {
        return;
    }
    let fields = 32u / params.bits;
    let code = signed_field(codes[index / fields], index % fields, params.bits);
    if params.per_token == 0u {
        output[index] = code * params.encoding.scale;
        return;
    }
    let zero_point = signed_field(token_scales[zero_point_word(head)], head % 4u, 8u);
    output[index] = (code - zero_point) * bitcast<f32>(token_scales[scale_word(head)]);
}
