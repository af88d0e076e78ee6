//! A row of a data file, as the reader of every format hands it on.

use std::io::{BufRead, Read};
use std::ops::ControlFlow;
use std::path::Path;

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
        let mut row = Row::default();
        row.fields.set("prompt", line.trim_end_matches('\n'));
        let flow = visit(row, bytes).map_err(|error| at_line(error, path, number))?;
        if flow.is_break() {
            break;
        }
    }
    Ok(())
}
