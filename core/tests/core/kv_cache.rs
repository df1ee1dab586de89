//! The cache of keys and values: its codes, its size, and generation through it.

use hexquant_core::backend::gpu::Tiling;
use hexquant_core::backend::{Backend, Matrix};
use hexquant_core::job::Options;
use hexquant_core::quant::{Affine, CacheEncoding, KvFormat};
use hexquant_core::runtime::{Logits, Simulator, Step};
use pollster::block_on;

use crate::support::*;

fn encoding(format: KvFormat) -> CacheEncoding {
    let max_code = format.precision().max_code().unwrap();
    CacheEncoding::new(format, Affine::symmetric(1.0, max_code)).unwrap()
}

fn bytes(backend: &dyn Backend, matrix: &Matrix) -> Vec<u8> {
    let words = block_on(backend.read(matrix)).unwrap();
    bytemuck::cast_slice(&words).to_vec()
}

#[test]
fn per_token_codes_equal_pytorchs_bit_for_bit() {
    const HEADS: usize = 4;
    const HEAD_SIZE: usize = 16;
    // A row of token scales holds four f32 scales, and then their four int8 zero points.
    const SCALE_BYTES: usize = 16;
    const ZERO_POINT_BYTES: usize = 4;

    let mut file = std::fs::read(fixture("per-token.golden.safetensors")).unwrap();
    let mut golden = |name| tensor_bytes(&mut file, name).to_vec();
    let values: Vec<f32> = bytemuck::pod_collect_to_vec(&golden("values"));
    for backend in [cpu(), gpu(Tiling::Registers)] {
        let backend = &*backend;
        let rows = backend.upload(values.clone(), HEADS * HEAD_SIZE);
        let encoding = encoding(KvFormat::Int8PerToken);
        let mut cache = backend.new_cache(encoding, rows.rows, rows.cols, HEAD_SIZE);
        backend.cache_store(&mut cache, 0, &rows);
        let restored = backend.cache_load(&cache, rows.rows);

        let token_scales = bytes(backend, &cache.token_scales);
        let (scales, zero_points): (Vec<_>, Vec<_>) = token_scales
            .chunks(SCALE_BYTES + ZERO_POINT_BYTES)
            .map(|row| row.split_at(SCALE_BYTES))
            .unzip();
        let name = backend.info().backend;
        assert_eq!(scales.concat(), golden("scales"), "{name}");
        assert_eq!(zero_points.concat(), golden("zero_points"), "{name}");
        assert_eq!(bytes(backend, &cache.codes), golden("codes"), "{name}");
        assert_eq!(bytes(backend, &restored), golden("restored"), "{name}");
    }
}

#[test]
fn caches_take_the_bytes_of_their_types() {
    // These are the sizes of SmolLM2-135M's keys.
    const POSITIONS: usize = 4096;
    const WIDTH: usize = 192;
    const HEAD_SIZE: usize = 64;

    for (format, most) in [
        (KvFormat::Int8, 0.2501),
        (KvFormat::Int8PerToken, 0.27),
        (KvFormat::Int16, 0.5001),
    ] {
        let cache = cpu().new_cache(encoding(format), POSITIONS, WIDTH, HEAD_SIZE);
        let words = cache.codes.elements() + cache.token_scales.elements();
        let share = words as f64 / (POSITIONS * WIDTH) as f64;
        assert!(share <= most, "{format:?} takes {share} of a float32 cache");
    }
}

#[test]
fn prefill_in_chunks_and_decoding_agree_with_one_pass() {
    const CONTEXT: usize = 100;
    // Sums in another order flip the odd rounding, and no more.
    const LEAST_DECIBELS: f64 = 55.0;

    let checkpoint = tiny("tied");
    for format in [KvFormat::Int8, KvFormat::Int8PerToken, KvFormat::Int16] {
        let options = Options {
            recipe: recipe("16a4w-block").with_kv(format),
            ..quick("auto")
        };
        let artifact = quantized(&checkpoint, &options);
        let tokens = held_out(&artifact, 1, CONTEXT).remove(0).tokens;
        for backend in [cpu(), gpu(Tiling::Registers)] {
            let mut model = block_on(Simulator::new(backend, &artifact, CONTEXT)).unwrap();
            let whole = block_on(model.step(0, &tokens, Logits::All)).unwrap();

            let last = block_on(model.step(0, &tokens, Logits::Last)).unwrap();
            let last_of_whole = &whole[whole.len() - last.len()..];
            assert!(sqnr(last_of_whole, &last) > LEAST_DECIBELS);

            let mut stepped = Vec::new();
            for span in [0..37, 37..38, 38..97, 97..98, 98..99, 99..CONTEXT] {
                let step = model.step(span.start, &tokens[span], Logits::All);
                stepped.extend(block_on(step).unwrap());
            }
            let decibels = sqnr(&whole, &stepped);
            assert!(decibels > LEAST_DECIBELS, "{format:?}: {decibels} dB");

            assert_refused(
                block_on(model.step(CONTEXT, &tokens[..1], Logits::Last)),
                &["context of 100 tokens is full"],
            );
        }
    }
}
