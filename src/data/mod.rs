//! From data files to batches: find, read, tokenize, store, split and pack.

mod batch;
mod corpus;
mod discover;
mod example;
mod json;
mod record;
mod split;
mod table;

use std::io::{BufRead, Read};
use std::ops::ControlFlow;
use std::path::Path;

pub(crate) use batch::Batch;
pub(crate) use corpus::{Corpus, Cutting, Span};
pub(crate) use discover::DataFiles;
pub(crate) use example::{TARGET, id};
use record::{Answer, Record};
pub(crate) use split::{Row, hold_out, pack};

use crate::error::{At, Error, Result, invalid};
use crate::files::{self, TextReader};
use crate::json::Fields;
use crate::pretrained::Pretrained;
use crate::text::{Message, Role};

/// The largest single record, in bytes.
const RECORD_LIMIT: u64 = 16 << 20;

/// Takes a record's fields and the bytes read so far. An error is reported with the record's file and line.
type Visit<'a> = dyn FnMut(Fields, u64) -> Result<ControlFlow<()>> + 'a;

#[derive(Clone, Copy, PartialEq)]
enum Format {
    Text,
    Json,
    Csv,
}

/// Opens a data file. The extension decides its format; under an unknown one, JSON records are still recognised.
fn open(path: &Path) -> Result<(TextReader, Format)> {
    let format = discover::format_of(path)?;
    let mut reader = TextReader::open(path)?;
    let start = reader.fill_buf().at(path)?;
    files::refuse_lfs_pointer(path, start)?;
    let first_line = start
        .trim_ascii_start()
        .split(|&byte| byte == b'\n')
        .next()
        .unwrap_or_default();
    let fields = serde_json::from_slice(first_line)
        .ok()
        .and_then(|value| Fields::from_json(value).ok());
    let records = fields.is_some_and(|fields| record::keys(&fields, Answer::Optional).is_some());
    Ok((
        reader,
        if records && format == Format::Text {
            Format::Json
        } else {
            format
        },
    ))
}

fn read_records(
    reader: TextReader<impl Read>,
    format: Format,
    path: &Path,
    visit: &mut Visit,
) -> Result<()> {
    if format == Format::Csv {
        table::read(reader, path, visit)
    } else {
        json::read(reader, path, visit)
    }
}

fn at_line(error: Error, path: &Path, line: u64) -> Error {
    match error {
        Error::Invalid(message) => Error::file(path, format!("line {line}: {message}")),
        other => other,
    }
}

/// The texts of the data, up to about `limit` bytes, for training a tokenizer.
pub(crate) fn sample_texts(files: &DataFiles, limit: usize) -> Result<Vec<String>> {
    let mut texts = Vec::new();
    let mut bytes = 0;
    let mut add = |text: String| {
        bytes += text.len();
        texts.push(text);
        if bytes < limit {
            ControlFlow::Continue(())
        } else {
            ControlFlow::Break(())
        }
    };
    for path in &files.train {
        match open(path)? {
            (mut reader, Format::Text) => loop {
                let piece = reader.next_piece().at(path)?;
                if piece.is_empty() || add(piece.to_owned()).is_break() {
                    break;
                }
            },
            (reader, format) => read_records(reader, format, path, &mut |fields, _| {
                Ok(add(Record::parse(&fields, Answer::Required)?
                    .0
                    .plain_text()))
            })?,
        }
        if add(String::new()).is_break() {
            break;
        }
    }
    Ok(texts)
}

impl Pretrained {
    /// The prompts of a JSON Lines, JSON or CSV file, each as its last user text and its tokens.
    ///
    /// Any file of training records will do: the answers are left out. `raw` skips the chat template.
    pub fn read_prompts(
        &self,
        path: &Path,
        system: Option<&str>,
        raw: bool,
    ) -> Result<Vec<(String, Vec<u32>)>> {
        let (reader, format) = open(path)?;
        if format == Format::Text {
            return Err(Error::file(
                path,
                "expected JSON Lines, such as {\"prompt\": \"...\"} on each line, or CSV",
            ));
        }
        let mut prompts = Vec::new();
        read_records(reader, format, path, &mut |fields, _| {
            let mut messages = match Record::parse(&fields, Answer::Optional)?.0 {
                Record::Text(text) => vec![Message::new(Role::User, text)],
                Record::Pair(messages) | Record::Chat(messages) => messages,
            };
            messages.pop_if(|last| last.role == Role::Assistant);
            let text = messages
                .last()
                .map(|last| last.content.clone())
                .filter(|text| !text.is_empty());
            let text = text.ok_or_else(|| invalid!("the prompt is empty"))?;
            if let Some(system) = system.filter(|_| messages[0].role != Role::System) {
                messages.insert(0, Message::new(Role::System, system));
            }
            let tokens = match (raw, messages.len()) {
                (true, 1) => self.tokenizer.encode(&text)?,
                (true, _) => {
                    return Err(invalid!(
                        "a conversation needs the chat template; leave out --raw"
                    ));
                }
                (false, 1) => self.prompt(&text, None)?,
                (false, _) => self.tokenizer.encode_chat(&messages)?,
            };
            prompts.push((text, tokens));
            Ok(ControlFlow::Continue(()))
        })?;
        if prompts.is_empty() {
            Err(Error::file(path, "there are no prompts in it"))
        } else {
            Ok(prompts)
        }
    }
}
