//! Users' files of records: JSON Lines or a JSON list, in the shapes that fine-tuning tools take.

use std::rc::Rc;

use minijinja::Value;
use minijinja::value::ValueKind;

use super::Message;
use crate::io::{MAX_TEXT_BYTES, Source, read_text_start};
use crate::{Result, ensure, error};

const JSON_EXTENSIONS: [&str; 4] = ["json", "jsonl", "jsonlines", "ndjson"];
const PLAIN_EXTENSIONS: [&str; 6] = ["txt", "text", "md", "markdown", "mdx", "rst"];
/// What is read of a file at first. It doubles whenever more is needed.
const FIRST_BYTES: u64 = 1 << 16;
const FORMS: &str = r#"A record must have "text", "messages" (OpenAI), "conversations" (ShareGPT), "instruction" and "output" (Alpaca), or "prompt" and "completion"."#;

pub(super) enum Record {
    Document(String),
    Chat {
        messages: Vec<Message>,
        tools: Option<Value>,
    },
}

/// A text file, of which no more is held than has been needed.
pub(super) struct TextFile {
    source: Rc<dyn Source>,
    /// Its start, decoded.
    pub text: String,
    bytes_read: u64,
    /// Where in `text` the last record began, and where the next is looked for.
    record_start: usize,
    offset: usize,
}

fn has_extension(name: &str, extensions: &[&str]) -> bool {
    name.rsplit_once('.').is_some_and(|(_, own)| {
        extensions
            .iter()
            .any(|known| known.eq_ignore_ascii_case(own))
    })
}

/// For choosing among a folder's files. A file that is named outright is judged by its contents.
pub fn has_text_extension(name: &str) -> bool {
    has_extension(name, &JSON_EXTENSIONS) || has_extension(name, &PLAIN_EXTENSIONS)
}

impl TextFile {
    pub async fn open(source: Rc<dyn Source>) -> Result<Self> {
        let text = read_text_start(&*source, FIRST_BYTES).await?;
        Ok(Self {
            source,
            text,
            bytes_read: FIRST_BYTES,
            record_start: 0,
            offset: 0,
        })
    }

    pub fn name(&self) -> &str {
        self.source.name()
    }

    pub fn is_whole(&self) -> bool {
        self.bytes_read >= self.source.size()
    }

    pub async fn read_more(&mut self) -> Result<()> {
        let name = self.source.name();
        ensure!(
            self.bytes_read < MAX_TEXT_BYTES,
            Input,
            "{name}: more than its first {MAX_TEXT_BYTES} bytes are needed, which is over the limit. Split it."
        );
        self.bytes_read = MAX_TEXT_BYTES.min(2 * self.bytes_read);
        self.text = read_text_start(&*self.source, self.bytes_read).await?;
        Ok(())
    }

    /// Whether it holds records. Under a name that does not say so, its first value must be one.
    pub async fn holds_records(&mut self) -> bool {
        if has_extension(self.name(), &JSON_EXTENSIONS) {
            return true;
        }
        // Prose may open with a quotation, which would pass for a record of plain text.
        let starts_as_json = self.text.trim_start().starts_with(['{', '[']);
        let holds = starts_as_json && self.next_record().await.is_ok_and(|first| first.is_some());
        self.offset = 0;
        holds
    }

    /// Whether it is one object that is no record, as the `dataset_info.json` beside a data set is.
    pub fn is_metadata(&self) -> bool {
        let is_object =
            has_extension(self.name(), &["json"]) && self.text.trim_start().starts_with('{');
        is_object && serde_json::from_str(&self.text).is_ok_and(|value| record(&value).is_none())
    }

    /// The file and line of the last record, for an error message.
    pub fn place(&self) -> String {
        format!(
            "{}:{}",
            self.name(),
            1 + self.text[..self.record_start].matches('\n').count()
        )
    }

    pub async fn next_record(&mut self) -> Result<Option<Record>> {
        loop {
            self.record_start = self.text.len() - skip_punctuation(&self.text[self.offset..]).len();
            let mut values = serde_json::Deserializer::from_str(&self.text[self.record_start..])
                .into_iter::<Value>();
            let cause = match values.next() {
                Some(Ok(value)) => {
                    self.offset = self.record_start + values.byte_offset();
                    let record = record(&value)
                        .unwrap_or_else(|| Err(error!(Input, "this is no record. {FORMS}")));
                    return record.map(Some).map_err(|error| error.at(self.place()));
                }
                Some(Err(cause)) => Some(cause),
                None => None,
            };
            match cause {
                None if self.is_whole() => return Ok(None),
                Some(cause) if self.is_whole() || !cause.is_eof() => {
                    // The parser counts lines from the record's start, which would only mislead.
                    let cause = cause.to_string();
                    let cause = cause.split(" at line ").next().unwrap_or_default();
                    return Err(error!(
                        Input,
                        "{}: this record is not JSON ({cause}). Mend it.",
                        self.place()
                    ));
                }
                _ => self.read_more().await?,
            }
        }
    }
}

/// Passes over what lies between records: white space, and the brackets and commas of a list of them.
fn skip_punctuation(text: &str) -> &str {
    let mut rest = text;
    loop {
        // Files that were joined end to end may each have begun with a byte-order mark.
        rest = rest
            .trim_start_matches(|c: char| c.is_whitespace() || [',', ']', '\u{feff}'].contains(&c));
        match rest.strip_prefix('[') {
            Some(inside) if !starts_with_message(inside) => rest = inside,
            _ => return rest,
        }
    }
}

/// A list of messages is one conversation, and no list of records.
fn starts_with_message(text: &str) -> bool {
    let first = || {
        serde_json::Deserializer::from_str(text)
            .into_iter::<Value>()
            .next()?
            .ok()
    };
    text.trim_start().starts_with('{')
        && first().is_some_and(|first| field(&first, &["role", "from"]).is_some())
}

/// The first of these keys that the object has a value for.
fn field(object: &Value, keys: &[&str]) -> Option<Value> {
    let values = keys.iter().filter_map(|key| object.get_attr(key).ok());
    values
        .into_iter()
        .find(|value| !value.is_undefined() && !value.is_none())
}

fn text_field(object: &Value, keys: &[&str]) -> Option<String> {
    field(object, keys)?
        .as_str()
        .filter(|text| !text.is_empty())
        .map(Into::into)
}

fn items(list: &Value) -> Option<Vec<Value>> {
    (list.kind() == ValueKind::Seq).then(|| list.try_iter().into_iter().flatten().collect())
}

/// Some data sets keep a nested value as JSON inside a string, where a template expects the value.
fn unquoted(value: Value) -> Value {
    value
        .as_str()
        .and_then(|text| serde_json::from_str(text).ok())
        .unwrap_or(value)
}

/// `None` if the value has none of the known shapes.
fn record(value: &Value) -> Option<Result<Record>> {
    let Some(turns) = turns(value) else {
        let text = field(value, &["text", "content"]).unwrap_or_else(|| value.clone());
        return Some(Ok(Record::Document(text.as_str()?.into())));
    };
    let system = text_field(value, &["system", "system_prompt"])
        .map(|text| Ok(Message::new("system", &text)));
    let messages = system
        .into_iter()
        .chain(turns.iter().map(message))
        .collect::<Result<_>>();
    let tools = field(value, &["tools"])
        .map(unquoted)
        .filter(|tools| items(tools).is_some_and(|all| !all.is_empty()));
    Some(messages.map(|messages| Record::Chat { messages, tools }))
}

/// The messages of a record that is a conversation, in whichever shape it has them.
fn turns(value: &Value) -> Option<Vec<Value>> {
    let listed = field(value, &["messages", "conversations", "conversation"]).map(unquoted);
    if let Some(turns) = items(listed.as_ref().unwrap_or(value)) {
        return Some(turns);
    }
    let turn = |role: &str, content: Value| {
        Value::from_pairs([("role", Value::from(role)), ("content", content)])
    };
    let answer = field(
        value,
        &["output", "response", "completion", "answer", "chosen"],
    )?;
    let mut question = field(value, &["instruction", "prompt", "question", "input"])?;
    if let Some(input) =
        text_field(value, &["input", "context"]).filter(|input| question.as_str() != Some(input))
    {
        question = format!("{question}\n\n{input}").into();
    }
    let mut turns = Vec::new();
    for exchange in field(value, &["history"])
        .as_ref()
        .and_then(items)
        .unwrap_or_default()
    {
        turns.extend(
            ["user", "assistant"]
                .into_iter()
                .zip(items(&exchange)?)
                .map(|(role, text)| turn(role, text)),
        );
    }
    for (role, content) in [("user", question), ("assistant", answer)] {
        turns.extend(items(&content).unwrap_or_else(|| vec![turn(role, content)]));
    }
    Some(turns)
}

fn message(turn: &Value) -> Result<Message> {
    let role = text_field(turn, &["role", "from"])
        .ok_or_else(|| error!(Input, "a message has no \"role\""))?;
    let role = role.trim().to_lowercase();
    let role = match role.as_str() {
        "human" => "user",
        "gpt" | "chatgpt" | "bot" | "model" | "function_call" => "assistant",
        "developer" => "system",
        "observation" | "function" => "tool",
        own => own,
    };
    let mut message = Message::new(
        role,
        &field(turn, &["content", "value"]).map_or(Ok(String::new()), content)?,
    );
    for key in ["name", "tool_call_id", "reasoning_content"] {
        message
            .details
            .extend(field(turn, &[key]).map(|value| (key.into(), value)));
    }
    if let Some(calls) = field(turn, &["tool_calls"])
        .as_ref()
        .and_then(items)
        .filter(|calls| !calls.is_empty())
    {
        message.details.insert(
            "tool_calls".into(),
            calls.iter().map(with_parsed_arguments).collect(),
        );
    }
    Ok(message)
}

/// A message's text, which may come in parts.
fn content(value: Value) -> Result<String> {
    let Some(parts) = items(&value) else {
        return Ok(value.to_string());
    };
    let text = |part: &Value| match field(part, &["text", "refusal"])
        .as_ref()
        .unwrap_or(part)
        .as_str()
    {
        Some(text) => Ok(text.to_owned()),
        None => {
            let kind = text_field(part, &["type"]).unwrap_or_default();
            Err(error!(
                Unsupported,
                "a message has a part of type {kind:?}, and only text is read. Leave it out."
            ))
        }
    };
    Ok(parts
        .iter()
        .map(text)
        .collect::<Result<Vec<_>>>()?
        .join("\n"))
}

/// OpenAI keeps a call's arguments as JSON inside a string, and templates expect a dictionary.
fn with_parsed_arguments(call: &Value) -> Value {
    if call.kind() != ValueKind::Map {
        return call.clone();
    }
    let entry = |key: Value| {
        let value = call.get_item(&key).unwrap_or_default();
        match key.as_str() {
            Some("function") => (key, with_parsed_arguments(&value)),
            Some("arguments") => (key, unquoted(value)),
            _ => (key, value),
        }
    };
    Value::from_pairs(call.try_iter().into_iter().flatten().map(entry))
}
