// Rounds each value to the nearest that an encoding holds, in place.

struct RoundToParams {
    encoding: EncodingParams,
    count: u32,
}

@group(0) @binding(0) var<uniform> params: RoundToParams;
@group(0) @binding(1) var<storage, read_write> values: array<f32>;

@compute @workgroup_size(GROUP)
fn main(@builtin(global_invocation_id) id: vec3u, @builtin(num_workgroups) groups: vec3u) {
    let index = invocation_index(id, groups);
    if index >= params.count {
        return;
    }
    values[index] = round_to(values[index], params.encoding);
}
