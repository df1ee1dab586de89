//! Generates text, a piece at a time.

use std::collections::VecDeque;

use rand::SeedableRng;
use rand::rngs::ChaCha8Rng;
use serde::{Deserialize, Serialize};
use tokenizers::DecodeStream;

use super::context::{check_prompt_fits, longest_context};
use super::sampler::{discourage, discourages, sample};
use super::speculation::Guesser;
use super::{Logits, Prompt, Step, Tree};
use crate::text::{ChatOptions, Sampling, Tokenizer};
use crate::{Result, ensure, error};

const DEFAULT_MAX_TOKENS: usize = 256;

/// Each setting of [`Sampling`] that is left as `None` follows the model's `generation_config.json`.
#[derive(Clone, Copy, Debug, Deserialize)]
#[serde(default, rename_all = "camelCase")]
#[cfg_attr(test, derive(ts_rs::TS), ts(optional_fields))]
pub struct GenerationOptions {
    #[cfg_attr(test, ts(as = "Option<_>"))]
    pub max_tokens: usize,
    pub temperature: Option<f32>,
    pub top_k: Option<usize>,
    pub top_p: Option<f32>,
    pub min_p: Option<f32>,
    pub repetition_penalty: Option<f32>,
    #[cfg_attr(test, ts(as = "Option<_>"))]
    pub seed: u64,
    /// Asks a model that can think aloud to answer at once.
    #[cfg_attr(test, ts(as = "Option<_>"))]
    pub no_think: bool,
    /// The most tokens to guess ahead, in place of what suits the device. On the HTP it changes no token.
    #[cfg_attr(test, ts(skip))]
    pub speculate: Option<usize>,
}

impl Default for GenerationOptions {
    fn default() -> Self {
        Self {
            max_tokens: DEFAULT_MAX_TOKENS,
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

    /// The model's own settings, with those that these options give in their place.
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
#[cfg_attr(test, derive(ts_rs::TS))]
pub enum StopReason {
    /// The model ended its reply.
    End,
    MaxTokens,
    ContextFull,
}

/// One reply in the making. [`Generation::next`] gives its text, a piece at a time.
pub struct Generation {
    options: GenerationOptions,
    sampling: Sampling,
    /// The prompt, and the reply so far.
    tokens: Vec<u32>,
    /// How many tokens the model has seen.
    position: usize,
    /// The last step chose these tokens, and they have not been given out yet.
    chosen: VecDeque<u32>,
    /// These logits chose the latest token.
    logits: Vec<f32>,
    generated: usize,
    steps: usize,
    /// How many guesses in a row have been right.
    streak: usize,
    stop_tokens: Vec<u32>,
    decoder: DecodeStream,
    /// A fresh decoder, to start again from after an invalid byte.
    blank_decoder: DecodeStream,
    /// How many of the tokens have become text.
    decoded: usize,
    random: ChaCha8Rng,
    pub stop_reason: Option<StopReason>,
}

impl Generation {
    pub fn from_prompt(
        tokenizer: &Tokenizer,
        prompt: &Prompt,
        options: GenerationOptions,
    ) -> Result<Self> {
        let tokens = prompt.encode(tokenizer, &options)?;
        Self::new(tokenizer, tokens, options)
    }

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
            logits: Vec::new(),
            steps: 0,
            streak: 0,
            position: 0,
            generated: 0,
            stop_tokens: tokenizer.chat.stop_tokens.clone(),
            random: ChaCha8Rng::seed_from_u64(options.seed),
            stop_reason: None,
        })
    }

    /// The context to open the model with: enough for the prompt and the reply, within what the model can do.
    pub fn context_needed(&self, max_positions: usize) -> Result<usize> {
        let prompt = self.tokens.len();
        let limit = longest_context(max_positions);
        ensure!(
            prompt <= limit,
            Input,
            "the prompt has {prompt} tokens, and the limit is {limit}. Shorten it."
        );
        Ok(prompt.saturating_add(self.options.max_tokens).min(limit))
    }

    /// Refuses a prompt that a cache of `context` positions can't hold.
    pub fn check_fits(&self, context: usize) -> Result<()> {
        check_prompt_fits(self.prompt_len(), context)
    }

    pub fn prompt_len(&self) -> usize {
        self.tokens.len() - self.generated
    }

    /// The reply's tokens so far.
    pub fn generated(&self) -> usize {
        self.generated
    }

    /// The model's steps so far, the prompt's included.
    pub fn steps(&self) -> usize {
        self.steps
    }

    /// Skips as much of the prompt as the model's cache holds already.
    pub(super) fn reuse(&mut self, cached: &[u32]) {
        // The last token always runs, because its logits choose the reply's first token.
        let skippable = &self.tokens[..self.tokens.len() - 1];
        let pairs = cached.iter().zip(skippable);
        self.position = pairs.take_while(|(a, b)| a == b).count();
    }

    /// The tokens of the prompt and the reply that the model's cache holds.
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
                let token = self.next_token(model).await?;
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

    /// Adds one token to the reply. The model runs only if the last step's tokens have all been given out.
    async fn next_token(&mut self, model: &mut dyn Step) -> Result<u32> {
        if self.chosen.is_empty() {
            self.step(model).await?;
        }
        let token = self.chosen.pop_front().expect("a step chooses a token");
        self.tokens.push(token);
        self.generated += 1;
        Ok(token)
    }

    /// The text that this token completes, if any.
    fn decode(&mut self, token: u32) -> Result<Option<String>> {
        if let Ok(text) = self.decoder.step(&[token]) {
            return Ok(text);
        }
        // With byte fallback, a stray byte spoils the characters before it too. Those have been given out already, so
        // decoding starts afresh from the first token that has not become text.
        self.decoder = self.blank_decoder.clone();
        let text = self.decoder.step(&self.tokens[self.decoded..]);
        text.map_err(|cause| error!(Input, "the tokenizer failed: {cause}"))
    }

    /// Runs the prompt, or else the last token with any guesses after it, and chooses one token or more.
    async fn step(&mut self, model: &mut dyn Step) -> Result<()> {
        if self.steps == 0 {
            let unseen = &self.tokens[self.position..];
            let logits = model.step(self.position, unseen, Logits::Last).await?;
            self.choose(logits);
        } else {
            self.check_guesses(model).await?;
        }
        // The model has seen every chosen token but the last.
        self.position = self.tokens.len() + self.chosen.len() - 1;
        self.steps += 1;
        Ok(())
    }

    /// Each token is drawn as it would be alone, so a guess only saves steps.
    async fn check_guesses(&mut self, model: &mut dyn Step) -> Result<()> {
        let tree = self.guesses(model);
        let position = self.position;
        // A token that was far behind can win if those ahead of it are discouraged.
        let temperature = if discourages(&self.sampling) {
            1.0
        } else {
            self.sampling.temperature
        };
        let mut row = Tree::ROOT;
        let mut follow = |logits| {
            let token = self.choose(logits);
            let mut guesses = tree.children(row);
            row = guesses.find(|&guess| tree.tokens()[guess] == token)?;
            Some(row)
        };
        model
            .check(position, &tree, temperature, &mut follow)
            .await?;

        let were_all_right = self.chosen.len() > tree.guess_count();
        self.streak = if were_all_right {
            self.streak + tree.guess_count()
        } else {
            0
        };
        Ok(())
    }

    fn choose(&mut self, mut logits: Vec<f32>) -> u32 {
        let written = [&self.tokens[..], self.chosen.make_contiguous()];
        discourage(&mut logits, &self.sampling, &written);
        let token = sample(&logits, &self.sampling, &mut self.random);
        self.chosen.push_back(token);
        self.logits = logits;
        token
    }

    fn guesses(&self, model: &dyn Step) -> Tree {
        let guesser = Guesser {
            table: model.successors(),
            text: &self.tokens,
            logits: &self.logits,
        };
        let count = match self.options.speculate {
            Some(asked) => asked.min(model.guesses().most),
            None => guesser.worthwhile(model.guesses(), self.streak),
        };
        let context_room = model.context() - self.tokens.len();
        // A step chooses one token more than it has right guesses.
        let reply_room = self.options.max_tokens - self.generated - 1;
        guesser.tree(count, context_room.min(reply_room))
    }
}
