// Raises a row of extremes to the largest negative and positive magnitudes. Each invocation scans a strided share
// of the values, so that few atomics are needed.

struct ObserveParams {
    count: u32,
    invocations: u32,
    row: u32,
}

@group(0) @binding(0) var<uniform> params: ObserveParams;
@group(0) @binding(1) var<storage, read> values: array<f32>;
@group(0) @binding(2) var<storage, read_write> extremes: array<atomic<u32>>;

@compute @workgroup_size(GROUP)
fn main(@builtin(global_invocation_id) id: vec3u, @builtin(num_workgroups) groups: vec3u) {
    var largest = vec2u();
    for (var index = invocation_index(id, groups); index < params.count; index += params.invocations) {
        largest = max(largest, magnitudes(values[index]));
    }
    atomicMax(&extremes[2u * params.row], largest.x);
    atomicMax(&extremes[2u * params.row + 1u], largest.y);
}
