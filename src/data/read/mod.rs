//! Opening a data file, whatever its format.

mod cells;
mod header;
mod json;
mod padding;
#[cfg(feature = "parquet")]
mod parquet;
mod quotes;
mod row;
mod table;
#[cfg(feature = "xlsx")]
mod workbook;

use std::io::{self, BufRead, Read};
use std::ops::ControlFlow;
use std::path::{Path, PathBuf};

use derive_new::new;

pub(crate) use self::header::unnamed_column;
pub(super) use self::row::Row;
pub(crate) use self::row::TypedCell;
use self::row::Visit;
use super::find::file_kind::{Format, format_of, open_unpacked};
use super::find::{DataFiles, Purpose};
use super::options::{DataOptions, Rules};
use super::records::keys::{self, Answer};
use super::records::{Columns, Record, legacy};
use crate::error::{At, Result};
use crate::files::{self, TextReader};
use crate::json::Fields;
use crate::text::RecordFormat;

/// Where examples come from, which is files or records in memory, and how they are read.
#[derive(Clone, Copy, new)]
pub(crate) struct Dataset<'a> {
    pub(super) files: &'a [PathBuf],
    pub(super) records: &'a [Record],
    pub(super) options: &'a DataOptions,
}

impl Record {
    /// Every record of a JSON Lines, JSON, CSV, Parquet or `.xlsx` file. A plain text file is one record.
    pub fn read_all(path: impl AsRef<Path>) -> Result<Vec<Self>> {
        Self::read_all_with(path, &DataOptions::default())
    }

    /// [`Record::read_all`] for a file with its own columns or encoding. It also takes a folder or
    /// `hf:OWNER/NAME`, of which it reads the training split.
    pub fn read_all_with(path: impl AsRef<Path>, options: &DataOptions) -> Result<Vec<Self>> {
        let columns = Columns::new(options, &RecordFormat::default())?;
        let mut records = Vec::new();
        for path in DataFiles::find_split(path.as_ref(), Purpose::Training, options, &())? {
            let file = DataFile::open(&path, options, &columns)?;
            if file.format == Format::Text {
                columns
                    .check_plain_text()
                    .map_err(|error| error.in_file(&path))?;
                records.push(Self::text(io::read_to_string(file.reader).at(&path)?));
                continue;
            }
            file.read_records(&mut |record, _, _| {
                records.push(record);
                Ok(ControlFlow::Continue(()))
            })?;
        }
        Ok(records)
    }
}

pub(super) struct DataFile<'a> {
    pub(super) path: &'a Path,
    /// Not used for Parquet or a workbook.
    pub(super) reader: TextReader<Box<dyn Read>>,
    pub(super) format: Format,
    columns: &'a Columns,
    options: &'a DataOptions,
}

impl<'a> DataFile<'a> {
    /// The extension decides the format. Under an unknown one, JSON records are still recognised.
    pub(super) fn open(
        path: &'a Path,
        options: &'a DataOptions,
        columns: &'a Columns,
    ) -> Result<Self> {
        let mut format = format_of(path)?;
        let mut reader = TextReader::new(open_unpacked(path)?, options.encoding);
        if !format.is_binary() {
            let start = reader.fill_buf().at(path)?;
            files::refuse_lfs_pointer(path, start)?;
            if format == Format::Text && starts_with_a_record(start, columns) {
                format = Format::Json;
            }
        }
        Ok(Self {
            path,
            reader,
            format,
            columns,
            options,
        })
    }

    /// Hands `visit` each record, its [place](Row::place) and the bytes read so far. Its errors get the
    /// file and the place.
    pub(super) fn read_records(
        self,
        visit: &mut dyn FnMut(Record, u64, u64) -> Result<ControlFlow<()>>,
    ) -> Result<()> {
        let columns = self.columns;
        let rules = self.options.rules;
        self.read_rows(
            Answer::Required,
            &mut |Row {
                      mut fields, place, ..
                  },
                  read| {
                if rules == Rules::Version1 {
                    fields = legacy::version1_fields(&fields);
                }
                visit(columns.record(&fields, Answer::Required)?, place, read)
            },
        )
    }

    /// Each line of a plain text file is a row with a `prompt`.
    pub(super) fn read_rows(self, answer: Answer, visit: &mut Visit) -> Result<()> {
        let rules = self.options.rules;
        let may_be_padded = rules == Rules::Current && self.format != Format::Parquet;
        let visit = &mut |mut row: Row, read| {
            if may_be_padded {
                padding::remove_if_exported(&mut row.fields);
            }
            visit(row, read)
        };
        match self.format {
            Format::Text => row::read_lines(self.reader, self.path, visit),
            Format::Csv => table::read(self, answer, visit),
            Format::Json => json::read(self.reader, self.path, rules, visit),
            #[cfg(feature = "parquet")]
            Format::Parquet => parquet::read(self.path, rules, visit),
            #[cfg(not(feature = "parquet"))]
            Format::Parquet => {
                let message = "reading this file needs the `parquet` feature";
                Err(crate::Error::file(self.path, message))
            }
            #[cfg(feature = "xlsx")]
            Format::Workbook => workbook::read(self, visit),
            #[cfg(not(feature = "xlsx"))]
            Format::Workbook => {
                let message = "reading this file needs the `xlsx` feature";
                Err(crate::Error::file(self.path, message))
            }
        }
    }
}

fn starts_with_a_record(start: &[u8], columns: &Columns) -> bool {
    let mut lines = start.trim_ascii_start().split(|&byte| byte == b'\n');
    let value = serde_json::from_slice(lines.next().unwrap_or_default());
    let fields = value.ok().and_then(|value| Fields::from_json(value).ok());
    fields.is_some_and(|fields| {
        keys::is_record(&fields) || fields.0.keys().any(|key| columns.reads(key))
    })
}

/// The texts of the data, up to about `limit` bytes, for training a tokenizer.
pub(crate) fn sample_texts(dataset: Dataset, limit: usize) -> Result<Vec<String>> {
    let mut texts = Vec::new();
    let mut bytes = 0;
    let mut add = |text: String| {
        bytes += text.len();
        texts.push(text);
        stop_if(bytes >= limit)
    };
    for record in dataset.records {
        if add(record.plain_text()).is_break() {
            break;
        }
    }
    let columns = Columns::new(dataset.options, &RecordFormat::default())?;
    for path in dataset.files {
        let mut file = DataFile::open(path, dataset.options, &columns)?;
        if file.format == Format::Text {
            loop {
                let piece = file.reader.next_piece().at(path)?;
                if piece.is_empty() || add(piece.to_owned()).is_break() {
                    break;
                }
            }
        } else {
            file.read_records(&mut |record, _, _| Ok(add(record.plain_text())))?;
        }
        if add(String::new()).is_break() {
            break;
        }
    }
    Ok(texts)
}

pub(super) fn stop_if(is_full: bool) -> ControlFlow<()> {
    if is_full {
        ControlFlow::Break(())
    } else {
        ControlFlow::Continue(())
    }
}
