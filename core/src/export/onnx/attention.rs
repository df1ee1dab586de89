//! Lowers the KV cache and attention.
//!
//! Earlier positions are inputs and the new ones are outputs, so the host updates its cache in place.

use super::builder::{Builder, Value};
use super::proto::Attribute;
use super::{Role, Shape};
use crate::quant::{Affine, CacheEncoding, Encoding, KvFormat, Precision};

/// The values of one byte.
const BYTE: f32 = 256.0;

/// Keys or values of every position, `[1, heads, positions, head size]`, or with the last two swapped for keys.
pub struct Cached {
    codes: Value,
    /// For a per-token cache, each position's span (255 scales) and zero point, as `[1, heads, 1, positions]`.
    /// Codes and zero points are then in units of the span.
    per_token: Option<(Value, Value)>,
}

fn symmetric(magnitude: f32) -> Encoding {
    Encoding::Affine(Affine::symmetric(magnitude, u16::MAX))
}

fn magnitude(value: &Value) -> f32 {
    let Encoding::Affine(grid) = value.encoding else {
        unreachable!("a plan gives a per-token cache 16-bit attention")
    };
    grid.magnitude()
}

/// `[1, positions, width]` as `[1, heads, positions, head size]`.
fn split_heads(builder: &mut Builder, value: &Value, head_size: usize) -> Value {
    let by_position = builder.reshape(
        value,
        &[1, value.shape[1], value.shape[2] / head_size, head_size],
    );
    builder.transpose(&by_position, [0, 2, 1, 3])
}

pub fn cache(
    builder: &mut Builder,
    shape: Shape,
    input: &Value,
    encoding: CacheEncoding,
    head_size: usize,
    keys: bool,
) -> Cached {
    let rounded = convert_exactly(builder, input, Encoding::Affine(encoding.grid()));
    let heads = split_heads(builder, &rounded, head_size);
    let (codes, per_token) = match encoding.format() {
        KvFormat::Int8PerToken => {
            let (codes, spans, zero_points) = quantize_per_token(builder, &heads);
            let [spans, zero_points] =
                [("spans", spans), ("zero_points", zero_points)].map(|(name, new)| {
                    let new = builder.reshape(&new, &[1, heads.shape[1], 1, heads.shape[2]]);
                    append(builder, shape, name, new, 3)
                });
            (codes, Some((spans, zero_points)))
        }
        _ => (heads, None),
    };
    let (codes, axis) = if keys {
        (builder.transpose(&codes, [0, 1, 3, 2]), 3)
    } else {
        (codes, 2)
    };
    Cached {
        codes: append(builder, shape, "codes", codes, axis),
        per_token,
    }
}

/// The HTP converts between two 16-bit grids by way of fp16, whose 11 bits are too few beside a large bias. Its sums
/// keep all 16.
fn convert_exactly(builder: &mut Builder, value: &Value, encoding: Encoding) -> Value {
    let are_wide = [value.encoding, encoding].map(Encoding::precision) == [Precision::Uint16; 2];
    if !are_wide || value.encoding == encoding {
        return builder.convert(value, encoding);
    }
    let zero = builder.constant(&[0.0], encoding);
    builder.binary("Add", value, &zero, encoding)
}

/// Hands the new positions to the host, and returns them after the earlier ones.
fn append(
    builder: &mut Builder,
    shape: Shape,
    name: &str,
    new: Value,
    position_axis: usize,
) -> Value {
    let (name, role) = (
        format!("{}.{name}", builder.scope),
        Role::Cache { position_axis },
    );
    let new = builder.output(format!("{name}.new"), role, new);
    let mut past_shape = new.shape.clone();
    past_shape[position_axis] = shape.past;
    let past = builder.input(format!("{name}.past"), role, &past_shape, new.encoding);
    builder.concat(&[&past, &new], position_axis)
}

/// [`crate::quant::TokenScale`] in 16-bit operators. Converting to 8 bits does the rounding.
fn quantize_per_token(builder: &mut Builder, heads: &Value) -> (Value, Value, Value) {
    let span_grid = Affine::spanning(0.0, 2.0 * magnitude(heads), u16::MAX);
    let (span_encoding, fine, coarse) = (
        Encoding::Affine(span_grid),
        symmetric(1.0),
        Encoding::Affine(Affine::symmetric(127.0 / 255.0, 255)),
    );
    let zero = builder.constant(&[0.0], heads.encoding);
    let [high, low] = [("ReduceMax", "Max"), ("ReduceMin", "Min")].map(|(reduce, with_zero)| {
        let extreme = builder.reduce(reduce, heads, heads.encoding);
        builder.binary(with_zero, &extreme, &zero, heads.encoding)
    });
    let (spans, smallest) = (
        builder.binary("Sub", &high, &low, span_encoding),
        builder.constant(&[span_grid.scale()], span_encoding),
    );
    let spans = builder.binary("Max", &spans, &smallest, span_encoding);
    let (lowest_code, low) = (
        builder.constant(&[-128.0 / 255.0], fine),
        builder.binary("Div", &low, &spans, fine),
    );
    let zero_points = builder.binary("Sub", &lowest_code, &low, fine);
    let zero_points = builder.convert(&zero_points, coarse);
    let (scaled, offsets) = (
        builder.binary("Div", heads, &spans, fine),
        builder.convert(&zero_points, fine),
    );
    let codes = builder.binary("Add", &scaled, &offsets, fine);
    (builder.convert(&codes, coarse), spans, zero_points)
}

/// The encodings of attention's scores, probabilities and output, and that of the mask.
pub struct AttentionEncodings {
    pub scores: Encoding,
    pub probabilities: Encoding,
    pub output: Encoding,
    pub mask: Encoding,
}

pub fn attention(
    builder: &mut Builder,
    queries: &Value,
    [keys, values]: [&Cached; 2],
    encodings: AttentionEncodings,
) -> Value {
    let (tokens, width) = (queries.shape[1], queries.shape[2]);
    let [_, key_heads, head_size, positions] = keys.codes.shape[..] else {
        unreachable!("keys have four axes")
    };
    let heads = width / head_size;
    // The heads that share keys are stacked, so that the cache is never repeated.
    let rows = heads / key_heads * tokens;
    let queries = split_heads(builder, queries, head_size);
    let queries = builder.reshape(&queries, &[1, key_heads, rows, head_size]);

    let scores = scores(builder, &queries, keys, encodings.scores);
    let name = format!("mask.{:?}", encodings.mask.precision()).to_lowercase();
    let mask = builder.input(name, Role::Mask, &[1, 1, rows, positions], encodings.mask);
    // The sum saturates at the bottom of the scores' own range, so the mask costs no precision.
    let masked = builder.binary("Add", &scores, &mask, encodings.scores);
    let probabilities = builder.op(
        "Softmax",
        &[&masked],
        vec![Attribute::integer("axis", 3)],
        &masked.shape,
        encodings.probabilities,
    );

    let mixed = mix(builder, &probabilities, values, encodings.output);
    let mixed = builder.reshape(&mixed, &[1, heads, tokens, head_size]);
    let mixed = builder.transpose(&mixed, [0, 2, 1, 3]);
    builder.reshape(&mixed, &[1, tokens, width])
}

/// With per-token keys, `q . k = (q . codes - sum(q) * zero point) * span`.
fn scores(builder: &mut Builder, queries: &Value, keys: &Cached, encoding: Encoding) -> Value {
    let Some((spans, zero_points)) = &keys.per_token else {
        return static_scores(builder, queries, &keys.codes, encoding);
    };
    // Codes lie within half a span, and queries average far below half of their largest value.
    let reach = magnitude(queries) * queries.shape[3] as f32;
    let partial = symmetric(reach / 4.0);
    let products = builder.matmul(queries, &keys.codes, partial);
    let (sums, zero_points) = (
        builder.reduce("ReduceSum", queries, symmetric(reach / 2.0)),
        builder.convert(zero_points, symmetric(1.0)),
    );
    let correction = builder.binary("Mul", &sums, &zero_points, partial);
    let corrected = builder.binary("Sub", &products, &correction, partial);
    builder.binary("Mul", &corrected, spans, encoding)
}

/// The HTP drops the low 16 bits of a sum of products of 16-bit codes. Where large biases make that matter, both sides
/// go in two parts. Their high bytes' product has no such bits, and the remainders have finer grids of their own.
fn static_scores(
    builder: &mut Builder,
    queries: &Value,
    keys: &Value,
    encoding: Encoding,
) -> Value {
    /// Scores that are no finer than this add about 0.0003 to the KL.
    const TOLERATED_RESOLUTION: f32 = 0.06;
    let (Encoding::Affine(query_grid), Encoding::Affine(key_grid), Encoding::Affine(score_grid)) =
        (queries.encoding, keys.encoding, encoding)
    else {
        return builder.matmul(queries, keys, encoding);
    };
    let resolution = BYTE * query_grid.scale() * BYTE * key_grid.scale();
    if query_grid.max_code().min(key_grid.max_code()) < u16::MAX
        || resolution < TOLERATED_RESOLUTION
    {
        return builder.matmul(queries, keys, encoding);
    }
    let [query_high, query_rest] = split_bytes(builder, queries, query_grid);
    let [key_high, key_rest] = split_bytes(builder, keys, key_grid);

    // A remainder is within half of a high byte's step. The terms of a score are unrelated, so they add up slowly.
    let reach = 2.0 * query_grid.magnitude() * key_grid.magnitude() / BYTE
        * (queries.shape[3] as f32).sqrt();
    let query_part = builder.matmul(&query_rest, &key_high, symmetric(reach));
    let key_part = builder.matmul(queries, &key_rest, symmetric(reach));
    let rest = builder.binary("Add", &query_part, &key_part, symmetric(reach));

    // On a grid whose step divides the resolution, the high bytes' product is not rounded at all.
    let (lowest, highest) = score_grid.range();
    let least_step = (highest - lowest + 2.0 * reach) / f32::from(u16::MAX);
    let step = if least_step < resolution {
        resolution / (resolution / least_step).floor()
    } else {
        least_step
    };
    let exact = grid(step, ((reach - lowest) / step) as u16, u16::MAX);
    let most = builder.matmul(&query_high, &key_high, exact);
    builder.binary("Add", &most, &rest, encoding)
}

/// A 16-bit value as the sum of two: one whose codes have no low byte, and what is left.
fn split_bytes(builder: &mut Builder, value: &Value, own: Affine) -> [Value; 2] {
    let coarse_step = BYTE * own.scale();
    let zero_byte = own.zero_point() >> 8;
    let high = builder.convert(value, grid(coarse_step, zero_byte, u8::MAX.into()));
    let high = builder.convert(&high, grid(own.scale(), zero_byte << 8, u16::MAX));
    let rest = builder.binary("Sub", value, &high, symmetric(coarse_step));
    [high, rest]
}

fn grid(step: f32, zero_point: u16, max_code: u16) -> Encoding {
    Encoding::Affine(
        Affine::from_parts(step, zero_point, max_code).expect("it follows from a sound grid"),
    )
}

/// With per-token values and `w = p * span`, `p . v = w . codes - w . zero points`.
fn mix(builder: &mut Builder, probabilities: &Value, values: &Cached, encoding: Encoding) -> Value {
    let Some((spans, zero_points)) = &values.per_token else {
        return builder.matmul(probabilities, &values.codes, encoding);
    };
    let weights = builder.binary("Mul", probabilities, spans, spans.encoding);
    let partial = symmetric(magnitude(spans) * 128.0 / 255.0);
    let products = builder.matmul(&weights, &values.codes, partial);
    let zero_points = builder.reshape(zero_points, &[1, spans.shape[1], spans.shape[3], 1]);
    let correction = builder.matmul(&weights, &zero_points, partial);
    builder.binary("Sub", &products, &correction, encoding)
}
