//! JSON Lines and JSON arrays, one record at a time. Either may come under either name.

use std::io::{self, BufRead, Read};
use std::path::Path;

use serde::Deserialize;
use serde::de::{DeserializeOwned, IgnoredAny};
use serde_json::Deserializer;

use super::row::{RECORD_LIMIT, Row, Visit, at_line};
use crate::data::options::Rules;
use crate::error::{At, Error, Result, ensure, excerpt, invalid, size};
use crate::json;

/// Files that were joined end to end each keep their byte-order mark.
const BYTE_ORDER_MARK: &[u8] = "\u{FEFF}".as_bytes();

/// Counts and keeps what passes through.
struct Cursor<R> {
    source: R,
    line: u64,
    bytes: u64,
    kept: Vec<u8>,
}

impl<R: BufRead> Cursor<R> {
    /// The first byte of the next thing, which stays unread.
    fn peek(&mut self) -> io::Result<Option<u8>> {
        loop {
            self.kept.clear();
            match self.source.fill_buf()? {
                [byte, ..] if byte.is_ascii_whitespace() => self.read_exact(&mut [0])?,
                next if next.starts_with(BYTE_ORDER_MARK) => self.read_exact(&mut [0; 3])?,
                next => return Ok(next.first().copied()),
            }
        }
    }

    /// Reads one value into `kept`, and checks its syntax.
    fn pass_value(&mut self, path: &Path) -> Result<()> {
        let line = self.line;
        let mut limited = self.take(RECORD_LIMIT);
        let passed = IgnoredAny::deserialize(&mut Deserializer::from_reader(&mut limited));
        match passed {
            Ok(_) => Ok(()),
            Err(_) if limited.limit() == 0 => {
                Err(invalid!("a record is over {}", size(RECORD_LIMIT)))
            }
            Err(error) if error.is_io() => Err(io::Error::from(error)).at(path),
            Err(error) => {
                let at = line + error.line().saturating_sub(1) as u64;
                Err(invalid!("{} (line {at})", not_json(&error)))
            }
        }
    }
}

impl<R: Read> Read for Cursor<R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let count = self.source.read(buffer)?;
        let read = &buffer[..count];
        self.bytes += count as u64;
        self.line += read.iter().filter(|&&byte| byte == b'\n').count() as u64;
        self.kept.extend_from_slice(read);
        Ok(count)
    }
}

pub(super) fn read(
    source: impl BufRead,
    path: &Path,
    rules: Rules,
    visit: &mut Visit,
) -> Result<()> {
    let mut cursor = Cursor {
        source,
        line: 1,
        bytes: 0,
        kept: Vec::new(),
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
                let flow = cursor
                    .pass_value(path)
                    .and_then(|()| row(&cursor.kept, rules))
                    .and_then(|row| visit(Row { place: line, ..row }, cursor.bytes));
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
        cursor.read_exact(&mut [0]).at(path)?;
    }
}

/// The members of an object whose syntax has been checked. Taking them one by one shows a key that
/// is given twice, and the digits of a number such as `19.90`.
fn row(object: &[u8], rules: Rules) -> Result<Row> {
    let mut row = Row::default();
    let mut rest = object[1..].trim_ascii_start();
    while rest.starts_with(b"\"") {
        let (key, _) = take::<String>(&mut rest)?;
        let (_, written) = take::<IgnoredAny>(&mut rest)?;
        let written = String::from_utf8_lossy(written);
        let mut value = json::parse(&written).map_err(|error| not_json(&error))?;
        row.as_written.insert(key.clone(), value.clone());
        if rules != Rules::Current {
            json::round_long_integers(&mut value);
        }
        let is_current = rules != Rules::Version1;
        if is_current && (value.is_f64() || json::long_integer(&value).is_some()) {
            value = written.into();
        }
        let before = row.fields.0.insert(key.to_lowercase(), value);
        ensure!(
            before.is_none() || !is_current,
            "the key {:?} appears twice; keep one",
            excerpt(key)
        );
    }
    Ok(row)
}

/// Takes a value and the punctuation after it. Also returns the value as it was written.
fn take<'a, T: DeserializeOwned>(rest: &mut &'a [u8]) -> Result<(T, &'a [u8])> {
    let mut values = Deserializer::from_slice(rest).into_iter();
    let value = values.next().expect("the syntax was checked");
    let value = value.map_err(|error| not_json(&error))?;
    let (written, after) = rest.split_at(values.byte_offset());
    *rest = after.trim_ascii_start()[1..].trim_ascii_start();
    Ok((value, written))
}

fn not_json(error: &serde_json::Error) -> Error {
    let message = error.to_string();
    let cause = message.split(" at line ").next().unwrap_or_default();
    invalid!("this record is not valid JSON: {cause}")
}
