//! Turns a conversation into a passage in which only the assistant's replies are scored.

use std::ops::Range;

use super::{ChatOptions, MAX_WINDOW_LEN, Message, Passage, Tokenizer};
use crate::{Result, error};

pub(super) fn is_reply(message: &Message) -> bool {
    message.role == "assistant"
}

/// Marks the replies among a conversation's tokens, with the token that ends each, and drops what follows the last.
pub(super) fn marked(
    tokenizer: &Tokenizer,
    messages: &[Message],
    options: &ChatOptions,
    mut tokens: Vec<u32>,
) -> Result<Passage> {
    let mut scored = vec![false; tokens.len()];
    let last_position = tokens.len().saturating_sub(1);
    for (index, message) in messages.iter().enumerate() {
        if !is_reply(message) {
            continue;
        }
        let reply = locate(tokenizer, messages, index, options, &tokens)?;
        // A position predicts the token after it.
        let first = reply.start.saturating_sub(1);
        let end = reply.end.min(last_position);
        scored[first..end].fill(true);
        if reply.start > MAX_WINDOW_LEN {
            break;
        }
    }
    let Some(last) = scored.iter().rposition(|&scored| scored) else {
        return Err(error!(
            Input,
            "the model's chat template leaves out every reply of this conversation"
        ));
    };
    // The token that the last scored position predicts is kept too.
    let len = last + 2;
    tokens.truncate(len);
    scored.truncate(len);
    Ok(Passage { tokens, scored })
}

/// Finds which of the conversation's `tokens` are the message at `index`.
///
/// A template may write a turn in another way once later ones follow it, so prefixes can't be compared. Instead the
/// reply is swapped for other text, and what then differs is the reply.
fn locate(
    tokenizer: &Tokenizer,
    messages: &[Message],
    index: usize,
    options: &ChatOptions,
    tokens: &[u32],
) -> Result<Range<usize>> {
    let mut start = tokens.len();
    let mut end = 0;
    // A reply may begin or end as one stand-in does, but not as both do.
    for stand_in in ["x", "?"] {
        let mut swapped = messages.to_vec();
        swapped[index] = Message::new("assistant", stand_in);
        let other = tokenizer.encode_chat(&swapped, options)?;
        let before = common_prefix_len(tokens, &other);
        let after = common_suffix_len(&tokens[before..], &other[before..]);
        start = start.min(before);
        end = end.max(tokens.len() - after);
    }
    Ok(start..end.max(start))
}

fn common_prefix_len(left: &[u32], right: &[u32]) -> usize {
    let pairs = left.iter().zip(right);
    pairs.take_while(|(a, b)| a == b).count()
}

fn common_suffix_len(left: &[u32], right: &[u32]) -> usize {
    let pairs = left.iter().rev().zip(right.iter().rev());
    pairs.take_while(|(a, b)| a == b).count()
}

/// Cuts a conversation's end off. If its prompt alone fills the window, the prompt's middle goes first.
pub(super) fn shortened(mut passage: Passage, max_len: usize) -> Passage {
    /// A reply keeps at least one scored position, and the token that it predicts.
    const MIN_REPLY_LEN: usize = 2;

    let first_scored = passage.scored.iter().position(|&scored| scored);
    let prompt_len = first_scored.unwrap_or(0);
    let reply_len = passage.tokens.len() - prompt_len;
    let reply_room = reply_len.min(max_len / 2).max(MIN_REPLY_LEN);
    if prompt_len + reply_room > max_len {
        let prompt_room = max_len - reply_room;
        let head_len = prompt_room / 2;
        let tail_len = prompt_room - head_len;
        let middle = head_len..prompt_len - tail_len;
        passage.tokens.drain(middle.clone());
        passage.scored.drain(middle);
    }
    passage.tokens.truncate(max_len);
    passage.scored.truncate(max_len);
    passage
}
