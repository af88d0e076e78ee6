//! Parquet files, a few rows at a time.

mod depth;
mod legacy;
mod values;

use std::fs::File;
use std::io::Read;
use std::path::Path;

use parquet::errors::ParquetError;
use parquet::file::reader::{FileReader, SerializedFileReader};
use parquet::record::reader::RowIter;
use serde_json::Value;

use self::values::{Converter, holds_json};
use super::padding;
use super::row::{self, RECORD_LIMIT, Row, Visit, at_row};
use crate::data::options::Rules;
use crate::error::{At, Result, ensure, excerpt, invalid, size};
use crate::files;

/// The rows that are decoded at once.
const ROWS_AT_ONCE: usize = 64;

pub(super) fn read(path: &Path, rules: Rules, visit: &mut Visit) -> Result<()> {
    let file = File::open(path).at(path)?;
    let bytes = file.metadata().at(path)?.len();
    let mut start = Vec::new();
    (&file).take(64).read_to_end(&mut start).at(path)?;
    files::refuse_lfs_pointer(path, &start)?;

    decoded(path, || depth::check(&file))?;
    let reader = decoded(path, || SerializedFileReader::new(file))?;
    let converter = decoded(path, || Converter::new(&reader))?;
    let total = reader.metadata().file_metadata().num_rows().max(1) as f64;
    let schema = reader.metadata().file_metadata().schema().clone();
    let mut rows = RowIter::from_file_into(Box::new(reader)).with_batch_size(ROWS_AT_ONCE);
    let mut next_cells = || {
        let Some(row) = rows.next().transpose()? else {
            return Ok(None);
        };
        let mut cells = Vec::new();
        for ((name, field), kind) in row.get_column_iter().zip(schema.get_fields()) {
            let value = match rules {
                Rules::Current => converter.cell(field, kind),
                _ => legacy::cell(field, &schema, name),
            };
            cells.push((name.clone(), value));
        }
        Ok(Some(cells))
    };
    // A writer that has the type JSON uses it wherever rows differ in their keys.
    let mut padded = Vec::new();
    for column in schema.get_fields() {
        if rules == Rules::Current && column.is_group() && !holds_json(column) {
            padded.push(key_of(column.name()));
        }
    }
    let mut number = 0;
    while let Some(cells) = decoded(path, &mut next_cells)? {
        number += 1;
        let done = (number as f64 / total * bytes as f64) as u64;
        let flow = row_of(cells).and_then(|mut row| {
            padding::remove(&mut row.fields, |key| padded.iter().any(|own| own == key));
            row.place = number;
            visit(row, done)
        });
        if flow
            .map_err(|error| at_row(error, path, number))?
            .is_break()
        {
            break;
        }
    }
    Ok(())
}

fn decoded<T>(path: &Path, step: impl FnOnce() -> Result<T, ParquetError>) -> Result<T> {
    row::decoded(path, "Parquet", step)
}

fn key_of(column: &str) -> String {
    column.trim().to_lowercase()
}

fn row_of(cells: Vec<(String, Value)>) -> Result<Row> {
    let bytes: usize = cells.iter().map(|(_, value)| text_bytes(value)).sum();
    if bytes as u64 > RECORD_LIMIT {
        return Err(invalid!("a row is over {}", size(RECORD_LIMIT)));
    }
    let mut row = Row::default();
    for (name, value) in cells {
        let key = key_of(&name);
        ensure!(
            !row.fields.has(&key),
            "two columns are called {:?}; keep one",
            excerpt(key)
        );
        row.fields.set(&key, value.clone());
        row.as_written.insert(name, value);
    }
    Ok(row)
}

fn text_bytes(value: &Value) -> usize {
    match value {
        Value::String(text) => text.len(),
        Value::Array(items) => items.iter().map(text_bytes).sum(),
        Value::Object(members) => members.values().map(text_bytes).sum(),
        _ => 1,
    }
}
