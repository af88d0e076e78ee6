//! JSON Lines and JSON arrays, one record at a time. Either may come under either name.

use std::io::{self, BufRead, Read};
use std::path::Path;

use serde::Deserialize;
use serde_json::Value;

use super::visit::{RECORD_LIMIT, Visit, at_line};
use crate::error::{At, Result, invalid, size};
use crate::json::Fields;

/// Counts what passes through.
struct Cursor<R> {
    source: R,
    line: u64,
    bytes: u64,
}

impl<R: BufRead> Cursor<R> {
    /// The next byte that is not white space, which stays unread.
    fn peek(&mut self) -> io::Result<Option<u8>> {
        loop {
            match self.source.fill_buf()?.first() {
                Some(byte) if byte.is_ascii_whitespace() => self.skip()?,
                other => return Ok(other.copied()),
            }
        }
    }

    fn skip(&mut self) -> io::Result<()> {
        self.read_exact(&mut [0])
    }
}

impl<R: Read> Read for Cursor<R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let count = self.source.read(buffer)?;
        self.bytes += count as u64;
        self.line += buffer[..count]
            .iter()
            .filter(|&&byte| byte == b'\n')
            .count() as u64;
        Ok(count)
    }
}

pub(super) fn read(source: impl BufRead, path: &Path, visit: &mut Visit) -> Result<()> {
    let mut cursor = Cursor {
        source,
        line: 1,
        bytes: 0,
    };
    let mut in_array = false;
    loop {
        let next = cursor.peek().at(path)?;
        let line = cursor.line;
        let refuse = |message: &str| Err(at_line(invalid!("{message}"), path, line));
        match (next, in_array) {
            (None, false) => return Ok(()),
            (None, true) => {
                return refuse("the file ends before its array does; it may be cut short");
            }
            (Some(b'['), false) | (Some(b']'), true) => in_array = !in_array,
            (Some(b','), _) => {}
            (Some(b'{'), _) => {
                let mut limited = (&mut cursor).take(RECORD_LIMIT);
                let value = match Value::deserialize(&mut serde_json::Deserializer::from_reader(
                    &mut limited,
                )) {
                    Ok(value) => value,
                    Err(_) if limited.limit() == 0 => {
                        return refuse(&format!("a record is over {}", size(RECORD_LIMIT)));
                    }
                    Err(error) if error.is_io() => return Err(io::Error::from(error)).at(path),
                    Err(error) => {
                        let cause = error.to_string();
                        let at = line + error.line().saturating_sub(1) as u64;
                        let cause = cause.split(" at line ").next().unwrap_or_default();
                        return refuse(&format!(
                            "this record is not valid JSON: {cause} (line {at})"
                        ));
                    }
                };
                let flow = Fields::from_json(value).and_then(|fields| visit(fields, cursor.bytes));
                if flow.map_err(|error| at_line(error, path, line))?.is_break() {
                    return Ok(());
                }
                continue;
            }
            (Some(_), _) => {
                return refuse(
                    "expected a JSON object such as {\"text\": \"...\"}; plain text belongs in a .txt file",
                );
            }
        }
        cursor.skip().at(path)?;
    }
}
