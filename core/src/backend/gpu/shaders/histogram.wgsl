// Counts values by their top twelve bits.

struct HistogramParams {
    count: u32,
    first_bin: u32,
}

@group(0) @binding(0) var<uniform> params: HistogramParams;
@group(0) @binding(1) var<storage, read> values: array<u32>;
@group(0) @binding(2) var<storage, read_write> counts: array<atomic<u32>>;

const BIN_BITS = 12u;

@compute @workgroup_size(GROUP)
fn main(@builtin(global_invocation_id) id: vec3u, @builtin(num_workgroups) groups: vec3u) {
    let index = invocation_index(id, groups);
    if index >= params.count {
        return;
    }
    let bin = values[index] >> (WORD_BITS - BIN_BITS);
    atomicAdd(&counts[params.first_bin + bin], 1u);
}
