// Multiplies each head by its position's row of the table, reading `shift` dimensions further round the head.
struct Params { count: u32, cols: u32, head_size: u32, shift: u32 }
@group(0) @binding(0) var<uniform> params: Params;
@group(0) @binding(1) var<storage, read> values: array<f32>;
@group(0) @binding(2) var<storage, read> table: array<f32>;
@group(0) @binding(3) var<storage, read_write> output: array<f32>;

@compute @workgroup_size(GROUP)
fn main(@builtin(global_invocation_id) id: vec3u, @builtin(num_workgroups) groups: vec3u) {
    let index = flat(id, groups);
    if index < params.count {
        let dimension = index % params.head_size;
        let value = values[index - dimension + (dimension + params.shift) % params.head_size];
        output[index] = value * table[index / params.cols * params.head_size + dimension];
    }
}
