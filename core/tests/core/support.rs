//! Fixtures and shortcuts. The HTP tests use them too.

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::rc::Rc;
use std::sync::Arc;

use hexquant_core::Result;
use hexquant_core::artifact::Artifact;
use hexquant_core::audio::AudioReader;
use hexquant_core::backend::Backend;
use hexquant_core::backend::cpu::Cpu;
use hexquant_core::backend::gpu::{Gpu, Tiling};
use hexquant_core::checkpoint::Checkpoint;
use hexquant_core::data::BuiltIn;
use hexquant_core::export::Create;
use hexquant_core::io::{FileList, MemoryFile, MemoryWorkspace, Sink, Source};
use hexquant_core::job::{DRAFT, Options, quantize};
use hexquant_core::recipe::Recipe;
use hexquant_core::report::{Quality, Report, decibels};
use hexquant_core::runtime::{Logits, Simulator, Step};
use hexquant_core::tasks::Scoring;
use hexquant_core::tasks::text::Evaluation;
use hexquant_core::text::{Corpus, Passage, Windows};
use pollster::block_on;
use rand::rngs::ChaCha8Rng;
use rand::{RngExt, SeedableRng};
use safetensors::SafeTensors;
use safetensors::tensor::TensorView;

/// Each of these fixtures is a random model of a family or a layout other than that of `tied`.
pub const FAMILIES: [&str; 17] = [
    "llama2",
    "mistral",
    "qwen2",
    "qwen3",
    "smollm3",
    "gemma2",
    "gemma3",
    "phi3",
    "phi4",
    "granite3",
    "granite4",
    "glm",
    "ministral3",
    "lfm2",
    "meta",
    "spinquant",
    "qlora",
];

/// This is the real language model that `npm test` downloads.
pub const SMOLLM2: &str = "SmolLM2-135M-Instruct";
/// Mimi takes this many samples a second.
pub const SAMPLING_RATE: usize = 24_000;

/// The contents of a folder's files, by name.
pub type Files = BTreeMap<String, Vec<u8>>;

pub fn fixture(name: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR"))
        .join("../core/tests/fixtures")
        .join(name)
}

pub fn read_files(folder: &Path) -> Files {
    let mut files = Files::new();
    for entry in folder.read_dir().unwrap() {
        let path = entry.unwrap().path();
        if path.is_file() {
            let name = path.file_name().unwrap().to_str().unwrap();
            files.insert(name.into(), std::fs::read(&path).unwrap());
        }
    }
    files
}

pub fn folder_of(files: Files) -> Rc<FileList> {
    let sources = files.into_iter().map(|(name, bytes)| {
        let source: Rc<dyn Source> = MemoryFile::new(&name, bytes);
        (name, source)
    });
    Rc::new(FileList {
        name: "model".into(),
        files: sources.collect(),
    })
}

pub fn open_files(files: Files) -> Result<Checkpoint> {
    block_on(Checkpoint::open(folder_of(files)))
}

/// `tied` is a small trained Llama. `untied` is random, sharded, and has awkward widths. See also [`FAMILIES`].
pub fn tiny(name: &str) -> Checkpoint {
    open_files(read_files(&fixture(name))).unwrap()
}

/// The fixtures are in bf16, which is the high half of an f32.
pub fn bf16_bytes(value: f32) -> [u8; 2] {
    let [_, _, low, high] = value.to_le_bytes();
    [low, high]
}

/// The small trained Llama with one huge embedding, which leaves a shared grid no steps for the others.
pub fn tied_with_an_outlier() -> Checkpoint {
    let outlier = bf16_bytes(3008.0);
    let mut files = read_files(&fixture("tied"));
    let table = weight_bytes(&mut files, "model.embed_tokens.weight");
    table[..outlier.len()].copy_from_slice(&outlier);
    open_files(files).unwrap()
}

/// A tiny model whose vocabulary is large enough to get a rough head. Each added token is like one of the model's own,
/// but less likely.
pub fn with_large_vocabulary(name: &str) -> Checkpoint {
    const VOCABULARY_SIZE: usize = 4200;
    let mut files = read_files(&fixture(name));
    edit_json(&mut files, "config.json", |config| {
        config["vocab_size"] = VOCABULARY_SIZE.into();
    });
    edit_json(&mut files, "tokenizer.json", |tokenizer| {
        let vocabulary = tokenizer["model"]["vocab"].as_object_mut().unwrap();
        for id in vocabulary.len()..VOCABULARY_SIZE {
            vocabulary.insert(format!("unused{id}"), id.into());
        }
    });
    let original = files["model.safetensors"].clone();
    let mut tensors = Vec::new();
    for (name, tensor) in SafeTensors::deserialize(&original).unwrap().tensors() {
        let mut shape = tensor.shape().to_vec();
        let mut bytes = tensor.data().to_vec();
        if name.contains("embed_tokens") || name.contains("lm_head") {
            let own_values = tensor.data().as_chunks().0.iter().cycle();
            let added = noise(0, (VOCABULARY_SIZE - shape[0]) * shape[1]);
            for (&[low, high], noise) in own_values.zip(added) {
                let value = f32::from_le_bytes([0, 0, low, high]);
                bytes.extend(bf16_bytes(value * (0.4 + 0.2 * noise)));
            }
            shape[0] = VOCABULARY_SIZE;
        }
        tensors.push((name, tensor.dtype(), shape, bytes));
    }
    let views = tensors.iter().map(|(name, dtype, shape, bytes)| {
        (name, TensorView::new(*dtype, shape.clone(), bytes).unwrap())
    });
    let widened = safetensors::serialize(views, None).unwrap();
    files.insert("model.safetensors".into(), widened);
    open_files(files).unwrap()
}

/// The tiny `qwen2` or `qwen3`, with one pair of channels far larger in each head's keys. The queries make up for it,
/// so the model computes what it did.
pub fn qwen_with_key_outliers(family: &str) -> Checkpoint {
    const FACTOR: f32 = 64.0;
    let config = tiny(family).config;
    let config = config.language().unwrap();
    let pairs = config.head_dim / 2;
    let makers: &[(&str, usize)] = match family {
        "qwen2" => &[("proj.weight", config.hidden_size), ("proj.bias", 1)],
        _ => &[("norm.weight", 1)],
    };
    let mut files = read_files(&fixture(family));
    for layer in 0..config.num_hidden_layers {
        for (side, factor) in [("k", FACTOR), ("q", FACTOR.recip())] {
            for (maker, row_len) in makers {
                let name = format!("model.layers.{layer}.self_attn.{side}_{maker}");
                let elements = weight_bytes(&mut files, &name).as_chunks_mut().0;
                let slowest = elements.chunks_mut(*row_len).skip(pairs - 1).step_by(pairs);
                for element in slowest.flatten() {
                    let [low, high] = *element;
                    *element = bf16_bytes(factor * f32::from_le_bytes([0, 0, low, high]));
                }
            }
        }
    }
    open_files(files).unwrap()
}

/// Changes each element of a bf16 tensor, given its row, its column and its value. A vector is one row.
fn edit_weight(
    files: &mut Files,
    name: &str,
    width: usize,
    edit: impl Fn(usize, usize, f32) -> f32,
) {
    let elements = weight_bytes(files, &format!("model.{name}.weight"))
        .as_chunks_mut()
        .0;
    for (index, element) in elements.iter_mut().enumerate() {
        let [low, high] = *element;
        let value = f32::from_le_bytes([0, 0, low, high]);
        *element = bf16_bytes(edit(index / width, index % width, value));
    }
}

/// The tiny `gemma3`, with the outlier that is reported for the real one. One channel of the residual stream reaches
/// about 100,000, where the usual one is about 30. Each branch passes it on, and ends in a norm with a huge gain for it.
pub fn gemma_with_outliers() -> Checkpoint {
    const OUTLIER: usize = 3;
    const WIDTH: usize = 32;
    const INNER_WIDTH: usize = 64;
    let mut files = read_files(&fixture("gemma3"));
    let steady = |_, col, value| if col == OUTLIER { 0.3 } else { value };
    edit_weight(&mut files, "embed_tokens", WIDTH, steady);

    // Each norm has a factor for the gains of the usual channels, and one for that of the outlier.
    let mut norms = vec![
        ("norm".to_owned(), 600.0, 0.3),
        ("layers.1.input_layernorm".into(), 150.0, 0.3),
    ];
    for layer in ["layers.0", "layers.1"] {
        for reader in ["self_attn.v_proj", "mlp.gate_proj", "mlp.up_proj"] {
            let reading = |row, col, value| {
                if row == 0 {
                    f32::from(col == OUTLIER)
                } else {
                    value
                }
            };
            edit_weight(&mut files, &format!("{layer}.{reader}"), WIDTH, reading);
        }
        for writer in ["self_attn.o_proj", "mlp.down_proj"] {
            let writing = |row, col, value| {
                if row == OUTLIER {
                    f32::from(col == 0)
                } else {
                    value
                }
            };
            edit_weight(
                &mut files,
                &format!("{layer}.{writer}"),
                INNER_WIDTH,
                writing,
            );
        }
        norms.push((format!("{layer}.post_attention_layernorm"), 30.0, 10_000.0));
        norms.push((format!("{layer}.pre_feedforward_layernorm"), 150.0, 0.3));
        norms.push((
            format!("{layer}.post_feedforward_layernorm"),
            30.0,
            10_000.0,
        ));
    }
    for (norm, usual, outlying) in norms {
        let scaled = |_, col, value| value * if col == OUTLIER { outlying } else { usual } - 1.0;
        edit_weight(&mut files, &norm, WIDTH, scaled);
    }
    open_files(files).unwrap()
}

/// The tiny `granite3` or `phi4`, with the outlier that a real one has at its first token. Here one token in 16 wakes a
/// neuron of over 100,000, which makes that token's residual stream over a thousand times the usual size.
pub fn with_huge_tokens(family: &str) -> Checkpoint {
    const WIDTH: usize = 32;
    const INNER_WIDTH: usize = 64;
    let mut files = read_files(&fixture(family));
    // Channel 0 marks those tokens, and neuron 0 reads nothing else.
    let marking = |token: usize, col, value| match col {
        0 => 2.0 * f32::from(token.is_multiple_of(16)),
        _ => value,
    };
    edit_weight(&mut files, "embed_tokens", WIDTH, marking);
    let sparing = |row, _, value| if row == 0 { 0.0 } else { value };
    edit_weight(&mut files, "layers.0.self_attn.o_proj", WIDTH, sparing);
    let reading = |row: usize, col, value| match row % INNER_WIDTH {
        0 => 60.0 * f32::from(col == 0),
        _ => value,
    };
    let readers: &[&str] = match family {
        "phi4" => &["gate_up_proj"],
        _ => &["gate_proj", "up_proj"],
    };
    for reader in readers {
        edit_weight(
            &mut files,
            &format!("layers.0.mlp.{reader}"),
            WIDTH,
            reading,
        );
    }
    let writing = |_, col, value| if col == 0 { 0.15 * value } else { value };
    edit_weight(&mut files, "layers.0.mlp.down_proj", INNER_WIDTH, writing);
    open_files(files).unwrap()
}

/// The files of a model that `npm test` downloads: [`SMOLLM2`], or `mimi`.
pub fn real_model_files(name: &str) -> Files {
    let models = match std::env::var_os("HEXQUANT_TEST_MODELS") {
        Some(folder) => PathBuf::from(folder),
        None => Path::new(env!("CARGO_MANIFEST_DIR")).join("../target/models"),
    };
    let path = models.join(name);
    assert!(
        path.is_dir(),
        "{} is missing: `npm test` downloads it",
        path.display()
    );
    read_files(&path)
}

pub fn real_model(name: &str) -> Checkpoint {
    open_files(real_model_files(name)).unwrap()
}

/// Edits one of a model's JSON files.
pub fn edit_json(files: &mut Files, name: &str, edit: impl FnOnce(&mut serde_json::Value)) {
    let mut value = serde_json::from_slice(&files[name]).unwrap();
    edit(&mut value);
    files.insert(name.into(), value.to_string().into_bytes());
}

/// Overwrites the first `old` in a binary file with `new`, which is as long.
pub fn replace_bytes(bytes: &mut [u8], old: &str, new: &str) {
    let mut runs = bytes.windows(old.len());
    let start = runs.position(|run| run == old.as_bytes()).unwrap();
    bytes[start..start + old.len()].copy_from_slice(new.as_bytes());
}

/// The bytes of one tensor inside a safetensors file.
pub fn tensor_bytes<'a>(file: &'a mut [u8], name: &str) -> &'a mut [u8] {
    let (header_len, metadata) = SafeTensors::read_metadata(file).unwrap();
    let (start, end) = metadata.info(name).unwrap().data_offsets;
    // The header follows its own length.
    let data = &mut file[size_of::<u64>() + header_len..];
    &mut data[start..end]
}

/// The bytes of one tensor of a model that is not sharded.
pub fn weight_bytes<'a>(files: &'a mut Files, name: &str) -> &'a mut [u8] {
    tensor_bytes(files.get_mut("model.safetensors").unwrap(), name)
}

pub fn corpus(name: &str, bytes: impl Into<Vec<u8>>) -> Corpus {
    Corpus::new(&[MemoryFile::new(name, bytes)])
}

pub fn built_in_file(name: &str) -> Rc<dyn Source> {
    block_on(BuiltIn::default().open(name)).unwrap()
}

pub fn built_in_text() -> Corpus {
    Corpus::new(&[built_in_file("calibration.jsonl")])
}

pub fn held_out_text() -> Corpus {
    Corpus::new(&[built_in_file("held-out.jsonl")])
}

pub fn held_out_speech(samples: usize) -> Vec<f32> {
    const SKIPPED_SAMPLES: usize = 2000;
    let file = built_in_file("held-out.ogg");
    let mut reader = block_on(AudioReader::from_source(&*file, SAMPLING_RATE)).unwrap();
    let speech = reader.read(SKIPPED_SAMPLES + samples).unwrap();
    speech[SKIPPED_SAMPLES..][..samples].to_vec()
}

pub fn held_out(artifact: &Artifact, count: usize, len: usize) -> Vec<Passage> {
    let tokenizer = block_on(artifact.tokenizer()).unwrap();
    let text = held_out_text();
    let reading = text.windows(&tokenizer, windows_of(count, len), count, len);
    let windows = block_on(reading).unwrap();
    windows.into_iter().map(Passage::whole).collect()
}

pub fn cpu() -> Arc<dyn Backend> {
    Arc::new(Cpu)
}

pub fn gpu(tiling: Tiling) -> Arc<dyn Backend> {
    let opened = block_on(Gpu::open(Some(tiling)));
    Arc::new(opened.expect("a Vulkan driver, which `npm test` installs"))
}

/// `text` is a preset's name, or the text of a recipe.
pub fn recipe(text: &str) -> Recipe {
    if text.contains('=') {
        Recipe::from_toml(text, "test.toml").unwrap()
    } else {
        Recipe::preset(text).unwrap()
    }
}

pub fn windows_of(count: usize, len: usize) -> Windows {
    Windows {
        count: Some(count),
        len: Some(len),
    }
}

/// Options for a short calibration with no report.
pub fn quick(recipe_text: &str) -> Options {
    Options {
        windows: windows_of(8, 128),
        report: false,
        ..Options::new(recipe(recipe_text))
    }
}

pub fn quantized_bytes(
    backend: Arc<dyn Backend>,
    checkpoint: &Checkpoint,
    options: &Options,
) -> Result<Vec<u8>> {
    let workspace = MemoryWorkspace::default();
    let outcome = block_on(quantize(backend, checkpoint, options, &workspace, &|_| ()))?;
    if let Some(failure) = outcome.report_failure {
        panic!("the report failed: {failure}");
    }
    Ok(workspace.file(DRAFT).bytes.take())
}

pub fn open_artifact(bytes: Vec<u8>) -> Result<Artifact> {
    block_on(Artifact::open(MemoryFile::new("test.hexq", bytes)))
}

pub fn quantized_on(
    backend: Arc<dyn Backend>,
    checkpoint: &Checkpoint,
    options: &Options,
) -> Artifact {
    let bytes = quantized_bytes(backend, checkpoint, options).unwrap();
    open_artifact(bytes).unwrap()
}

pub fn quantized(checkpoint: &Checkpoint, options: &Options) -> Artifact {
    quantized_on(cpu(), checkpoint, options)
}

/// The report of a run with these options, whether or not they ask for one.
pub fn report_of(checkpoint: &Checkpoint, mut options: Options) -> Report {
    options.report = true;
    quantized(checkpoint, &options).report.unwrap()
}

/// The files that an export writes.
pub fn files_written_by(export: impl AsyncFnOnce(&Create<'_>) -> Result<()>) -> Files {
    let written = RefCell::new(BTreeMap::new());
    let create = |name: &str| -> Result<Rc<dyn Sink>> {
        let file = MemoryFile::new(name, []);
        written.borrow_mut().insert(name.to_owned(), file.clone());
        Ok(file)
    };
    block_on(export(&create)).unwrap();
    let files = written.into_inner().into_iter();
    files
        .map(|(name, file)| (name, file.bytes.take()))
        .collect()
}

/// The logits of every token, as the simulator gives them in one step.
pub fn simulated_logits(artifact: &Artifact, tokens: &[u32]) -> Vec<f32> {
    let mut model = block_on(Simulator::new(cpu(), artifact, tokens.len())).unwrap();
    block_on(model.step(0, tokens, Logits::All)).unwrap()
}

/// Scores in the simulator, with no diagnostics and no progress.
pub fn scoring<'a>(
    backend: &'a Arc<dyn Backend>,
    artifact: &'a Artifact,
    reference: &'a Checkpoint,
) -> Scoring<'a> {
    Scoring {
        backend,
        artifact,
        reference,
        runner: None,
        diagnoses: false,
        on_progress: &|_| (),
    }
}

/// Scores a language model on held-out text.
pub fn score(backend: Arc<dyn Backend>, artifact: &Artifact, reference: &Checkpoint) -> Quality {
    let windows = held_out(artifact, 16, 128);
    let evaluation = Evaluation::new(scoring(&backend, artifact, reference), &windows);
    block_on(evaluation.simulate(None)).unwrap()
}

/// Quantizes a language model, and returns its KL on held-out text.
pub fn kl_of(checkpoint: &Checkpoint, options: &Options) -> f64 {
    score(cpu(), &quantized(checkpoint, options), checkpoint).kl
}

pub fn random(seed: u64) -> ChaCha8Rng {
    ChaCha8Rng::seed_from_u64(seed)
}

/// Each value is the sum of three uniform ones, so it is roughly normal and has unit variance.
pub fn noise(seed: u64, len: usize) -> Vec<f32> {
    let mut random = random(seed);
    let mut uniform = || -> f32 { random.random_range(-1.0..1.0) };
    (0..len)
        .map(|_| uniform() + uniform() + uniform())
        .collect()
}

pub fn largest_difference(a: &[f32], b: &[f32]) -> f32 {
    assert_eq!(a.len(), b.len());
    assert!(a.iter().chain(b).all(|value| value.is_finite()));
    let differences = a.iter().zip(b).map(|(a, b)| (a - b).abs());
    differences.fold(0.0, f32::max)
}

/// The ratio of signal to noise, in decibels.
pub fn sqnr(expected: &[f32], found: &[f32]) -> f64 {
    assert_eq!(expected.len(), found.len());
    decibels(expected, found)
}

#[track_caller]
pub fn assert_refused<T>(result: Result<T>, phrases: &[&str]) {
    let Err(error) = result else {
        panic!("it was accepted, but should fail with {phrases:?}")
    };
    assert!(
        phrases.iter().all(|phrase| error.message.contains(phrase)),
        "{:?} lacks one of {phrases:?}",
        error.message
    );
}
