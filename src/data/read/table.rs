//! CSV as spreadsheets write it: commas, semicolons, tabs or bars, perhaps under a few lines of
//! title.

use std::io::{self, BufRead, Read};

use csv::StringRecord;

use super::DataFile;
use super::header::{Header, TITLE_LINES, reader};
use super::quotes::CheckedQuotes;
use super::row::{RECORD_LIMIT, Row, Visit, at_line};
use crate::data::find::file_kind::extension;
use crate::data::options::Rules;
use crate::data::records::Columns;
use crate::data::records::keys::{self, Answer};
use crate::error::{At, Result, Setting, ensure, invalid, size};

/// More than the `csv` crate reads ahead of a row.
const READ_AHEAD: u64 = 1 << 16;

pub(super) fn read(file: DataFile, answer: Answer, visit: &mut Visit) -> Result<()> {
    let DataFile { path, columns, .. } = file;
    let mut source = file.reader;
    let mut top = vec![String::new(); TITLE_LINES + 1];
    for line in &mut top {
        let mut bytes = Vec::new();
        let mut limited = (&mut source).take(RECORD_LIMIT + READ_AHEAD);
        limited.read_until(b'\n', &mut bytes).at(path)?;
        *line = String::from_utf8_lossy(&bytes).into_owned();
    }
    if top.iter().all(|line| line.trim().is_empty()) && source.fill_buf().at(path)?.is_empty() {
        return Ok(());
    }
    let tabs_first = extension(path) == "tsv";
    let header = Header::find(&top, tabs_first, columns).map_err(|error| error.in_file(path))?;

    let first_row = header.above + header.lines;
    let lines_before = first_row as u64;
    // The last line break makes every row end with one.
    let body = io::Cursor::new(top[first_row..].concat())
        .chain(source)
        .chain(&b"\n"[..]);
    let body = CheckedQuotes::new(body, header.delimiter, lines_before + 1);
    let mut rows = reader(body.take(0), header.delimiter);
    let mut row = StringRecord::new();
    // Nobody types a stray quote into a table that has all its cells in quotes.
    let may_stray = file.options.rules == Rules::Current
        && !file.options.trust_quotes
        && !top[header.above].starts_with('"');
    // In a list of prompts, an empty cell that is written out is a row, and gets its empty answer.
    let keeps_blanks = answer == Answer::Optional && header.names.len() == 1;
    loop {
        rows.get_mut().set_limit(RECORD_LIMIT + READ_AHEAD);
        let more = rows.read_record(&mut row).map_err(as_io_error);
        if !more.at(path)? {
            return Ok(());
        }
        // The reader's own count is from before any blank lines, so count back from where the row
        // ended.
        let breaks = row.as_slice().matches('\n').count() as u64;
        let line = (lines_before + rows.position().line()).saturating_sub(1 + breaks);
        let at_row = |error| at_line(error, path, line);
        if rows.get_ref().limit() == 0 || row.as_slice().len() as u64 > RECORD_LIMIT {
            let limit = size(RECORD_LIMIT);
            return Err(at_row(invalid!(
                "a row is over {limit}; is a quote left open?"
            )));
        }
        if (row.as_slice().trim().is_empty() && !keeps_blanks) || header.is_repeated_by(&row) {
            continue;
        }
        if may_stray && holds_rows(&header, &row) {
            return Err(at_row(invalid!(
                "a quoted cell holds lines that look like rows; if its first quote is a stray one, put \
                 that cell in quotes and double the quote; if it is not, set {}"; Setting::TrustQuotes
            )));
        }
        let flow = row_of(&header, &row, columns, file.options.rules)
            .and_then(|row| visit(Row { place: line, ..row }, rows.position().byte()));
        if flow.map_err(at_row)?.is_break() {
            return Ok(());
        }
    }
}

/// Keeps an error of the text reader as it is, with the setting that it names.
fn as_io_error(error: csv::Error) -> io::Error {
    let message = error.to_string();
    match error.into_kind() {
        csv::ErrorKind::Io(cause) => cause,
        _ => io::Error::other(message),
    }
}

/// Two stray quotes can make a well-formed cell of the rows between them. Nearly every line of the row
/// then has the cells of a whole row, and is not indented as code is.
fn holds_rows(header: &Header, row: &StringRecord) -> bool {
    // Whoever doubled a quote inside a cell meant those around it.
    let may_be_rows = |cell: &str| cell.contains('\n') && !cell.contains('"');
    if header.names.len() < 2 || !row.iter().any(may_be_rows) {
        return false;
    }
    let delimiter = char::from(header.delimiter);
    let text = Vec::from_iter(row).join(&delimiter.to_string());
    let is_row = |line: &str| {
        let cells = Vec::from_iter(line.split(delimiter));
        let pairs = cells.windows(2);
        let count = 1 + pairs
            .filter(|pair| separates_cells(pair[0], pair[1], header))
            .count();
        // A line such as "Dear Ann," only ends in a comma.
        !line.starts_with(' ') && count == header.names.len() && cells[1..] != [""]
    };
    let lines = Vec::from_iter(text.lines().filter(|line| !line.is_empty()));
    let rows = lines.iter().filter(|line| is_row(line)).count();
    rows > 1 && 5 * rows >= 4 * lines.len()
}

/// Whether a delimiter may stand between two cells. In prose, in `1,200` and in `f(x,y)` it does not.
fn separates_cells(before: &str, after: &str, header: &Header) -> bool {
    let is_prose = (after.starts_with(' ') && !header.spaced) || after.starts_with("--");
    let digits = after.bytes().take_while(u8::is_ascii_digit).count();
    let is_in_number = digits == 3 && before.ends_with(|last: char| last.is_ascii_digit());
    let is_in_brackets = before.rfind(['(', '[', '{']) > before.rfind([')', ']', '}'])
        && after.contains([')', ']', '}']);
    !(is_prose || is_in_brackets || (is_in_number && header.delimiter == b','))
}

fn row_of(header: &Header, row: &StringRecord, columns: &Columns, rules: Rules) -> Result<Row> {
    let names = &header.names;
    ensure!(
        !header.spaced || !row.iter().skip(1).any(|cell| cell.starts_with(" \"")),
        "a space stands before an opening quote, which makes the quote text; remove it"
    );
    let is_read = |name: &String| keys::is_key(name) || columns.reads(name);
    let lacks_a_key = names.iter().skip(row.len()).any(is_read);
    // Text under an empty name at the header's end is part of a cell that split.
    let width = header.width();
    let overflows = row.iter().skip(width).any(|cell| !cell.trim().is_empty());
    ensure!(
        !lacks_a_key && !overflows,
        "{} cells under {width} columns; quote each cell that holds a {:?}",
        row.len(),
        char::from(header.delimiter)
    );
    let unspaced = row
        .iter()
        .enumerate()
        .map(|(index, cell)| match cell.strip_prefix(' ') {
            Some(rest) if header.spaced && index > 0 => rest,
            _ => cell,
        });
    header.row(unspaced.take(width), columns, rules)
}
