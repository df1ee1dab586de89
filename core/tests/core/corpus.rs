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

fn tokenizer() -> Tokenizer {
    block_on(Tokenizer::read(&tiny("tied"))).unwrap()
}

fn passages(tokenizer: &Tokenizer, name: &str, text: &str, len: Option<usize>) -> Vec<Passage> {
    let wanted = Windows { count: None, len };
    block_on(corpus(name, text).passages(tokenizer, wanted, 4, 1024)).unwrap()
}

fn text_of(tokens: &[u32]) -> String {
    let mut decoder = tokenizer().decoder(&[]);
    tokens
        .iter()
        .filter_map(|&token| decoder.step(&[token]).unwrap())
        .collect()
}

/// Returns the text that a passage's scored positions predict.
fn scored_text(passage: &Passage) -> String {
    let mut predicted = Vec::new();
    for (&is_scored, &next) in passage.scored.iter().zip(&passage.tokens[1..]) {
        if is_scored {
            predicted.push(next);
        }
    }
    text_of(&predicted)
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
    let tokenizer = tokenizer();
    let twice = format!("{0}\n{0}", chat(SYSTEM));
    let expected = passages(&tokenizer, "a.jsonl", &twice, None);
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
        let as_lines = format!("{record}\n{record}\n");
        let as_list = format!("{:#}", json!([record, record]));
        for text in [as_lines, as_list] {
            for name in ["a.jsonl", "a.ndjson", "A.JSON", "a.txt", "train"] {
                let found = passages(&tokenizer, name, &text, None);
                assert_eq!(found, expected, "{name}: {text}");
            }
        }
    }
}

#[test]
fn a_call_with_no_content_is_scored_and_its_tools_reach_the_template() {
    let tool = json!({
        "type": "function",
        "function": { "name": "depth", "description": "Sounds the river" },
    });
    let call = json!({
        "type": "function",
        "function": { "name": "depth", "arguments": "{\"place\": \"mill\"}" },
    });
    let record = json!({
        "tools": [tool],
        "messages": [
            { "role": "user", "content": QUESTION },
            { "role": "assistant", "content": null, "tool_calls": [call] },
        ],
    });
    let mut tokenizer = tokenizer();
    let template = "{{ tools[0].function.description }}{% for m in messages %}{{ m.content }}\
        {% for call in m.tool_calls %}{{ call.function.arguments | tojson }}{% endfor %}<|end|>{% endfor %}";
    tokenizer.chat.template = Some(template.into());
    let found = passages(&tokenizer, "a.jsonl", &record.to_string(), None);
    assert!(text_of(&found[0].tokens).starts_with("Sounds the river"));
    assert_eq!(scored_text(&found[0]), "{\"place\": \"mill\"}<|end|>");
}

#[test]
fn only_replies_are_scored_however_long_the_system_prompt() {
    let record = chat(&SYSTEM.repeat(30)).to_string();
    for len in [None, Some(64)] {
        let found = passages(&tokenizer(), "a.jsonl", &record, len);
        assert_eq!(scored_text(&found[0]), format!("{ANSWER}<|end|>"));
        assert_eq!(found[0].tokens.len() <= 64, len.is_some());
    }
}

/// A file that counts the bytes that are read from it.
struct Watched {
    file: Rc<MemoryFile>,
    bytes_read: Rc<Cell<usize>>,
}

#[async_trait(?Send)]
impl Source for Watched {
    fn name(&self) -> &str {
        self.file.name()
    }

    fn size(&self) -> u64 {
        self.file.size()
    }

    async fn read(&self, offset: u64, len: usize) -> Result<Vec<u8>> {
        self.bytes_read.update(|bytes| bytes + len);
        self.file.read(offset, len).await
    }
}

#[test]
fn a_folder_is_drawn_from_evenly_and_read_only_as_far_as_needed() {
    let bytes_read = Rc::new(Cell::new(0));
    let mut files: Vec<Rc<dyn Source>> = Vec::new();
    for index in 0..8 {
        let text = format!("Page {index}. ").repeat(100_000);
        files.push(Rc::new(Watched {
            file: MemoryFile::new(&format!("{index}.md"), text),
            bytes_read: bytes_read.clone(),
        }));
    }
    let wanted = Windows {
        count: Some(4),
        len: Some(32),
    };
    let windows = block_on(Corpus::new(&files).windows(&tokenizer(), wanted, 0, 64)).unwrap();
    let starts = Vec::from_iter(windows.iter().map(|window| text_of(window)[..6].to_owned()));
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
    let corpus = corpus("a.txt", text);
    let (windows, held_out) =
        block_on(corpus.windows_and_held_out(&tokenizer(), wanted, 99, 2, 64)).unwrap();
    assert!(windows.len() > 8);
    assert_eq!(held_out.len(), 2);
    for passage in &held_out {
        assert!(!windows.contains(&passage.tokens));
    }
}
