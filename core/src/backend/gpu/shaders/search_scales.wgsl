// Chooses each channel's scale. An invocation takes one channel, and holds its 16 candidates in one matrix.

struct SearchScalesParams {
    inputs: u32,
    channels: u32,
    // A format with no blocks has one block of all the inputs, and a largest multiplier of one.
    block: u32,
    max_multiplier: f32,
    lowest_code: f32,
    highest_code: f32,
    // The candidates are evenly spaced between these shares of the scale that clips nothing.
    least_share: f32,
    most_share: f32,
}

@group(0) @binding(0) var<uniform> params: SearchScalesParams;
@group(0) @binding(1) var<storage, read> weights: array<f32>;
@group(0) @binding(2) var<storage, read> pivots: array<f32>;
@group(0) @binding(3) var<storage, read_write> scales: array<f32>;

const CANDIDATES = 16u;

// The smallest step at which nothing in a block is clipped.
fn block_cover(channel: u32, start: u32) -> f32 {
    var cover = 0.0;
    for (var row = start; row < start + params.block; row++) {
        let weight = weights[row * params.channels + channel];
        cover = max(cover, covering_scale(weight, params.lowest_code, params.highest_code));
    }
    return cover;
}

fn four_candidates(widest: f32, first: f32) -> vec4f {
    let numbers = first + vec4f(NEXT_FOUR);
    let spread = params.most_share - params.least_share;
    let shares = params.least_share + spread * numbers / f32(CANDIDATES - 1u);
    return widest * shares / params.max_multiplier;
}

// A block's step is the multiple of the channel's scale that is nearest to its cover.
fn block_units(cover: f32, scale: vec4f) -> vec4f {
    return scale * clamp(round(cover / scale), vec4f(1.0), vec4f(params.max_multiplier));
}

fn cost(weight: f32, pivot: f32, unit: vec4f) -> vec4f {
    let code = clamp(round(weight * (1.0 / unit)), vec4f(params.lowest_code), vec4f(params.highest_code));
    let miss = (weight - code * unit) * pivot;
    return miss * miss;
}

fn total_costs(channel: u32, candidates: mat4x4f) -> mat4x4f {
    var costs = mat4x4f();
    for (var start = 0u; start < params.inputs; start += params.block) {
        let cover = block_cover(channel, start);
        let units = mat4x4f(
            block_units(cover, candidates[0]),
            block_units(cover, candidates[1]),
            block_units(cover, candidates[2]),
            block_units(cover, candidates[3]),
        );
        for (var row = start; row < start + params.block; row++) {
            let weight = weights[row * params.channels + channel];
            let pivot = pivots[row];
            costs += mat4x4f(
                cost(weight, pivot, units[0]),
                cost(weight, pivot, units[1]),
                cost(weight, pivot, units[2]),
                cost(weight, pivot, units[3]),
            );
        }
    }
    return costs;
}

@compute @workgroup_size(GROUP)
fn main(@builtin(global_invocation_id) id: vec3u, @builtin(num_workgroups) groups: vec3u) {
    let channel = invocation_index(id, groups);
    if channel >= params.channels {
        return;
    }
    // The widest block is pinned to the largest multiplier.
    var widest = 0.0;
    var pinned = 0u;
    for (var start = 0u; start < params.inputs; start += params.block) {
        let cover = block_cover(channel, start);
        pinned = select(pinned, start / params.block, cover > widest);
        widest = max(widest, cover);
    }
    var candidates = mat4x4f(
        four_candidates(widest, 0.0),
        four_candidates(widest, 4.0),
        four_candidates(widest, 8.0),
        four_candidates(widest, 12.0),
    );
    var costs = total_costs(channel, candidates);
    var best = 0u;
    for (var candidate = 1u; candidate < CANDIDATES; candidate++) {
        let is_better = costs[candidate / 4u][candidate % 4u] < costs[best / 4u][best % 4u];
        best = select(best, candidate, is_better);
    }
    scales[SCALE_ROW * params.channels + channel] = candidates[best / 4u][best % 4u];
    scales[PINNED_ROW * params.channels + channel] = f32(pinned);
}
