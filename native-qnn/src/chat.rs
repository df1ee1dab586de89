//! A conversation, streamed.

use std::time::{Duration, Instant};

use hexquant_core::Result;
use hexquant_core::runtime::{Conversation, Generation, GenerationOptions, Step, StopReason};
use hexquant_core::text::Tokenizer;
use pollster::block_on;

/// Many turns on one KV cache. When it fills, the oldest exchanges are forgotten.
pub struct Chat {
    tokenizer: Tokenizer,
    model: Box<dyn Step>,
    conversation: Conversation,
}

#[derive(Clone, Debug)]
pub struct Reply {
    pub text: String,
    /// `None` if the listener stopped it.
    pub stop_reason: Option<StopReason>,
    pub tokens: usize,
    /// Fewer than the tokens, where guesses were right.
    pub steps: usize,
    /// The oldest exchanges that were dropped to make room for it.
    pub forgotten: usize,
    pub time_to_first_token: Duration,
    /// After the first.
    pub tokens_per_second: f32,
}

impl Reply {
    /// Runs a generation to its end, or until `on_text` returns false.
    pub fn stream(
        generation: &mut Generation,
        model: &mut dyn Step,
        on_text: impl FnMut(&str) -> bool,
    ) -> Result<Self> {
        let reply = Self::stream_at_full_speed(generation, model, on_text);
        model.rest();
        reply
    }

    fn stream_at_full_speed(
        generation: &mut Generation,
        model: &mut dyn Step,
        mut on_text: impl FnMut(&str) -> bool,
    ) -> Result<Self> {
        let (start, mut first, mut text) = (Instant::now(), None, String::new());
        while let Some(piece) = block_on(generation.next(model))? {
            first.get_or_insert((start.elapsed(), generation.generated()));
            text += &piece;
            if !on_text(&piece) {
                break;
            }
        }
        let (tokens, elapsed) = (generation.generated(), start.elapsed());
        let (time_to_first_token, early) = first.unwrap_or((elapsed, tokens));
        let tokens_per_second =
            (tokens - early) as f32 / (elapsed - time_to_first_token).as_secs_f32().max(1e-9);
        let (stop_reason, steps) = (generation.stop_reason, generation.steps());
        Ok(Self {
            text,
            stop_reason,
            tokens,
            steps,
            forgotten: 0,
            time_to_first_token,
            tokens_per_second,
        })
    }
}

impl Chat {
    pub(crate) fn new(tokenizer: Tokenizer, model: Box<dyn Step>, system: Option<&str>) -> Self {
        Self {
            tokenizer,
            model,
            conversation: Conversation::new(system),
        }
    }

    /// Answers, giving `on_text` each piece in whole characters for as long as it returns true.
    pub fn reply(
        &mut self,
        question: &str,
        options: GenerationOptions,
        on_text: impl FnMut(&str) -> bool,
    ) -> Result<Reply> {
        let (mut generation, forgotten) =
            self.conversation
                .ask(&self.tokenizer, self.model.context(), question, options)?;
        let reply = Reply::stream(&mut generation, &mut *self.model, on_text)?;
        self.conversation.record(&generation, question, &reply.text);
        Ok(Reply { forgotten, ..reply })
    }

    /// Forgets all but the system message.
    pub fn reset(&mut self) {
        self.conversation.reset();
    }
}
