//! The core's conversation, with its model, for callers that block.

use hexquant_core::Result;
use hexquant_core::runtime::{Conversation, GenerationOptions, Reply, Step};
use hexquant_core::text::Tokenizer;
use pollster::block_on;

/// Many turns on one KV cache. When the cache fills, the oldest exchanges are forgotten.
pub struct Chat {
    tokenizer: Tokenizer,
    model: Box<dyn Step>,
    conversation: Conversation,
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
        let model = &mut *self.model;
        let reply = self
            .conversation
            .reply(&self.tokenizer, model, question, options, on_text);
        block_on(reply)
    }

    /// Forgets all but the system message.
    pub fn reset(&mut self) {
        self.conversation.reset();
    }
}
