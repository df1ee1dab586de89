//! Generates text, a piece at a time.

use std::collections::VecDeque;

use rand::SeedableRng;
use rand::rngs::ChaCha8Rng;
use serde::{Deserialize, Serialize};
use tokenizers::DecodeStream;

use super::sampler::{discourage, sample};
use super::speculation::guess;
use super::{Logits, Step};
use crate::text::{ChatOptions, MAX_WINDOW_LEN, Sampling, Tokenizer};
use crate::{Result, ensure, error};

/// Each setting of [`Sampling`] that is left as `None` follows the model's `generation_config.json`.
#[derive(Clone, Copy, Debug, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct GenerationOptions {
    pub max_tokens: usize,
    pub temperature: Option<f32>,
    pub top_k: Option<usize>,
    pub top_p: Option<f32>,
    pub min_p: Option<f32>,
    pub repetition_penalty: Option<f32>,
    pub seed: u64,
    /// Asks a model that can think aloud to answer at once.
    pub no_think: bool,
    /// The most tokens to guess ahead, in place of what suits the device. On the HTP it changes no token.
    pub speculate: Option<usize>,
}

impl Default for GenerationOptions {
    fn default() -> Self {
        Self {
            max_tokens: 256,
            temperature: None,
            top_k: None,
            top_p: None,
            min_p: None,
            repetition_penalty: None,
            seed: 0,
            no_think: false,
            speculate: None,
        }
    }
}

impl GenerationOptions {
    pub fn validate(&self) -> Result<()> {
        self.over(&Sampling::default()).validate()
    }

    /// What the chat template is told for a prompt with these options.
    pub fn chat(&self) -> ChatOptions {
        ChatOptions {
            no_think: self.no_think,
            ..ChatOptions::prompt()
        }
    }

    fn over(&self, models: &Sampling) -> Sampling {
        Sampling {
            temperature: self.temperature.unwrap_or(models.temperature),
            top_k: self.top_k.unwrap_or(models.top_k),
            top_p: self.top_p.unwrap_or(models.top_p),
            min_p: self.min_p.unwrap_or(models.min_p),
            repetition_penalty: self.repetition_penalty.unwrap_or(models.repetition_penalty),
            ..models.clone()
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "kebab-case")]
pub enum StopReason {
    /// The model ended its reply.
    End,
    MaxTokens,
    ContextFull,
}

pub struct Generation {
    options: GenerationOptions,
    sampling: Sampling,
    /// The prompt, and the reply so far.
    tokens: Vec<u32>,
    /// How many tokens the model has seen.
    position: usize,
    /// Chosen in the last step, and yet to be given out.
    chosen: VecDeque<u32>,
    generated: usize,
    steps: usize,
    stop_tokens: Vec<u32>,
    decoder: DecodeStream,
    /// One that has seen nothing.
    blank_decoder: DecodeStream,
    /// How many of the tokens have become text.
    decoded: usize,
    random: ChaCha8Rng,
    pub stop_reason: Option<StopReason>,
}

impl Generation {
    pub fn new(
        tokenizer: &Tokenizer,
        prompt: Vec<u32>,
        options: GenerationOptions,
    ) -> Result<Self> {
        ensure!(!prompt.is_empty(), Input, "the prompt is empty");
        let sampling = options.over(&tokenizer.chat.sampling);
        sampling.validate()?;
        Ok(Self {
            options,
            sampling,
            decoder: tokenizer.decoder(&prompt),
            blank_decoder: tokenizer.decoder(&[]),
            decoded: prompt.len(),
            tokens: prompt,
            chosen: VecDeque::new(),
            steps: 0,
            position: 0,
            generated: 0,
            stop_tokens: tokenizer.chat.stop_tokens.clone(),
            random: ChaCha8Rng::seed_from_u64(options.seed),
            stop_reason: None,
        })
    }

    /// The context to open the model with: enough for the prompt and the reply, within what the model can do.
    pub fn context_needed(&self, max_positions: usize) -> Result<usize> {
        let (prompt, limit) = (self.tokens.len(), max_positions.min(MAX_WINDOW_LEN));
        ensure!(
            prompt <= limit,
            Input,
            "the prompt has {prompt} tokens, and the limit is {limit}. Shorten it."
        );
        Ok(prompt.saturating_add(self.options.max_tokens).min(limit))
    }

    pub fn generated(&self) -> usize {
        self.generated
    }

    /// The model's steps so far, the prompt's included.
    pub fn steps(&self) -> usize {
        self.steps
    }

    /// Skips as much of the prompt as the model's cache holds already.
    pub(super) fn reuse(&mut self, cached: &[u32]) {
        self.position = cached
            .iter()
            .zip(&self.tokens[..self.tokens.len() - 1])
            .take_while(|(a, b)| a == b)
            .count();
    }

    pub(super) fn cached(&self) -> &[u32] {
        &self.tokens[..self.position.min(self.tokens.len())]
    }

    /// The next piece of text, in whole characters, or `None` once there is a [`Generation::stop_reason`].
    pub async fn next(&mut self, model: &mut dyn Step) -> Result<Option<String>> {
        while self.stop_reason.is_none() {
            if self.generated == self.options.max_tokens {
                self.stop_reason = Some(StopReason::MaxTokens);
            } else if self.tokens.len() > model.context() {
                self.stop_reason = Some(StopReason::ContextFull);
            } else {
                if self.chosen.is_empty() {
                    self.step(model).await?;
                }
                let token = self.chosen.pop_front().expect("a step chooses a token");
                self.tokens.push(token);
                self.generated += 1;
                if self.stop_tokens.contains(&token) {
                    self.stop_reason = Some(StopReason::End);
                } else if let Some(text) = self.decode(token)? {
                    self.decoded = self.tokens.len();
                    return Ok(Some(text));
                }
            }
        }
        Ok(None)
    }

    /// With byte fallback, a stray byte spoils the characters before it too. Those are out already, so it starts afresh.
    fn decode(&mut self, token: u32) -> Result<Option<String>> {
        let text = self.decoder.step(&[token]).or_else(|_| {
            self.decoder = self.blank_decoder.clone();
            self.decoder.step(&self.tokens[self.decoded..])
        });
        text.map_err(|cause| error!(Input, "the tokenizer failed: {cause}"))
    }

    /// Each token is drawn as it would be alone, so a guess only saves steps. A wrong one's cache is overwritten later.
    async fn step(&mut self, model: &mut dyn Step) -> Result<()> {
        let room =
            (model.context() - self.tokens.len()).min(self.options.max_tokens - self.generated - 1);
        let most = self.options.speculate.unwrap_or(model.guesses()).min(room);
        let guessed = if most > 0 && self.position + 1 == self.tokens.len() {
            guess(&self.tokens, most)
        } else {
            Vec::new()
        };
        let (input, wanted) = (
            [&self.tokens[self.position..], &guessed].concat(),
            if guessed.is_empty() {
                Logits::Last
            } else {
                Logits::All
            },
        );
        let mut logits = model.step(self.position, &input, wanted).await?;
        let vocabulary = logits.len() / (guessed.len() + 1);
        for (index, logits) in logits.chunks_mut(vocabulary).enumerate() {
            discourage(logits, &self.sampling, &[&self.tokens, &guessed[..index]]);
            self.chosen
                .push_back(sample(logits, &self.sampling, &mut self.random));
            if self.chosen.back() != guessed.get(index) {
                break;
            }
        }
        (self.position, self.steps) = (self.tokens.len() + self.chosen.len() - 1, self.steps + 1);
        Ok(())
    }
}
