//! Reads a user's text file a little at a time. It is plain text, or records as JSON Lines or as a JSON list.

use std::rc::Rc;

use minijinja::Value;

use super::records::{Record, is_message, is_record};
use crate::io::{MAX_TEXT_BYTES, Source, read_text_start};
use crate::{Result, ensure, error};

const JSON_EXTENSIONS: [&str; 4] = ["json", "jsonl", "jsonlines", "ndjson"];
const PLAIN_EXTENSIONS: [&str; 6] = ["txt", "text", "md", "markdown", "mdx", "rst"];
/// This much of a file is read at first. It doubles whenever more is needed.
const FIRST_BYTES: u64 = 1 << 16;
const BYTE_ORDER_MARK: char = '\u{feff}';

/// A text file, of which no more is held than has been needed.
pub(super) struct TextFile {
    source: Rc<dyn Source>,
    /// As much of the file's start as has been read, decoded.
    pub text: String,
    bytes_read: u64,
    /// Where in `text` the last record began.
    record_start: usize,
    /// Where in `text` the next record is looked for.
    offset: usize,
}

fn has_extension(name: &str, extensions: &[&str]) -> bool {
    let Some((_, own)) = name.rsplit_once('.') else {
        return false;
    };
    extensions
        .iter()
        .any(|known| known.eq_ignore_ascii_case(own))
}

/// Tells which of a folder's files to read as text. A file that is named outright is judged by its contents.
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

    /// Tells whether the file holds records. Under a name that does not say so, its first value must be one.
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

    /// Tells whether the file is one object that is no record, as the `dataset_info.json` beside a data set is.
    pub fn is_metadata(&self) -> bool {
        let is_object =
            has_extension(self.name(), &["json"]) && self.text.trim_start().starts_with('{');
        is_object && serde_json::from_str(&self.text).is_ok_and(|value| !is_record(&value))
    }

    /// Returns the file and line of the last record, for an error message.
    pub fn place(&self) -> String {
        let line = 1 + self.text[..self.record_start].matches('\n').count();
        format!("{}:{line}", self.name())
    }

    pub async fn next_record(&mut self) -> Result<Option<Record>> {
        loop {
            let rest = skip_punctuation(&self.text[self.offset..]);
            self.record_start = self.text.len() - rest.len();
            let mut values = serde_json::Deserializer::from_str(rest).into_iter::<Value>();
            match values.next() {
                Some(Ok(value)) => {
                    self.offset = self.record_start + values.byte_offset();
                    let record = Record::parse(&value).map_err(|error| error.at(self.place()))?;
                    return Ok(Some(record));
                }
                Some(Err(cause)) if self.is_whole() || !cause.is_eof() => {
                    return Err(self.not_json(&cause));
                }
                None if self.is_whole() => return Ok(None),
                // What has been read ends before the next record does.
                _ => {}
            }
            self.read_more().await?;
        }
    }

    fn not_json(&self, cause: &serde_json::Error) -> crate::Error {
        // The parser counts lines from the record's start, which would only mislead.
        let cause = cause.to_string();
        let cause = cause.split(" at line ").next().unwrap_or_default();
        let place = self.place();
        error!(
            Input,
            "{place}: this record is not JSON ({cause}). Mend it."
        )
    }
}

/// Passes over what lies between records: white space, and the brackets and commas of a list of them.
fn skip_punctuation(text: &str) -> &str {
    // Files that were joined end to end may each have begun with a byte-order mark.
    let is_between = |c: char| c.is_whitespace() || [',', ']', BYTE_ORDER_MARK].contains(&c);
    let mut rest = text;
    loop {
        rest = rest.trim_start_matches(is_between);
        match rest.strip_prefix('[') {
            Some(inside) if !starts_with_message(inside) => rest = inside,
            _ => return rest,
        }
    }
}

/// A list of messages is one conversation, and no list of records.
fn starts_with_message(text: &str) -> bool {
    if !text.trim_start().starts_with('{') {
        return false;
    }
    let mut values = serde_json::Deserializer::from_str(text).into_iter::<Value>();
    matches!(values.next(), Some(Ok(first)) if is_message(&first))
}
