// This tiling is for hardware, and shares a tile of each operand through workgroup memory.

// A tile has DEPTH steps. Each step has 64 rows of the left operand or columns of the right, in quads of four.
const DEPTH = 16u;
const SIDE = INVOCATIONS_A_SIDE * RESULTS_A_SIDE;
const QUADS = SIDE / 4u;
const SLOTS = DEPTH * QUADS;

var<workgroup> left_tile: array<vec4f, SLOTS>;
var<workgroup> right_tile: array<vec4f, SLOTS>;

struct Place {
    step: u32,
    quad: u32,
}

// Chooses what a slot loads, so that neighbouring invocations read neighbouring addresses.
fn place_of(slot: u32, steps_are_adjacent: bool) -> Place {
    return Place(
        select(slot / QUADS, slot % DEPTH, steps_are_adjacent),
        select(slot % QUADS, slot / DEPTH, steps_are_adjacent),
    );
}

// Places past an operand's edge repeat its last row or column, and never reach the output.
fn load_left(slot: u32, base: u32, first_row: u32, first_step: u32) {
    let view = params.left;
    let place = place_of(slot, view.col_stride == 1u);
    let rows = min(first_row + 4u * place.quad + NEXT_FOUR, vec4u(view.rows - 1u));
    let col = min(first_step + place.step, view.cols - 1u);
    left_tile[place.step * QUADS + place.quad] = left_at(base + rows * view.row_stride + col * view.col_stride);
}

fn load_right(slot: u32, base: u32, first_col: u32, first_step: u32) {
    let view = params.right;
    let place = place_of(slot, view.row_stride == 1u);
    let cols = min(first_col + 4u * place.quad + NEXT_FOUR, vec4u(view.cols - 1u));
    let row = min(first_step + place.step, view.rows - 1u);
    right_tile[place.step * QUADS + place.quad] = right_at(base + cols * view.col_stride + row * view.row_stride);
}

@compute @workgroup_size(INVOCATIONS_A_SIDE, INVOCATIONS_A_SIDE)
fn main(
    @builtin(workgroup_id) group: vec3u,
    @builtin(local_invocation_id) local: vec3u,
    @builtin(local_invocation_index) thread: u32,
) {
    if params.update == ADD_UPPER && group.x < group.y {
        return;
    }
    let batch = group.z;
    let origin = group.xy * SIDE;
    let depth = params.left.cols;
    let left_base = batch_offset(params.left, batch);
    let right_base = batch_offset(params.right, batch);
    var top_low = mat4x4f();
    var top_high = mat4x4f();
    var bottom_low = mat4x4f();
    var bottom_high = mat4x4f();
    for (var start = 0u; start < depth; start += DEPTH) {
        for (var slot = thread; slot < SLOTS; slot += GROUP) {
            load_left(slot, left_base, origin.y, start);
            load_right(slot, right_base, origin.x, start);
        }
        workgroupBarrier();
        let filled = QUADS * min(DEPTH, depth - start);
        for (var first = 0u; first < filled; first += QUADS) {
            // An invocation takes one quad from each half of a step.
            let top = left_tile[first + local.y];
            let bottom = left_tile[first + local.y + QUADS / 2u];
            let low = right_tile[first + local.x];
            let high = right_tile[first + local.x + QUADS / 2u];
            top_low += outer(top, low);
            top_high += outer(top, high);
            bottom_low += outer(bottom, low);
            bottom_high += outer(bottom, high);
        }
        workgroupBarrier();
    }
    let corner = origin + 4u * local.xy;
    let apart = SIDE / 2u;
    store(corner, batch, top_low);
    store(corner + vec2u(apart, 0u), batch, top_high);
    store(corner + vec2u(0u, apart), batch, bottom_low);
    store(corner + vec2u(apart, apart), batch, bottom_high);
}
