//! Many turns on one KV cache. Each turn runs only the tokens that the cache lacks.

use super::context::check_prompt_fits;
use super::prompt::Exchange;
use super::{Generation, GenerationOptions, Prompt};
use crate::Result;
use crate::text::Tokenizer;

pub struct Conversation {
    system: Option<String>,
    /// The exchanges that are still remembered, oldest first.
    exchanges: Vec<Exchange>,
    /// The tokens that the last turn left in the model's cache.
    cached: Vec<u32>,
}

/// A prompt that leaves out enough of the oldest exchanges to make room for a reply.
struct FittedPrompt {
    tokens: Vec<u32>,
    forgotten: usize,
}

impl Conversation {
    pub fn new(system: Option<&str>) -> Self {
        Self {
            system: system.map(String::from),
            exchanges: Vec::new(),
            cached: Vec::new(),
        }
    }

    /// Forgets all but the system message.
    pub fn reset(&mut self) {
        self.exchanges.clear();
    }

    /// Starts a reply, and says how many of the oldest exchanges were forgotten to make room for it.
    /// A question that can't fit changes nothing.
    pub fn ask(
        &mut self,
        tokenizer: &Tokenizer,
        context: usize,
        question: &str,
        options: GenerationOptions,
    ) -> Result<(Generation, usize)> {
        let prompt = self.fit(tokenizer, context, question, &options)?;
        check_prompt_fits(prompt.tokens.len(), context)?;
        let mut generation = Generation::new(tokenizer, prompt.tokens, options)?;
        // The reply overwrites the cache, so nothing is known of the cache until the reply is recorded.
        let cached = std::mem::take(&mut self.cached);
        generation.reuse(&cached);
        self.exchanges.drain(..prompt.forgotten);
        Ok((generation, prompt.forgotten))
    }

    /// Records an exchange, however its reply ended.
    pub fn record(&mut self, generation: &Generation, question: &str, answer: &str) {
        self.exchanges.push(Exchange {
            question: question.into(),
            answer: answer.into(),
        });
        self.cached = generation.cached().to_vec();
    }

    fn fit(
        &self,
        tokenizer: &Tokenizer,
        context: usize,
        question: &str,
        options: &GenerationOptions,
    ) -> Result<FittedPrompt> {
        let forgetting = |forgotten: usize| -> Result<FittedPrompt> {
            let remembered = &self.exchanges[forgotten..];
            let prompt = Prompt::follow_up(self.system.as_deref(), remembered, question);
            let tokens = prompt.encode(tokenizer, options)?;
            Ok(FittedPrompt { tokens, forgotten })
        };
        let exchanges = self.exchanges.len();

        // The system message and the question always stay, so only the rest of the context is shared out.
        // The reply is promised at most a quarter of that.
        let fixed_len = forgetting(exchanges)?.tokens.len();
        let room = context.saturating_sub(fixed_len);
        let reply_room = options.max_tokens.min(room / 4);
        let full_len = fixed_len + room - reply_room;

        let mut prompt = forgetting(0)?;
        if prompt.tokens.len() <= full_len {
            return Ok(prompt);
        }
        // After forgetting, the model must run all the rest again. Freeing half of the room spares the next turn that.
        let half_full_len = fixed_len + room / 2;
        while prompt.forgotten < exchanges {
            // The question is likely about the last exchange, so that one goes only if it does not fit.
            let only_last_is_left = prompt.forgotten + 1 == exchanges;
            let limit = if only_last_is_left {
                full_len
            } else {
                half_full_len
            };
            if prompt.tokens.len() <= limit {
                break;
            }
            prompt = forgetting(prompt.forgotten + 1)?;
        }
        Ok(prompt)
    }
}
