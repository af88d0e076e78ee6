//! Opening a data file, whatever its format.

use std::io::{self, BufRead};
use std::ops::ControlFlow;
use std::path::{Path, PathBuf};

use super::discover::{self, Format};
use super::keys::{self, Answer};
use super::options::{DataOptions, Rules};
use super::record::Record;
use super::{json, table, version1};
use crate::error::{At, Result};
use crate::files::{self, TextReader};
use crate::json::Fields;
use crate::watcher::Watcher;

/// Where examples come from.
#[derive(Clone, Copy)]
pub(crate) enum Dataset<'a> {
    Files(&'a [PathBuf], &'a DataOptions),
    Records(&'a [Record]),
}

impl Record {
    /// Every record of a JSON Lines, JSON or CSV file. A plain text file is one record.
    pub fn read_all(path: impl AsRef<Path>) -> Result<Vec<Self>> {
        Self::read_all_with(path, &DataOptions::default())
    }

    /// [`Record::read_all`] for a file in another encoding.
    pub fn read_all_with(path: impl AsRef<Path>, options: &DataOptions) -> Result<Vec<Self>> {
        let file = DataFile::open(path.as_ref(), options)?;
        if file.format == Format::Text {
            let text = io::read_to_string(file.reader).at(file.path)?;
            return Ok(vec![Self::text(text)]);
        }
        let mut records = Vec::new();
        file.read_records(Answer::Required, Rules::Current, &(), &mut |record, _| {
            records.push(record);
            Ok(ControlFlow::Continue(()))
        })?;
        Ok(records)
    }
}

pub(super) struct DataFile<'a> {
    pub(super) path: &'a Path,
    pub(super) reader: TextReader,
    pub(super) format: Format,
}

impl<'a> DataFile<'a> {
    /// The extension decides the format. Under an unknown one, JSON records are still recognised.
    pub(super) fn open(path: &'a Path, options: &DataOptions) -> Result<Self> {
        let mut format = discover::format_of(path)?;
        let mut reader = TextReader::open(path, options.encoding)?;
        let start = reader.fill_buf().at(path)?;
        files::refuse_lfs_pointer(path, start)?;
        if format == Format::Text && starts_with_a_record(start) {
            format = Format::Json;
        }
        Ok(Self {
            path,
            reader,
            format,
        })
    }

    /// Hands `visit` each record and the bytes read so far. Its errors get the file and the line.
    pub(super) fn read_records(
        self,
        answer: Answer,
        rules: Rules,
        watcher: &dyn Watcher,
        visit: &mut dyn FnMut(Record, u64) -> Result<ControlFlow<()>>,
    ) -> Result<()> {
        let mut parse = |mut fields: Fields, read: u64| {
            if rules == Rules::Version1 {
                fields = version1::fields(&fields);
            }
            visit(Record::parse(&fields, answer)?, read)
        };
        if self.format == Format::Csv {
            table::read(self.reader, self.path, watcher, &mut parse)
        } else {
            json::read(self.reader, self.path, rules, &mut parse)
        }
    }
}

fn starts_with_a_record(start: &[u8]) -> bool {
    let mut lines = start.trim_ascii_start().split(|&byte| byte == b'\n');
    let value = serde_json::from_slice(lines.next().unwrap_or_default());
    let fields = value.ok().and_then(|value| Fields::from_json(value).ok());
    fields.is_some_and(|fields| keys::kind(&fields, Answer::Optional).is_some())
}

/// The texts of the data, up to about `limit` bytes, for training a tokenizer.
pub(crate) fn sample_texts(dataset: Dataset, rules: Rules, limit: usize) -> Result<Vec<String>> {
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
    let (files, options) = match dataset {
        Dataset::Files(files, options) => (files, options),
        Dataset::Records(records) => {
            for record in records {
                if add(record.plain_text()).is_break() {
                    break;
                }
            }
            return Ok(texts);
        }
    };
    for path in files {
        let mut file = DataFile::open(path, options)?;
        if file.format == Format::Text {
            loop {
                let piece = file.reader.next_piece().at(path)?;
                if piece.is_empty() || add(piece.to_owned()).is_break() {
                    break;
                }
            }
        } else {
            file.read_records(Answer::Required, rules, &(), &mut |record, _| {
                Ok(add(record.plain_text()))
            })?;
        }
        if add(String::new()).is_break() {
            break;
        }
    }
    Ok(texts)
}
