//! Llama 3's `tokenizer.model`, a tiktoken file, rewritten as the `tokenizer.json` that artifacts carry.

use std::collections::HashMap;

use base64::Engine;
use serde_json::{Map, Value, json};

use super::ChatConfig;
use crate::{Result, ensure, error};

const PATTERN: &str = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+";
const BEGIN: &str = "<|begin_of_text|>";
/// The file holds none of the special tokens, which follow its own.
const SPECIAL_COUNT: usize = 256;
const NAMED_SPECIALS: [&str; 12] = [
    "begin_of_text",
    "end_of_text",
    "reserved_special_token_0",
    "reserved_special_token_1",
    "finetune_right_pad_id",
    "step_id",
    "start_header_id",
    "end_header_id",
    "eom_id",
    "eot_id",
    "python_tag",
    "image",
];
const STOPS: [&str; 3] = ["end_of_text", "eom_id", "eot_id"];
/// The longest real token has 128 bytes. Finding a token's merges takes the square of its length.
const MAX_TOKEN_BYTES: usize = 1024;
/// Meta's layout has no template, so this is the format that Meta's own code writes.
const TEMPLATE: &str = "{{ bos_token }}{% for message in messages %}<|start_header_id|>{{ message.role }}\
    <|end_header_id|>\n\n{{ message.content }}<|eot_id|>{% endfor %}\
    {% if add_generation_prompt %}<|start_header_id|>assistant<|end_header_id|>\n\n{% endif %}";

/// The definition, and the chat settings that go with it.
pub fn convert(text: &str) -> Result<(String, ChatConfig)> {
    let tokens = parse(text)?;
    let ranks: HashMap<&[u8], usize> = tokens.iter().map(Vec::as_slice).zip(0..).collect();
    let complete =
        ranks.len() == tokens.len() && (0..=u8::MAX).all(|byte| ranks.contains_key(&[byte][..]));
    ensure!(complete, Input, "it lacks a byte, or repeats a token");
    let spelt: Vec<String> = tokens
        .iter()
        .map(|token| token.iter().copied().map(printable).collect())
        .collect();
    // tiktoken joins whichever neighbours make the earliest token, so every way to make a token is a merge.
    let mut merges = Vec::new();
    for token in &tokens {
        let halves = |cut| Some((*ranks.get(&token[..cut])?, *ranks.get(&token[cut..])?));
        let mut splits: Vec<_> = (1..token.len()).filter_map(halves).collect();
        splits.sort_unstable();
        merges.extend(
            splits
                .into_iter()
                .map(|(left, right)| [&spelt[left], &spelt[right]]),
        );
    }
    let special = |index: usize| {
        let reserved = || {
            format!(
                "reserved_special_token_{}",
                index + 2 - NAMED_SPECIALS.len()
            )
        };
        let name = NAMED_SPECIALS
            .get(index)
            .map_or_else(reserved, |name| name.to_string());
        json!({
            "id": tokens.len() + index, "content": format!("<|{name}|>"), "special": true,
            "single_word": false, "lstrip": false, "rstrip": false, "normalized": false,
        })
    };
    let byte_level = json!({ "type": "ByteLevel", "add_prefix_space": false, "trim_offsets": true, "use_regex": false });
    let split = json!({ "type": "Split", "pattern": { "Regex": PATTERN }, "behavior": "Isolated", "invert": false });
    let begin = json!({ "SpecialToken": { "id": BEGIN, "type_id": 0 } });
    let [first, second] = ["A", "B"].map(|id| json!({ "Sequence": { "id": id, "type_id": 0 } }));
    let vocabulary: Map<_, _> = spelt.iter().cloned().zip((0..).map(Value::from)).collect();
    let definition = json!({
        "version": "1.0",
        "added_tokens": Vec::from_iter((0..SPECIAL_COUNT).map(special)),
        "normalizer": null,
        "pre_tokenizer": { "type": "Sequence", "pretokenizers": [split, byte_level] },
        "post_processor": {
            "type": "TemplateProcessing",
            "single": [begin, first],
            "pair": [begin, first, begin, second],
            "special_tokens": { BEGIN: { "id": BEGIN, "ids": [tokens.len()], "tokens": [BEGIN] } },
        },
        "decoder": byte_level,
        "model": { "type": "BPE", "ignore_merges": true, "vocab": vocabulary, "merges": merges },
    });
    let stops = (tokens.len() as u32..)
        .zip(NAMED_SPECIALS)
        .filter(|(_, name)| STOPS.contains(name));
    let chat = ChatConfig {
        template: Some(TEMPLATE.into()),
        bos_token: Some(BEGIN.into()),
        eos_token: Some("<|eot_id|>".into()),
        stop_tokens: stops.map(|(id, _)| id).collect(),
        ..ChatConfig::default()
    };
    Ok((definition.to_string(), chat))
}

/// The tokens' bytes, by rank.
fn parse(text: &str) -> Result<Vec<Vec<u8>>> {
    let entry = |(index, line): (usize, &str)| {
        let entry = line.trim().split_once(' ').and_then(|(token, rank)| {
            let token = base64::engine::general_purpose::STANDARD
                .decode(token)
                .ok()?;
            Some((rank.trim().parse::<usize>().ok()?, token))
                .filter(|(_, token)| token.len() <= MAX_TOKEN_BYTES)
        });
        entry.ok_or_else(|| error!(Input, "line {} is not a token and its rank", index + 1))
    };
    let lines = text
        .lines()
        .enumerate()
        .filter(|(_, line)| !line.trim().is_empty());
    let mut entries = lines.map(entry).collect::<Result<Vec<_>>>()?;
    entries.sort_unstable();
    ensure!(
        entries
            .iter()
            .zip(0..)
            .all(|((rank, _), place)| *rank == place),
        Input,
        "its ranks have a gap"
    );
    Ok(entries.into_iter().map(|(_, token)| token).collect())
}

/// Byte-level BPE's character for a byte: itself if it is visible, or else the next one from U+0100.
fn printable(byte: u8) -> char {
    let code = match u32::from(byte) {
        byte @ 0..=32 => 256 + byte,
        byte @ 127..=160 => 162 + byte,
        173 => 323,
        byte => byte,
    };
    char::from_u32(code).expect("it is below the surrogates")
}
