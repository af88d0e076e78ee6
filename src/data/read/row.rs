//! A row of a data file, as the reader of every format hands it on.

use std::collections::BTreeMap;
use std::io::{BufRead, Read};
use std::ops::ControlFlow;
use std::path::Path;

use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};

use crate::error::{At, Error, Result, diagnostic, invalid, size};
use crate::json::Fields;

/// The largest single record, in bytes.
pub(super) const RECORD_LIMIT: u64 = 16 << 20;

/// One record of a file.
#[derive(Default)]
pub(crate) struct Row {
    /// With its keys in lower case, and its numbers as their digits.
    pub(crate) fields: Fields,
    pub(crate) as_written: Map<String, Value>,
    /// The cells of a workbook that are not text, by their keys in `as_written`.
    pub(crate) typed: BTreeMap<String, TypedCell>,
    /// Its line or its row in the file, from 1.
    pub(crate) place: u64,
}

/// What a workbook holds behind the text that a cell shows.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) enum TypedCell {
    /// A date is a number too, of days since 1900.
    Number {
        value: f64,
        format: String,
    },
    Boolean(bool),
}

/// Takes a row and the bytes read so far. An error is reported with the record's file
/// and line.
pub(crate) type Visit<'a> = dyn FnMut(Row, u64) -> Result<ControlFlow<()>> + 'a;

pub(super) fn at_line(error: Error, path: &Path, line: u64) -> Error {
    match error {
        Error::Invalid(message) => Error::file(path, diagnostic!("line {line}: {}"; message)),
        other => other,
    }
}

#[cfg(any(feature = "parquet", feature = "xlsx"))]
pub(super) fn at_row(error: Error, path: &Path, row: u64) -> Error {
    match error {
        Error::Invalid(message) => Error::file(path, diagnostic!("row {row}: {}"; message)),
        other => other,
    }
}

/// Runs a step of another crate's decoder for `format`. Those panic on some damaged files.
#[cfg(any(feature = "parquet", feature = "xlsx"))]
pub(super) fn decoded<T, E: ToString>(
    path: &Path,
    format: &str,
    step: impl FnOnce() -> Result<T, E>,
) -> Result<T> {
    let cause = match std::panic::catch_unwind(std::panic::AssertUnwindSafe(step)) {
        Ok(Ok(value)) => return Ok(value),
        Ok(Err(error)) => error.to_string(),
        Err(panic) => match panic.downcast::<String>() {
            Ok(message) => *message,
            Err(_) => "it is damaged".to_owned(),
        },
    };
    let message = format!(
        "cannot be read as {format}: {}",
        crate::error::excerpt(cause)
    );
    Err(Error::file(path, message))
}

/// Reads a plain text file with one prompt on each line. Blank lines are skipped.
pub(super) fn read_lines(mut source: impl BufRead, path: &Path, visit: &mut Visit) -> Result<()> {
    let mut bytes = 0;
    for number in 1.. {
        let mut line = Vec::new();
        let mut limited = (&mut source).take(RECORD_LIMIT + 1);
        let len = limited.read_until(b'\n', &mut line).at(path)? as u64;
        bytes += len;
        if len > RECORD_LIMIT {
            let error = invalid!("a line is over {}", size(RECORD_LIMIT));
            return Err(at_line(error, path, number));
        }
        let line = String::from_utf8_lossy(&line);
        if len == 0 {
            break;
        }
        if line.trim().is_empty() {
            continue;
        }
        let mut row = Row {
            place: number,
            ..Row::default()
        };
        row.fields.set("prompt", line.trim_end_matches('\n'));
        let flow = visit(row, bytes).map_err(|error| at_line(error, path, number))?;
        if flow.is_break() {
            break;
        }
    }
    Ok(())
}
