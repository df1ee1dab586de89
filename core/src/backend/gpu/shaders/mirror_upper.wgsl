// Copies a square matrix's upper triangle over its lower one.

struct MirrorUpperParams {
    size: u32,
}

@group(0) @binding(0) var<uniform> params: MirrorUpperParams;
@group(0) @binding(1) var<storage, read_write> values: array<f32>;

@compute @workgroup_size(GROUP)
fn main(@builtin(global_invocation_id) id: vec3u, @builtin(num_workgroups) groups: vec3u) {
    let index = invocation_index(id, groups);
    let row = index / params.size;
    let col = index % params.size;
    if row < params.size && col < row {
        values[index] = values[col * params.size + row];
    }
}
