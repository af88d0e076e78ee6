//! Charts, HTML pages and spreadsheets, from plain values.

mod chart;
mod file;
mod page;
mod spreadsheet;

pub(crate) use chart::{Chart, Series};
pub(crate) use file::{check_replaceable, write};
pub(crate) use page::Page;
pub(crate) use spreadsheet::{Cell, Spreadsheet, csv};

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
