// Copies a view into a dense matrix, taking its rows in the given order or, if not `ordered`, as they come.
struct Params { source: View, count: u32, ordered: u32 }
@group(0) @binding(0) var<uniform> params: Params;
@group(0) @binding(1) var<storage, read> source: array<f32>;
@group(0) @binding(2) var<storage, read> order: array<u32>;
@group(0) @binding(3) var<storage, read_write> output: array<f32>;

@compute @workgroup_size(GROUP)
fn main(@builtin(global_invocation_id) id: vec3u, @builtin(num_workgroups) groups: vec3u) {
    let index = flat(id, groups);
    if index >= params.count {
        return;
    }
    var row = index / params.source.cols;
    if params.ordered != 0u {
        row = order[row];
    }
    output[index] = source[at(params.source, row, index % params.source.cols)];
}
