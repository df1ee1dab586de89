// Rounds one panel of inputs from last to first. An invocation takes one output channel.

struct SweepPanelParams {
    tile: ViewParams,
    channels: u32,
    // The panel is `size` rows from `start`.
    start: u32,
    size: u32,
    // A panel that is a block gets a multiplier of its own.
    is_block: u32,
    lowest_code: f32,
    highest_code: f32,
}

@group(0) @binding(0) var<uniform> params: SweepPanelParams;
@group(0) @binding(1) var<storage, read_write> weights: array<f32>;
@group(0) @binding(2) var<storage, read> factor: array<f32>;
@group(0) @binding(3) var<storage, read_write> carry: array<f32>;
@group(0) @binding(4) var<storage, read_write> scales: array<f32>;
@group(0) @binding(5) var<storage, read_write> multipliers: array<f32>;

const MAX_BLOCK = 64u;
const MAX_MULTIPLIER = 16.0;
// No block is pinned once one has taken the largest multiplier.
const NONE_PINNED = -1.0;

fn index_of(row: u32, channel: u32) -> u32 {
    return (params.start + row) * params.channels + channel;
}

// The weight, plus what earlier panels ask it to make up for.
fn goal(row: u32, channel: u32) -> f32 {
    let index = index_of(row, channel);
    return weights[index] + carry[index] / factor[at(params.tile, row, row)];
}

// Rounds to multiples of `unit`, and returns the cost in the Hessian's norm. `keep` stores the result.
fn round_panel(channel: u32, unit: f32, keep: bool) -> f32 {
    var errors: array<f32, MAX_BLOCK>;
    var cost = 0.0;
    for (var remaining = params.size; remaining > 0u; remaining--) {
        let row = remaining - 1u;
        let factor_row = at(params.tile, row, 0u);
        let pivot = factor[factor_row + row];
        var feedback = 0.0;
        for (var later = remaining; later < params.size; later++) {
            feedback += factor[factor_row + later] * errors[later];
        }
        let wanted = goal(row, channel) + feedback / pivot;
        let code = clamp(round(wanted * (1.0 / unit)), params.lowest_code, params.highest_code);
        let miss = (wanted - code * unit) * pivot;
        cost += miss * miss;
        let index = index_of(row, channel);
        let error = weights[index] - code * unit;
        errors[row] = error;
        if keep {
            carry[index] = code;
            weights[index] = error;
        }
    }
    return cost;
}

// Tries multipliers downwards, from just above the one that clips nothing.
fn cheapest_multiplier(channel: u32, scale: f32) -> f32 {
    var cover = 0.0;
    for (var row = 0u; row < params.size; row++) {
        cover = max(cover, covering_scale(goal(row, channel), params.lowest_code, params.highest_code));
    }
    let first = min(ceil(cover / scale) + 1.0, MAX_MULTIPLIER);
    var best = first;
    var best_cost = HUGE;
    for (var candidate = 0u; candidate < MULTIPLIER_CANDIDATES; candidate++) {
        let multiplier = max(first - f32(candidate), 1.0);
        let cost = round_panel(channel, scale * multiplier, false);
        best = select(best, multiplier, cost < best_cost);
        best_cost = min(best_cost, cost);
    }
    return best;
}

@compute @workgroup_size(GROUP)
fn main(@builtin(global_invocation_id) id: vec3u, @builtin(num_workgroups) groups: vec3u) {
    let channel = invocation_index(id, groups);
    if channel >= params.channels {
        return;
    }
    let scale = scales[SCALE_ROW * params.channels + channel];
    var multiplier = 1.0;
    if params.is_block != 0u {
        let block = params.start / params.size;
        let pinned_index = PINNED_ROW * params.channels + channel;
        let is_pinned = scales[pinned_index] == f32(block);
        multiplier = select(cheapest_multiplier(channel, scale), MAX_MULTIPLIER, is_pinned);
        multipliers[block * params.channels + channel] = multiplier - 1.0;
        if multiplier == MAX_MULTIPLIER {
            scales[pinned_index] = NONE_PINNED;
        }
    }
    let cost = round_panel(channel, scale * multiplier, true);
    scales[COST_ROW * params.channels + channel] += cost;
}
