//! What is settled before a workbook's rows are read: its size, its sheet, and that its formulas have results.

use std::fs::File;
use std::io::{self, BufRead, BufReader, Read};
use std::path::Path;

use calamine::{DataRef, Reader, SheetType, SheetVisible, Xlsx, XlsxError};
use rust_xlsxwriter::utility::row_col_to_cell;
use zip::ZipArchive;

use super::FORMAT;
use crate::data::read::row::decoded;
use crate::data::records::column_names;
use crate::error::{At, Error, Result, Setting, diagnostic, excerpt, size};
use crate::files;

/// The most bytes of all its parts together. The texts of a workbook are held in memory while it is read.
const UNPACKED_LIMIT: u64 = 512 << 20;
/// How the container of `.xls` starts. An encrypted `.xlsx` is put into one too.
const OLD_CONTAINER: &[u8] = b"\xD0\xCF\x11\xE0";

type Workbook = Xlsx<BufReader<File>>;

pub(super) fn workbook(path: &Path) -> Result<Workbook> {
    let mut file = BufReader::new(File::open(path).at(path)?);
    let start = file.fill_buf().at(path)?;
    files::refuse_lfs_pointer(path, start)?;
    if start.starts_with(OLD_CONTAINER) {
        let message = "this workbook has a password, or is in the old .xls format; save it as .xlsx with no password";
        return Err(Error::file(path, message));
    }
    if !start.starts_with(b"PK") {
        let message =
            "this is not an .xlsx workbook; if it is a table in plain text, rename it to .csv";
        return Err(Error::file(path, message));
    }
    if !decoded(path, FORMAT, || is_within_limit(&mut file))? {
        let limit = size(UNPACKED_LIMIT);
        let message = format!(
            "this workbook unpacks to over {limit}; save the sheet as CSV, which may be of any size"
        );
        return Err(Error::file(path, message));
    }
    decoded(path, FORMAT, || Xlsx::new(file))
}

fn is_within_limit(file: &mut BufReader<File>) -> zip::result::ZipResult<bool> {
    let mut archive = ZipArchive::new(file)?;
    if archive.decompressed_size() > Some(UNPACKED_LIMIT.into()) {
        return Ok(false);
    }
    // The sizes that an archive states may be false.
    let mut total = 0;
    for index in 0..archive.len() {
        let mut part = archive.by_index(index)?.take(UNPACKED_LIMIT + 1 - total);
        total += io::copy(&mut part, &mut io::sink())?;
        if total > UNPACKED_LIMIT {
            return Ok(false);
        }
    }
    Ok(true)
}

/// The sheet that is `wanted`, or else the only visible one with data. An empty workbook has none.
pub(super) fn choose_sheet(
    workbook: &mut Workbook,
    path: &Path,
    wanted: Option<&str>,
) -> Result<Option<String>> {
    let mut sheets = workbook.sheets_metadata().to_vec();
    sheets.retain(|sheet| sheet.typ == SheetType::WorkSheet);
    if let Some(wanted) = wanted {
        let key = |name: &str| name.trim().to_lowercase();
        let found = sheets.iter().find(|sheet| sheet.name == wanted);
        let found = found.or(sheets.iter().find(|sheet| key(&sheet.name) == key(wanted)));
        let names = column_names(sheets.iter().map(|sheet| &sheet.name));
        let message = format!(
            "there is no sheet {:?}; the sheets are {names}",
            excerpt(wanted)
        );
        return Ok(Some(found.ok_or(Error::file(path, message))?.name.clone()));
    }
    let mut names = Vec::new();
    for sheet in sheets {
        if sheet.visible == SheetVisible::Visible
            && decoded(path, FORMAT, || has_data(workbook, &sheet.name))?
        {
            names.push(sheet.name);
        }
    }
    if names.len() > 1 {
        let names = column_names(names.iter());
        let message =
            diagnostic!("the sheets {names} all have data; name one with {}"; Setting::Sheet);
        return Err(Error::file(path, message));
    }
    Ok(names.pop())
}

fn has_data(workbook: &mut Workbook, sheet: &str) -> Result<bool, XlsxError> {
    let mut cells = workbook.worksheet_cells_reader(sheet)?;
    while let Some(cell) = cells.next_cell()? {
        if *cell.get_value() != DataRef::Empty {
            return Ok(true);
        }
    }
    Ok(false)
}

/// Refuses a formula that was saved without its result, which would pass for an empty cell or for 0. Returns
/// the index of the sheet's last row.
pub(super) fn check_formulas(workbook: &mut Workbook, path: &Path, sheet: &str) -> Result<u32> {
    let refuse = |(row, column): (u32, u32)| {
        let name = row_col_to_cell(row, column as u16);
        let message = format!(
            "the formula in {name} has never been calculated; open the workbook in a spreadsheet program and save it"
        );
        Err(Error::file(path, message))
    };
    let mut cells = decoded(path, FORMAT, || workbook.worksheet_cells_reader(sheet))?;
    let mut last_row = 0;
    let mut first_formula = None;
    let mut are_all_zero = true;
    while let Some(cell) = decoded(path, FORMAT, || cells.next_cell_with_formula_metadata())? {
        if cell.formula.is_some() {
            if cell.value == DataRef::Empty {
                return refuse(cell.pos);
            }
            first_formula.get_or_insert(cell.pos);
            are_all_zero &= cell.value == DataRef::Float(0.0);
        }
        last_row = last_row.max(cell.pos.0);
    }
    match first_formula {
        Some(place) if are_all_zero && decoded(path, FORMAT, || asks_to_be_calculated(path))? => {
            refuse(place)
        }
        _ => Ok(last_row),
    }
}

/// XlsxWriter saves 0 for each formula, and leaves the results to the program that opens the workbook.
fn asks_to_be_calculated(path: &Path) -> zip::result::ZipResult<bool> {
    let mut archive = ZipArchive::new(File::open(path)?)?;
    let settings = io::read_to_string(archive.by_name("xl/workbook.xml")?)?;
    Ok(settings.contains(r#"fullCalcOnLoad="1""#))
}
