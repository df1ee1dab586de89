//! Fixtures and shortcuts. The HTP tests use them too.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::rc::Rc;

use hexquant_core::Result;
use hexquant_core::artifact::Artifact;
use hexquant_core::audio::AudioReader;
use hexquant_core::backend::Backend;
use hexquant_core::backend::cpu::Cpu;
use hexquant_core::backend::gpu::{Gpu, Tiling};
use hexquant_core::calibrate::{BuiltIn, DRAFT, Options, quantize};
use hexquant_core::checkpoint::Checkpoint;
use hexquant_core::io::{FileList, MemoryFile, MemoryWorkspace, Source};
use hexquant_core::recipe::Recipe;
use hexquant_core::report::Quality;
use hexquant_core::runtime::Evaluation;
use hexquant_core::text::{Corpus, Passage, Windows};
use pollster::block_on;
use rand::rngs::ChaCha8Rng;
use rand::{RngExt, SeedableRng};

pub type Files = BTreeMap<String, Vec<u8>>;

pub fn fixture(name: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR"))
        .join("../core/tests/fixtures")
        .join(name)
}

/// A model that `npm test` downloads: SmolLM2-135M-Instruct, or mimi.
pub fn real_model(name: &str) -> Checkpoint {
    let default = Path::new(env!("CARGO_MANIFEST_DIR")).join("../target/models");
    let path = std::env::var_os("HEXQUANT_TEST_MODELS")
        .map_or(default, PathBuf::from)
        .join(name);
    assert!(
        path.is_dir(),
        "{} is missing: `npm test` downloads it",
        path.display()
    );
    open_files(read_files(&path)).unwrap()
}

pub fn corpus(name: &str, bytes: impl Into<Vec<u8>>) -> Corpus {
    Corpus::new(&[MemoryFile::new(name, bytes)])
}

pub fn built_in_text() -> Corpus {
    Corpus::new(&[block_on(BuiltIn::default().calibration(false)).unwrap()])
}

pub fn held_out_text() -> Corpus {
    Corpus::new(&[block_on(BuiltIn::default().held_out(false)).unwrap()])
}

pub fn held_out_speech(samples: usize) -> Vec<f32> {
    let file = block_on(BuiltIn::default().held_out(true)).unwrap();
    block_on(AudioReader::from_source(&*file, 24_000))
        .unwrap()
        .read(2000 + samples)
        .unwrap()[2000..][..samples]
        .to_vec()
}

pub fn read_files(folder: &Path) -> Files {
    let paths = folder
        .read_dir()
        .unwrap()
        .map(|entry| entry.unwrap().path())
        .filter(|path| path.is_file());
    paths
        .map(|path| {
            (
                path.file_name().unwrap().to_str().unwrap().into(),
                std::fs::read(&path).unwrap(),
            )
        })
        .collect()
}

pub fn open_files(files: Files) -> Result<Checkpoint> {
    let files = files.into_iter().map(|(name, bytes)| {
        (
            name.clone(),
            MemoryFile::new(&name, bytes) as Rc<dyn Source>,
        )
    });
    block_on(Checkpoint::open(Rc::new(FileList {
        name: "model".into(),
        files: files.collect(),
    })))
}

/// A random model of each other family and layout.
pub const FAMILIES: [&str; 7] = [
    "llama2",
    "mistral",
    "qwen2",
    "qwen3",
    "meta",
    "spinquant",
    "qlora",
];

/// `tied` is a small trained Llama. `untied` is random, sharded, and has awkward widths. See also [`FAMILIES`].
pub fn tiny(name: &str) -> Checkpoint {
    open_files(read_files(&fixture(name))).unwrap()
}

pub fn cpu() -> Arc<dyn Backend> {
    Arc::new(Cpu)
}

pub fn gpu(tiling: Tiling) -> Arc<dyn Backend> {
    Rc::new(block_on(Gpu::open(Some(tiling))).expect("a Vulkan driver, which `npm test` installs"))
}

/// A preset's name, or the text of a recipe.
pub fn recipe(text: &str) -> Recipe {
    if text.contains('=') {
        Recipe::from_toml(text, "test.toml")
    } else {
        Recipe::preset(text)
    }
    .unwrap()
}

/// A short calibration and no report.
pub fn quick(recipe_text: &str) -> Options {
    Options {
        windows: Windows {
            count: Some(8),
            len: Some(128),
        },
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
    let report_failure = block_on(quantize(backend, checkpoint, options, &workspace, &|_| ()))?;
    assert!(report_failure.is_none(), "{report_failure:?}");
    Ok(workspace.file(DRAFT).bytes.take())
}

pub fn open_artifact(bytes: Vec<u8>) -> Result<Artifact> {
    block_on(Artifact::open(MemoryFile::new("test.hexq", bytes)))
}

pub fn quantized(checkpoint: &Checkpoint, options: &Options) -> Artifact {
    open_artifact(quantized_bytes(cpu(), checkpoint, options).unwrap()).unwrap()
}

pub fn held_out(artifact: &Artifact, count: usize, len: usize) -> Vec<Passage> {
    let tokenizer = block_on(artifact.tokenizer()).unwrap();
    let windows = block_on(held_out_text().windows(
        &tokenizer,
        Windows {
            count: Some(count),
            len: Some(len),
        },
        0,
        len,
    ));
    windows.unwrap().into_iter().map(Passage::whole).collect()
}

pub fn score(backend: Arc<dyn Backend>, artifact: &Artifact, reference: &Checkpoint) -> Quality {
    let windows = &held_out(artifact, 16, 128);
    block_on(
        Evaluation {
            backend,
            artifact,
            reference,
            windows,
            on_progress: &|_| (),
        }
        .simulate(None),
    )
    .unwrap()
}

pub fn random(seed: u64) -> ChaCha8Rng {
    ChaCha8Rng::seed_from_u64(seed)
}

/// Roughly normal, with unit variance.
pub fn noise(seed: u64, len: usize) -> Vec<f32> {
    let mut random = random(seed);
    (0..len)
        .map(|_| (0..3).map(|_| random.random_range(-1.0..1.0)).sum::<f32>())
        .collect()
}

pub fn largest_difference(a: &[f32], b: &[f32]) -> f32 {
    assert_eq!(a.len(), b.len());
    assert!(a.iter().chain(b).all(|value| value.is_finite()));
    a.iter()
        .zip(b)
        .map(|(a, b)| (a - b).abs())
        .fold(0.0, f32::max)
}

/// Signal to noise, in decibels.
pub fn sqnr(expected: &[f32], found: &[f32]) -> f64 {
    assert_eq!(expected.len(), found.len());
    hexquant_core::runtime::decibels(expected, found)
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

/// Edits one of a model's JSON files.
pub fn edit_json(files: &mut Files, name: &str, edit: impl FnOnce(&mut serde_json::Value)) {
    let mut value = serde_json::from_slice(&files[name]).unwrap();
    edit(&mut value);
    files.insert(name.into(), value.to_string().into_bytes());
}

/// The bytes of one tensor inside a safetensors file.
pub fn tensor_bytes<'a>(file: &'a mut [u8], name: &str) -> &'a mut [u8] {
    let (header_len, metadata) = safetensors::SafeTensors::read_metadata(file).unwrap();
    let (start, end) = metadata.info(name).unwrap().data_offsets;
    &mut file[8 + header_len..][start..end]
}
