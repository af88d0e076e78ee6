//! Tables as CSV or as a workbook, in which a user's text stays text.

use std::io::{self, Seek, Write};
use std::path::Path;

use itertools::Itertools;

use crate::data::TypedCell;
use crate::error::{Result, ensure};

/// Excel reads UTF-8 only after this mark.
const BYTE_ORDER_MARK: &str = "\u{FEFF}";
/// Excel's limits.
const MOST_ROWS: usize = 1 << 20;
const MOST_CHARS: usize = 32_767;

#[derive(Default)]
pub(crate) struct Cell {
    pub(crate) text: String,
    /// What a workbook holds in place of the text.
    pub(crate) typed: Option<TypedCell>,
}

impl Cell {
    pub(crate) fn text(text: impl Into<String>) -> Self {
        Self {
            text: text.into(),
            typed: None,
        }
    }

    pub(crate) fn number(value: f64) -> Self {
        let format = "General".to_owned();
        Self {
            text: value.to_string(),
            typed: Some(TypedCell::Number { value, format }),
        }
    }
}

#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Spreadsheet {
    Csv,
    Workbook,
}

impl Spreadsheet {
    /// The kind that a file's name asks for, if it asks for one.
    pub(crate) fn named(path: &Path) -> Result<Option<Self>> {
        let extension = path.extension().unwrap_or_default().to_ascii_lowercase();
        ensure!(
            cfg!(feature = "xlsx") || extension != "xlsx",
            "writing a workbook needs the `xlsx` feature"
        );
        Ok(match extension.to_str() {
            Some("csv") => Some(Self::Csv),
            Some("xlsx") => Some(Self::Workbook),
            _ => None,
        })
    }

    /// Refuses what a table of this many `rows` under its header could not hold.
    pub(crate) fn check_room<'a>(
        self,
        rows: usize,
        mut texts: impl Iterator<Item = &'a str>,
    ) -> Result<()> {
        ensure!(
            self == Self::Csv
                || (rows < MOST_ROWS && texts.all(|text| text.chars().count() <= MOST_CHARS)),
            "a workbook holds {MOST_ROWS} rows, and {MOST_CHARS} characters in a cell; write .csv or .jsonl"
        );
        Ok(())
    }

    /// Writes one row at a time.
    pub(crate) fn write(
        self,
        header: &[String],
        rows: impl Iterator<Item = io::Result<Vec<Cell>>>,
        mut file: impl Write + Seek + Send,
    ) -> io::Result<()> {
        #[cfg(feature = "xlsx")]
        if self == Self::Workbook {
            return write_workbook(header, rows, file).map_err(io::Error::other);
        }
        file.write_all(BYTE_ORDER_MARK.as_bytes())?;
        let header = Vec::from_iter(header.iter().map(Cell::text));
        for row in [Ok(header)].into_iter().chain(rows) {
            let texts = Vec::from_iter(row?.iter().map(|cell| without_formula(&cell.text)));
            file.write_all(csv(&[texts]).as_bytes())?;
        }
        Ok(())
    }
}

#[cfg(feature = "xlsx")]
fn write_workbook(
    header: &[String],
    rows: impl Iterator<Item = io::Result<Vec<Cell>>>,
    file: impl Write + Seek + Send,
) -> Result<(), rust_xlsxwriter::XlsxError> {
    use rust_xlsxwriter::{Format, Workbook};

    /// The widths of a column, in characters.
    const WIDTHS: (usize, usize) = (10, 60);

    let mut workbook = Workbook::new();
    let sheet = workbook.add_worksheet_with_constant_memory()?;
    sheet.set_freeze_panes(1, 0)?;
    sheet.write_row_with_format(0, 0, header, &Format::new().set_bold())?;
    let mut widths = Vec::from_iter(header.iter().map(|name| name.chars().count()));
    for (row, cells) in (1..).zip(rows) {
        for ((column, cell), width) in (0..).zip(cells?).zip(&mut widths) {
            *width = cell.text.chars().count().max(*width);
            match cell.typed {
                Some(TypedCell::Number { value, format }) => sheet.write_number_with_format(
                    row,
                    column,
                    value,
                    &Format::new().set_num_format(format),
                )?,
                Some(TypedCell::Boolean(value)) => sheet.write_boolean(row, column, value)?,
                None => sheet.write_string(row, column, cell.text)?,
            };
        }
    }
    for (column, width) in (0..).zip(widths) {
        sheet.set_column_width(column, (width + 2).clamp(WIDTHS.0, WIDTHS.1) as f64)?;
    }
    workbook.save_to_writer(file)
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

/// A user's text as a CSV cell that no spreadsheet runs as a formula. A negative amount is none.
fn without_formula(text: &str) -> String {
    let signs = ['=', '+', '-', '@', '＝', '＋', '－', '＠'];
    let is_amount = |rest: &str| {
        rest.chars()
            .all(|c| c.is_ascii_digit() || ".,% ".contains(c))
    };
    let is_negative = text.strip_prefix('-').is_some_and(is_amount);
    if (text.trim_start().starts_with(signs) && !is_negative) || text.starts_with(['\t', '\r']) {
        format!("'{text}")
    } else {
        text.to_owned()
    }
}
