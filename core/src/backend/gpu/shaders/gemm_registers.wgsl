// This tiling is for software adapters, where barriers are slow and the CPU's cache does the sharing.

// Where four rows or columns begin. Those past the edge repeat the last, and are never stored.
fn starts(base: u32, first: u32, count: u32, stride: u32) -> vec4u {
    return base + min(first + NEXT_FOUR, vec4u(count - 1u)) * stride;
}

@compute @workgroup_size(INVOCATIONS_A_SIDE, INVOCATIONS_A_SIDE)
fn main(@builtin(global_invocation_id) id: vec3u) {
    let batch = id.z;
    let corner = id.xy * RESULTS_A_SIDE;
    let size = vec2u(params.output.cols, params.output.rows);
    let is_skipped = params.update == ADD_UPPER && corner.x < corner.y;
    if any(corner >= size) || is_skipped {
        return;
    }
    let left_base = batch_offset(params.left, batch);
    let right_base = batch_offset(params.right, batch);
    var top_indices = starts(left_base, corner.y, size.y, params.left.row_stride);
    var bottom_indices = starts(left_base, corner.y + 4u, size.y, params.left.row_stride);
    var low_indices = starts(right_base, corner.x, size.x, params.right.col_stride);
    var high_indices = starts(right_base, corner.x + 4u, size.x, params.right.col_stride);
    let left_step = params.left.col_stride;
    let right_step = params.right.row_stride;
    var top_low = mat4x4f();
    var top_high = mat4x4f();
    var bottom_low = mat4x4f();
    var bottom_high = mat4x4f();
    for (var remaining = params.left.cols; remaining > 0u; remaining--) {
        let top = left_at(top_indices);
        let bottom = left_at(bottom_indices);
        let low = right_at(low_indices);
        let high = right_at(high_indices);
        top_low += outer(top, low);
        top_high += outer(top, high);
        bottom_low += outer(bottom, low);
        bottom_high += outer(bottom, high);
        top_indices += left_step;
        bottom_indices += left_step;
        low_indices += right_step;
        high_indices += right_step;
    }
    store(corner, batch, top_low);
    store(corner + vec2u(4u, 0u), batch, top_high);
    store(corner + vec2u(0u, 4u), batch, bottom_low);
    store(corner + vec2u(4u, 4u), batch, bottom_high);
}
