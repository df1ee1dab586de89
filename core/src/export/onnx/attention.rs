//! Lowers the KV cache and attention.

use super::builder::{Builder, Value};
use super::past::{Positions, append};
use super::proto::Attribute;
use super::{Role, Shape};
use crate::quant::{Affine, CacheEncoding, Encoding, KvFormat, Precision};

/// One byte holds this many values.
const BYTE: f32 = 256.0;
/// A per-token span is this many steps of its 8-bit codes.
const SPAN_STEPS: f32 = 255.0;
const LOWEST_CODE: f32 = i8::MIN as f32;
const HIGHEST_CODE: f32 = i8::MAX as f32;

const HEAD_AXIS: usize = 1;
/// These permutations apply to `[1, heads, positions, head size]`, and each is its own inverse.
const SWAP_HEADS_AND_POSITIONS: [usize; 4] = [0, 2, 1, 3];
const SWAP_LAST_TWO_AXES: [usize; 4] = [0, 1, 3, 2];

/// Keys or values of every position, `[1, heads, positions, head size]`, or with the last two swapped for keys.
pub struct Cached {
    codes: Positions,
    /// Only a per-token cache has these. Its codes are then in units of the span.
    per_token: Option<TokenGrids>,
}

/// The keys or values of some heads, at every position.
struct Joined<'a> {
    codes: Value,
    per_token: Option<&'a TokenGrids>,
}

impl Cached {
    fn all_heads(&self, builder: &mut Builder) -> Joined<'_> {
        Joined {
            codes: self.codes.joined(builder),
            per_token: self.per_token.as_ref(),
        }
    }

    /// The cache must not be a per-token one.
    fn one_head(&self, builder: &mut Builder, head: usize) -> Joined<'_> {
        let own = Positions {
            past: builder.slice(&self.codes.past, HEAD_AXIS, head..head + 1),
            new: builder.slice(&self.codes.new, HEAD_AXIS, head..head + 1),
            axis: self.codes.axis,
        };
        Joined {
            codes: own.joined(builder),
            per_token: None,
        }
    }
}

/// The grid of each head at each position. In a cache, both tensors are `[1, heads, 1, positions]`.
struct TokenGrids {
    /// A span is the scale times [`SPAN_STEPS`].
    spans: Value,
    /// A zero point is in units of its span.
    zero_points: Value,
}

/// A 16-bit value as the sum of two parts.
struct Split {
    /// The codes of this part have no low byte.
    high: Value,
    rest: Value,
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

/// Turns `[1, positions, width]` into `[1, heads, positions, head size]`.
fn split_heads(builder: &mut Builder, value: &Value, head_size: usize) -> Value {
    let positions = value.shape[1];
    let heads = value.shape[2] / head_size;
    let by_position = builder.reshape(value, &[1, positions, heads, head_size]);
    builder.transpose(&by_position, SWAP_HEADS_AND_POSITIONS)
}

/// Rounds the new keys or values to the cache's format, and returns them after those of the earlier positions.
pub fn cache(
    builder: &mut Builder,
    places: usize,
    input: &Value,
    encoding: CacheEncoding,
    head_size: usize,
    keys: bool,
) -> Cached {
    let rounded = convert_exactly(builder, input, Encoding::Affine(encoding.grid()));
    let heads = split_heads(builder, &rounded, head_size);
    let (codes, per_token) = match encoding.format() {
        KvFormat::Int8PerToken => {
            let (codes, grids) = quantize_per_token(builder, &heads);
            (codes, Some(append_grids(builder, places, &grids)))
        }
        KvFormat::Int8 | KvFormat::Int16 => (heads, None),
    };
    let codes = if keys {
        // Keys are kept transposed, ready to be the right operand of the scores' product.
        let transposed = builder.transpose(&codes, SWAP_LAST_TWO_AXES);
        append(builder, places, "codes", transposed, 3)
    } else {
        append(builder, places, "codes", codes, 2)
    };
    Cached { codes, per_token }
}

/// The HTP converts between two 16-bit grids by way of fp16, whose 11 bits are too few beside a large bias. Its sums
/// keep all 16.
fn convert_exactly(builder: &mut Builder, value: &Value, encoding: Encoding) -> Value {
    let are_wide = value.encoding.precision() == Precision::Uint16
        && encoding.precision() == Precision::Uint16;
    if !are_wide || value.encoding == encoding {
        return builder.convert(value, encoding);
    }
    let zero = builder.constant(&[0.0], encoding);
    builder.binary("Add", value, &zero, encoding)
}

/// Caches the new positions' grids, which arrive as `[1, heads, positions, 1]`.
fn append_grids(builder: &mut Builder, places: usize, new: &TokenGrids) -> TokenGrids {
    let heads = new.spans.shape[1];
    let positions = new.spans.shape[2];
    let as_rows = [1, heads, 1, positions];
    let spans = builder.reshape(&new.spans, &as_rows);
    let spans = append(builder, places, "spans", spans, 3).joined(builder);
    let zero_points = builder.reshape(&new.zero_points, &as_rows);
    let zero_points = append(builder, places, "zero_points", zero_points, 3).joined(builder);
    TokenGrids { spans, zero_points }
}

/// Computes [`crate::quant::TokenScale`] in 16-bit operators, and returns the codes with their grids. Converting to
/// 8 bits does the rounding.
fn quantize_per_token(builder: &mut Builder, heads: &Value) -> (Value, TokenGrids) {
    let span_grid = Affine::spanning(0.0, 2.0 * magnitude(heads), u16::MAX);
    let span_encoding = Encoding::Affine(span_grid);
    let fine = symmetric(1.0);
    let coarse = Encoding::Affine(Affine::symmetric(HIGHEST_CODE / SPAN_STEPS, u8::MAX.into()));

    // Each range is widened to hold zero.
    let zero = builder.constant(&[0.0], heads.encoding);
    let high = builder.reduce("ReduceMax", heads, heads.encoding);
    let high = builder.binary("Max", &high, &zero, heads.encoding);
    let low = builder.reduce("ReduceMin", heads, heads.encoding);
    let low = builder.binary("Min", &low, &zero, heads.encoding);

    // A span is at least one step of its grid, so that it can be divided by.
    let spans = builder.binary("Sub", &high, &low, span_encoding);
    let smallest = builder.constant(&[span_grid.scale()], span_encoding);
    let spans = builder.binary("Max", &spans, &smallest, span_encoding);

    // The zero point puts the lowest value at the lowest code.
    let lowest_code = builder.constant(&[LOWEST_CODE / SPAN_STEPS], fine);
    let scaled_low = builder.binary("Div", &low, &spans, fine);
    let zero_points = builder.binary("Sub", &lowest_code, &scaled_low, fine);
    let zero_points = builder.convert(&zero_points, coarse);

    let scaled = builder.binary("Div", heads, &spans, fine);
    let offsets = builder.convert(&zero_points, fine);
    let codes = builder.binary("Add", &scaled, &offsets, fine);
    let codes = builder.convert(&codes, coarse);
    (codes, TokenGrids { spans, zero_points })
}

/// The encodings of attention's scores, probabilities and output, and that of the mask.
pub struct AttentionEncodings {
    pub scores: Encoding,
    pub probabilities: Encoding,
    pub output: Encoding,
    pub mask: Encoding,
    /// The scores are squeezed by tanh to within this of zero.
    pub cap: Option<f32>,
}

/// What the heads of one attention have in common.
#[derive(Clone, Copy)]
struct Heads<'a> {
    keys: &'a Cached,
    values: &'a Cached,
    mask_name: &'static str,
    mask_index: usize,
    encodings: &'a AttentionEncodings,
    /// How many heads of queries share each head of keys.
    group: usize,
    key_heads: usize,
    size: usize,
}

pub fn attention(
    builder: &mut Builder,
    queries: &Value,
    [keys, values]: [&Cached; 2],
    mask_index: usize,
    shape: Shape,
    encodings: AttentionEncodings,
) -> Value {
    let [_, key_heads, size, _] = keys.codes.new.shape[..] else {
        unreachable!("keys have four axes")
    };
    let group = queries.shape[2] / size / key_heads;
    let is_per_token = keys.per_token.is_some() || values.per_token.is_some();
    // One graph may have layers of both forms, and the two forms' masks have different shapes.
    let mask_name = if is_per_token { "stacked_mask" } else { "mask" };
    let heads = Heads {
        keys,
        values,
        mask_name,
        mask_index,
        encodings: &encodings,
        group,
        key_heads,
        size,
    };
    if shape.tokens > 1 && !is_per_token {
        heads.one_by_one(builder, queries)
    } else {
        heads.stacked(builder, queries)
    }
}

impl Heads<'_> {
    /// The heads that share keys are stacked as rows, so that the cache is never repeated.
    fn stacked(self, builder: &mut Builder, queries: &Value) -> Value {
        let tokens = queries.shape[1];
        let by_head = split_heads(builder, queries, self.size);
        let stacked = builder.reshape(
            &by_head,
            &[1, self.key_heads, self.group * tokens, self.size],
        );
        let keys = self.keys.all_heads(builder);
        let values = self.values.all_heads(builder);
        let mixed = self.attend(builder, &stacked, &keys, &values);
        let by_head = builder.reshape(&mixed, &by_head.shape);
        let by_position = builder.transpose(&by_head, SWAP_HEADS_AND_POSITIONS);
        builder.reshape(&by_position, &queries.shape)
    }

    /// This form is the faster one for a step of several tokens, and up to three times so with a 16-bit cache.
    fn one_by_one(self, builder: &mut Builder, queries: &Value) -> Value {
        let tokens = queries.shape[1];
        let mut mixed = Vec::new();
        for key_head in 0..self.key_heads {
            let keys = self.keys.one_head(builder, key_head);
            let values = self.values.one_head(builder, key_head);
            for head in key_head * self.group..(key_head + 1) * self.group {
                let own = builder.slice(queries, 2, head * self.size..(head + 1) * self.size);
                let own = builder.reshape(&own, &[1, 1, tokens, self.size]);
                mixed.push(self.attend(builder, &own, &keys, &values));
            }
        }
        let side_by_side = builder.concat(&Vec::from_iter(&mixed), 3);
        builder.reshape(&side_by_side, &queries.shape)
    }

    fn attend(
        self,
        builder: &mut Builder,
        queries: &Value,
        keys: &Joined,
        values: &Joined,
    ) -> Value {
        let encodings = self.encodings;
        let scores = match encodings.cap {
            Some(cap) => capped_scores(builder, queries, keys, cap, encodings.scores),
            None => scores(builder, queries, keys, encodings.scores),
        };
        let name = format!("{}.{:?}", self.mask_name, encodings.mask.precision()).to_lowercase();
        let shape = [1, 1, scores.shape[2], scores.shape[3]];
        let mask = builder.indexed_input(name, Role::Mask, self.mask_index, &shape, encodings.mask);
        // The sum saturates at the bottom of the scores' own range, so the mask costs no precision.
        let masked = builder.binary("Add", &scores, &mask, encodings.scores);
        let over_positions = vec![Attribute::integer("axis", 3)];
        let probabilities = builder.op(
            "Softmax",
            &[&masked],
            over_positions,
            &masked.shape,
            encodings.probabilities,
        );
        mix(builder, &probabilities, values, encodings.output)
    }
}

/// Multiplies the queries by the keys. With per-token keys, `q . k = (q . codes - sum(q) * zero point) * span`.
fn scores(builder: &mut Builder, queries: &Value, keys: &Joined, encoding: Encoding) -> Value {
    let Some(TokenGrids { spans, zero_points }) = keys.per_token else {
        return static_scores(builder, queries, &keys.codes, encoding);
    };
    // Codes lie within half a span, and queries average far below half of their largest value.
    let reach = magnitude(queries) * queries.shape[3] as f32;
    let partial = symmetric(reach / 4.0);
    let products = builder.matmul(queries, &keys.codes, partial);
    let sums = builder.reduce("ReduceSum", queries, symmetric(reach / 2.0));
    let zero_points = builder.convert(zero_points, symmetric(1.0));
    let correction = builder.binary("Mul", &sums, &zero_points, partial);
    let corrected = builder.binary("Sub", &products, &correction, partial);
    builder.binary("Mul", &corrected, spans, encoding)
}

/// The scores' grid is for those that have been capped, so the others get one that reaches to where tanh is flat.
fn capped_scores(
    builder: &mut Builder,
    queries: &Value,
    keys: &Joined,
    cap: f32,
    encoding: Encoding,
) -> Value {
    /// Here tanh is within a thousandth of one.
    const FLAT: f32 = 4.0;
    let precision = encoding.precision();
    let reaching =
        |magnitude| precision.encoding(|max_code| Affine::symmetric(magnitude, max_code));
    let uncapped = scores(builder, queries, keys, reaching(FLAT * cap));
    let inverse = builder.fitted_constant(&[cap.recip()], precision);
    let scaled = builder.binary("Mul", &uncapped, &inverse, reaching(FLAT));
    let squeezed = builder.op("Tanh", &[&scaled], Vec::new(), &scaled.shape, reaching(1.0));
    let cap = builder.fitted_constant(&[cap], precision);
    builder.binary("Mul", &squeezed, &cap, encoding)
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
    let are_wide = query_grid.max_code() == u16::MAX && key_grid.max_code() == u16::MAX;
    let resolution = BYTE * query_grid.scale() * BYTE * key_grid.scale();
    if !are_wide || resolution < TOLERATED_RESOLUTION {
        return builder.matmul(queries, keys, encoding);
    }
    let split_queries = split_bytes(builder, queries, query_grid);
    let split_keys = split_bytes(builder, keys, key_grid);

    // A remainder is within half of a high byte's step. The terms of a score are unrelated, so they add up slowly.
    let term_reach = 2.0 * query_grid.magnitude() * key_grid.magnitude() / BYTE;
    let head_size = queries.shape[3] as f32;
    let reach = term_reach * head_size.sqrt();
    let partial = symmetric(reach);
    let query_part = builder.matmul(&split_queries.rest, &split_keys.high, partial);
    let key_part = builder.matmul(queries, &split_keys.rest, partial);
    let rest = builder.binary("Add", &query_part, &key_part, partial);

    let exact = high_product_encoding(score_grid, reach, resolution);
    let most = builder.matmul(&split_queries.high, &split_keys.high, exact);
    builder.binary("Add", &most, &rest, encoding)
}

/// Chooses a grid that covers the scores' range and `reach` more on each side. The high bytes' product is a multiple of
/// `resolution`, so it is not rounded at all if the grid's step divides that.
fn high_product_encoding(score_grid: Affine, reach: f32, resolution: f32) -> Encoding {
    let (lowest, highest) = score_grid.range();
    let least_step = (highest - lowest + 2.0 * reach) / f32::from(u16::MAX);
    let step = if least_step < resolution {
        resolution / (resolution / least_step).floor()
    } else {
        least_step
    };
    let zero_point = ((reach - lowest) / step) as u16;
    grid(step, zero_point, u16::MAX)
}

/// Splits a value on the 16-bit grid `own`, by rounding it to 8 bits and back.
fn split_bytes(builder: &mut Builder, value: &Value, own: Affine) -> Split {
    let coarse_step = BYTE * own.scale();
    let zero_byte = own.zero_point() >> 8;
    let high = builder.convert(value, grid(coarse_step, zero_byte, u8::MAX.into()));
    let high = builder.convert(&high, grid(own.scale(), zero_byte << 8, u16::MAX));
    let rest = builder.binary("Sub", value, &high, symmetric(coarse_step));
    Split { high, rest }
}

fn grid(step: f32, zero_point: u16, max_code: u16) -> Encoding {
    let grid = Affine::from_parts(step, zero_point, max_code);
    Encoding::Affine(grid.expect("it follows from a sound grid"))
}

/// Multiplies the probabilities by the values. With per-token values and `w = p * span`,
/// `p . v = w . codes - w . zero points`.
fn mix(builder: &mut Builder, probabilities: &Value, values: &Joined, encoding: Encoding) -> Value {
    let Some(TokenGrids { spans, zero_points }) = values.per_token else {
        return builder.matmul(probabilities, &values.codes, encoding);
    };
    let weights = builder.binary("Mul", probabilities, spans, spans.encoding);
    let partial = symmetric(magnitude(spans) * LOWEST_CODE.abs() / SPAN_STEPS);
    let products = builder.matmul(&weights, &values.codes, partial);
    let heads = spans.shape[1];
    let positions = spans.shape[3];
    let zero_points = builder.reshape(zero_points, &[1, heads, positions, 1]);
    let correction = builder.matmul(&weights, &zero_points, partial);
    builder.binary("Sub", &products, &correction, encoding)
}
