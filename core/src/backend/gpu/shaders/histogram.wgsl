// Counts values by their top twelve bits.
struct Params { count: u32, first_bin: u32 }
@group(0) @binding(0) var<uniform> params: Params;
@group(0) @binding(1) var<storage, read> values: array<u32>;
@group(0) @binding(2) var<storage, read_write> counts: array<atomic<u32>>;

@compute @workgroup_size(GROUP)
fn main(@builtin(global_invocation_id) id: vec3u, @builtin(num_workgroups) groups: vec3u) {
    let index = flat(id, groups);
    if index < params.count {
        atomicAdd(&counts[params.first_bin + (values[index] >> 20u)], 1u);
    }
}
