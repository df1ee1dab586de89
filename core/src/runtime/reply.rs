//! Streams a whole reply to a listener, and times it.
//!
//! WebAssembly has no clock, so this module is left out there. A page pulls each piece with [`Generation::next`].

use std::time::{Duration, Instant};

use super::{Conversation, Generation, GenerationOptions, Step, StopReason};
use crate::Result;
use crate::text::Tokenizer;

/// A rate is divided by at least this, since a reply may end with its first piece.
const LEAST_SECONDS: f32 = 1e-9;

/// A finished reply, and its figures.
#[derive(Clone, Debug)]
pub struct Reply {
    pub text: String,
    /// This is `None` if the listener stopped the reply.
    pub stop_reason: Option<StopReason>,
    pub tokens: usize,
    /// The model takes fewer steps than there are tokens, where guesses were right.
    pub steps: usize,
    /// How many of the oldest exchanges were dropped to make room for the reply.
    pub forgotten: usize,
    pub time_to_first_token: Duration,
    /// The rate leaves out the first piece of text, which waits for the prompt.
    pub tokens_per_second: f32,
}

/// How far a reply had come at one moment.
#[derive(Clone, Copy)]
struct Progress {
    elapsed: Duration,
    tokens: usize,
}

impl Progress {
    fn now(start: Instant, generation: &Generation) -> Self {
        Self {
            elapsed: start.elapsed(),
            tokens: generation.generated(),
        }
    }

    fn tokens_per_second_since(self, earlier: Self) -> f32 {
        let tokens = self.tokens - earlier.tokens;
        let seconds = (self.elapsed - earlier.elapsed).as_secs_f32();
        tokens as f32 / seconds.max(LEAST_SECONDS)
    }
}

impl Generation {
    /// Gives `on_text` each piece of the reply in whole characters, until the reply ends or `on_text` returns false.
    /// The device rests afterwards, even if a step failed.
    pub async fn stream(
        &mut self,
        model: &mut dyn Step,
        on_text: impl FnMut(&str) -> bool,
    ) -> Result<Reply> {
        self.check_fits(model.context())?;
        let reply = self.stream_without_rest(model, on_text).await;
        model.rest();
        reply
    }

    async fn stream_without_rest(
        &mut self,
        model: &mut dyn Step,
        mut on_text: impl FnMut(&str) -> bool,
    ) -> Result<Reply> {
        let start = Instant::now();
        let mut first_piece = None;
        let mut text = String::new();
        while let Some(piece) = self.next(model).await? {
            first_piece.get_or_insert_with(|| Progress::now(start, self));
            text += &piece;
            if !on_text(&piece) {
                break;
            }
        }
        let end = Progress::now(start, self);
        let first_piece = first_piece.unwrap_or(end);
        Ok(Reply {
            text,
            stop_reason: self.stop_reason,
            tokens: end.tokens,
            steps: self.steps(),
            forgotten: 0,
            time_to_first_token: first_piece.elapsed,
            tokens_per_second: end.tokens_per_second_since(first_piece),
        })
    }
}

impl Conversation {
    /// Takes one whole turn: it makes room for the question, streams the reply, and records the exchange.
    /// Every turn must use the same model, whose cache holds the earlier turns.
    pub async fn reply(
        &mut self,
        tokenizer: &Tokenizer,
        model: &mut dyn Step,
        question: &str,
        options: GenerationOptions,
        on_text: impl FnMut(&str) -> bool,
    ) -> Result<Reply> {
        let (mut generation, forgotten) =
            self.ask(tokenizer, model.context(), question, options)?;
        let reply = generation.stream(model, on_text).await?;
        self.record(&generation, question, &reply.text);
        Ok(Reply { forgotten, ..reply })
    }
}
