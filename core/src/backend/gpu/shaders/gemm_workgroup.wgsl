// The product for hardware, which shares each operand's tile through workgroup memory.

const DEPTH = 16u;
// For each step of the depth, 64 rows of the left operand and 64 columns of the right.
var<workgroup> left_tile: array<vec4f, 256>;
var<workgroup> right_tile: array<vec4f, 256>;

// The step and the group of four that a slot loads, chosen so that neighbours read neighbouring addresses.
fn assignment(slot: u32, steps_are_adjacent: bool) -> vec2u {
    return select(vec2u(slot / 16u, slot % 16u), vec2u(slot % DEPTH, slot / DEPTH), steps_are_adjacent);
}

@compute @workgroup_size(8, 8)
fn main(
    @builtin(workgroup_id) group: vec3u,
    @builtin(local_invocation_id) local: vec3u,
    @builtin(local_invocation_index) thread: u32,
) {
    if params.upper != 0u && group.x < group.y {
        return;
    }
    let origin = group.xy * 64u;
    let depth = params.left.cols;
    let left_base = batch_offset(params.left, group.z);
    let right_base = batch_offset(params.right, group.z);
    var top_low = mat4x4f();
    var top_high = mat4x4f();
    var bottom_low = mat4x4f();
    var bottom_high = mat4x4f();
    for (var start = 0u; start < depth; start += DEPTH) {
        for (var slot = thread; slot < 256u; slot += 64u) {
            let l = assignment(slot, params.left.col_stride == 1u);
            let rows = min(origin.y + 4u * l.y + vec4u(0u, 1u, 2u, 3u), vec4u(params.left.rows - 1u));
            let a = left_base + rows * params.left.row_stride + min(start + l.x, depth - 1u) * params.left.col_stride;
            left_tile[l.x * 16u + l.y] = vec4f(left[a.x], left[a.y], left[a.z], left[a.w]);
            let r = assignment(slot, params.right.row_stride == 1u);
            let cols = min(origin.x + 4u * r.y + vec4u(0u, 1u, 2u, 3u), vec4u(params.right.cols - 1u));
            let b = right_base + cols * params.right.col_stride + min(start + r.x, depth - 1u) * params.right.row_stride;
            right_tile[r.x * 16u + r.y] = vec4f(right[b.x], right[b.y], right[b.z], right[b.w]);
        }
        workgroupBarrier();
        for (var row = 0u; row < 16u * min(DEPTH, depth - start); row += 16u) {
            let top = left_tile[row + local.y];
            let bottom = left_tile[row + local.y + 8u];
            let low = right_tile[row + local.x];
            let high = right_tile[row + local.x + 8u];
            top_low += outer(top, low);
            top_high += outer(top, high);
            bottom_low += outer(bottom, low);
            bottom_high += outer(bottom, high);
        }
        workgroupBarrier();
    }
    let corner = origin + 4u * local.xy;
    store(corner, group.z, top_low);
    store(corner + vec2u(32u, 0u), group.z, top_high);
    store(corner + vec2u(0u, 32u), group.z, bottom_low);
    store(corner + vec2u(32u, 32u), group.z, bottom_high);
}
