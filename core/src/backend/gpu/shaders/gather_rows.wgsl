// Copies one view into another. An invocation takes one element.

struct GatherRowsParams {
    source: ViewParams,
    output: ViewParams,
    // The rows are taken in the given order if this is set, and otherwise as they come.
    is_ordered: u32,
}

@group(0) @binding(0) var<uniform> params: GatherRowsParams;
@group(0) @binding(1) var<storage, read> source: array<f32>;
@group(0) @binding(2) var<storage, read> order: array<u32>;
@group(0) @binding(3) var<storage, read_write> output: array<f32>;

@compute @workgroup_size(GROUP)
fn main(@builtin(global_invocation_id) id: vec3u, @builtin(num_workgroups) groups: vec3u) {
    let index = invocation_index(id, groups);
    let row = index / params.output.cols;
    let col = index % params.output.cols;
    if row >= params.output.rows {
        return;
    }
    var source_row = row;
    if params.is_ordered != 0u {
        source_row = order[row];
    }
    output[at(params.output, row, col)] = source[at(params.source, source_row, col)];
}
