//! Our float model, tokenizer and template against `transformers`. The scripts in `fixtures` made the golden files.

use std::rc::Rc;

use hexquant_core::backend::Backend;
use hexquant_core::backend::gpu::Tiling;
use hexquant_core::checkpoint::Checkpoint;
use hexquant_core::interpreter::{Interpreter, Loader};
use hexquant_core::models::Transforms;
use hexquant_core::text::{ChatOptions, Message, Tokenizer};
use pollster::block_on;
use safetensors::SafeTensors;
use serde::Deserialize;

use crate::support::*;

pub fn rotated() -> Transforms {
    Transforms {
        separate_gains: true,
        rotate_residual: true,
        rotate_feed_forward: true,
        rotate_keys: true,
        share_table: true,
        ..Transforms::default()
    }
}

#[derive(Deserialize)]
struct Details {
    text: String,
    tokens: Vec<u32>,
    chat: Vec<Message>,
    chat_tokens: Vec<u32>,
    stride: usize,
}

pub fn float_logits(
    backend: Arc<dyn Backend>,
    checkpoint: &Checkpoint,
    transforms: Transforms,
    tokens: &[u32],
) -> Vec<f32> {
    let (graph, loader) = (
        Rc::new(checkpoint.config.graph(&transforms)),
        Loader::new(&*backend, checkpoint, 7),
    );
    let mut interpreter = Interpreter::float(backend.clone(), graph.clone());
    let mut frame = interpreter.start(
        0,
        block_on(loader.embed(&graph.weights[graph.embedding_weight()], tokens)).unwrap(),
    );
    for node in 1..graph.nodes.len() {
        block_on(interpreter.load_float(&loader, node..node + 1)).unwrap();
        interpreter.run(&mut frame, node + 1, None);
        interpreter.unload();
    }
    block_on(backend.read(frame.output(&graph))).unwrap()
}

fn check(name: &str, checkpoint: &Checkpoint, backends: &[Arc<dyn Backend>]) {
    let mut file = std::fs::read(fixture(&format!("{name}.golden.safetensors"))).unwrap();
    let metadata = SafeTensors::read_metadata(&file)
        .unwrap()
        .1
        .metadata()
        .clone()
        .unwrap();
    let golden: Details = serde_json::from_str(&metadata["details"]).unwrap();
    let expected: Vec<f32> = bytemuck::pod_collect_to_vec(tensor_bytes(&mut file, "logits"));

    let tokenizer = block_on(Tokenizer::read(checkpoint)).unwrap();
    assert_eq!(
        tokenizer.encode_document(&golden.text).unwrap(),
        golden.tokens,
        "{name}"
    );
    assert_eq!(
        tokenizer
            .encode_chat(&golden.chat, &ChatOptions::prompt())
            .unwrap(),
        golden.chat_tokens,
        "{name}"
    );
    let mut decoder = tokenizer.decoder(&golden.tokens[..8]);
    let decoded: String = golden.tokens[8..]
        .iter()
        .filter_map(|&token| decoder.step(&[token]).unwrap())
        .collect();
    assert!(
        decoded.len() > 100 && golden.text.ends_with(&decoded),
        "{name}: {decoded:?}"
    );
    for backend in backends {
        for transforms in [
            Transforms::default(),
            rotated(),
            Transforms {
                separate_gains: false,
                ..rotated()
            },
        ] {
            let logits = float_logits(
                backend.clone(),
                checkpoint,
                transforms.clone(),
                &golden.tokens,
            );
            let difference = largest_difference(
                &expected,
                &Vec::from_iter(logits.into_iter().step_by(golden.stride)),
            );
            println!(
                "{name} on {}, {transforms:?}: {difference:e}",
                backend.info().backend
            );
            assert!(
                difference < 1e-3,
                "{name}, {transforms:?}: logits differ by {difference}"
            );
        }
    }
}

#[test]
fn tiny_models_match_transformers_before_and_after_rotation() {
    let backends = [cpu(), gpu(Tiling::Registers), gpu(Tiling::Workgroup)];
    check("tied", &tiny("tied"), &backends);
    check("untied", &tiny("untied"), &backends);
}

#[test]
fn every_family_and_layout_matches_pytorch() {
    let backends = [cpu(), gpu(Tiling::Registers)];
    FAMILIES
        .iter()
        .for_each(|name| check(name, &tiny(name), &backends));
}

#[test]
fn smollm2_matches_transformers_before_and_after_rotation() {
    check(
        "smollm2-135m",
        &real_model("SmolLM2-135M-Instruct"),
        &[cpu()],
    );
}
