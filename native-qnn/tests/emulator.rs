//! Tiny models on Qualcomm's HTP emulator, and a guard for each way that it goes wrong in silence.

#[path = "../../core/tests/core/support.rs"]
#[expect(dead_code, reason = "shared with the core's tests")]
mod support;

mod on_emulator;

use hexquant_core::artifact::Artifact;
use hexquant_core::calibrate::Options;
use hexquant_core::export::onnx::{Shape, lower};
use hexquant_core::quant::{
    Affine, BlockSize, CacheEncoding, KvFormat, PackedWeight, WeightFormat,
};
use hexquant_core::recipe::{Recipe, preset_names};
use hexquant_core::runtime::{
    CodecSimulator, CodecStep, Evaluation, Generation, GenerationOptions, Logits, Step, StopReason,
};
use hexquant_qnn::{
    CompileOptions, GraphAudit, Htp, HtpCodec, SOCS, Soc, compile, provider_options,
};
use on_emulator::*;
use pollster::block_on;
use support::*;

#[test]
fn every_preset_agrees_with_the_simulator() {
    let checkpoint = tiny("tied");
    for name in preset_names().filter(|name| !name.starts_with("mimi")) {
        // An 8-bit code that rounds the other way is a far larger step than a 16-bit one.
        let decibels = if name.starts_with("8a") { 30.0 } else { 45.0 };
        assert_agrees(
            name,
            &quantized(&checkpoint, &quick(name)),
            Soc::EMULATOR_DEFAULT,
            decibels,
        );
    }
}

#[test]
fn every_family_and_layout_agrees_with_the_simulator() {
    for name in FAMILIES {
        // A random model magnifies each 8-bit cache code that rounds the other way, which would hide a real fault.
        let options = quick("extends = '16a4w-block'\ndefault.kv = 'int16'");
        assert_agrees(
            name,
            &quantized(&tiny(name), &options),
            Soc::EMULATOR_DEFAULT,
            45.0,
        );
    }
}

/// Real ones have such biases in their first layer. They leave few of a 16-bit range's steps for the rest.
#[test]
fn qwen2_with_biases_in_the_hundreds_is_as_the_simulator_says() {
    for (query, key) in [(30.0, 300.0), (220.0, 300.0)] {
        let mut files = read_files(&fixture("qwen2"));
        for (name, bias) in [("q_proj", query), ("k_proj", key)] {
            let name = format!("model.layers.0.self_attn.{name}.bias");
            let values = tensor_bytes(files.get_mut("model.safetensors").unwrap(), &name);
            values[14..16].copy_from_slice(&f32::to_le_bytes(bias)[2..]);
        }
        let reference = &open_files(files).unwrap();
        let artifact = &quantized(reference, &quick("16a8w"));
        let windows = &held_out(artifact, 2, 64);
        let evaluation = Evaluation {
            backend: cpu(),
            artifact,
            reference,
            windows,
            on_progress: &|_| (),
        };
        let simulated = block_on(evaluation.simulate(None)).unwrap().kl;
        let mut model = on_htp(artifact, Soc::EMULATOR_DEFAULT, CompileOptions::default());
        let found = block_on(evaluation.run_on(&mut model)).unwrap().kl;
        assert!(
            found < 2.0 * simulated + 0.001,
            "{query} and {key}: {found} against {simulated}"
        );
    }
}

#[test]
fn binaries_that_a_device_compiles_for_itself_share_nothing_and_agree() {
    let artifact = quantized(&tiny("tied"), &quick("16a4w-block"));
    let folder = tempfile::tempdir().unwrap();
    let options = CompileOptions {
        on_device: true,
        context: Some(64),
        ..Default::default()
    };
    let compiled = block_on(compile(
        emulator(),
        &artifact,
        &[Soc::EMULATOR_DEFAULT],
        options,
        folder.path(),
        &|_| (),
    ));
    // The emulator can't load binaries that share weights.
    let mut model = Htp::load(emulator(), &artifact, &compiled.unwrap()[0]).unwrap();
    block_on(artifact.probe.check_language(&mut model)).unwrap();
    model.rest();
    block_on(artifact.probe.check_language(&mut model)).unwrap();
}

#[test]
fn every_kv_format_agrees_with_the_simulator() {
    for (model, preset, decibels) in [("tied", "16a4w-block", 45.0), ("untied", "16a8w", 35.0)] {
        for format in [KvFormat::Int8, KvFormat::Int8PerToken, KvFormat::Int16] {
            let artifact = quantized(
                &tiny(model),
                &Options {
                    recipe: recipe(preset).with_kv(format),
                    ..quick(preset)
                },
            );
            assert_agrees(
                &format!("{model}, {format:?}"),
                &artifact,
                Soc::EMULATOR_DEFAULT,
                decibels,
            );
        }
    }
}

#[test]
fn mixed_recipes_agree_with_the_simulator() {
    let mixed = "extends = '16a4w-block'
        rule = [
            { path = 'layers.0.mlp', type = '8a8w' },
            { path = 'layers.1.self_attn.(q|k)_', type = '8a4w' },
            { path = 'layers.0.self_attn.v_proj', type = '16a8w', granularity = 'tensor', symmetric = true },
            { path = 'layers.1.mlp.down_proj', block = 64 },
            { path = 'layers.1.mlp.(gate_proj|sigmoid)', type = 'fp16' },
            { path = 'layers.0.self_attn.k_cache', kv = 'int8-per-token' },
            { path = 'layers.1.self_attn.v_cache', kv = 'int16' },
        ]";
    let checkpoint = tiny("tied");
    for (name, text, decibels) in [
        ("mixed", mixed, 28.0),
        (
            "folded gains",
            "extends = '16a4w-block'\nrotation.fold_gains = true",
            45.0,
        ),
        ("all 8-bit", "default.type = '8a8w'", 20.0),
        ("all fp16", "default.type = 'fp16'", 38.0),
    ] {
        assert_agrees(
            name,
            &quantized(&checkpoint, &quick(text)),
            Soc::EMULATOR_DEFAULT,
            decibels,
        );
    }
}

#[test]
fn shards_and_the_prefill_size_change_no_logit() {
    let artifact = quantized(&tiny("tied"), &quick("16a4w-block"));
    let tokens = held_out(&artifact, 1, 48).remove(0).tokens;
    let run = |shards, prefill| {
        logits(
            &mut on_htp(
                &artifact,
                Soc::EMULATOR_DEFAULT,
                CompileOptions {
                    shards,
                    prefill,
                    ..Default::default()
                },
            ),
            &tokens,
        )
    };
    let whole = run(None, None);
    assert!(
        sqnr(&whole, &run(Some(3), None)) > 60.0 && sqnr(&whole, &run(Some(2), Some(7))) > 45.0
    );
}

#[test]
fn rejected_guesses_and_a_full_context_change_no_token() {
    let artifact = quantized(&tiny("tied"), &quick("16a4w-block"));
    let (tokenizer, mut model) = (
        block_on(artifact.tokenizer()).unwrap(),
        on_htp(&artifact, Soc::EMULATOR_DEFAULT, CompileOptions::default()),
    );
    // What followed " of the" here is not what the model would write, so the first guesses are wrong.
    let prompt = tokenizer
        .encode("One of the zq, two of the xj, most of")
        .unwrap();
    let [plain, guessing] = [Some(0), None].map(|speculate| {
        let mut generation = Generation::new(
            &tokenizer,
            prompt.clone(),
            GenerationOptions {
                speculate,
                ..Default::default()
            },
        )
        .unwrap();
        let text: String =
            std::iter::from_fn(|| block_on(generation.next(&mut model)).unwrap()).collect();
        assert_eq!(
            (generation.stop_reason, generation.generated()),
            (Some(StopReason::ContextFull), 65 - prompt.len())
        );
        (text, generation.steps())
    });
    assert!(
        plain.0 == guessing.0 && guessing.1 < plain.1,
        "{plain:?} and {guessing:?}"
    );
    assert_refused(
        block_on(model.step(0, &[5; 65], Logits::Last)),
        &["context of 64 tokens is full"],
    );
}

/// The stream is longer than the cache's ring, and a second one must owe nothing to the first.
#[test]
fn a_codec_streams_and_resets_as_the_simulator_does() {
    let per_token = "extends = '16a8w'\ndefault.kv = 'int8-per-token'";
    for (recipe, codebooks) in [("auto", 8), (per_token, 1), ("16a16w", 2)] {
        let (artifact, folder) = (
            quantized(&tiny("mimi"), &quick(recipe)),
            tempfile::tempdir().unwrap(),
        );
        let options = CompileOptions {
            codebooks: Some(codebooks),
            ..Default::default()
        };
        let mut htp = HtpCodec::load(
            emulator(),
            &artifact,
            &compiled(&artifact, Soc::EMULATOR_DEFAULT, options, folder.path()),
        )
        .unwrap();
        block_on(artifact.probe.check_codec(&mut htp)).unwrap();
        let (mut simulator, speech) = (
            CodecSimulator::new(cpu(), &artifact, Some(codebooks)).unwrap(),
            held_out_speech(48 * 50),
        );
        let (codes, found) = (
            block_on(simulator.encode(0, &speech)).unwrap(),
            block_on(htp.encode(0, &speech)).unwrap(),
        );
        let agreeing =
            codes.iter().zip(&found).filter(|(a, b)| a == b).count() as f32 / codes.len() as f32;
        let audio = block_on(htp.decode(0, &codes)).unwrap();
        let decibels = sqnr(&block_on(simulator.decode(0, &codes)).unwrap(), &audio);
        println!("{recipe:?}: {agreeing} of codes, {decibels:.1} dB");
        assert!(
            agreeing > 0.9 && decibels > 40.0,
            "{recipe:?}: {agreeing} of codes, {decibels:.1} dB"
        );
        assert_eq!(
            block_on(htp.encode(0, &speech[..48 * 3])).unwrap(),
            found[..3 * codebooks]
        );
        assert_eq!(
            block_on(htp.decode(0, &codes[..3 * codebooks])).unwrap(),
            audio[..48 * 3]
        );
    }
}

#[test]
fn lpbq_needs_a_block_at_16_in_every_channel() {
    let weight = |multipliers| {
        PackedWeight::new(
            WeightFormat::Lpbq(BlockSize::B16),
            32,
            vec![0; 16],
            vec![multipliers, 0, 0, 0],
            vec![1.0],
        )
    };
    assert_eq!(weight(0xf3).unwrap().multiplier(0, 1), 16);
    assert_refused(weight(0xe3), &["no block at multiplier 16"]);
}

fn decode_graph(artifact: &Artifact) -> Vec<u8> {
    block_on(lower(
        artifact,
        0..artifact.plan.graph.nodes.len(),
        Shape::language(1, 32),
    ))
    .unwrap()
    .model
}

#[test]
fn the_fp16_block_path_is_caught() {
    let model = decode_graph(&quantized(&tiny("tied"), &quick("16a4w-block")));
    let mut options = provider_options(Soc::EMULATOR_DEFAULT);
    let audit = emulator().audit(&model, &options).unwrap();
    assert_eq!(
        audit.require(14).unwrap(),
        GraphAudit {
            lpbq_tensors: 14,
            fp16_block_tensors: 0,
            float_products: 0
        }
    );

    options.retain(|(key, _)| *key != "enable_block_quant_weight_optimization");
    assert_refused(
        emulator().audit(&model, &options).unwrap().require(14),
        &["0 of 14", "14 on its slow fp16 path"],
    );
    let half = decode_graph(&quantized(&tiny("tied"), &quick("default.type = 'fp16'")));
    assert!(emulator().audit(&half, &options).unwrap().float_products >= 14);
}

#[test]
fn a_cache_can_not_be_asymmetric() {
    assert!(CacheEncoding::new(KvFormat::Int16, Affine::symmetric(3.0, u16::MAX)).is_some());
    assert!(CacheEncoding::new(KvFormat::Int16, Affine::spanning(-1.0, 3.0, u16::MAX)).is_none());
}

#[test]
fn two_bit_weights_can_not_be_asked_for() {
    assert_refused(
        Recipe::from_toml("default.type = '16a2w'", "a.toml"),
        &["16a2w", "16a4w"],
    );
}

#[test]
fn chips_before_v73_are_refused_by_name() {
    assert_refused("SM8450".parse::<Soc>(), &["SM8450", "v69", "v73"]);
    assert_refused("Snapdragon 8 Gen 1".parse::<Soc>(), &["SM8450", "v69"]);
    assert_refused("SM9999".parse::<Soc>(), &["SM9999", "SM8650"]);
    assert_eq!("8 gen 3".parse::<Soc>().unwrap().part, "SM8650");
    assert!(SOCS.iter().all(|soc| soc.architecture >= 73));
    for (said, part) in [
        ("qcom,sm8650-qrd\0qcom,sm8650", "SM8650"),
        ("Snapdragon(R) X Elite - X1E80100", "SC8380XP"),
        ("SM8750\n", "SM8750"),
        ("Snapdragon(R) X Plus - X1P42100", "SC8380XP"),
        ("Snapdragon(R) X2 Elite - X2E88100", "SC8480XP"),
        ("qcom,qcs9075-iq-9075-evk qcom,sa8775p", "QCS9100"),
        ("qcom,qcs8550-aim300 qcom,qcs8550 qcom,sm8550", "QCS8550"),
        ("QTI SM7635", "SM7635"),
    ] {
        assert_eq!(Soc::named_in(said).unwrap().part, part);
    }
    assert_refused(Soc::named_in("SM8475"), &["SM8475", "v69"]);
    assert_refused(
        Soc::named_in("QTI SM9999"),
        &["SM9999", "not one that hexquant knows"],
    );
    assert_refused(Soc::named_in("brcm,bcm2712"), &["--soc"]);
}

/// The emulator accepts any `vtcm_mb`, a mismatched `htp_arch` and another chip's binary, so none can be given.
#[test]
fn the_soc_alone_decides_what_is_compiled() {
    for soc in SOCS {
        let options = provider_options(soc);
        assert!(options.contains(&("soc_model", soc.model.to_string())));
        assert!(
            options
                .iter()
                .all(|(key, _)| !["vtcm_mb", "htp_arch"].contains(key))
        );
    }
    let artifact = quantized(&tiny("tied"), &quick("16a4w"));
    let compiled_elsewhere = decode_graph(&artifact);
    assert_refused(open_artifact(compiled_elsewhere), &["not a .hexq file"]);
}

/// Speculation checks guesses with the prefill graph, so it is lossless only if this holds.
#[test]
fn prefill_and_decode_give_the_same_bits() {
    let artifact = quantized(&tiny("tied"), &quick("auto"));
    let (tokens, mut model) = (
        held_out(&artifact, 1, 48).remove(0).tokens,
        on_htp(&artifact, Soc::EMULATOR_DEFAULT, CompileOptions::default()),
    );
    let together = block_on(model.step(0, &tokens, Logits::All)).unwrap();
    let singly: Vec<_> = (0..48)
        .flat_map(|at| block_on(model.step(at, &tokens[at..=at], Logits::All)).unwrap())
        .collect();
    assert!(together == singly, "{:.1} dB", sqnr(&together, &singly));
}
