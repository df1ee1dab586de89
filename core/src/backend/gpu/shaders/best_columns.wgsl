// Writes the column of each row's largest score as a code. An invocation takes one row.

struct BestColumnsParams {
    rows: u32,
    cols: u32,
    code_cols: u32,
    column: u32,
}

@group(0) @binding(0) var<uniform> params: BestColumnsParams;
@group(0) @binding(1) var<storage, read> scores: array<f32>;
@group(0) @binding(2) var<storage, read_write> codes: array<f32>;

@compute @workgroup_size(GROUP)
fn main(@builtin(global_invocation_id) id: vec3u, @builtin(num_workgroups) groups: vec3u) {
    let row = invocation_index(id, groups);
    if row >= params.rows {
        return;
    }
    var best = 0u;
    var top = scores[row * params.cols];
    for (var col = 1u; col < params.cols; col++) {
        let score = scores[row * params.cols + col];
        best = select(best, col, score > top);
        top = max(top, score);
    }
    codes[row * params.code_cols + params.column] = f32(best);
}
