//! Excel workbooks. A sheet is read as the table that its CSV would be.

mod open;
mod shown;

use std::fs::File;
use std::io::BufReader;
use std::iter::from_fn;

use calamine::{Cell, DataRef, XlsxCellReader};
use csv::StringRecord;
use itertools::Itertools;

use self::shown::Formats;
use super::DataFile;
use super::header::{Header, TITLE_LINES};
use super::row::{RECORD_LIMIT, TypedCell, Visit, at_row, decoded};
use crate::error::{At, Result, ensure, invalid, size};

const FORMAT: &str = "a workbook";
/// Excel has no more.
const MOST_COLUMNS: usize = 1 << 14;

/// A row that is not blank.
#[derive(Default)]
struct SheetRow {
    /// From 0.
    index: u32,
    /// Up to the last one that is not empty.
    texts: StringRecord,
    /// By column.
    typed: Vec<(usize, TypedCell)>,
}

pub(super) fn read(file: DataFile, visit: &mut Visit) -> Result<()> {
    let DataFile { path, columns, .. } = file;
    let mut workbook = open::workbook(path)?;
    let Some(sheet) = open::choose_sheet(&mut workbook, path, file.options.sheet.as_deref())?
    else {
        return Ok(());
    };
    let last_row = open::check_formulas(&mut workbook, path, &sheet)?;
    let bytes = path.metadata().at(path)?.len();
    let is_1904 = workbook.has_1904_epoch();
    let cells = decoded(path, FORMAT, || workbook.worksheet_cells_reader(&sheet))?;
    let mut reader = RowReader {
        formats: Formats::new(cells.styles(), is_1904),
        cells,
        ahead: None,
        has_ended: false,
    };
    let mut rows = from_fn(|| decoded(path, FORMAT, || reader.next_row()).transpose());

    let top: Vec<SheetRow> = rows.by_ref().take(TITLE_LINES + 1).try_collect()?;
    if top.is_empty() {
        return Ok(());
    }
    let candidates = top
        .iter()
        .map(|row| Header::of_cells(&row.texts, row.index as usize));
    let header = Header::best(candidates.collect(), "row", columns);
    let header = header.map_err(|error| error.in_file(path))?;

    let below = top
        .into_iter()
        .filter(|row| row.index as usize > header.above);
    for row in below.map(Ok).chain(rows) {
        let SheetRow {
            index,
            mut texts,
            typed,
        } = row?;
        if header.is_repeated_by(&texts) {
            continue;
        }
        while texts.len() < header.width() {
            texts.push_field("");
        }
        let place = u64::from(index) + 1;
        let named = header.row(texts.iter(), columns, file.options.rules);
        let flow = named.and_then(|mut row| {
            let titles = Vec::from_iter(row.as_written.keys());
            for (column, cell) in typed {
                if let Some(&title) = titles.get(column) {
                    row.typed.insert(title.clone(), cell);
                }
            }
            row.place = place;
            visit(row, bytes * u64::from(index) / (u64::from(last_row) + 1))
        });
        if flow.map_err(|error| at_row(error, path, place))?.is_break() {
            break;
        }
    }
    Ok(())
}

/// Gathers a sheet's cells into rows.
struct RowReader<'a> {
    cells: XlsxCellReader<'a, BufReader<File>>,
    formats: Formats,
    /// The first cell of the next row, with its style.
    ahead: Option<(Cell<DataRef<'a>>, usize)>,
    has_ended: bool,
}

impl<'a> RowReader<'a> {
    fn next_cell(&mut self) -> Result<Option<(Cell<DataRef<'a>>, usize)>> {
        if self.ahead.is_none() && !self.has_ended {
            let cell = self.cells.next_cell_with_style_id();
            self.ahead = cell.map_err(|error| invalid!("{error}"))?;
            self.has_ended = self.ahead.is_none();
        }
        Ok(self.ahead.take())
    }

    fn next_row(&mut self) -> Result<Option<SheetRow>> {
        let mut row = SheetRow::default();
        let mut is_blank = true;
        while let Some((cell, style)) = self.next_cell()? {
            let (index, column) = (cell.get_position().0, cell.get_position().1 as usize);
            if index != row.index {
                if !is_blank {
                    self.ahead = Some((cell, style));
                    return Ok(Some(row));
                }
                row = SheetRow {
                    index,
                    ..SheetRow::default()
                };
            }
            let (text, typed) = self.formats.show(cell.get_value(), style);
            if text.is_empty() {
                continue;
            }
            ensure!(
                (row.texts.len()..MOST_COLUMNS).contains(&column),
                "the cells of row {} are out of order",
                u64::from(index) + 1
            );
            while row.texts.len() < column {
                row.texts.push_field("");
            }
            row.texts.push_field(&text);
            row.typed.extend(typed.map(|typed| (column, typed)));
            is_blank &= text.trim().is_empty();
            ensure!(
                row.texts.as_slice().len() as u64 <= RECORD_LIMIT,
                "a row is over {}",
                size(RECORD_LIMIT)
            );
        }
        Ok((!is_blank).then_some(row))
    }
}
