//! A model's tokenizer, with its chat template.

use std::cell::OnceCell;

use tokenizers::{DecodeOptions, DecodeStream, EncodeOptions};

use super::definition::{AddedToken, Definition, unreadable};
use super::settings::Settings;
use super::{ChatConfig, ChatOptions, Message, tiktoken};
use crate::checkpoint::{Checkpoint, Layout, optional, require};
use crate::io::read_text;
use crate::{ErrorKind, Result, ensure, error};

/// This is a Unicode noncharacter, which no real text holds. It goes inside a token that a message must not be able to write.
const BREAK: char = '\u{fdd0}';
const TURN_ENDS: [&str; 2] = ["<|eot_id|>", "<|im_end|>"];
/// A model pads its vocabulary, but never to more than this many times the size of its tokenizer's.
const MAX_PADDING_FACTOR: usize = 3;
/// Only this many of a prompt's last tokens bear on the spacing of what follows.
const SPACING_CONTEXT: usize = 8;

pub struct Tokenizer {
    /// The text of `tokenizer.json`, with all that the model's other files add to it.
    pub definition: String,
    pub chat: ChatConfig,
    inner: tokenizers::Tokenizer,
    /// The same tokenizer, for text with a [`BREAK`] in it. It is built when first needed, as few conversations need it.
    for_broken_tokens: OnceCell<tokenizers::Tokenizer>,
    added_tokens: Vec<AddedToken>,
    /// One more than the highest id.
    size: usize,
}

impl Tokenizer {
    /// Reads the definition and the chat settings, and builds no tokenizer from them. That is all that a plan needs.
    pub async fn read_files(checkpoint: &Checkpoint) -> Result<(String, ChatConfig)> {
        let folder = &*checkpoint.folder;
        let Some(file) = optional(folder, "tokenizer.json").await? else {
            return Self::read_tiktoken(checkpoint).await;
        };
        let in_folder = |error: crate::Error| error.at(folder.name());
        let text = read_text(&*file).await?;
        let mut definition = Definition::parse(&text).map_err(in_folder)?;
        let settings = Settings::read(folder, definition.is_byte_level()).await?;
        definition
            .apply(&settings, checkpoint.config.language()?.vocab_size)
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
        let is_byte_level = true;
        let mut chat = Settings::read(folder, is_byte_level).await?.chat;
        if chat.template.is_none() {
            chat = ChatConfig {
                sampling: chat.sampling,
                ..standard
            };
        }
        Ok((definition, chat))
    }

    pub async fn read(checkpoint: &Checkpoint) -> Result<Self> {
        let (definition, chat) = Self::read_files(checkpoint).await?;
        let name = checkpoint.folder.name();
        let vocabulary_size = checkpoint.config.language()?.vocab_size;
        let tokenizer =
            Self::new(definition, chat, vocabulary_size).map_err(|error| error.at(name))?;
        // A model that stops on a token of the padding was made for a larger tokenizer.
        let padding = tokenizer.size..vocabulary_size;
        let stops = &tokenizer.chat.stop_tokens;
        let stops_on_padding = stops.iter().any(|&stop| padding.contains(&(stop as usize)));
        ensure!(
            MAX_PADDING_FACTOR * tokenizer.size >= vocabulary_size && !stops_on_padding,
            Input,
            "{name}: {}",
            misfit(tokenizer.size, vocabulary_size)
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
        complete_stop_tokens(&mut chat, &inner);
        Ok(Self {
            definition,
            chat,
            inner,
            for_broken_tokens: OnceCell::new(),
            added_tokens,
            size,
        })
    }

    /// Returns the text's tokens and nothing more.
    pub fn encode(&self, text: &str) -> Result<Vec<u32>> {
        encode_with(&self.inner, text, EncodeOptions::no_specials())
    }

    /// Encodes the text as the start of a sequence, after the begin token if the model has one.
    pub fn encode_document(&self, text: &str) -> Result<Vec<u32>> {
        encode_with(&self.inner, text, EncodeOptions::default())
    }

    /// Encodes a conversation through the chat template, or as plain paragraphs for a model that has none.
    /// A role's token inside a message stays text, so that nobody can type their way into another role.
    pub fn encode_chat(&self, messages: &[Message], options: &ChatOptions) -> Result<Vec<u32>> {
        let defuser = Defuser::new(self);
        let messages = Vec::from_iter(messages.iter().map(|message| defuser.defuse(message)));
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
        let context = &prompt[prompt.len().saturating_sub(SPACING_CONTEXT)..];
        self.inner
            .decode_stream(context.to_vec(), DecodeOptions::keep_specials())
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

/// Puts a [`BREAK`] in each token that the writer of a message has no right to.
struct Defuser<'a> {
    tokenizer: &'a Tokenizer,
    /// What the template writes around the messages of each role. It is rendered when first needed.
    framing: OnceCell<String>,
}

impl<'a> Defuser<'a> {
    fn new(tokenizer: &'a Tokenizer) -> Self {
        Self {
            tokenizer,
            framing: OnceCell::new(),
        }
    }

    fn defuse(&self, message: &Message) -> Message {
        let role = self.break_tokens(&message.role.trim().to_lowercase(), Self::is_control);
        let content = match role.as_str() {
            // The tags that the model wrote, around its thoughts or a call, come back to it as they were.
            "assistant" => self.break_tokens(&message.content, Self::frames_turns),
            _ => self.break_tokens(&message.content, Self::is_control),
        };
        Message {
            role,
            content,
            details: message.details.clone(),
        }
    }

    fn break_tokens(&self, text: &str, is_reserved: fn(&Self, &AddedToken) -> bool) -> String {
        let mut broken = text.to_owned();
        for token in &self.tokenizer.added_tokens {
            let content = &token.content;
            // Runs of spaces are added tokens in some vocabularies, and every template has them.
            let is_blank = content.trim().is_empty();
            if !is_blank && text.contains(content) && is_reserved(self, token) {
                let (first, rest) = content.split_at(content.ceil_char_boundary(1));
                broken = broken.replace(content, &format!("{first}{BREAK}{rest}"));
            }
        }
        broken
    }

    /// Tells whether a token has any special meaning. Some models leave their role tokens unmarked, so the template is
    /// asked too.
    fn is_control(&self, token: &AddedToken) -> bool {
        let chat = &self.tokenizer.chat;
        token.special
            || chat.control_tokens.contains(&token.content)
            || chat.mentions(&token.content)
            || self.frames_turns(token)
    }

    /// Tells whether a token begins or ends a turn.
    fn frames_turns(&self, token: &AddedToken) -> bool {
        let id = self.tokenizer.inner.token_to_id(&token.content);
        let is_stop = id.is_some_and(|id| self.tokenizer.chat.stop_tokens.contains(&id));
        is_stop || self.framing().contains(&token.content)
    }

    fn framing(&self) -> &str {
        self.framing.get_or_init(|| {
            let roles = ["system", "user", "assistant", "user"];
            let messages = roles.map(|role| Message::new(role, "."));
            let chat = &self.tokenizer.chat;
            match chat.render(&messages, &ChatOptions::transcript()) {
                Ok(Some(text)) => text,
                Ok(None) | Err(_) => String::new(),
            }
        })
    }
}

/// Some models end a turn with a token that their settings forget.
fn complete_stop_tokens(chat: &mut ChatConfig, tokenizer: &tokenizers::Tokenizer) {
    for token in TURN_ENDS {
        if chat.mentions(token) {
            chat.stop_tokens.extend(tokenizer.token_to_id(token));
        }
    }
    if let Some(token) = &chat.eos_token {
        chat.stop_tokens.extend(tokenizer.token_to_id(token));
    }
    chat.stop_tokens.sort_unstable();
    chat.stop_tokens.dedup();
}

fn encode_with(
    tokenizer: &tokenizers::Tokenizer,
    text: &str,
    options: EncodeOptions,
) -> Result<Vec<u32>> {
    let options = options.without_truncation().without_padding();
    let mut tokens = Vec::new();
    tokenizer
        .encode_into(text, &options, &mut tokens)
        .map_err(|cause| error!(Input, "the tokenizer failed: {cause}"))?;
    Ok(tokens.into_iter().map(u32::from).collect())
}

fn misfit(tokens: usize, vocabulary_size: usize) -> String {
    format!(
        "the tokenizer has {tokens} tokens, but the model has {vocabulary_size}. Bring the model's own tokenizer."
    )
}
