// Both tilings of the matrix product begin with this. A workgroup is 8 x 8 invocations. Each of them makes 8 x 8
// results, as four 4 x 4 matrices: the top and bottom rows by the low and high columns.

const SET = 0u;
const ADD = 1u;
// This adds too, but may skip what lies below the diagonal.
const ADD_UPPER = 2u;

struct GemmParams {
    output: ViewParams,
    left: ViewParams,
    right: ViewParams,
    update: u32,
    // SET has no use for this.
    factor: f32,
}

@group(0) @binding(0) var<uniform> params: GemmParams;
@group(0) @binding(1) var<storage, read> left: array<f32>;
@group(0) @binding(2) var<storage, read> right: array<f32>;
@group(0) @binding(3) var<storage, read_write> output: array<f32>;

const INVOCATIONS_A_SIDE = 8u;
const RESULTS_A_SIDE = 8u;

fn batch_offset(view: ViewParams, batch: u32) -> u32 {
    return view.offset + batch / view.batch_period * view.batch_stride;
}

fn left_at(indices: vec4u) -> vec4f {
    return vec4f(left[indices.x], left[indices.y], left[indices.z], left[indices.w]);
}

fn right_at(indices: vec4u) -> vec4f {
    return vec4f(right[indices.x], right[indices.y], right[indices.z], right[indices.w]);
}

// WGSL indexes a matrix by column, so column `i` of the result holds row `i` of the outer product.
fn outer(column: vec4f, row: vec4f) -> mat4x4f {
    return mat4x4f(column.x * row, column.y * row, column.z * row, column.w * row);
}

fn store_one(index: u32, sum: f32) {
    if params.update == SET {
        output[index] = sum;
    } else {
        output[index] += params.factor * sum;
    }
}

// Stores those of 4 x 4 sums that lie inside the output. The corner is a column and a row.
fn store(corner: vec2u, batch: u32, sums: mat4x4f) {
    let view = params.output;
    var rows = sums;
    for (var row = 0u; row < 4u && corner.y + row < view.rows; row++) {
        let start = batch_offset(view, batch) + (corner.y + row) * view.row_stride + corner.x;
        let values = rows[row];
        if corner.x < view.cols { store_one(start, values.x); }
        if corner.x + 1u < view.cols { store_one(start + 1u, values.y); }
        if corner.x + 2u < view.cols { store_one(start + 2u, values.z); }
        if corner.x + 3u < view.cols { store_one(start + 3u, values.w); }
    }
}
