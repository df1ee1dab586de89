//! Texts for calibration and evaluation, and how they are cut into windows of tokens.
//!
//! The files take turns to give a window each, and none is read further than that needs.

use std::collections::VecDeque;
use std::rc::Rc;

use super::records::{Record, TextFile};
use super::{ChatOptions, Message, Tokenizer};
use crate::io::Source;
use crate::{Result, ensure, error};

pub const DEFAULT_WINDOW_LEN: usize = 512;
/// Debian's lavapipe silently ends a shader's loops after 65,535 turns, which attention reaches beyond this.
pub const MAX_WINDOW_LEN: usize = 16_384;
/// Unless a length is asked for, a conversation of up to this many tokens is scored whole.
const MAX_CONVERSATION_LEN: usize = 4096;
/// Where replies are a small part of the text, scoring reads up to this many times the usual number of tokens.
const MAX_TOKENS_PER_SCORED: usize = 4;
/// A text that is too short for all that is asked of it still has one window in this many held out.
const HELD_OUT_SHARE: usize = 5;

pub struct Corpus {
    name: String,
    files: Vec<Rc<dyn Source>>,
}

/// How much of a corpus to use. What is left unset follows the text and the model.
#[derive(Clone, Copy, Debug, Default)]
pub struct Windows {
    pub count: Option<usize>,
    pub len: Option<usize>,
}

/// Tokens to run from the first position, with the positions whose predictions count.
#[derive(Clone, Debug, PartialEq)]
pub struct Passage {
    pub tokens: Vec<u32>,
    /// In a conversation, only the positions that predict a token of a reply.
    pub scored: Vec<bool>,
}

impl Passage {
    pub fn whole(tokens: Vec<u32>) -> Self {
        Self {
            scored: vec![true; tokens.len()],
            tokens,
        }
    }

    fn scored_count(&self) -> usize {
        self.scored.iter().filter(|&&scored| scored).count()
    }
}

/// [`Windows`], settled for one model.
#[derive(Clone, Copy)]
struct Shape {
    count: usize,
    /// Whether the user asked for that count, so that fewer is an error.
    is_exact: bool,
    len: usize,
    max_conversation_len: usize,
}

impl Windows {
    fn settle(self, default_count: usize, max_positions: usize) -> Result<Shape> {
        let limit = max_positions.min(MAX_WINDOW_LEN);
        let len = self.len.unwrap_or(DEFAULT_WINDOW_LEN.min(limit));
        let count = self.count.unwrap_or(default_count);
        ensure!(
            (2..=limit).contains(&len),
            Input,
            "a window must be from 2 to {limit} tokens long, not {len}"
        );
        ensure!(count > 0, Input, "at least one window is needed");
        let max_conversation_len = self.len.unwrap_or(MAX_CONVERSATION_LEN.min(limit));
        Ok(Shape {
            count,
            is_exact: self.count.is_some(),
            len,
            max_conversation_len,
        })
    }
}

impl Corpus {
    /// Each file is plain text, or records of documents and conversations. Nothing is read yet.
    pub fn new(files: &[Rc<dyn Source>]) -> Self {
        let names = Vec::from_iter(files.iter().map(|file| file.name()).take(3));
        Self {
            name: names.join(", "),
            files: spread(files),
        }
    }

    /// The first windows of the text, all of one length: as many as were asked for, or else up to `default_count`.
    pub async fn windows(
        &self,
        tokenizer: &Tokenizer,
        wanted: Windows,
        default_count: usize,
        max_positions: usize,
    ) -> Result<Vec<Vec<u32>>> {
        let shape = wanted.settle(default_count, max_positions)?;
        let mut reader = Reader::new(self, tokenizer, shape);
        let windows = reader.windows(shape.count).await?;
        reader.require(windows.len())?;
        Ok(windows)
    }

    /// The same, and up to `held_out` windows' worth of what follows them, to score. If the text is too short for both,
    /// only a count that was asked for leaves nothing to score.
    pub async fn windows_and_held_out(
        &self,
        tokenizer: &Tokenizer,
        wanted: Windows,
        default_count: usize,
        held_out: usize,
        max_positions: usize,
    ) -> Result<(Vec<Vec<u32>>, Vec<Passage>)> {
        let shape = wanted.settle(default_count, max_positions)?;
        let mut count = shape.count;
        if !shape.is_exact {
            let available = Reader::new(self, tokenizer, shape)
                .windows(count + held_out)
                .await?
                .len();
            let kept_back = available.div_ceil(HELD_OUT_SHARE).min(held_out);
            count = (available - kept_back).clamp(1, count);
        }
        let mut reader = Reader::new(self, tokenizer, shape);
        let windows = reader.windows(count).await?;
        reader.require(windows.len())?;
        reader.shape = Shape {
            count: held_out,
            is_exact: false,
            ..shape
        };
        Ok((windows, reader.passages().await?))
    }

    /// What to score. Documents are cut into windows as above. A conversation is a passage of its own, so that each
    /// reply is predicted from all that came before it.
    pub async fn passages(
        &self,
        tokenizer: &Tokenizer,
        wanted: Windows,
        default_count: usize,
        max_positions: usize,
    ) -> Result<Vec<Passage>> {
        let mut reader = Reader::new(
            self,
            tokenizer,
            wanted.settle(default_count, max_positions)?,
        );
        let passages = reader.passages().await?;
        reader.require(passages.len())?;
        Ok(passages)
    }
}

/// The files in an order of which any first few are spread evenly over all: 0, 4, 2, 6, 1, 5, 3, 7.
fn spread(files: &[Rc<dyn Source>]) -> Vec<Rc<dyn Source>> {
    let mut numbered = Vec::from_iter(files.iter().cloned().enumerate());
    numbered.sort_by_key(|(index, _)| index.reverse_bits());
    numbered.into_iter().map(|(_, file)| file).collect()
}

struct Reader<'a> {
    corpus: &'a Corpus,
    tokenizer: &'a Tokenizer,
    shape: Shape,
    /// How many files have had their first turn.
    opened: usize,
    /// Those that have more to give, in the order of their next turns.
    open: VecDeque<Cursor>,
    /// The ends of files, and files shorter than a window, which fill windows together.
    leftovers: VecDeque<u32>,
}

/// How far one file has been used.
struct Cursor {
    file: TextFile,
    is_plain: bool,
    /// How many of a plain text's tokens have been moved to `pending`.
    tokenized: usize,
    pending: VecDeque<u32>,
    /// Whether `pending` ends with a conversation, which can't be scored without its start.
    is_amid_chat: bool,
}

impl<'a> Reader<'a> {
    fn new(corpus: &'a Corpus, tokenizer: &'a Tokenizer, shape: Shape) -> Self {
        Self {
            corpus,
            tokenizer,
            shape,
            opened: 0,
            open: VecDeque::new(),
            leftovers: VecDeque::new(),
        }
    }

    async fn windows(&mut self, count: usize) -> Result<Vec<Vec<u32>>> {
        let mut windows = Vec::new();
        while windows.len() < count
            && let Some(window) = self.next(Purpose::Calibration).await?
        {
            windows.push(window.tokens);
        }
        Ok(windows)
    }

    async fn passages(&mut self) -> Result<Vec<Passage>> {
        let Shape {
            count,
            is_exact,
            len,
            ..
        } = self.shape;
        self.open
            .iter_mut()
            .filter(|cursor| cursor.is_amid_chat)
            .for_each(|cursor| cursor.pending.clear());
        let mut passages = Vec::new();
        let mut scored = 0;
        let mut read = 0;
        loop {
            let has_enough = match is_exact {
                true => passages.len() >= count,
                false => scored >= count * len || read >= MAX_TOKENS_PER_SCORED * count * len,
            };
            if has_enough {
                return Ok(passages);
            }
            let Some(passage) = self.next(Purpose::Scoring).await? else {
                return Ok(passages);
            };
            scored += passage.scored_count();
            read += passage.tokens.len();
            passages.push(passage);
        }
    }

    fn require(&self, found: usize) -> Result<()> {
        let Shape {
            count,
            is_exact,
            len,
            ..
        } = self.shape;
        let name = &self.corpus.name;
        ensure!(
            found > 0,
            Input,
            "{name}: {} tokens do not fill one window of {len}. Bring more text, or ask for shorter windows.",
            self.leftovers.len()
        );
        ensure!(
            !is_exact || found == count,
            Input,
            "{name}: the text fills only {found} windows of {len} tokens, not {count}. Bring more text, or ask for fewer."
        );
        Ok(())
    }

    async fn next(&mut self, purpose: Purpose) -> Result<Option<Passage>> {
        while self.leftovers.len() < self.shape.len {
            let Some(mut cursor) = self.next_turn().await? else {
                return Ok(None);
            };
            if let Some(passage) = cursor.next(self.tokenizer, self.shape, purpose).await? {
                self.open.push_back(cursor);
                return Ok(Some(passage));
            }
            self.leftovers.extend(cursor.pending);
        }
        Ok(Some(Passage::whole(
            self.leftovers.drain(..self.shape.len).collect(),
        )))
    }

    async fn next_turn(&mut self) -> Result<Option<Cursor>> {
        while let Some(source) = self.corpus.files.get(self.opened) {
            self.opened += 1;
            let mut file = TextFile::open(source.clone()).await?;
            if self.corpus.files.len() == 1 || !file.is_metadata() {
                let is_plain = !file.holds_records().await;
                return Ok(Some(Cursor {
                    file,
                    is_plain,
                    tokenized: 0,
                    pending: VecDeque::new(),
                    is_amid_chat: false,
                }));
            }
        }
        Ok(self.open.pop_front())
    }
}

#[derive(Clone, Copy, PartialEq)]
enum Purpose {
    Calibration,
    Scoring,
}

impl Cursor {
    /// `None` at the file's end, where what did not fill a window is left in `pending`.
    async fn next(
        &mut self,
        tokenizer: &Tokenizer,
        shape: Shape,
        purpose: Purpose,
    ) -> Result<Option<Passage>> {
        if self.is_plain {
            self.tokenize_plain(tokenizer, shape.len).await?;
        }
        while self.pending.len() < shape.len {
            let record = if self.is_plain {
                None
            } else {
                self.file.next_record().await?
            };
            let Some(record) = record else {
                return Ok(None);
            };
            let at_record = |error: crate::Error| error.at(self.file.place());
            self.is_amid_chat = matches!(record, Record::Chat { .. });
            match record {
                Record::Document(text) => self
                    .pending
                    .extend(tokenizer.encode_document(&text).map_err(at_record)?),
                Record::Chat { messages, tools } => {
                    let options = ChatOptions {
                        tools,
                        ..ChatOptions::transcript()
                    };
                    let tokens = tokenizer
                        .encode_chat(&messages, &options)
                        .map_err(at_record)?;
                    if purpose == Purpose::Scoring
                        && messages.iter().any(|message| message.role == "assistant")
                    {
                        let passage =
                            replies(tokenizer, &messages, &options, tokens).map_err(at_record)?;
                        return Ok(Some(shortened(passage, shape.max_conversation_len)));
                    }
                    self.pending.extend(tokens);
                }
            }
        }
        let window = self.pending.drain(..shape.len).collect();
        // A short tail is dropped, so that most windows begin where a record does, as real prompts do.
        if !self.is_plain && self.pending.len() < shape.len / 4 {
            self.pending.clear();
        }
        Ok(Some(Passage::whole(window)))
    }

    /// Brings `pending` up to `wanted` tokens, if the text has them. They are those that the whole file would give.
    async fn tokenize_plain(&mut self, tokenizer: &Tokenizer, wanted: usize) -> Result<()> {
        /// Cutting a text can change the tokens just before the cut, but not this many.
        const MARGIN: usize = 1024;
        while self.pending.len() < wanted && !(self.file.is_whole() && self.tokenized > 0) {
            if self.tokenized > 0 {
                self.file.read_more().await?;
            }
            let tokens = tokenizer
                .encode(&self.file.text)
                .map_err(|error| error.at(self.file.name()))?;
            let settled = if self.file.is_whole() {
                tokens.len()
            } else {
                tokens.len().saturating_sub(MARGIN)
            };
            self.pending
                .extend(tokens.get(self.tokenized..settled).unwrap_or_default());
            self.tokenized = self.tokenized.max(settled);
            match (self.tokenized, self.file.is_whole()) {
                (0, true) => break,
                (0, false) => self.file.read_more().await?,
                _ => {}
            }
        }
        Ok(())
    }
}

/// Finds the replies among a conversation's tokens, with the token that ends each.
///
/// A template may write a turn in another way once later ones follow it, so prefixes can't be compared. Instead each
/// reply is swapped for other text, and what then differs is the reply.
fn replies(
    tokenizer: &Tokenizer,
    messages: &[Message],
    options: &ChatOptions,
    tokens: Vec<u32>,
) -> Result<Passage> {
    let mut scored = vec![false; tokens.len()];
    for (index, _) in messages
        .iter()
        .enumerate()
        .filter(|(_, message)| message.role == "assistant")
    {
        let mut start = tokens.len();
        let mut end = 0;
        // A reply may begin or end as one stand-in does, but not as both do.
        for stand_in in ["x", "?"] {
            let mut swapped = messages.to_vec();
            swapped[index] = Message::new("assistant", stand_in);
            let other = tokenizer.encode_chat(&swapped, options)?;
            let before = tokens
                .iter()
                .zip(&other)
                .take_while(|(a, b)| a == b)
                .count();
            let after = tokens[before..]
                .iter()
                .rev()
                .zip(other[before..].iter().rev())
                .take_while(|(a, b)| a == b);
            start = start.min(before);
            end = end.max(tokens.len() - after.count());
        }
        // A position predicts the token after it.
        scored[start.saturating_sub(1)..end.max(start).min(tokens.len().saturating_sub(1))]
            .fill(true);
        if start > MAX_WINDOW_LEN {
            break;
        }
    }
    let last = scored.iter().rposition(|&scored| scored);
    let last = last.ok_or_else(|| {
        error!(
            Input,
            "the model's chat template leaves out every reply of this conversation"
        )
    })?;
    let mut passage = Passage { tokens, scored };
    passage.tokens.truncate(last + 2);
    passage.scored.truncate(last + 2);
    Ok(passage)
}

/// Cuts a conversation's end off. If its prompt alone fills the window, the prompt's middle goes first.
fn shortened(mut passage: Passage, max_len: usize) -> Passage {
    let prompt_len = passage
        .scored
        .iter()
        .position(|&scored| scored)
        .unwrap_or(0);
    let reply_room = (passage.tokens.len() - prompt_len).min(max_len / 2).max(2);
    if prompt_len + reply_room > max_len {
        let kept = max_len - reply_room;
        let middle = kept / 2..prompt_len - (kept - kept / 2);
        passage.tokens.drain(middle.clone());
        passage.scored.drain(middle);
    }
    passage.tokens.truncate(max_len);
    passage.scored.truncate(max_len);
    passage
}
