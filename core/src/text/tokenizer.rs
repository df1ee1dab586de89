//! A model's tokenizer, with its chat template.

use std::cell::OnceCell;

use tokenizers::{DecodeOptions, DecodeStream, EncodeOptions};

use super::definition::{AddedToken, Definition, unreadable};
use super::settings::Settings;
use super::{ChatConfig, ChatOptions, Message, tiktoken};
use crate::checkpoint::{Checkpoint, Layout, optional, require};
use crate::io::read_text;
use crate::{ErrorKind, Result, ensure, error};

/// A Unicode noncharacter, which no real text holds. It goes inside a token that a message must not be able to write.
const BREAK: char = '\u{fdd0}';
const TURN_ENDS: [&str; 2] = ["<|eot_id|>", "<|im_end|>"];

pub struct Tokenizer {
    /// The text of `tokenizer.json`, with all that the model's other files add to it.
    pub definition: String,
    pub chat: ChatConfig,
    inner: tokenizers::Tokenizer,
    /// The same, for text with a [`BREAK`] in it. Few conversations need it.
    for_broken_tokens: OnceCell<tokenizers::Tokenizer>,
    added_tokens: Vec<AddedToken>,
    /// One more than the highest id.
    size: usize,
}

impl Tokenizer {
    /// The definition and the chat settings, with no tokenizer built from them: all that a plan needs.
    pub async fn read_files(checkpoint: &Checkpoint) -> Result<(String, ChatConfig)> {
        let folder = &*checkpoint.folder;
        let Some(file) = optional(folder, "tokenizer.json").await? else {
            return Self::read_tiktoken(checkpoint).await;
        };
        let in_folder = |error: crate::Error| error.at(folder.name());
        let mut definition = Definition::parse(&read_text(&*file).await?).map_err(in_folder)?;
        let settings = Settings::read(folder, definition.is_byte_level()).await?;
        definition
            .apply(&settings, checkpoint.config.vocabulary_size())
            .map_err(in_folder)?;
        Ok((definition.to_text(), settings.chat))
    }

    async fn read_tiktoken(checkpoint: &Checkpoint) -> Result<(String, ChatConfig)> {
        let folder = &*checkpoint.folder;
        let expected = if checkpoint.layout == Layout::HuggingFace {
            "tokenizer.json"
        } else {
            "tokenizer.model"
        };
        let file = match optional(folder, "tokenizer.model").await? {
            Some(file) => file,
            None => require(folder, expected).await?,
        };
        let converted = read_text(&*file)
            .await
            .and_then(|text| tiktoken::convert(&text));
        let (definition, standard) = converted.map_err(|error| match error.kind {
            ErrorKind::Io => error,
            _ => error!(
                Unsupported,
                "{} is not Llama 3's tiktoken file, and may be SentencePiece's ({error}). Put the model's \
                 tokenizer.json beside it.",
                file.name()
            ),
        })?;
        let chat = Settings::read(folder, true).await?.chat;
        Ok((
            definition,
            if chat.template.is_some() {
                chat
            } else {
                ChatConfig {
                    sampling: chat.sampling,
                    ..standard
                }
            },
        ))
    }

    pub async fn read(checkpoint: &Checkpoint) -> Result<Self> {
        let (definition, chat) = Self::read_files(checkpoint).await?;
        let (name, vocabulary_size) = (
            checkpoint.folder.name(),
            checkpoint.config.vocabulary_size(),
        );
        let tokenizer =
            Self::new(definition, chat, vocabulary_size).map_err(|error| error.at(name))?;
        // Models pad their vocabularies, but never to several times the size, and never stop on the padding.
        let (tokens, stops) = (tokenizer.size, &tokenizer.chat.stop_tokens);
        let stops_beyond = stops
            .iter()
            .any(|&stop| (tokens..vocabulary_size).contains(&(stop as usize)));
        ensure!(
            3 * tokens >= vocabulary_size && !stops_beyond,
            Input,
            "{name}: {}",
            misfit(tokens, vocabulary_size)
        );
        Ok(tokenizer)
    }

    pub fn new(definition: String, mut chat: ChatConfig, vocabulary_size: usize) -> Result<Self> {
        let added_tokens = Definition::parse(&definition)?.added_tokens()?;
        let inner = tokenizers::from_str(&definition).map_err(unreadable)?;
        let size = inner
            .get_vocab(true)
            .map(|(_, id)| id as usize + 1)
            .max()
            .unwrap_or(0);
        ensure!(
            size <= vocabulary_size,
            Input,
            "{}",
            misfit(size, vocabulary_size)
        );
        // Some models end a turn with a token that their settings forget.
        let turn_ends = TURN_ENDS.into_iter().filter(|token| chat.mentions(token));
        let turn_ends = turn_ends.filter_map(|token| inner.token_to_id(token));
        chat.stop_tokens.extend(turn_ends.collect::<Vec<_>>());
        chat.stop_tokens.extend(
            chat.eos_token
                .as_ref()
                .and_then(|token| inner.token_to_id(token)),
        );
        chat.stop_tokens.sort_unstable();
        chat.stop_tokens.dedup();
        Ok(Self {
            definition,
            chat,
            inner,
            for_broken_tokens: OnceCell::new(),
            added_tokens,
            size,
        })
    }

    /// The text's tokens and nothing more.
    pub fn encode(&self, text: &str) -> Result<Vec<u32>> {
        encode_with(&self.inner, text, EncodeOptions::no_specials())
    }

    /// The text as the start of a sequence, after the begin token if the model has one.
    pub fn encode_document(&self, text: &str) -> Result<Vec<u32>> {
        encode_with(&self.inner, text, EncodeOptions::default())
    }

    /// A conversation through the chat template, or as plain paragraphs for a model that has none.
    /// A role's token inside a message stays text, so that nobody can type their way into another role.
    pub fn encode_chat(&self, messages: &[Message], options: &ChatOptions) -> Result<Vec<u32>> {
        let messages = self.defused(messages);
        let (text, encoding) = match self.chat.render(&messages, options)? {
            // The template writes the begin token itself.
            Some(text) => (text, EncodeOptions::no_specials()),
            None => {
                let paragraphs =
                    Vec::from_iter(messages.iter().map(|message| message.content.as_str()));
                (paragraphs.join("\n\n"), EncodeOptions::default())
            }
        };
        let tokenizer = if text.contains(BREAK) {
            self.for_broken_tokens()?
        } else {
            &self.inner
        };
        encode_with(tokenizer, &text, encoding)
    }

    /// Turns the tokens that follow `prompt` into text, holding back bytes until a character is whole.
    /// Special tokens stay, since some models mark their tool calls and thoughts with them.
    pub fn decoder(&self, prompt: &[u32]) -> DecodeStream {
        // Only the last few tokens bear on spacing.
        self.inner.decode_stream(
            prompt[prompt.len().saturating_sub(8)..].to_vec(),
            DecodeOptions::keep_specials(),
        )
    }

    /// The messages, with a [`BREAK`] in each token that their writers have no right to.
    fn defused(&self, messages: &[Message]) -> Vec<Message> {
        let framing = OnceCell::new();
        let frames_turns = |token: &AddedToken| {
            let stops = self
                .inner
                .token_to_id(&token.content)
                .is_some_and(|id| self.chat.stop_tokens.contains(&id));
            stops
                || framing
                    .get_or_init(|| self.bare_conversation())
                    .contains(&token.content)
        };
        // Some models leave their role tokens unmarked, so the template is asked too.
        let controls = |token: &AddedToken| {
            let is_listed = self.chat.control_tokens.contains(&token.content);
            token.special || is_listed || self.chat.mentions(&token.content) || frames_turns(token)
        };
        let defuse = |text: &str, is_reserved: &dyn Fn(&AddedToken) -> bool| {
            // Runs of spaces are added tokens in some vocabularies, and every template has them.
            let typed = self
                .added_tokens
                .iter()
                .filter(|token| !token.content.trim().is_empty());
            let typed = typed.filter(|token| text.contains(&token.content) && is_reserved(token));
            typed.fold(text.to_owned(), |text, AddedToken { content, .. }| {
                let (first, rest) = content.split_at(content.ceil_char_boundary(1));
                text.replace(content, &format!("{first}{BREAK}{rest}"))
            })
        };
        let defused = |message: &Message| {
            let role = defuse(&message.role.trim().to_lowercase(), &controls);
            let content = match role.as_str() {
                // The tags that the model wrote, around its thoughts or a call, come back to it as they were.
                "assistant" => defuse(&message.content, &frames_turns),
                _ => defuse(&message.content, &controls),
            };
            Message {
                role,
                content,
                details: message.details.clone(),
            }
        };
        messages.iter().map(defused).collect()
    }

    /// What the template writes around the messages of each role.
    fn bare_conversation(&self) -> String {
        let messages = ["system", "user", "assistant", "user"].map(|role| Message::new(role, "."));
        self.chat
            .render(&messages, &ChatOptions::transcript())
            .ok()
            .flatten()
            .unwrap_or_default()
    }

    fn for_broken_tokens(&self) -> Result<&tokenizers::Tokenizer> {
        if let Some(built) = self.for_broken_tokens.get() {
            return Ok(built);
        }
        let mut definition = Definition::parse(&self.definition)?;
        definition.ignore_mark(BREAK)?;
        let built = tokenizers::from_str(&definition.to_text()).map_err(unreadable)?;
        Ok(self.for_broken_tokens.get_or_init(|| built))
    }
}

fn encode_with(
    tokenizer: &tokenizers::Tokenizer,
    text: &str,
    options: EncodeOptions,
) -> Result<Vec<u32>> {
    let mut tokens = Vec::new();
    let result = tokenizer.encode_into(
        text,
        &options.without_truncation().without_padding(),
        &mut tokens,
    );
    result.map_err(|cause| error!(Input, "the tokenizer failed: {cause}"))?;
    Ok(tokens.into_iter().map(u32::from).collect())
}

fn misfit(tokens: usize, vocabulary_size: usize) -> String {
    format!(
        "the tokenizer has {tokens} tokens, but the model has {vocabulary_size}. Bring the model's own tokenizer."
    )
}
