//! What the readers of every format share.

use std::ops::ControlFlow;
use std::path::Path;

use crate::error::{Error, Result};
use crate::json::Fields;

/// The largest single record, in bytes.
pub(super) const RECORD_LIMIT: u64 = 16 << 20;

/// Takes a record's fields and the bytes read so far. An error is reported with the record's file
/// and line.
pub(super) type Visit<'a> = dyn FnMut(Fields, u64) -> Result<ControlFlow<()>> + 'a;

pub(super) fn at_line(error: Error, path: &Path, line: u64) -> Error {
    match error {
        Error::Invalid(message) => Error::file(path, format!("line {line}: {message}")),
        other => other,
    }
}
