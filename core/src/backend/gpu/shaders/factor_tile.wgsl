// Replaces one diagonal tile with its upper Cholesky factor. One workgroup runs, and an invocation owns a column.

struct FactorTileParams {
    tile: ViewParams,
    damping: f32,
}

@group(0) @binding(0) var<uniform> params: FactorTileParams;
@group(0) @binding(1) var<storage, read_write> values: array<f32>;

var<workgroup> tile: array<array<f32, TILE>, TILE>;

@compute @workgroup_size(TILE)
fn main(@builtin(local_invocation_index) col: u32) {
    let size = params.tile.rows;
    for (var row = 0u; row <= col && col < size; row++) {
        tile[row][col] = values[at(params.tile, row, col)];
    }
    for (var pivot = 0u; pivot < size; pivot++) {
        workgroupBarrier();
        // In exact arithmetic a pivot is at least the damping, so anything less is rounding error.
        let root = sqrt(max(tile[pivot][pivot], 0.0) + params.damping);
        if col >= pivot && col < size {
            let factor = tile[pivot][col] / root;
            values[at(params.tile, pivot, col)] = select(factor, root, col == pivot);
            for (var row = pivot + 1u; row <= col; row++) {
                tile[row][col] -= tile[pivot][row] / root * factor;
            }
        }
    }
}
