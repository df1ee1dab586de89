// Chooses each channel's scale. A workgroup takes four channels, and an invocation one candidate of one.
// `top` is the largest multiplier: 16 for LPBQ, or 1 with a single block as long as the row.
struct Params { codes: vec2f, shares: vec2f, inputs: u32, channels: u32, block: u32, top: f32 }
@group(0) @binding(0) var<uniform> params: Params;
@group(0) @binding(1) var<storage, read> weights: array<f32>;
@group(0) @binding(2) var<storage, read> factor: array<f32>;
@group(0) @binding(3) var<storage, read_write> scales: array<f32>;

var<workgroup> errors: array<f32, GROUP>;

fn block_cover(channel: u32, start: u32) -> f32 {
    var cover = 0.0;
    for (var row = start; row < start + params.block; row++) {
        cover = max(cover, covering_scale(weights[row * params.channels + channel], params.codes));
    }
    return cover;
}

fn candidate_scale(widest: f32, candidate: u32) -> f32 {
    let share = params.shares.x + (params.shares.y - params.shares.x) * f32(candidate) / f32(SCALE_CANDIDATES - 1u);
    return widest * share / params.top;
}

@compute @workgroup_size(GROUP)
fn main(
    @builtin(global_invocation_id) id: vec3u,
    @builtin(num_workgroups) groups: vec3u,
    @builtin(local_invocation_index) thread: u32,
) {
    let owner = flat(id, groups) / SCALE_CANDIDATES;
    let channel = min(owner, params.channels - 1u);
    var widest = 0.0;
    var pinned = 0u;
    for (var start = 0u; start < params.inputs; start += params.block) {
        let cover = block_cover(channel, start);
        pinned = select(pinned, start / params.block, cover > widest);
        widest = max(widest, cover);
    }
    let scale = candidate_scale(widest, thread % SCALE_CANDIDATES);
    var error = 0.0;
    for (var start = 0u; start < params.inputs; start += params.block) {
        let unit = scale * clamp(round(block_cover(channel, start) / scale), 1.0, params.top);
        for (var row = start; row < start + params.block; row++) {
            let weight = weights[row * params.channels + channel];
            let code = clamp(round(weight * (1.0 / unit)), params.codes.x, params.codes.y);
            let miss = (weight - code * unit) * factor[row * (params.inputs + 1u)];
            error += miss * miss;
        }
    }
    errors[thread] = error;
    workgroupBarrier();
    if thread % SCALE_CANDIDATES == 0u && owner < params.channels {
        var best = 0u;
        for (var candidate = 1u; candidate < SCALE_CANDIDATES; candidate++) {
            best = select(best, candidate, errors[thread + candidate] < errors[thread + best]);
        }
        scales[channel] = candidate_scale(widest, best);
        scales[params.channels + channel] = f32(pinned);
    }
}
