//! Many turns on one KV cache. Each turn runs only the tokens that the cache lacks.

use super::{Generation, GenerationOptions};
use crate::text::{Message, Tokenizer};
use crate::{Result, ensure};

pub struct Conversation {
    system: Option<Message>,
    /// Questions and answers, in turn.
    turns: Vec<Message>,
    cached: Vec<u32>,
}

impl Conversation {
    pub fn new(system: Option<&str>) -> Self {
        Self {
            system: system.map(|text| Message::new("system", text)),
            turns: Vec::new(),
            cached: Vec::new(),
        }
    }

    pub fn reset(&mut self) {
        self.turns.clear();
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
        let question = Message::new("user", question);
        let exchanges = self.turns.len() / 2;
        let prompt = |forgotten: usize| {
            let messages = self
                .system
                .iter()
                .chain(&self.turns[2 * forgotten..])
                .chain([&question]);
            tokenizer.encode_chat(&Vec::from_iter(messages.cloned()), &options.chat())
        };
        // The system prompt and the question always stay, so only the rest of the context is shared out.
        let fixed = prompt(exchanges)?.len();
        let room = context.saturating_sub(fixed);
        let for_history = room - options.max_tokens.min(room / 4);
        let mut forgotten = 0;
        let mut tokens = prompt(0)?;
        if tokens.len() > fixed + for_history {
            // Forgetting means running all the rest again, so it frees enough that the next turn need not.
            // The last exchange, which the question is likely about, goes only if it does not fit.
            let limit = |forgotten| {
                fixed
                    + if forgotten + 1 == exchanges {
                        for_history
                    } else {
                        room / 2
                    }
            };
            while forgotten < exchanges && tokens.len() > limit(forgotten) {
                forgotten += 1;
                tokens = prompt(forgotten)?;
            }
        }
        let len = tokens.len();
        ensure!(
            len <= context,
            Input,
            "the prompt has {len} tokens, and the context holds {context}. Shorten it, or use a longer context."
        );
        let mut generation = Generation::new(tokenizer, tokens, options)?;
        generation.reuse(&std::mem::take(&mut self.cached));
        self.turns.drain(..2 * forgotten);
        Ok((generation, forgotten))
    }

    /// Records an exchange, however its reply ended.
    pub fn record(&mut self, generation: &Generation, question: &str, answer: &str) {
        self.turns.extend([
            Message::new("user", question),
            Message::new("assistant", answer),
        ]);
        self.cached = generation.cached().to_vec();
    }
}
