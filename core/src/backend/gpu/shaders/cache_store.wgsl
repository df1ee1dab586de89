// Encodes values into a cache. An invocation takes four heads, since their zero points share a word.

struct CacheStoreParams {
    encoding: EncodingParams,
    first_head: u32,
    end_head: u32,
    head_size: u32,
    bits: u32,
    is_per_token: u32,
}

@group(0) @binding(0) var<uniform> params: CacheStoreParams;
@group(0) @binding(1) var<storage, read> values: array<f32>;
@group(0) @binding(2) var<storage, read_write> codes: array<u32>;
@group(0) @binding(3) var<storage, read_write> token_scales: array<u32>;

const INT8_MIN = -128.0;
const INT8_MAX = 127.0;
const F32_EPSILON = 1.1920929e-7;
// This keeps the upper half of a float's mantissa, so that its product with a tie is exact.
const COARSE_BITS = 0xfffff000u;

struct TokenScale {
    scale: f32,
    zero_point: f32,
}

// Chooses as PyTorch does, for the head whose values begin at `start`.
fn choose_token_scale(start: u32) -> TokenScale {
    var low = 0.0;
    var high = 0.0;
    for (var index = start; index < start + params.head_size; index++) {
        low = min(low, values[index]);
        high = max(high, values[index]);
    }
    // The code range comes from the uniform, or a compiler may multiply by a rounded 1 / 255.
    let code_range = params.encoding.highest - params.encoding.lowest;
    let scale = max((high - low) / code_range, F32_EPSILON);
    low /= scale;
    high /= scale;
    let is_from_low = (INT8_MIN + low) > -(INT8_MAX + high);
    let zero_point = select(INT8_MAX - high, INT8_MIN - low, is_from_low);
    return TokenScale(scale, round(clamp(zero_point, INT8_MIN, INT8_MAX)));
}

fn store_token_scale(head: u32, token: TokenScale) {
    token_scales[scale_word(head)] = bitcast<u32>(token.scale);
    let field = head % SCALE_ROW_HEADS;
    let own_bits = as_field(-1.0, field, ZERO_POINT_BITS);
    let others = token_scales[zero_point_word(head)] & ~own_bits;
    token_scales[zero_point_word(head)] = others | as_field(token.zero_point, field, ZERO_POINT_BITS);
}

// Rounds as if in f64, which PyTorch does. With the scale split in two, the distance from the nearest tie is exact.
fn token_code(value: f32, token: TokenScale) -> f32 {
    let tie = floor(value / token.scale) + 0.5;
    let coarse = bitcast<f32>(bitcast<u32>(token.scale) & COARSE_BITS);
    let above = value - tie * coarse;
    let fine = tie * (token.scale - coarse);
    let nudge_down = select(0.0, -0.25, above < fine);
    let nudge = select(nudge_down, 0.25, above > fine);
    return clamp(round(tie + nudge + token.zero_point), INT8_MIN, INT8_MAX);
}

fn store_head(head: u32) {
    let is_per_token = params.is_per_token != 0u;
    let start = (head - params.first_head) * params.head_size;
    var token = TokenScale(1.0, 0.0);
    if is_per_token {
        token = choose_token_scale(start);
        store_token_scale(head, token);
    }
    let fields = WORD_BITS / params.bits;
    for (var dimension = 0u; dimension < params.head_size; dimension += fields) {
        var word = 0u;
        for (var field = 0u; field < fields; field++) {
            let value = values[start + dimension + field];
            let code = select(steps(value, params.encoding), token_code(value, token), is_per_token);
            word |= as_field(code, field, params.bits);
        }
        codes[(head * params.head_size + dimension) / fields] = word;
    }
}

@compute @workgroup_size(GROUP)
fn main(@builtin(global_invocation_id) id: vec3u, @builtin(num_workgroups) groups: vec3u) {
    let scale_row = params.first_head / SCALE_ROW_HEADS + invocation_index(id, groups);
    let first = max(scale_row * SCALE_ROW_HEADS, params.first_head);
    let end = min((scale_row + 1u) * SCALE_ROW_HEADS, params.end_head);
    for (var head = first; head < end; head++) {
        store_head(head);
    }
}
