//! Tiny models on Qualcomm's HTP emulator, and a guard for each way that it goes wrong in silence.

#[path = "../../core/tests/core/support.rs"]
#[expect(dead_code, reason = "shared with the core's tests")]
mod support;

mod on_emulator;

use hexquant_core::artifact::Artifact;
use hexquant_core::export::onnx::{Role, Shape, lower};
use hexquant_core::job::Options;
use hexquant_core::quant::{
    Affine, BlockSize, CacheEncoding, KvFormat, PackedWeight, WeightFormat,
};
use hexquant_core::recipe::{Recipe, preset_names};
use hexquant_core::runtime::{
    CodecSimulator, CodecStep, Generation, GenerationOptions, Logits, Scores, Step, StopReason,
    Tree,
};
use hexquant_core::tasks::text::Evaluation;
use hexquant_core::tasks::{codec, text};
use hexquant_qnn::{
    CompileOptions, Compiled, GraphAudit, Htp, HtpCodec, Model, SOCS, Soc, provider_options, verify,
};
use on_emulator::*;
use pollster::block_on;
use support::*;

/// The emulator plays one chip for the whole process, so every test here uses this one.
const SOC: Soc = Soc::EMULATOR_DEFAULT;

/// The small trained Llama, quantized with a preset or the text of a recipe.
fn small_llama(recipe: &str) -> Artifact {
    quantized(&tiny("tied"), &quick(recipe))
}

/// A trained model passes noise on at about its own size, but one with random weights magnifies it.
#[track_caller]
fn assert_random_model_agrees(name: &str, artifact: &Artifact) {
    // This is measured and not derived. With the same formats, the random models score 6 to 13 dB below the trained one.
    const MAGNIFICATION_DECIBELS: f64 = 10.0;
    let least = least_decibels(artifact) - MAGNIFICATION_DECIBELS;
    assert_agrees_above(name, artifact, SOC, least);
}

#[test]
fn every_preset_agrees_with_the_simulator() {
    // The small Llama is 96 wide, which these presets' blocks don't divide.
    const BLOCKS_OF_64: [&str; 2] = ["executorch-gemma3-1b", "executorch-granite3.3-2b"];
    for name in preset_names().filter(|name| !name.starts_with("mimi")) {
        let recipe = if BLOCKS_OF_64.contains(&name) {
            &format!("extends = '{name}'\ndefault.block = 32")
        } else {
            name
        };
        assert_agrees(name, &small_llama(recipe), SOC);
    }
}

#[test]
fn every_family_and_layout_agrees_with_the_simulator() {
    // A random model magnifies each 8-bit cache code that rounds the other way, which would hide a real fault.
    let options = quick("extends = '16a4w-block'\ndefault.kv = 'int16'");
    for name in FAMILIES {
        assert_random_model_agrees(name, &quantized(&tiny(name), &options));
    }
}

#[test]
fn reported_outliers_cost_little_on_the_htp_too() {
    // Beside an outlier the other values have few steps, so two roundings can't be compared with each other.
    for reference in &[
        gemma_with_outliers(),
        with_huge_tokens("granite3"),
        with_huge_tokens("phi4"),
    ] {
        let artifact = &quantized(reference, &quick("16a8w"));
        let windows = &held_out(artifact, 2, CONTEXT);
        let backend = &cpu();
        let evaluation = Evaluation::new(scoring(backend, artifact, reference), windows);
        let mut model = on_htp(artifact, SOC, CompileOptions::default());
        let kl = block_on(evaluation.run_on(&mut model)).unwrap().kl;
        println!("a KL of {kl}");
        assert!(kl < 0.01, "a KL of {kl}");
    }
}

#[test]
fn qwens_balanced_keys_agree_with_the_simulator_in_an_8_bit_cache() {
    let options = quick("extends = '16a8w'\ndefault.kv = 'int8'");
    for family in ["qwen2", "qwen3"] {
        let artifact = quantized(&qwen_with_key_outliers(family), &options);
        assert_random_model_agrees(family, &artifact);
    }
}

/// Sets one element of a bias in the first layer's attention.
fn set_bias(files: &mut Files, projection: &str, value: f32) {
    const ELEMENT: usize = 7;
    let name = format!("model.layers.0.self_attn.{projection}.bias");
    let bytes = weight_bytes(files, &name);
    bytes.as_chunks_mut().0[ELEMENT] = bf16_bytes(value);
}

/// Real Qwen2 models have such biases in their first layer. They leave few of a 16-bit range's steps for the rest.
#[test]
fn qwen2_with_biases_in_the_hundreds_is_as_the_simulator_says() {
    // The default cache comes with balanced and rotated keys, and a 16-bit one without.
    let wide_cache = "extends = '16a8w'\ndefault.kv = 'int16'";
    for (recipe, query, key) in [
        ("16a8w", 30.0, 300.0),
        ("16a8w", 220.0, 300.0),
        (wide_cache, 30.0, 300.0),
        (wide_cache, 220.0, 300.0),
    ] {
        let mut files = read_files(&fixture("qwen2"));
        set_bias(&mut files, "q_proj", query);
        set_bias(&mut files, "k_proj", key);
        let reference = &open_files(files).unwrap();
        let artifact = &quantized(reference, &quick(recipe));
        let windows = &held_out(artifact, 2, CONTEXT);
        let backend = &cpu();
        let evaluation = Evaluation::new(scoring(backend, artifact, reference), windows);
        let simulated = block_on(evaluation.simulate(None)).unwrap().kl;
        let mut model = on_htp(artifact, SOC, CompileOptions::default());
        let found = block_on(evaluation.run_on(&mut model)).unwrap().kl;
        let figures = format!("{recipe:?}, {query} and {key}: a KL of {found} against {simulated}");
        println!("{figures}");
        // KL grows with the power of the noise. The HTP may add as much as the formats' own rounding has, and no more.
        assert!(found < 2.0 * simulated, "{figures}");
    }
}

#[test]
fn binaries_that_a_device_compiles_for_itself_share_nothing_and_agree() {
    let artifact = small_llama("16a4w-block");
    let folder = tempfile::tempdir().unwrap();
    let options = CompileOptions {
        on_device: true,
        context: Some(CONTEXT),
        ..Default::default()
    };
    let compiled = compiled_as_given(&artifact, SOC, options, folder.path());
    // The emulator can't load binaries that share weights.
    let mut model = Htp::load(emulator(), &artifact, &compiled).unwrap();
    block_on(text::check_probe(&artifact, &mut model)).unwrap();
    model.rest();
    block_on(text::check_probe(&artifact, &mut model)).unwrap();
}

#[test]
fn every_kv_format_agrees_with_the_simulator() {
    for format in [KvFormat::Int8, KvFormat::Int8PerToken, KvFormat::Int16] {
        let with_format = |preset| Options {
            recipe: recipe(preset).with_kv(format),
            ..quick(preset)
        };
        let trained = quantized(&tiny("tied"), &with_format("16a4w-block"));
        assert_agrees(&format!("tied, {format:?}"), &trained, SOC);
        let random = quantized(&tiny("untied"), &with_format("16a8w"));
        assert_random_model_agrees(&format!("untied, {format:?}"), &random);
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
    let folded_gains = "extends = '16a4w-block'\nrotation.fold_gains = true";
    for (name, recipe) in [
        ("mixed", mixed),
        ("folded gains", folded_gains),
        ("4-bit table", "default = { type = '16a4w', block = 16 }"),
        ("all 8-bit", "default.type = '8a8w'"),
        ("all fp16", "default.type = 'fp16'"),
    ] {
        assert_agrees(name, &small_llama(recipe), SOC);
    }
}

#[test]
fn shards_and_the_prefill_size_change_no_logit() {
    let artifact = small_llama("16a4w-block");
    let tokens = sample_tokens(&artifact);
    let run = |shards, prefill| {
        let options = CompileOptions {
            shards,
            prefill,
            ..Default::default()
        };
        Outputs::of(&mut on_htp(&artifact, SOC, options), &tokens)
    };
    // A shard hands on its output in the format that it had inside the whole graph, so nothing is rounded again.
    let whole = run(None, None);
    assert!(run(Some(3), None) == whole, "3 shards");
    assert!(
        run(Some(2), Some(7)) == whole,
        "2 shards and a prefill of 7"
    );
}

#[test]
fn rejected_guesses_and_a_full_context_change_no_token() {
    let artifact = small_llama("16a4w-block");
    let tokenizer = block_on(artifact.tokenizer()).unwrap();
    let mut model = on_htp(&artifact, SOC, CompileOptions::default());
    // What followed " of the" here is not what the model would write, so the first guesses are wrong.
    let text = "One of the zq, two of the xj, most of";
    let prompt = tokenizer.encode(text).unwrap();
    let mut reply = |speculate| {
        let options = GenerationOptions {
            speculate,
            ..Default::default()
        };
        let mut generation = Generation::new(&tokenizer, prompt.clone(), options).unwrap();
        let reply = block_on(generation.stream(&mut model, |_| true)).unwrap();
        assert_eq!(reply.stop_reason, Some(StopReason::ContextFull));
        // The last token is chosen but never run, so it needs no place in the cache.
        assert_eq!(prompt.len() + reply.tokens, CONTEXT + 1);
        reply
    };
    let plain = reply(Some(0));
    let guessing = reply(None);
    assert_eq!(guessing.text, plain.text);
    assert!(guessing.steps < plain.steps, "{plain:?} and {guessing:?}");

    let too_many = [5; CONTEXT + 1];
    assert_refused(
        block_on(model.step(0, &too_many, Logits::Last)),
        &["context of 64 tokens is full"],
    );
}

/// Checks a tree whose right guesses are not its first ones, at several places, and goes on from each.
#[test]
fn a_tree_gives_the_bits_that_its_path_gives_alone() {
    const WRONG: u32 = 9;
    // Mistral's sliding window is shorter than the text, and LFM2's convolutions read each row's ancestors.
    for (model, kv) in [
        ("tied", "int8"),
        ("mistral", "int8-per-token"),
        ("lfm2", "int8"),
    ] {
        let recipe = format!("extends = '16a4w-block'\ndefault.kv = '{kv}'");
        let artifact = quantized(&tiny(model), &quick(&recipe));
        let tokens = sample_tokens(&artifact);
        let mut model = on_htp(&artifact, SOC, CompileOptions::default());
        let expected = decoded_logits(&mut model, &tokens, 0);
        block_on(model.step(0, &vec![WRONG; tokens.len()], Logits::Last)).unwrap();

        let mut found = Vec::new();
        for (index, right) in tokens.chunks(3).enumerate() {
            let mut tree = Tree::new(right[0]);
            let wrong = tree.add(Tree::ROOT, WRONG);
            let second = tree.add(Tree::ROOT, right[1]);
            // Every other tree is too large for the decode graph.
            if index % 2 == 1 {
                tree.add(wrong, right[2]);
            }
            let mut path = [second, tree.add(second, right[2])].into_iter();
            let mut follow = |scores: Scores| {
                found.extend(scores.refined(1.0));
                Ok(path.next())
            };
            block_on(model.check(3 * index, &tree, &mut follow)).unwrap();
        }
        assert!(found == expected, "{kv}: {:.1} dB", sqnr(&expected, &found));
    }
}

#[test]
fn a_rough_head_is_scored_again_as_in_the_simulator() {
    let tied = quantized(&with_large_vocabulary("tied"), &quick("16a4w-block"));
    assert!(tied.plan.rough_head().is_some());
    let tokens = sample_tokens(&tied);
    let simulated = simulated_logits(&tied, &tokens);
    let mut model = on_htp(&tied, SOC, CompileOptions::default());
    let found = block_on(model.step(0, &tokens, Logits::All)).unwrap();
    let decibels = sqnr(&simulated, &found);
    assert!(decibels > least_decibels(&tied), "{decibels:.1} dB");

    // A compiled folder must keep an untied head for the host, beside the embedding.
    let untied = quantized(&with_large_vocabulary("llama2"), &quick("16a4w-block"));
    let folder = tempfile::tempdir().unwrap();
    let compiled = compiled(&untied, SOC, CompileOptions::default(), folder.path());
    let stub = block_on(Model::read(folder.path())).unwrap();
    let mut model = Htp::load(emulator(), &stub, &compiled).unwrap();
    block_on(text::check_probe(&stub, &mut model)).unwrap();
    drop(model);
    let pieces = block_on(verify(emulator(), &untied, SOC, Some(&compiled), &|_| ())).unwrap();
    assert!(pieces.iter().all(|piece| piece.agrees), "{pieces:?}");
}

fn share_that_is_equal(expected: &[u16], found: &[u16]) -> f64 {
    let equal = expected.iter().zip(found).filter(|(a, b)| a == b);
    equal.count() as f64 / expected.len() as f64
}

/// The stream is longer than the cache's ring, and a second one must owe nothing to the first.
#[test]
fn a_codec_streams_and_resets_as_the_simulator_does() {
    const FRAME_LEN: usize = 48;
    const FRAMES: usize = 50;
    const REPEATED_FRAMES: usize = 3;
    // Any noise can tip a near tie between two codes, so this share depends on the codebooks and not on the formats.
    const LEAST_EQUAL_CODES: f64 = 0.9;
    let per_token = "extends = '16a8w'\ndefault.kv = 'int8-per-token'";
    let speech = held_out_speech(FRAMES * FRAME_LEN);
    for (recipe, codebooks) in [("auto", 8), (per_token, 1), ("16a16w", 2)] {
        let artifact = quantized(&tiny("mimi"), &quick(recipe));
        let folder = tempfile::tempdir().unwrap();
        let options = CompileOptions {
            codebooks: Some(codebooks),
            ..Default::default()
        };
        let compiled = compiled(&artifact, SOC, options, folder.path());
        let mut htp = HtpCodec::load(emulator(), &artifact, &compiled).unwrap();
        block_on(codec::check_probe(&artifact, &mut htp)).unwrap();
        let mut simulator = CodecSimulator::new(cpu(), &artifact, Some(codebooks)).unwrap();

        let codes = block_on(simulator.encode(0, &speech)).unwrap();
        let htp_codes = block_on(htp.encode(0, &speech)).unwrap();
        let audio = block_on(simulator.decode(0, &codes)).unwrap();
        let htp_audio = block_on(htp.decode(0, &codes)).unwrap();
        let agreeing = share_that_is_equal(&codes, &htp_codes);
        let decibels = sqnr(&audio, &htp_audio);
        let least = least_decibels(&artifact);
        let figures =
            format!("{recipe:?}: {agreeing} of codes, {decibels:.1} dB, least {least:.1} dB");
        println!("{figures}");
        assert!(agreeing > LEAST_EQUAL_CODES, "{figures}");
        assert!(decibels > least, "{figures}");

        let first_samples = ..REPEATED_FRAMES * FRAME_LEN;
        let first_codes = ..REPEATED_FRAMES * codebooks;
        let codes_again = block_on(htp.encode(0, &speech[first_samples])).unwrap();
        assert_eq!(codes_again, htp_codes[first_codes]);
        let audio_again = block_on(htp.decode(0, &codes[first_codes])).unwrap();
        assert_eq!(audio_again, htp_audio[first_samples]);
    }
}

#[test]
fn lpbq_needs_a_block_at_16_in_every_channel() {
    // The weight is one channel of two blocks. Each half of the byte holds a block's multiplier, less one.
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

/// The small Llama's step of one token, as an ONNX model.
fn decode_graph(recipe: &str) -> Vec<u8> {
    let artifact = small_llama(recipe);
    let nodes = artifact.plan.network.all_nodes();
    let program = block_on(lower(&artifact, nodes, Shape::in_context(1, 32)));
    program.unwrap().model
}

#[test]
fn a_sliding_layers_cache_is_only_as_long_as_its_window() {
    // The first layer has a window of 19, and the second has none.
    let artifact = quantized(&tiny("gemma3"), &quick("16a8w"));
    let nodes = artifact.plan.network.all_nodes();
    let lowered = block_on(lower(&artifact, nodes, Shape::in_context(4, 512))).unwrap();
    let places = lowered.inputs.iter().filter_map(|port| match port.role {
        Role::Cache { position_axis } => Some(port.shape[position_axis]),
        _ => None,
    });
    assert_eq!(Vec::from_iter(places), [32, 32, 512, 512]);
}

#[test]
fn the_fp16_block_path_is_caught() {
    // Each of the two layers has seven linear layers.
    const WEIGHTS: usize = 14;
    let model = decode_graph("16a4w-block");
    let mut options = provider_options(SOC);
    let audit = emulator().audit(&model, &options).unwrap();
    let expected = GraphAudit {
        lpbq_tensors: WEIGHTS,
        fp16_block_tensors: 0,
        float_products: 0,
    };
    assert_eq!(audit.require(WEIGHTS).unwrap(), expected);

    options.retain(|(key, _)| *key != "enable_block_quant_weight_optimization");
    let audit = emulator().audit(&model, &options).unwrap();
    assert_refused(
        audit.require(WEIGHTS),
        &["0 of 14", "14 on its slow fp16 path"],
    );

    let half = decode_graph("default.type = 'fp16'");
    let audit = emulator().audit(&half, &options).unwrap();
    assert!(audit.float_products >= WEIGHTS);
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

/// The emulator accepts any `vtcm_mb` and a mismatched `htp_arch`, so neither can be given.
#[test]
fn the_soc_alone_decides_what_is_compiled() {
    for soc in SOCS {
        let options = provider_options(soc);
        assert!(options.contains(&("soc_model", soc.model.to_string())));
        for (key, _) in options {
            assert!(!["vtcm_mb", "htp_arch"].contains(&key), "{key}");
        }
    }
}

/// The emulator would run another chip's binaries without a word, so they must be refused before it sees them.
#[test]
fn binaries_for_another_chip_are_refused() {
    let artifact = small_llama("16a4w");
    let folder = tempfile::tempdir().unwrap();
    let compiled = compiled(&artifact, SOC, CompileOptions::default(), folder.path());
    for soc in SOCS {
        let opened = Compiled::open(&compiled.folder, &artifact, soc, &emulator().version);
        if soc == SOC {
            opened.unwrap();
        } else {
            let reason = format!("was compiled for {}, not for {}", SOC.part, soc.part);
            assert_refused(opened, &[&reason]);
        }
    }
}

/// Speculation checks guesses with the prefill graph, so it is lossless only if this holds.
#[test]
fn prefill_and_decode_give_the_same_bits() {
    let artifact = small_llama("auto");
    let tokens = sample_tokens(&artifact);
    let mut model = on_htp(&artifact, SOC, CompileOptions::default());
    let together = block_on(model.step(0, &tokens, Logits::All)).unwrap();
    let singly = decoded_logits(&mut model, &tokens, 0);
    assert!(together == singly, "{:.1} dB", sqnr(&together, &singly));
}

/// The start of a text runs in graphs with a short cache, and the rest in those with the whole context.
#[test]
fn the_switch_to_the_long_context_and_back_changes_no_bit() {
    const LONG_CONTEXT: usize = 1024;
    const TOKENS: usize = 530;
    /// Both kinds of step pass the switch between this position and the end.
    const BEFORE_SWITCH: usize = 370;
    for model in ["mistral", "smollm3", "lfm2"] {
        let artifact = quantized(
            &tiny(model),
            &quick("extends = '16a4w-block'\ndefault.kv = 'int16'"),
        );
        let tokens = held_out(&artifact, 1, TOKENS).remove(0).tokens;
        let with_context = |context| {
            on_htp(
                &artifact,
                SOC,
                CompileOptions {
                    context: Some(context),
                    ..Default::default()
                },
            )
        };
        // A context of less than 1,024 gets no short graphs.
        let mut plain = with_context(TOKENS.next_multiple_of(32));
        let expected = block_on(plain.step(0, &tokens, Logits::All)).unwrap();
        drop(plain);

        let mut switching = with_context(LONG_CONTEXT);
        let found = block_on(switching.step(0, &tokens, Logits::All)).unwrap();
        assert!(
            found == expected,
            "{model}: {:.1} dB",
            sqnr(&expected, &found)
        );
        // This goes back into the short context, after steps in the long one have filled its cache.
        let decoded = decoded_logits(&mut switching, &tokens, BEFORE_SWITCH);
        assert!(expected.ends_with(&decoded), "{model}, a token at a time");

        // A saved cache fills the copies of both contexts, whatever they held.
        let parts = block_on(switching.save_cache(TOKENS)).unwrap();
        block_on(switching.step(0, &vec![0; TOKENS], Logits::None)).unwrap();
        assert!(switching.restore_cache(TOKENS, &parts));
        let decoded = decoded_logits(&mut switching, &tokens, BEFORE_SWITCH);
        assert!(expected.ends_with(&decoded), "{model}, restored");
    }
}
