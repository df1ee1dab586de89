//! Writes keys and values into a cache as codes, and reads them back.

use bytemuck::{cast_slice, cast_slice_mut};

use crate::backend::KvCache;
use crate::quant::{KvFormat, TokenScale};
use crate::simd::vectorized;

pub fn store(cache: &mut KvCache, position: usize, values: &[f32]) {
    let grid = cache.encoding.grid();
    let head_size = cache.head_size;
    let first_head = position * cache.heads();
    let first_word = position * cache.codes.cols;
    let codes = &mut cache.codes.host_mut()[first_word..];
    let token_scales = cache.token_scales.host_mut();
    vectorized!(match cache.encoding.format() {
        KvFormat::Int8 => {
            let encode = |value| grid.steps(value) as i8;
            convert(cast_slice_mut(codes), values, encode);
        }
        KvFormat::Int16 => {
            let encode = |value| grid.steps(value) as i16;
            convert(cast_slice_mut(codes), values, encode);
        }
        KvFormat::Int8PerToken => {
            let head_codes = cast_slice_mut(codes).chunks_mut(head_size);
            let heads = head_codes.zip(values.chunks(head_size));
            for (head, (codes, values)) in (first_head..).zip(heads) {
                let token = TokenScale::choose(values);
                write_token_scale(token_scales, head, &token);
                convert(codes, values, |value| token.encode(value));
            }
        }
    });
}

pub fn load(cache: &KvCache, positions: usize) -> Vec<f32> {
    let scale = cache.encoding.grid().scale();
    let head_size = cache.head_size;
    let codes = cache.codes.host();
    let token_scales = cache.token_scales.host();
    let mut values = vec![0.0; positions * cache.width];
    vectorized!(match cache.encoding.format() {
        KvFormat::Int8 => {
            let decode = |code: i8| f32::from(code) * scale;
            convert(&mut values, cast_slice(codes), decode);
        }
        KvFormat::Int16 => {
            let decode = |code: i16| f32::from(code) * scale;
            convert(&mut values, cast_slice(codes), decode);
        }
        KvFormat::Int8PerToken => {
            let head_codes = cast_slice(codes).chunks(head_size);
            let heads = values.chunks_mut(head_size).zip(head_codes);
            for (head, (values, codes)) in heads.enumerate() {
                let token = read_token_scale(token_scales, head);
                convert(values, codes, |code| token.decode(code));
            }
        }
    });
    values
}

/// Where the row of token scales that holds a head begins.
#[inline(always)]
fn scale_row_start(head: usize) -> usize {
    head / KvCache::SCALE_ROW_HEADS * KvCache::SCALE_ROW_WORDS
}

#[inline(always)]
fn write_token_scale(token_scales: &mut [f32], head: usize, token: &TokenScale) {
    let row = &mut token_scales[scale_row_start(head)..];
    let (scales, zero_points) = row.split_at_mut(KvCache::SCALE_ROW_HEADS);
    let place = head % KvCache::SCALE_ROW_HEADS;
    scales[place] = token.scale;
    cast_slice_mut(zero_points)[place] = token.zero_point;
}

#[inline(always)]
fn read_token_scale(token_scales: &[f32], head: usize) -> TokenScale {
    let row = &token_scales[scale_row_start(head)..];
    let (scales, zero_points) = row.split_at(KvCache::SCALE_ROW_HEADS);
    let place = head % KvCache::SCALE_ROW_HEADS;
    TokenScale {
        scale: scales[place],
        zero_point: cast_slice(zero_points)[place],
    }
}

#[inline(always)]
fn convert<From: Copy, To>(target: &mut [To], source: &[From], convert: impl Fn(From) -> To) {
    for (target, &source) in target.iter_mut().zip(source) {
        *target = convert(source);
    }
}
