// This is prepended to every shader.

const GROUP = 64u;
const WORD_BITS = 32u;
// This stands in for infinity, which WGSL does not promise to keep.
const HUGE = 3e38;
// An exponent is clamped to this size, so that its power neither overflows nor becomes a denormal.
const MAX_EXPONENT = 60.0;
// Adding this to an index gives it and the three after it.
const NEXT_FOUR = vec4u(0u, 1u, 2u, 3u);

// A strided view. It has eight words so that it may stand anywhere in a uniform.
struct ViewParams {
    offset: u32,
    rows: u32,
    cols: u32,
    row_stride: u32,
    col_stride: u32,
    // A batched product moves by `batch_stride` once in every `batch_period` products.
    batch_stride: u32,
    batch_period: u32,
    padding: u32,
}

const FLOAT = 0u;
const AFFINE = 1u;
const HALF = 2u;

struct EncodingParams {
    // This is FLOAT, AFFINE or HALF. Only AFFINE uses the other fields.
    kind: u32,
    scale: f32,
    // Codes run from `lowest` to `highest`, counted from the zero point.
    lowest: f32,
    highest: f32,
}

fn at(view: ViewParams, row: u32, col: u32) -> u32 {
    return view.offset + row * view.row_stride + col * view.col_stride;
}

// One dimension holds only 65,535 workgroups, so long dispatches are folded into two.
fn invocation_index(id: vec3u, groups: vec3u) -> u32 {
    return id.y * groups.x * GROUP + id.x;
}

// The nearest code, counted from the zero point.
fn steps(value: f32, encoding: EncodingParams) -> f32 {
    return clamp(round(value * (1.0 / encoding.scale)), encoding.lowest, encoding.highest);
}

const F32_MANTISSA_BITS = 23u;
const F32_BIAS = 127u;
const F16_MANTISSA_BITS = 10u;
const F16_MAX = 65504.0;
// Below 2^-14, fp16 is denormal and its steps get no smaller.
const F16_LEAST_EXPONENT = F32_BIAS - 14u;

fn power_of_two(biased_exponent: u32) -> f32 {
    return bitcast<f32>(biased_exponent << F32_MANTISSA_BITS);
}

// This rounds by hand, because WGSL lets its own conversions go either way.
fn round_to_half(value: f32) -> f32 {
    let bounded = clamp(value, -F16_MAX, F16_MAX);
    let exponent = (bitcast<u32>(bounded) >> F32_MANTISSA_BITS) & 0xffu;
    let unit_exponent = max(exponent, F16_LEAST_EXPONENT) - F16_MANTISSA_BITS;
    let inverse_unit = power_of_two(2u * F32_BIAS - unit_exponent);
    return round(bounded * inverse_unit) * power_of_two(unit_exponent);
}

fn round_to(value: f32, encoding: EncodingParams) -> f32 {
    if encoding.kind == AFFINE {
        return steps(value, encoding) * encoding.scale;
    }
    if encoding.kind == HALF {
        return round_to_half(value);
    }
    return value;
}

const SIGN_BIT = 0x80000000u;

// The bits of a value's negative and positive magnitude. As integers they order as floats do, with NaN last.
fn magnitudes(value: f32) -> vec2u {
    let bits = bitcast<u32>(value);
    return select(vec2u(0u, bits), vec2u(bits & ~SIGN_BIT, 0u), bits >= SIGN_BIT);
}

// Reads field `index` of a word of signed `bits`-bit fields.
fn signed_field(word: u32, index: u32, bits: u32) -> f32 {
    let at_top = word << (WORD_BITS - bits * (index + 1u));
    return f32(bitcast<i32>(at_top) >> (WORD_BITS - bits));
}

// Places a whole number as field `index` of a word.
fn as_field(code: f32, index: u32, bits: u32) -> u32 {
    let low_bits = bitcast<u32>(i32(code)) & ((1u << bits) - 1u);
    return low_bits << (index * bits);
}

// These name the rows of the solver's scales.
const SCALE_ROW = 0u;
const PINNED_ROW = 1u;
const COST_ROW = 2u;
// A channel of zeros gets this scale.
const MIN_SCALE = 1e-12;

// The smallest scale at which `value` is not clipped.
fn covering_scale(value: f32, lowest_code: f32, highest_code: f32) -> f32 {
    return max(MIN_SCALE, max(value * (1.0 / highest_code), value * (1.0 / lowest_code)));
}
