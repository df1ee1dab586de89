// Divides each row by the root mean square of the same row of `by`. A workgroup takes one row.

struct NormalizeParams {
    rows: u32,
    cols: u32,
    by_cols: u32,
    epsilon: f32,
}

@group(0) @binding(0) var<uniform> params: NormalizeParams;
@group(0) @binding(1) var<storage, read> values: array<f32>;
@group(0) @binding(2) var<storage, read> by: array<f32>;
@group(0) @binding(3) var<storage, read_write> output: array<f32>;

var<workgroup> partial_sums: array<f32, GROUP>;

@compute @workgroup_size(GROUP)
fn main(
    @builtin(workgroup_id) group: vec3u,
    @builtin(num_workgroups) groups: vec3u,
    @builtin(local_invocation_index) thread: u32,
) {
    let row = group.y * groups.x + group.x;
    if row >= params.rows {
        return;
    }
    var partial_sum = 0.0;
    for (var col = thread; col < params.by_cols; col += GROUP) {
        let value = by[row * params.by_cols + col];
        partial_sum += value * value;
    }
    partial_sums[thread] = partial_sum;
    workgroupBarrier();
    var sum = 0.0;
    for (var other = 0u; other < GROUP; other++) {
        sum += partial_sums[other];
    }
    let factor = 1.0 / sqrt(sum / f32(params.by_cols) + params.epsilon);
    for (var col = thread; col < params.cols; col += GROUP) {
        let index = row * params.cols + col;
        output[index] = values[index] * factor;
    }
}
