//! A table's header: finding it under a few lines of title, and naming the cells of a row by it.

use std::io::Read;

use csv::{ReaderBuilder, StringRecord};
use serde_json::Value;

use super::cells;
use super::row::Row;
use crate::data::options::Rules;
use crate::data::records::{Columns, column_names, keys, legacy};
use crate::error::{Result, diagnostic, invalid};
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

fn title(cell: &str) -> &str {
    cell.trim_start_matches('\u{FEFF}').trim().trim_matches('"')
}

/// A name that is wrapped over lines has a space for each break.
fn column_name(cell: &str) -> String {
    let lines = Vec::from_iter(title(cell).lines().map(str::trim));
    lines.join(" ").to_lowercase()
}

pub(crate) fn unnamed_column(index: usize) -> String {
    format!("column {}", index + 1)
}

/// One row, read as a header.
pub(super) struct Header {
    /// How many lines stand above it.
    pub(super) above: usize,
    /// How many lines it takes.
    pub(super) lines: usize,
    pub(super) delimiter: u8,
    /// In lower case.
    pub(super) names: Vec<String>,
    /// The names as they are written.
    pub(super) titles: Vec<String>,
    /// Whether a space follows each delimiter, as in `prompt, completion`. It is then no part of a
    /// cell.
    pub(super) spaced: bool,
}

impl Header {
    /// The header among the first `lines` of a CSV file.
    pub(super) fn find(lines: &[String], tabs_first: bool, columns: &Columns) -> Result<Self> {
        let delimiters = if tabs_first { *b"\t,;|" } else { *b",;\t|" };
        let mut candidates = Vec::new();
        for above in 0..lines.len() {
            let rest = &lines[above..];
            for count in [1].into_iter().chain(wrapped_lines(rest)) {
                candidates.extend(
                    delimiters.map(|delimiter| Self::new(&rest[..count], above, delimiter)),
                );
            }
        }
        Self::best(candidates, "line", columns)
    }

    /// The candidate that names the most of `columns` and then the most keys of a record, since a title
    /// too may be a word such as "Text". Of equals, it is the first. `unit` is "line" or "row".
    pub(super) fn best(candidates: Vec<Self>, unit: &str, columns: &Columns) -> Result<Self> {
        let own_count = |header: &Self| header.named().filter(|name| columns.reads(name)).count();
        let rank = |own: &Self| (own_count(own), own.key_count(), own.named().count() > 1);
        let best = candidates.into_iter().rev().max_by_key(rank);
        let best = best.expect("there is a line");
        let place = format!("{unit} {}", best.above + 1);
        if best.key_count() == 0 && own_count(&best) == 0 {
            let advice = columns.advice();
            let expected = if columns.has_given_rules() {
                advice
            } else {
                diagnostic!("{}; {}"; keys::EXPECTED, advice)
            };
            return Err(invalid!(
                "no header row with known columns: {place} has the columns {}; {}";
                column_names(best.named()), expected
            ));
        }
        let is_read = |name: &&String| keys::is_key(name) || columns.reads(name);
        let is_twice = |name: &&String| best.names.iter().filter(|other| other == name).count() > 1;
        if let Some(name) = best.named().filter(is_read).find(is_twice) {
            return Err(invalid!(
                "{place}: two columns are called {name:?}; keep one"
            ));
        }
        Ok(best)
    }

    fn new(lines: &[String], above: usize, delimiter: u8) -> Self {
        let text = lines.concat();
        let row = reader(text.as_bytes(), delimiter).into_records().next();
        let cells = row.and_then(|row| row.ok()).unwrap_or_default();
        Self {
            lines: lines.len(),
            delimiter,
            ..Self::of_cells(&cells, above)
        }
    }

    pub(super) fn of_cells(cells: &StringRecord, above: usize) -> Self {
        Self {
            above,
            lines: 1,
            delimiter: b',',
            names: cells.iter().map(column_name).collect(),
            titles: cells.iter().map(|cell| title(cell).to_owned()).collect(),
            spaced: cells.iter().skip(1).all(|name| name.starts_with(' ')),
        }
    }

    /// The number of columns, without the empty names that spreadsheets pad a header with.
    pub(super) fn width(&self) -> usize {
        let last = self.names.iter().rposition(|name| !name.is_empty());
        last.map_or(0, |last| last + 1)
    }

    /// Tables that were joined end to end have their header again.
    pub(super) fn is_repeated_by(&self, row: &StringRecord) -> bool {
        row.len() == self.names.len()
            && row.as_slice().len() < 4096
            && row.iter().map(column_name).eq(self.names.iter().cloned())
    }

    /// Names each cell. One whose column has no name of its own is called `column 3`, by its place. A
    /// repeated title gets that added.
    pub(super) fn row<'a>(
        &self,
        cells: impl Iterator<Item = &'a str>,
        columns: &Columns,
        rules: Rules,
    ) -> Result<Row> {
        let mut row = Row::default();
        for (index, cell) in cells.enumerate() {
            let (name, title) = match self.names.get(index) {
                Some(name) if !name.is_empty() && !row.fields.has(name) => {
                    (name.clone(), self.titles[index].clone())
                }
                Some(name) if !name.is_empty() => {
                    let mut title = self.titles[index].clone();
                    if row.as_written.contains_key(&title) {
                        title += &format!(" ({})", unnamed_column(index));
                    }
                    (unnamed_column(index), title)
                }
                _ => (unnamed_column(index), unnamed_column(index)),
            };
            let value = match rules {
                Rules::Current => cells::value(columns, &name, cell)?,
                _ => legacy::cell(&name, cell),
            };
            row.fields.set(&name, value);
            row.as_written.insert(title, cell.into());
        }
        Ok(row)
    }

    fn named(&self) -> impl Iterator<Item = &String> {
        self.names.iter().filter(|name| !name.is_empty())
    }

    /// How many of the names are keys, or 0 if they make no kind of record.
    fn key_count(&self) -> usize {
        let keys = self.named().filter(|name| keys::is_key(name));
        let fields = Fields(keys.map(|name| (name.clone(), Value::from("a"))).collect());
        if keys::is_record(&fields) {
            fields.0.len()
        } else {
            0
        }
    }
}

/// If the first line leaves a quote open, how many lines it takes to close it.
fn wrapped_lines(lines: &[String]) -> Option<usize> {
    let is_odd = |line: &String| line.matches('"').count() % 2 == 1;
    if !is_odd(&lines[0]) {
        return None;
    }
    lines[1..].iter().position(is_odd).map(|index| index + 2)
}
