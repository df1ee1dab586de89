//! Counts the tokens that a step gives in chat, when the simulator guesses ahead as the HTP does.

use std::path::Path;

use async_trait::async_trait;
use hexquant_core::Result;
use hexquant_core::export::onnx::{DECODE_TOKENS, HEAD_TOKENS};
use hexquant_core::runtime::{Generation, GenerationOptions, Guesses, Logits, Prompt, Step};
use hexquant_qnn::{Device, Model, Settings};

/// These everyday questions are model-written, one to a line.
const QUESTIONS: &str = include_str!("questions.txt");
const CONTEXT: usize = 512;

struct Counted {
    simulator: Box<dyn Step>,
    decode_steps: usize,
    /// These steps check more guesses than a decode step has room for, and so cost more.
    long_steps: usize,
}

#[async_trait(?Send)]
impl Step for Counted {
    fn context(&self) -> usize {
        self.simulator.context()
    }

    fn guesses(&self) -> Guesses {
        Guesses {
            free: DECODE_TOKENS - 1,
            most: HEAD_TOKENS - 1,
        }
    }

    async fn step(&mut self, position: usize, tokens: &[u32], logits: Logits) -> Result<Vec<f32>> {
        let is_prompt = position == 0;
        if !is_prompt && tokens.len() <= DECODE_TOKENS {
            self.decode_steps += 1;
        } else if !is_prompt {
            self.long_steps += 1;
        }
        self.simulator.step(position, tokens, logits).await
    }
}

pub async fn count(path: &Path, temperature: Option<f32>) -> Result<()> {
    let settings = Settings {
        device: Device::Cpu,
        ..Settings::default()
    };
    let model = Model::open(path, settings)?;
    let tokenizer = model.artifact.tokenizer().await?;
    let mut counted = Counted {
        simulator: model.language(CONTEXT)?,
        decode_steps: 0,
        long_steps: 0,
    };
    let options = GenerationOptions {
        temperature,
        ..GenerationOptions::default()
    };

    let mut tokens = 0;
    for question in QUESTIONS.lines() {
        let prompt = Prompt::question(None, question);
        let mut generation = Generation::from_prompt(&tokenizer, &prompt, options)?;
        while generation.next(&mut counted).await?.is_some() {}
        // The prompt's own step gives the first token.
        tokens += generation.generated().saturating_sub(1);
    }

    let steps = counted.decode_steps + counted.long_steps;
    println!(
        "{:.2} tokens a step: {tokens} tokens in {} decode steps and {} long ones",
        tokens as f64 / steps as f64,
        counted.decode_steps,
        counted.long_steps
    );
    Ok(())
}
