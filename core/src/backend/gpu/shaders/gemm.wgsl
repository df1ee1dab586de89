// What the two matrix products share. A workgroup makes 64 x 64 results, and an invocation 8 x 8 of them.
struct Params { output: View, left: View, right: View, factor: f32, overwrite: u32, upper: u32 }
@group(0) @binding(0) var<uniform> params: Params;
@group(0) @binding(1) var<storage, read> left: array<f32>;
@group(0) @binding(2) var<storage, read> right: array<f32>;
@group(0) @binding(3) var<storage, read_write> output: array<f32>;

fn batch_offset(view: View, batch: u32) -> u32 {
    return view.offset + batch / view.batch_period * view.batch_stride;
}

// Column `i` of the result is row `i` of the product.
fn outer(column: vec4f, row: vec4f) -> mat4x4f {
    return mat4x4f(column.x * row, column.y * row, column.z * row, column.w * row);
}

fn store_one(index: u32, sum: f32) {
    if params.overwrite != 0u {
        output[index] = sum;
    } else {
        output[index] += params.factor * sum;
    }
}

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
