// The product for software adapters, where barriers are dear and the CPU's cache does the sharing.

// Where four rows or columns begin. Those past the edge repeat the last, and are never stored.
fn starts(base: u32, first: u32, count: u32, stride: u32) -> vec4u {
    return base + min(first + vec4u(0u, 1u, 2u, 3u), vec4u(count - 1u)) * stride;
}

@compute @workgroup_size(8, 8)
fn main(@builtin(global_invocation_id) id: vec3u) {
    let corner = id.xy * 8u;
    let size = vec2u(params.output.cols, params.output.rows);
    if any(corner >= size) || (params.upper != 0u && corner.x < corner.y) {
        return;
    }
    var top = starts(batch_offset(params.left, id.z), corner.y, size.y, params.left.row_stride);
    var bottom = starts(batch_offset(params.left, id.z), corner.y + 4u, size.y, params.left.row_stride);
    var low = starts(batch_offset(params.right, id.z), corner.x, size.x, params.right.col_stride);
    var high = starts(batch_offset(params.right, id.z), corner.x + 4u, size.x, params.right.col_stride);
    let left_step = params.left.col_stride;
    let right_step = params.right.row_stride;
    var top_low = mat4x4f();
    var top_high = mat4x4f();
    var bottom_low = mat4x4f();
    var bottom_high = mat4x4f();
    for (var remaining = params.left.cols; remaining > 0u; remaining--) {
        let a = vec4f(left[top.x], left[top.y], left[top.z], left[top.w]);
        let b = vec4f(left[bottom.x], left[bottom.y], left[bottom.z], left[bottom.w]);
        let c = vec4f(right[low.x], right[low.y], right[low.z], right[low.w]);
        let d = vec4f(right[high.x], right[high.y], right[high.z], right[high.w]);
        top_low += outer(a, c);
        top_high += outer(a, d);
        bottom_low += outer(b, c);
        bottom_high += outer(b, d);
        top += left_step;
        bottom += left_step;
        low += right_step;
        high += right_step;
    }
    store(corner, id.z, top_low);
    store(corner + vec2u(4u, 0u), id.z, top_high);
    store(corner + vec2u(0u, 4u), id.z, bottom_low);
    store(corner + vec2u(4u, 4u), id.z, bottom_high);
}
