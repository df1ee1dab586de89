// Prepended to every shader.

// A strided view. It has eight words so that it may stand anywhere in a uniform.
struct View {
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

// Codes run from `lowest` to `highest`, counted from the zero point.
struct Encoding {
    kind: u32,
    scale: f32,
    lowest: f32,
    highest: f32,
}

const AFFINE = 1u;
const HALF = 2u;
const GROUP = 64u;

fn at(view: View, row: u32, col: u32) -> u32 {
    return view.offset + row * view.row_stride + col * view.col_stride;
}

// One dimension holds only 65,535 workgroups, so long dispatches are folded into two.
fn flat(id: vec3u, groups: vec3u) -> u32 {
    return id.y * groups.x * GROUP + id.x;
}

fn steps(value: f32, encoding: Encoding) -> f32 {
    return clamp(round(value * (1.0 / encoding.scale)), encoding.lowest, encoding.highest);
}

fn round_to(value: f32, encoding: Encoding) -> f32 {
    if encoding.kind == AFFINE {
        return steps(value, encoding) * encoding.scale;
    }
    if encoding.kind == HALF {
        // Rounded by hand, because WGSL lets its own conversions go either way.
        let bounded = clamp(value, -65504.0, 65504.0);
        let exponent = max((bitcast<u32>(bounded) >> 23u) & 255u, 113u);
        return round(bounded * bitcast<f32>((264u - exponent) << 23u)) * bitcast<f32>((exponent - 10u) << 23u);
    }
    return value;
}

// The bits of a value's negative and positive magnitude. As integers they order as floats do, with NaN last.
fn magnitudes(value: f32) -> vec2u {
    let bits = bitcast<u32>(value);
    return select(vec2u(0u, bits), vec2u(bits & 0x7fffffffu, 0u), bits >= 0x80000000u);
}

// Field `index` of a word of signed `bits`-bit fields.
fn signed_field(word: u32, index: u32, bits: u32) -> f32 {
    return f32(bitcast<i32>(word << (32u - bits * (index + 1u))) >> (32u - bits));
}

// A whole number, placed as field `index` of a word.
fn as_field(code: f32, index: u32, bits: u32) -> u32 {
    return (bitcast<u32>(i32(code)) & ((1u << bits) - 1u)) << (index * bits);
}

// The smallest scale at which `value` is not clipped by the lowest and highest code.
fn covering_scale(value: f32, codes: vec2f) -> f32 {
    return max(1e-12, max(value * (1.0 / codes.y), value * (1.0 / codes.x)));
}
