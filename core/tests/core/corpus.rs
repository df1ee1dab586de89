//! Users' texts, in the shapes that they keep them in.

use std::cell::Cell;
use std::rc::Rc;

use async_trait::async_trait;
use hexquant_core::Result;
use hexquant_core::io::{MemoryFile, Source};
use hexquant_core::text::{Corpus, Passage, Tokenizer, Windows};
use pollster::block_on;
use serde_json::{Value, json};

use crate::support::*;

const SYSTEM: &str = "Answer in a few plain words.";
const QUESTION: &str = "Where does the river go?";
const ANSWER: &str = "Down to the sea, past the mill.";

fn tokenizer(model: &str) -> Tokenizer {
    block_on(Tokenizer::read(&tiny(model))).unwrap()
}

fn passages(model: &str, name: &str, text: &str, len: Option<usize>) -> Vec<Passage> {
    block_on(corpus(name, text).passages(&tokenizer(model), Windows { count: None, len }, 4, 1024))
        .unwrap()
}

fn text_of(model: &str, tokens: impl IntoIterator<Item = u32>) -> String {
    let mut decoder = tokenizer(model).decoder(&[]);
    tokens
        .into_iter()
        .filter_map(|token| decoder.step(&[token]).unwrap())
        .collect()
}

/// The text that a passage's scored positions predict.
fn scored_text(model: &str, passage: &Passage) -> String {
    let predicted = passage.scored.iter().zip(&passage.tokens[1..]);
    text_of(
        model,
        predicted
            .filter(|(is_scored, _)| **is_scored)
            .map(|(_, &token)| token),
    )
}

fn chat(system: &str) -> Value {
    json!({ "messages": [
        { "role": "system", "content": system },
        { "role": "user", "content": QUESTION },
        { "role": "assistant", "content": ANSWER },
    ] })
}

#[test]
fn every_shape_of_record_under_every_usual_name_is_the_same_conversation() {
    let expected = passages("tied", "a.jsonl", &format!("{0}\n{0}", chat(SYSTEM)), None);
    assert_eq!(expected.len(), 2);
    let in_parts = json!({ "messages": [
        { "role": "developer", "content": SYSTEM },
        { "role": "user", "content": [{ "type": "text", "text": QUESTION }] },
        { "role": "assistant", "content": ANSWER, "tool_calls": null },
    ] });
    let share_gpt = json!({ "conversations": [
        { "from": "system", "value": SYSTEM },
        { "from": "human", "value": QUESTION },
        { "from": "gpt", "value": ANSWER },
    ] });
    let alpaca =
        json!({ "system": SYSTEM, "instruction": QUESTION, "input": "", "output": ANSWER });
    for record in [chat(SYSTEM), in_parts, share_gpt, alpaca] {
        for text in [
            format!("{record}\n{record}\n"),
            format!("{:#}", json!([record, record])),
        ] {
            for name in ["a.jsonl", "a.ndjson", "A.JSON", "a.txt", "train"] {
                assert_eq!(
                    passages("tied", name, &text, None),
                    expected,
                    "{name}: {text}"
                );
            }
        }
    }
}

#[test]
fn a_call_with_no_content_is_scored_and_its_tools_reach_the_template() {
    let call = json!({ "type": "function", "function": { "name": "depth", "arguments": "{\"place\": \"mill\"}" } });
    let record = json!({
        "tools": [{ "type": "function", "function": { "name": "depth", "description": "Sounds the river" } }],
        "messages": [{ "role": "user", "content": QUESTION }, { "role": "assistant", "content": null, "tool_calls": [call] }],
    });
    let mut tokenizer = tokenizer("tied");
    let template = "{{ tools[0].function.description }}{% for m in messages %}{{ m.content }}\
        {% for call in m.tool_calls %}{{ call.function.arguments | tojson }}{% endfor %}<|end|>{% endfor %}";
    tokenizer.chat.template = Some(template.into());
    let found = block_on(corpus("a.jsonl", record.to_string()).passages(
        &tokenizer,
        Windows::default(),
        4,
        1024,
    ))
    .unwrap();
    assert!(text_of("tied", found[0].tokens.clone()).starts_with("Sounds the river"));
    assert_eq!(
        scored_text("tied", &found[0]),
        "{\"place\": \"mill\"}<|end|>"
    );
}

#[test]
fn only_replies_are_scored_however_long_the_system_prompt() {
    let record = chat(&SYSTEM.repeat(30)).to_string();
    for len in [None, Some(64)] {
        let found = passages("tied", "a.jsonl", &record, len);
        assert_eq!(scored_text("tied", &found[0]), format!("{ANSWER}<|end|>"));
        assert_eq!(found[0].tokens.len() <= 64, len.is_some());
    }
}

/// A file that counts the bytes that are read from it.
struct Watched(Rc<MemoryFile>, Rc<Cell<usize>>);

#[async_trait(?Send)]
impl Source for Watched {
    fn name(&self) -> &str {
        self.0.name()
    }

    fn size(&self) -> u64 {
        self.0.size()
    }

    async fn read(&self, offset: u64, len: usize) -> Result<Vec<u8>> {
        self.1.update(|bytes| bytes + len);
        self.0.read(offset, len).await
    }
}

#[test]
fn a_folder_is_drawn_from_evenly_and_read_only_as_far_as_needed() {
    let bytes_read = Rc::new(Cell::new(0));
    let file = |index: usize| {
        let text = MemoryFile::new(
            &format!("{index}.md"),
            format!("Page {index}. ").repeat(100_000),
        );
        Rc::new(Watched(text, bytes_read.clone())) as Rc<dyn Source>
    };
    let folder = Corpus::new(&Vec::from_iter((0..8).map(file)));
    let windows = block_on(folder.windows(
        &tokenizer("tied"),
        Windows {
            count: Some(4),
            len: Some(32),
        },
        0,
        64,
    ))
    .unwrap();
    let starts = Vec::from_iter(
        windows
            .into_iter()
            .map(|window| text_of("tied", window)[..6].to_owned()),
    );
    assert_eq!(starts, ["Page 0", "Page 4", "Page 2", "Page 6"]);
    assert!(bytes_read.get() < 400_000, "{bytes_read:?}");
}

#[test]
fn the_held_out_part_is_text_that_calibration_does_not_get() {
    let text = String::from_iter((0..400).map(|number| format!("{number} ")));
    let wanted = Windows {
        count: None,
        len: Some(64),
    };
    let (windows, held_out) =
        block_on(corpus("a.txt", text).windows_and_held_out(&tokenizer("tied"), wanted, 99, 2, 64))
            .unwrap();
    assert!(windows.len() > 8 && held_out.len() == 2);
    assert!(
        held_out
            .iter()
            .all(|passage| !windows.contains(&passage.tokens))
    );
}
