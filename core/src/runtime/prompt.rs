//! What a model is asked, and how that becomes tokens.

use super::GenerationOptions;
use crate::Result;
use crate::text::{Message, Tokenizer};

#[derive(Clone, Debug)]
pub enum Prompt {
    /// The messages go through the model's chat template.
    Messages(Vec<Message>),
    /// The model continues the text as it is.
    Raw(String),
}

impl Prompt {
    /// A question, after the system message if there is one.
    pub fn question(system: Option<&str>, question: &str) -> Self {
        Self::follow_up(system, &[], question)
    }

    /// A question, after the system message and the earlier exchanges of a conversation.
    pub(super) fn follow_up(system: Option<&str>, earlier: &[Exchange], question: &str) -> Self {
        let mut messages = Vec::new();
        if let Some(system) = system {
            messages.push(Message::new("system", system));
        }
        for exchange in earlier {
            messages.push(Message::new("user", &exchange.question));
            messages.push(Message::new("assistant", &exchange.answer));
        }
        messages.push(Message::new("user", question));
        Self::Messages(messages)
    }

    pub fn encode(&self, tokenizer: &Tokenizer, options: &GenerationOptions) -> Result<Vec<u32>> {
        match self {
            Self::Messages(messages) => tokenizer.encode_chat(messages, &options.chat()),
            Self::Raw(text) => tokenizer.encode_document(text),
        }
    }
}

/// One of the user's messages, and the model's reply to it.
pub(super) struct Exchange {
    pub question: String,
    pub answer: String,
}
