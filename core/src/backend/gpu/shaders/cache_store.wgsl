// An invocation takes four heads, since their zero points share a word.
@group(0) @binding(1) var<storage, read> values: array<f32>;
@group(0) @binding(2) var<storage, read_write> codes: array<u32>;
@group(0) @binding(3) var<storage, read_write> token_scales: array<u32>;

// The scale and the zero point of the head that begins at `start`.
fn choose(start: u32) -> vec2f {
    var low = 0.0;
    var high = 0.0;
    for (var index = start; index < start + params.head_size; index++) {
        low = min(low, values[index]);
        high = max(high, values[index]);
    }
    // The code range comes from the uniform, or a compiler may multiply by a rounded 1 / 255.
    let scale = max((high - low) / (params.encoding.highest - params.encoding.lowest), 1.1920929e-7);
    low /= scale;
    high /= scale;
    let zero_point = select(127.0 - high, -128.0 - low, (-128.0 + low) > -(127.0 + high));
    return vec2f(scale, round(clamp(zero_point, -128.0, 127.0)));
}

// Rounds as if in f64, which PyTorch does: with the scale split in two, the distance from the nearest tie is exact.
fn token_code(value: f32, token: vec2f) -> f32 {
    let tie = floor(value / token.x) + 0.5;
    let coarse = bitcast<f32>(bitcast<u32>(token.x) & 0xfffff000u);
    let above = value - tie * coarse;
    let fine = tie * (token.x - coarse);
    let nudge = select(select(0.0, -0.25, above < fine), 0.25, above > fine);
    return clamp(round(tie + nudge + token.y), -128.0, 127.0);
}

@compute @workgroup_size(GROUP)
fn main(@builtin(global_invocation_id) id: vec3u, @builtin(num_workgroups) groups: vec3u) {
    let quad = (params.first_head / 4u + flat(id, groups)) * 4u;
    let fields = 32u / params.bits;
    for (var head = max(quad, params.first_head); head < min(quad + 4u, params.end_head); head++) {
        let start = (head - params.first_head) * params.head_size;
        var token = vec2f(1.0, 0.0);
        if params.per_token != 0u {
            token = choose(start);
            token_scales[scale_word(head)] = bitcast<u32>(token.x);
            let others = token_scales[zero_point_word(head)] & ~as_field(-1.0, head % 4u, 8u);
            token_scales[zero_point_word(head)] = others | as_field(token.y, head % 4u, 8u);
        }
        for (var dimension = 0u; dimension < params.head_size; dimension += fields) {
            var word = 0u;
            for (var field = 0u; field < fields; field++) {
                let value = values[start + dimension + field];
                let code = select(steps(value, params.encoding), token_code(value, token), params.per_token != 0u);
                word |= as_field(code, field, params.bits);
            }
            codes[(head * params.head_size + dimension) / fields] = word;
        }
    }
}
