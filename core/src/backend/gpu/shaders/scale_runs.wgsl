// Multiplies each run of columns by its row of the table.

struct ScaleRunsParams {
    count: u32,
    cols: u32,
    run: u32,
    // Each value is read from this many columns further round its run.
    shift: u32,
}

@group(0) @binding(0) var<uniform> params: ScaleRunsParams;
@group(0) @binding(1) var<storage, read> values: array<f32>;
@group(0) @binding(2) var<storage, read> table: array<f32>;
@group(0) @binding(3) var<storage, read_write> output: array<f32>;

@compute @workgroup_size(GROUP)
fn main(@builtin(global_invocation_id) id: vec3u, @builtin(num_workgroups) groups: vec3u) {
    let index = invocation_index(id, groups);
    if index >= params.count {
        return;
    }
    let row = index / params.cols;
    let col = index % params.run;
    let run_start = index - col;
    let value = values[run_start + (col + params.shift) % params.run];
    output[index] = value * table[row * params.run + col];
}
