// Multiplies by the other matrix, or adds a multiple of it, in place.

const ADD = 0u;
const MULTIPLY = 1u;

struct CombineParams {
    count: u32,
    // The other matrix repeats after this many elements.
    period: u32,
    operation: u32,
    // Only ADD uses this.
    factor: f32,
}

@group(0) @binding(0) var<uniform> params: CombineParams;
@group(0) @binding(1) var<storage, read> others: array<f32>;
@group(0) @binding(2) var<storage, read_write> values: array<f32>;

@compute @workgroup_size(GROUP)
fn main(@builtin(global_invocation_id) id: vec3u, @builtin(num_workgroups) groups: vec3u) {
    let index = invocation_index(id, groups);
    if index >= params.count {
        return;
    }
    let value = values[index];
    let other = others[index % params.period];
    values[index] = select(value + params.factor * other, value * other, params.operation == MULTIPLY);
}
