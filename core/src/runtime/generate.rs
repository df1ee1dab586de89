//! Generates text, a piece at a time.

use rand::SeedableRng;
use rand::rngs::ChaCha8Rng;
use serde::{Deserialize, Serialize};
use tokenizers::DecodeStream;

use super::sampler::sample;
use super::{Logits, Step};
use crate::text::{MAX_WINDOW_LEN, Tokenizer};
use crate::{Result, ensure, error};

#[derive(Clone, Copy, Debug, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct GenerationOptions {
    pub max_tokens: usize,
    /// Zero always takes the likeliest token.
    pub temperature: f32,
    pub seed: u64,
}

impl Default for GenerationOptions {
    fn default() -> Self {
        Self { max_tokens: 256, temperature: 0.0, seed: 0 }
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
    /// The tokens that the model has yet to see: the prompt, and then each new token.
    pending: Vec<u32>,
    position: usize,
    generated: usize,
    stop_tokens: Vec<u32>,
    decoder: DecodeStream,
    random: ChaCha8Rng,
    pub stop_reason: Option<StopReason>,
}

impl Generation {
    pub fn new(tokenizer: &Tokenizer, prompt: Vec<u32>, options: GenerationOptions) -> Result<Self> {
        ensure!(!prompt.is_empty(), Input, "the prompt is empty");
        ensure!(
            options.temperature >= 0.0 && options.temperature.is_finite(),
            Input,
            "the temperature must be 0 or more"
        );
        Ok(Self {
            options,
            decoder: tokenizer.decoder(&prompt),
            pending: prompt,
            position: 0,
            generated: 0,
            stop_tokens: tokenizer.chat.stop_tokens.clone(),
            random: ChaCha8Rng::seed_from_u64(options.seed),
            stop_reason: None,
        })
    }

    /// The context to open the model with: enough for the prompt and the reply, within what the model can do.
    pub fn context_needed(&self, max_positions: usize) -> Result<usize> {
        let (prompt, limit) = (self.pending.len(), max_positions.min(MAX_WINDOW_LEN));
        ensure!(prompt <= limit, Input, "the prompt has {prompt} tokens, and the limit is {limit}. Shorten it.");
        Ok(prompt.saturating_add(self.options.max_tokens).min(limit))
    }

    pub fn generated(&self) -> usize {
        self.generated
    }

    /// The next piece of text, in whole characters, or `None` once there is a [`Generation::stop_reason`].
    pub async fn next(&mut self, model: &mut dyn Step) -> Result<Option<String>> {
        while self.stop_reason.is_none() {
            if self.generated == self.options.max_tokens {
                self.stop_reason = Some(StopReason::MaxTokens);
            } else if self.position + self.pending.len() > model.context() {
                self.stop_reason = Some(StopReason::ContextFull);
            } else {
                let mut logits = model.step(self.position, &self.pending, Logits::Last).await?;
                let token = sample(&mut logits, self.options.temperature, &mut self.random);
                self.position += self.pending.len();
                (self.pending, self.generated) = (vec![token], self.generated + 1);
                if self.stop_tokens.contains(&token) {
                    self.stop_reason = Some(StopReason::End);
                } else if let Some(text) =
                    self.decoder.step(&[token]).map_err(|cause| error!(Input, "the tokenizer failed: {cause}"))?
                {
                    return Ok(Some(text));
                }
            }
        }
        Ok(None)
    }
}
