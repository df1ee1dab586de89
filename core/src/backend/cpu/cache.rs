//! Writes keys and values into a cache as codes, and reads them back.

use bytemuck::{cast_slice, cast_slice_mut};

use super::simd::vectorized;
use crate::backend::{KvCache, Matrix};
use crate::quant::{KvFormat, TokenScale};

pub fn store(cache: &mut KvCache, position: usize, rows: &Matrix) {
    let (grid, head_size, heads) = (cache.encoding.grid(), cache.head_size, cache.width / cache.head_size);
    let (code_words, scale_words) = (cache.codes.cols, cache.token_scales.cols);
    let (codes, token_scales) = (cache.codes.host_mut(), cache.token_scales.host_mut());
    vectorized(
        #[inline(always)]
        || {
            for (position, row) in (position..).zip(rows.host().chunks(cache.width)) {
                let codes = &mut codes[position * code_words..][..code_words];
                match cache.encoding.format() {
                    KvFormat::Int8 => convert(cast_slice_mut(codes), row, |value| grid.steps(value) as i8),
                    KvFormat::Int16 => convert(cast_slice_mut(codes), row, |value| grid.steps(value) as i16),
                    KvFormat::Int8PerToken => {
                        let (scales, zero_points) = token_scales[position * scale_words..].split_at_mut(heads);
                        let heads = cast_slice_mut(codes).chunks_mut(head_size).zip(row.chunks(head_size));
                        for (head, (codes, values)) in heads.enumerate() {
                            let token = TokenScale::choose(values);
                            (scales[head], cast_slice_mut(zero_points)[head]) = (token.scale, token.zero_point);
                            convert(codes, values, |value| token.encode(value));
                        }
                    }
                }
            }
        },
    );
}

pub fn load(cache: &KvCache, positions: usize) -> Vec<f32> {
    let (scale, head_size, heads) = (cache.encoding.grid().scale(), cache.head_size, cache.width / cache.head_size);
    let mut values = vec![0.0; positions * cache.width];
    let rows = values.chunks_mut(cache.width).zip(cache.codes.host().chunks(cache.codes.cols));
    vectorized(
        #[inline(always)]
        || {
            for (position, (row, codes)) in rows.enumerate() {
                match cache.encoding.format() {
                    KvFormat::Int8 => convert(row, cast_slice(codes), |code: i8| f32::from(code) * scale),
                    KvFormat::Int16 => convert(row, cast_slice(codes), |code: i16| f32::from(code) * scale),
                    KvFormat::Int8PerToken => {
                        let token_scales = &cache.token_scales.host()[position * cache.token_scales.cols..];
                        let (scales, zero_points) = token_scales.split_at(heads);
                        let heads = row.chunks_mut(head_size).zip(cast_slice(codes).chunks(head_size));
                        for (head, (values, codes)) in heads.enumerate() {
                            let token = TokenScale { scale: scales[head], zero_point: cast_slice(zero_points)[head] };
                            convert(values, codes, |code| token.decode(code));
                        }
                    }
                }
            }
        },
    );
    values
}

#[inline(always)]
fn convert<From: Copy, To>(target: &mut [To], source: &[From], convert: impl Fn(From) -> To) {
    target.iter_mut().zip(source).for_each(|(target, &source)| *target = convert(source));
}
