// Adds a multiple of the table's rows that a column of codes names, in place.

struct AddRowsParams {
    count: u32,
    cols: u32,
    code_cols: u32,
    column: u32,
    factor: f32,
}

@group(0) @binding(0) var<uniform> params: AddRowsParams;
@group(0) @binding(1) var<storage, read> table: array<f32>;
@group(0) @binding(2) var<storage, read> codes: array<f32>;
@group(0) @binding(3) var<storage, read_write> values: array<f32>;

@compute @workgroup_size(GROUP)
fn main(@builtin(global_invocation_id) id: vec3u, @builtin(num_workgroups) groups: vec3u) {
    let index = invocation_index(id, groups);
    if index >= params.count {
        return;
    }
    let row = index / params.cols;
    let col = index % params.cols;
    let code = u32(codes[row * params.code_cols + params.column]);
    values[index] += params.factor * table[code * params.cols + col];
}
