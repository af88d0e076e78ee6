//! Finding a table's header, which may stand under a few lines of title.

use std::io::Read;

use csv::ReaderBuilder;
use serde_json::Value;

use super::keys::{self, Answer};
use crate::error::{Error, excerpt, invalid};
use crate::json::Fields;

/// The most lines above the header.
pub(super) const TITLE_LINES: usize = 20;

pub(super) fn reader<R: Read>(source: R, delimiter: u8) -> csv::Reader<R> {
    ReaderBuilder::new()
        .has_headers(false)
        .flexible(true)
        .delimiter(delimiter)
        .from_reader(source)
}

pub(super) fn column_name(cell: &str) -> String {
    let name = cell.trim_start_matches('\u{FEFF}').trim().trim_matches('"');
    name.to_lowercase()
}

/// One line, read as a header.
pub(super) struct Header {
    /// How many lines stand above it.
    pub(super) above: usize,
    pub(super) delimiter: u8,
    pub(super) names: Vec<String>,
    /// Whether a space follows each delimiter, as in `prompt, completion`. It is then no part of a
    /// cell.
    pub(super) spaced: bool,
}

impl Header {
    /// The line that names the most keys of a record, since a title too may be a word such as
    /// "Text". Of equals, it is the first.
    pub(super) fn find(lines: &[String], tabs_first: bool) -> Result<Self, Error> {
        let delimiters = if tabs_first { *b"\t,;|" } else { *b",;\t|" };
        let mut candidates = Vec::new();
        for (above, line) in lines.iter().enumerate() {
            candidates.extend(delimiters.map(|delimiter| Self::new(line, above, delimiter)));
        }
        let best = candidates
            .into_iter()
            .rev()
            .max_by_key(|header| (header.key_count(), header.named().count() > 1))
            .expect("there is a line");
        if best.key_count() == 0 {
            let names = Vec::from_iter(best.named().map(|name| format!("{:?}", excerpt(name))));
            return Err(invalid!(
                "no header row with known columns: line {} has the columns {}; {}",
                best.above + 1,
                names[..names.len().min(30)].join(", "),
                keys::EXPECTED
            ));
        }
        let is_twice = |name: &&String| best.names.iter().filter(|other| other == name).count() > 1;
        if let Some(name) = best
            .named()
            .filter(|name| keys::is_key(name))
            .find(is_twice)
        {
            let line = best.above + 1;
            return Err(invalid!(
                "line {line}: two columns are called {name:?}; keep one"
            ));
        }
        Ok(best)
    }

    fn new(line: &str, above: usize, delimiter: u8) -> Self {
        let row = reader(line.as_bytes(), delimiter).into_records().next();
        let cells = row.and_then(Result::ok).unwrap_or_default();
        Self {
            above,
            delimiter,
            names: cells.iter().map(column_name).collect(),
            spaced: cells.iter().skip(1).all(|name| name.starts_with(' ')),
        }
    }

    fn named(&self) -> impl Iterator<Item = &String> {
        self.names.iter().filter(|name| !name.is_empty())
    }

    /// How many of the names are keys, or 0 if they make no kind of record.
    fn key_count(&self) -> usize {
        let keys = self.named().filter(|name| keys::is_key(name));
        let fields = Fields(keys.map(|name| (name.clone(), Value::from("a"))).collect());
        keys::kind(&fields, Answer::Optional).map_or(0, |_| fields.0.len())
    }
}
