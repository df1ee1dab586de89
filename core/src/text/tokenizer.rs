//! A model's tokenizer, with its chat template.

use serde::Deserialize;
use tokenizers::{DecodeOptions, DecodeStream, EncodeOptions};

use super::{ChatConfig, Message};
use crate::checkpoint::{Checkpoint, require};
use crate::io::read_text;
use crate::{Result, ensure, error};

/// A Unicode noncharacter, which no real text holds. It marks where a special token that a user typed is split.
const SPLIT: char = '\u{fdd0}';

pub struct Tokenizer {
    /// The text of `tokenizer.json`.
    pub definition: String,
    pub chat: ChatConfig,
    inner: tokenizers::Tokenizer,
    special_tokens: Vec<String>,
}

impl Tokenizer {
    /// The definition and the chat settings, unparsed: all that a plan needs.
    pub async fn read_files(checkpoint: &Checkpoint) -> Result<(String, ChatConfig)> {
        let file = require(&*checkpoint.folder, "tokenizer.json").await?;
        Ok((read_text(&*file).await?, ChatConfig::read(&*checkpoint.folder).await?))
    }

    pub async fn read(checkpoint: &Checkpoint) -> Result<Self> {
        let (definition, chat) = Self::read_files(checkpoint).await?;
        Self::new(definition, chat, checkpoint.config.vocabulary_size())
            .map_err(|error| error.at(checkpoint.folder.name()))
    }

    pub fn new(definition: String, mut chat: ChatConfig, vocabulary_size: usize) -> Result<Self> {
        #[derive(Deserialize)]
        struct Definition {
            #[serde(default)]
            added_tokens: Vec<AddedToken>,
        }
        #[derive(Deserialize)]
        struct AddedToken {
            content: String,
            #[serde(default)]
            special: bool,
        }
        let unreadable = |cause: String| error!(Input, "tokenizer.json can't be read ({cause}). Download it again.");
        let added = serde_json::from_str::<Definition>(&definition).map_err(|cause| unreadable(cause.to_string()))?;
        let inner = tokenizers::from_str(&definition).map_err(|cause| unreadable(cause.to_string()))?;
        let tokens = inner.get_vocab(true).map(|(_, id)| id as usize + 1).max().unwrap_or(0);
        ensure!(
            tokens <= vocabulary_size,
            Input,
            "tokenizer.json has {tokens} tokens, but the model has {vocabulary_size}. Bring the model's own tokenizer."
        );
        chat.stop_tokens.extend(chat.eos_token.as_ref().and_then(|token| inner.token_to_id(token)));
        chat.stop_tokens.sort_unstable();
        chat.stop_tokens.dedup();
        let special_tokens = added.added_tokens.into_iter().filter(|token| token.special).map(|token| token.content);
        Ok(Self { definition, chat, inner, special_tokens: special_tokens.collect() })
    }

    /// The text's tokens and nothing more.
    pub fn encode(&self, text: &str) -> Result<Vec<u32>> {
        self.encode_with(text, EncodeOptions::no_specials())
    }

    /// The text as the start of a sequence, after the begin token if the model has one.
    pub fn encode_document(&self, text: &str) -> Result<Vec<u32>> {
        self.encode_with(text, EncodeOptions::default())
    }

    /// A conversation through the chat template, or as plain paragraphs for a model that has none.
    /// A special token inside a message stays text, so that nobody can type their way into another role.
    pub fn encode_chat(&self, messages: &[Message], prompt: bool) -> Result<Vec<u32>> {
        let defused = messages.iter().map(|message| {
            Message::new(&self.defuse(&message.role.trim().to_lowercase()), &self.defuse(&message.content))
        });
        let Some(text) = self.chat.render(&defused.collect::<Vec<_>>(), prompt)? else {
            let text = Vec::from_iter(messages.iter().map(|message| message.content.as_str())).join("\n\n");
            return self.encode_with(&text, EncodeOptions::default().with_encode_special_tokens(true));
        };
        // The template writes the begin token itself.
        Ok(text.split(SPLIT).map(|piece| self.encode(piece)).collect::<Result<Vec<_>>>()?.concat())
    }

    /// Turns the tokens that follow `prompt` into text, holding back bytes until a character is whole.
    pub fn decoder(&self, prompt: &[u32]) -> DecodeStream {
        // Only the last few tokens bear on spacing.
        self.inner.decode_stream(prompt[prompt.len().saturating_sub(8)..].to_vec(), DecodeOptions::default())
    }

    fn defuse(&self, text: &str) -> String {
        self.special_tokens.iter().filter(|token| text.contains(*token)).fold(text.into(), |text, token| {
            let (first, rest) = token.split_at(token.ceil_char_boundary(1));
            text.replace(token, &format!("{first}{SPLIT}{rest}"))
        })
    }

    fn encode_with(&self, text: &str, options: EncodeOptions) -> Result<Vec<u32>> {
        let mut tokens = Vec::new();
        let result = self.inner.encode_into(text, &options.without_truncation().without_padding(), &mut tokens);
        result.map_err(|cause| error!(Input, "the tokenizer failed: {cause}"))?;
        Ok(tokens.into_iter().map(u32::from).collect())
    }
}
