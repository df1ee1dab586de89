use hexquant_core::backend::gpu::Tiling;
use hexquant_core::calibrate::Options;
use hexquant_core::quant::{Affine, CacheEncoding, KvFormat};
use hexquant_core::runtime::{Logits, Simulator, Step};
use pollster::block_on;

use crate::support::*;

fn encoding(format: KvFormat) -> CacheEncoding {
    CacheEncoding::new(
        format,
        Affine::symmetric(1.0, format.precision().max_code().unwrap()),
    )
    .unwrap()
}

#[test]
fn per_token_codes_equal_pytorchs_bit_for_bit() {
    const HEADS: usize = 4;
    let mut file = std::fs::read(fixture("per-token.golden.safetensors")).unwrap();
    let mut golden = |name| tensor_bytes(&mut file, name).to_vec();
    let values: Vec<f32> = bytemuck::pod_collect_to_vec(&golden("values"));
    for backend in [cpu(), gpu(Tiling::Registers)] {
        let rows = backend.upload(values.clone(), HEADS * 16);
        let mut cache =
            backend.new_cache(encoding(KvFormat::Int8PerToken), rows.rows, rows.cols, 16);
        backend.cache_store(&mut cache, 0, &rows);
        let bytes = |matrix| {
            bytemuck::cast_slice::<_, u8>(&block_on(backend.read(matrix)).unwrap()).to_vec()
        };
        let (stored, restored) = (
            bytes(&cache.token_scales),
            backend.cache_load(&cache, rows.rows),
        );
        let (scales, zero_points): (Vec<_>, Vec<_>) = stored
            .chunks(5 * HEADS)
            .map(|row| row.split_at(4 * HEADS))
            .unzip();
        let name = backend.info().backend;
        assert_eq!(scales.concat(), golden("scales"), "{name}");
        assert_eq!(zero_points.concat(), golden("zero_points"), "{name}");
        assert_eq!(bytes(&cache.codes), golden("codes"), "{name}");
        assert_eq!(bytes(&restored), golden("restored"), "{name}");
    }
}

#[test]
fn caches_take_the_bytes_of_their_types() {
    // SmolLM2-135M's keys.
    let (positions, width, head_size) = (4096, 192, 64);
    for (format, most) in [
        (KvFormat::Int8, 0.2501),
        (KvFormat::Int8PerToken, 0.27),
        (KvFormat::Int16, 0.5001),
    ] {
        let cache = cpu().new_cache(encoding(format), positions, width, head_size);
        let share = (cache.codes.elements() + cache.token_scales.elements()) as f64
            / (positions * width) as f64;
        assert!(share <= most, "{format:?} takes {share} of a float32 cache");
    }
}

#[test]
fn prefill_in_chunks_and_decoding_agree_with_one_pass() {
    let checkpoint = tiny("tied");
    for format in [KvFormat::Int8, KvFormat::Int8PerToken, KvFormat::Int16] {
        let artifact = quantized(
            &checkpoint,
            &Options {
                recipe: recipe("16a4w-block").with_kv(format),
                ..quick("auto")
            },
        );
        let tokens = held_out(&artifact, 1, 100).remove(0).tokens;
        for backend in [cpu(), gpu(Tiling::Registers)] {
            let mut model = block_on(Simulator::new(backend, &artifact, 100)).unwrap();
            let whole = block_on(model.step(0, &tokens, Logits::All)).unwrap();
            let last = block_on(model.step(0, &tokens, Logits::Last)).unwrap();
            let steps = [0..37, 37..38, 38..97, 97..98, 98..99, 99..100];
            let stepped = steps
                .map(|span| block_on(model.step(span.start, &tokens[span], Logits::All)).unwrap())
                .concat();
            // Sums in another order flip the odd rounding, and no more.
            assert!(
                sqnr(&whole, &stepped) > 55.0,
                "{format:?}: {} dB",
                sqnr(&whole, &stepped)
            );
            assert!(sqnr(&whole[whole.len() - last.len()..], &last) > 55.0);
            assert_refused(
                block_on(model.step(100, &tokens[..1], Logits::Last)),
                &["context of 100 tokens is full"],
            );
        }
    }
}
