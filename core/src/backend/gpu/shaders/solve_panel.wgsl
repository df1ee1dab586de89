// Solves by forward substitution, in place. An invocation takes one column of the panel.

struct SolvePanelParams {
    panel: ViewParams,
}

@group(0) @binding(0) var<uniform> params: SolvePanelParams;
@group(0) @binding(1) var<storage, read> tile: array<f32>;
@group(0) @binding(2) var<storage, read_write> values: array<f32>;

@compute @workgroup_size(GROUP)
fn main(@builtin(global_invocation_id) id: vec3u, @builtin(num_workgroups) groups: vec3u) {
    let col = invocation_index(id, groups);
    if col >= params.panel.cols {
        return;
    }
    let size = params.panel.rows;
    var solved: array<f32, TILE>;
    for (var row = 0u; row < size; row++) {
        var value = values[at(params.panel, row, col)];
        for (var earlier = 0u; earlier < row; earlier++) {
            value -= tile[earlier * size + row] * solved[earlier];
        }
        value /= tile[row * size + row];
        solved[row] = value;
        values[at(params.panel, row, col)] = value;
    }
}
