//! The cache of keys and values: its codes, its size, and generation through it.

use hexquant_core::backend::gpu::Tiling;
use hexquant_core::backend::{Backend, Matrix};
use hexquant_core::calibrate::{Effort, Method};
use hexquant_core::export::hugging_face;
use hexquant_core::job::Options;
use hexquant_core::models::{ModelConfig, Transforms};
use hexquant_core::quant::{Affine, CacheEncoding, KvFormat};
use hexquant_core::recipe::Plan;
use hexquant_core::runtime::{Logits, Simulator, Step};
use pollster::block_on;

use crate::reference::float_logits;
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

#[test]
fn a_convolution_can_go_back_to_any_position() {
    const LEN: usize = 24;
    const WRONG: u32 = 9;
    let artifact = quantized(&tiny("lfm2"), &quick("16a16w"));
    let tokens = held_out(&artifact, 1, LEN).remove(0).tokens;
    let expected = simulated_logits(&artifact, &tokens);
    let mut model = block_on(Simulator::new(cpu(), &artifact, LEN)).unwrap();
    for kept in [0, 1, 13] {
        let mut strayed = tokens[..kept].to_vec();
        strayed.resize(LEN, WRONG);
        block_on(model.step(0, &strayed, Logits::None)).unwrap();
        let found = block_on(model.step(kept, &tokens[kept..], Logits::All)).unwrap();
        let decibels = sqnr(&expected[expected.len() - found.len()..], &found);
        assert!(decibels > 55.0, "from {kept}: {decibels} dB");
    }
}

#[test]
fn balancing_takes_outliers_out_of_qwens_keys() {
    let with_int8_cache = |balances| Options {
        method: Some(Method {
            balances,
            ..Effort::Standard.method()
        }),
        ..quick("extends = '16a16w'\ndefault.kv = 'int8'")
    };
    for family in ["qwen2", "qwen3"] {
        let checkpoint = qwen_with_key_outliers(family);
        let without_outliers = kl_of(&tiny(family), &with_int8_cache(false));
        let unbalanced = kl_of(&checkpoint, &with_int8_cache(false));
        let balanced = kl_of(&checkpoint, &with_int8_cache(true));
        let figures = format!("{family}: {balanced}, from {unbalanced}, beside {without_outliers}");
        println!("{figures}");
        assert!(unbalanced > 20.0 * without_outliers, "{figures}");
        assert!(balanced < 1.5 * without_outliers, "{figures}");
    }
}

#[test]
fn balanced_keys_export_as_the_same_model() {
    let tokens = Vec::from_iter(5..45);
    let options = quick("extends = '16a16w'\nrotation.keys = true");
    for family in ["qwen2", "qwen3"] {
        let checkpoint = qwen_with_key_outliers(family);
        let artifact = quantized(&checkpoint, &options);
        let files = files_written_by(async |create| hugging_face::export(&artifact, create).await);
        let exported = open_files(files).unwrap();
        let logits = |model| float_logits(cpu(), model, Transforms::default(), &tokens);
        let agreement = sqnr(&logits(&checkpoint), &logits(&exported));
        assert!(agreement > 50.0, "{family}: {agreement} dB");
    }
}

#[test]
fn qwens_cache_has_8_bits_but_for_the_keys_at_each_end_of_qwen2() {
    let wide_caches = |family: &str, text: &str| {
        let config = serde_json::json!({
            "model_type": family,
            "vocab_size": 64,
            "hidden_size": 64,
            "intermediate_size": 64,
            "num_hidden_layers": 12,
            "num_attention_heads": 2,
            "num_key_value_heads": 1,
        });
        let config = ModelConfig::from_hugging_face(config).unwrap();
        let plan = Plan::new(&config, &recipe(text)).unwrap();
        let wide = plan
            .nodes()
            .filter(|(_, choice)| choice.kv == Some(KvFormat::Int16));
        Vec::from_iter(wide.map(|(node, _)| node.path.clone()))
    };
    let first = "model.layers.0.self_attn.k_cache";
    let last = "model.layers.11.self_attn.k_cache";
    assert!(wide_caches("qwen3", "auto").is_empty());
    assert_eq!(wide_caches("qwen2", "auto"), [first, last]);

    // What the user says comes first.
    assert!(wide_caches("qwen2", "extends = 'auto'\ndefault.kv = 'int8'").is_empty());
    let one_rule = "extends = 'auto'\nrule = [{ path = 'layers.0.*k_cache', kv = 'int8' }]";
    assert_eq!(wide_caches("qwen2", one_rule), [last]);
}
