//! CSV as spreadsheets write it: commas, semicolons, tabs or bars, perhaps under a few lines of
//! title.

use std::io::{self, BufRead, Read};
use std::path::Path;

use csv::{ReaderBuilder, StringRecord};
use serde_json::Value;

use super::record::{self, Answer};
use super::visit::{RECORD_LIMIT, Visit, at_line};
use crate::error::{At, Error, Result, excerpt, invalid, size};
use crate::json::Fields;

/// How far down the header may be.
const TITLE_LINES: u64 = 20;
/// Follows the file as a row of its own. If it turns up inside a cell, a quote was never closed.
const END: &str = "\u{F8FE}end";

fn reader<R: Read>(source: R, delimiter: u8) -> csv::Reader<R> {
    ReaderBuilder::new()
        .has_headers(false)
        .flexible(true)
        .delimiter(delimiter)
        .from_reader(source)
}

struct Header {
    delimiter: u8,
    names: Vec<String>,
    /// Whether a space follows each delimiter, as in `prompt, completion`. It is then no part of a
    /// cell.
    spaced: bool,
}

/// The header, if this line names the columns of some kind of record.
fn header(line: &str, tabs_first: bool) -> Option<Header> {
    let delimiters = if tabs_first { *b"\t,;|" } else { *b",;\t|" };
    delimiters.into_iter().find_map(|delimiter| {
        let cells = reader(line.as_bytes(), delimiter)
            .into_records()
            .next()?
            .ok()?;
        let names: Vec<String> = cells
            .iter()
            .map(|name| name.trim().trim_matches('"').to_lowercase())
            .collect();
        let fields = Fields(
            names
                .iter()
                .map(|name| (name.clone(), Value::from("")))
                .collect(),
        );
        let spaced = cells.iter().skip(1).all(|name| name.starts_with(' '));
        record::keys(&fields, Answer::Optional).map(|_| Header {
            delimiter,
            names,
            spaced,
        })
    })
}

pub(super) fn read(mut source: impl BufRead, path: &Path, visit: &mut Visit) -> Result<()> {
    let tabs_first = path
        .extension()
        .is_some_and(|extension| extension.eq_ignore_ascii_case("tsv"));
    let mut above = 0;
    let mut first = String::new();
    let Header {
        delimiter,
        names,
        spaced,
    } = loop {
        let mut line = String::new();
        let ended = (&mut source).take(1 << 20).read_line(&mut line).at(path)? == 0;
        above += 1;
        match header(&line, tabs_first) {
            Some(found) => break found,
            None if ended && first.trim().is_empty() => return Ok(()),
            None if ended || above == TITLE_LINES => {
                let first = excerpt(first.trim());
                let expected = record::EXPECTED;
                return Err(Error::file(
                    path,
                    format!("no header row found (the file starts {first:?}); {expected}"),
                ));
            }
            None if first.trim().is_empty() => first = line,
            None => {}
        }
    };
    if let Some(twice) = names
        .iter()
        .enumerate()
        .find(|(i, name)| record::is_key(name) && names[..*i].contains(name))
    {
        return Err(at_line(
            invalid!("two columns are called {:?}; keep one", twice.1),
            path,
            above,
        ));
    }

    let ending = format!("\n{END}\n");
    let mut rows = reader(source.chain(ending.as_bytes()).take(0), delimiter);
    let mut row = StringRecord::new();
    loop {
        rows.get_mut().set_limit(RECORD_LIMIT);
        let more = rows
            .read_record(&mut row)
            .map_err(io::Error::other)
            .at(path)?;
        // The reader's own count is from before any blank lines, so count back from where the row
        // ended.
        let breaks = row.as_slice().matches('\n').count() as u64;
        let line = (above + rows.position().line()).saturating_sub(1 + breaks);
        let refuse = |message: String| Err(at_line(invalid!("{message}"), path, line));
        if rows.get_ref().limit() == 0 {
            return refuse(format!(
                "a row is over {}; is a quote left open?",
                size(RECORD_LIMIT)
            ));
        } else if !more || (row.len() == 1 && &row[0] == END) {
            return Ok(());
        } else if row.as_slice().ends_with(&ending) {
            return Err(at_line(
                invalid!("a quote in this row is never closed"),
                path,
                line + 1,
            ));
        } else if row.as_slice().trim().is_empty() {
            continue;
        } else if spaced && row.iter().skip(1).any(|cell| cell.starts_with(" \"")) {
            return refuse(
                "a space stands before an opening quote, which makes the quote text; remove it"
                    .into(),
            );
        }
        let lacks_a_key = names
            .iter()
            .skip(row.len())
            .any(|name| record::is_key(name));
        if lacks_a_key || row.iter().skip(names.len()).any(|cell| !cell.is_empty()) {
            let found = row.len();
            let expected = names.len();
            let delimiter = char::from(delimiter);
            return refuse(format!(
                "{found} cells under {expected} columns; quote each cell that holds a {delimiter:?}"
            ));
        }
        let cells = row.iter().enumerate().map(|(i, cell)| {
            cell.strip_prefix(' ')
                .filter(|_| spaced && i > 0)
                .unwrap_or(cell)
        });
        let fields = Fields(names.iter().cloned().zip(cells.map(Value::from)).collect());
        if visit(fields, rows.position().byte())
            .map_err(|error| at_line(error, path, line))?
            .is_break()
        {
            return Ok(());
        }
    }
}
