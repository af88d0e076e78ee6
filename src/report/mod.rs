//! Charts and HTML pages, from plain numbers.

mod chart;
mod file;
mod page;

use itertools::Itertools;

pub(crate) use chart::{Chart, Series};
pub(crate) use file::{check_replaceable, write};
pub(crate) use page::Page;

/// A table for a terminal, with the first column on the left and the others on the right.
pub(crate) fn aligned(rows: &[Vec<String>]) -> String {
    let width = |column: usize| {
        let lengths = rows.iter().map(|row| row[column].chars().count());
        lengths.max().unwrap_or(0)
    };
    let cell = |(column, text): (usize, &String)| match column {
        0 => format!("{text:<0$}", width(0)),
        _ => format!("  {text:>0$}", width(column)),
    };
    rows.iter()
        .map(|row| row.iter().enumerate().map(cell).collect::<String>() + "\n")
        .collect()
}

/// CSV with commas. A cell is quoted if it holds the delimiter of any locale's spreadsheets.
pub(crate) fn csv(rows: &[Vec<String>]) -> String {
    let cell = |text: &String| {
        if text.contains([',', ';', '\t', '|', '"', '\n', '\r']) {
            format!("\"{}\"", text.replace('"', "\"\""))
        } else {
            text.clone()
        }
    };
    let line = |row: &Vec<String>| row.iter().map(cell).join(",") + "\n";
    rows.iter().map(line).collect()
}

/// A user's text as a cell that no spreadsheet runs as a formula.
pub(crate) fn spreadsheet_text(text: &str) -> String {
    let signs = ['=', '+', '-', '@', '＝', '＋', '－', '＠'];
    if text.trim_start().starts_with(signs) || text.starts_with(['\t', '\r']) {
        format!("'{text}")
    } else {
        text.to_owned()
    }
}
