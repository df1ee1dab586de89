//! Writes keys and values into a cache as codes, and reads them back.

use bytemuck::{cast_slice, cast_slice_mut};

use super::simd::vectorized;
use crate::backend::{KvCache, Matrix};
use crate::quant::{KvFormat, TokenScale};

pub fn store(cache: &mut KvCache, position: usize, rows: &Matrix) {
    let (grid, head_size, values) = (cache.encoding.grid(), cache.head_size, rows.host());
    let (first_word, first_head) = (
        position * cache.codes.cols,
        position * cache.width / head_size,
    );
    let (codes, token_scales) = (
        &mut cache.codes.host_mut()[first_word..],
        cache.token_scales.host_mut(),
    );
    vectorized!(match cache.encoding.format() {
        KvFormat::Int8 => convert(cast_slice_mut(codes), values, |value| grid.steps(value)
            as i8),
        KvFormat::Int16 => convert(cast_slice_mut(codes), values, |value| grid.steps(value)
            as i16),
        KvFormat::Int8PerToken => {
            let heads = cast_slice_mut(codes)
                .chunks_mut(head_size)
                .zip(values.chunks(head_size));
            for (head, (codes, values)) in (first_head..).zip(heads) {
                let (token, (scales, zero_points)) = (
                    TokenScale::choose(values),
                    token_scales[head / 4 * 5..].split_at_mut(4),
                );
                (scales[head % 4], cast_slice_mut(zero_points)[head % 4]) =
                    (token.scale, token.zero_point);
                convert(codes, values, |value| token.encode(value));
            }
        }
    });
}

pub fn load(cache: &KvCache, positions: usize) -> Vec<f32> {
    let (scale, head_size, codes) = (
        cache.encoding.grid().scale(),
        cache.head_size,
        cache.codes.host(),
    );
    let mut values = vec![0.0; positions * cache.width];
    vectorized!(match cache.encoding.format() {
        KvFormat::Int8 => convert(&mut values, cast_slice(codes), |code: i8| f32::from(code)
            * scale),
        KvFormat::Int16 => convert(&mut values, cast_slice(codes), |code: i16| f32::from(code)
            * scale),
        KvFormat::Int8PerToken => {
            for (head, (values, codes)) in values
                .chunks_mut(head_size)
                .zip(cast_slice(codes).chunks(head_size))
                .enumerate()
            {
                let (scales, zero_points) = cache.token_scales.host()[head / 4 * 5..].split_at(4);
                let token = TokenScale {
                    scale: scales[head % 4],
                    zero_point: cast_slice(zero_points)[head % 4],
                };
                convert(values, codes, |code| token.decode(code));
            }
        }
    });
    values
}

#[inline(always)]
fn convert<From: Copy, To>(target: &mut [To], source: &[From], convert: impl Fn(From) -> To) {
    target
        .iter_mut()
        .zip(source)
        .for_each(|(target, &source)| *target = convert(source));
}
