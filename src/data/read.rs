//! Opening a data file, whatever its format.

use std::io::{BufRead, Read};
use std::ops::ControlFlow;
use std::path::{Path, PathBuf};

use super::discover::{self, Format};
use super::record::{self, Answer, Record};
use super::visit::Visit;
use super::{json, table};
use crate::error::{At, Result};
use crate::files::{self, TextReader};
use crate::json::Fields;

/// Where examples come from.
#[derive(Clone, Copy)]
pub(crate) enum Dataset<'a> {
    Files(&'a [PathBuf]),
    Records(&'a [Record]),
}

impl Record {
    /// Every record of a JSON Lines, JSON or CSV file. A plain text file is one record.
    pub fn read_all(path: impl AsRef<Path>) -> Result<Vec<Self>> {
        let path = path.as_ref();
        let (mut reader, format) = open(path)?;
        if format == Format::Text {
            let mut text = String::new();
            reader.read_to_string(&mut text).at(path)?;
            return Ok(vec![Self::text(text)]);
        }
        let mut records = Vec::new();
        read_records(reader, format, path, &mut |fields, _| {
            records.push(Self::parse(&fields, Answer::Required)?);
            Ok(ControlFlow::Continue(()))
        })?;
        Ok(records)
    }
}

/// Opens a data file. The extension decides its format; under an unknown one, JSON records are
/// still recognised.
pub(super) fn open(path: &Path) -> Result<(TextReader, Format)> {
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

pub(super) fn read_records(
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

/// The texts of the data, up to about `limit` bytes, for training a tokenizer.
pub(crate) fn sample_texts(dataset: Dataset, limit: usize) -> Result<Vec<String>> {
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
    let files = match dataset {
        Dataset::Files(files) => files,
        Dataset::Records(records) => {
            for record in records {
                if add(record.clone().plain_text()).is_break() {
                    break;
                }
            }
            return Ok(texts);
        }
    };
    for path in files {
        match open(path)? {
            (mut reader, Format::Text) => loop {
                let piece = reader.next_piece().at(path)?;
                if piece.is_empty() || add(piece.to_owned()).is_break() {
                    break;
                }
            },
            (reader, format) => read_records(reader, format, path, &mut |fields, _| {
                Ok(add(Record::parse(&fields, Answer::Required)?.plain_text()))
            })?,
        }
        if add(String::new()).is_break() {
            break;
        }
    }
    Ok(texts)
}
