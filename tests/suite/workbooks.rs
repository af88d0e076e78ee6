//! Reading `.xlsx`.

use std::fs;
use std::io::Write;
use std::path::{Path, PathBuf};

use rotary_lm::{DataOptions, Record, RecordFormat};
use rust_xlsxwriter::{ExcelDateTime, Format, Formula, Workbook};

use crate::support::*;

fn format(code: &str) -> Format {
    Format::new().set_num_format(code)
}

/// A workbook with a sheet for each of `sheets`, whose rows are texts.
fn workbook(path: PathBuf, sheets: &[(&str, &[[&str; 2]])]) -> PathBuf {
    let mut workbook = Workbook::new();
    for &(name, rows) in sheets {
        let sheet = workbook.add_worksheet().set_name(name).unwrap();
        sheet
            .set_hidden(name == "Hidden")
            .write_row_matrix(0, 0, rows.iter().copied())
            .unwrap();
    }
    fs::create_dir_all(path.parent().unwrap()).unwrap();
    workbook.save(&path).unwrap();
    path
}

#[test]
fn a_cell_is_the_text_that_the_sheet_shows() {
    let mut workbook = Workbook::new();
    let sheet = workbook.add_worksheet();
    sheet
        .write(0, 0, "Text")
        .unwrap()
        .write(1, 2, 2026)
        .unwrap();
    sheet
        .write_row(3, 1, ["Prompt ", "", "COMPLETION"])
        .unwrap();
    let moment = ExcelDateTime::parse_from_str("2024-03-05T14:07:09")
        .unwrap()
        .to_excel();
    let numbers = [
        (123.0, format("00000"), "00123"),
        (42.0, Format::new(), "42"),
        (0.1 + 0.2, Format::new(), "0.3"),
        (123_456_789_012_345.0, Format::new(), "123456789012345"),
        (-1234.5, format("#,##0.00"), "-1,234.50"),
        (0.125, format("0.0%"), "12.5%"),
        (19.9, format("[$€-407] 0.00"), "€ 19.90"),
        (7.0, format("@"), "7"),
        (
            moment.floor(),
            Format::new().set_num_format_index(14),
            "2024-03-05",
        ),
        (
            moment,
            Format::new().set_num_format_index(22),
            "2024-03-05 14:07",
        ),
        (moment, format("dd/mm/yyyy hh:mm:ss"), "05/03/2024 14:07:09"),
        (1.5, format("[h]:mm"), "36:00"),
    ];
    let mut expected = Vec::new();
    // Every other row stays empty.
    let mut rows = (4..).step_by(2);
    for ((value, format, shown), row) in numbers.into_iter().zip(&mut rows) {
        sheet
            .write(row, 1, "n")
            .unwrap()
            .write_with_format(row, 3, value, &format)
            .unwrap();
        expected.push(Record::pair("n", shown));
    }
    let row = rows.next().unwrap();
    sheet
        .write_row(row, 1, ["a, \"b\"\r\nc", "", "007"])
        .unwrap();
    sheet.write(row, 9, "a remark beside the table").unwrap();
    sheet
        .write(row + 1, 1, true)
        .unwrap()
        .write(row + 1, 3, Formula::new("=1+1").set_result("2"))
        .unwrap();
    sheet
        .write_row(row + 2, 1, ["Prompt", "", "Completion"])
        .unwrap();
    sheet.write_row(row + 3, 1, [" ", " "]).unwrap();
    sheet.write(row + 4, 1, "no answer").unwrap();
    expected.extend(
        [("a, \"b\"\nc", "007"), ("TRUE", "2"), ("no answer", "")].map(|(a, b)| Record::pair(a, b)),
    );

    let scratch = Scratch::new();
    workbook.save(scratch.path("Book.XLSX")).unwrap();
    let named = RecordFormat::default()
        .with_prompt("{Prompt}")
        .with_column("completion", "Completion");
    let found = Record::read_all_with(
        scratch.path("Book.XLSX"),
        &DataOptions::default().with_format(named),
    );
    let turns = |records: &[Record]| format!("{records:?}").replace(r#"["column 10"]"#, "[]");
    assert_eq!(turns(&found.unwrap()), turns(&expected));
}

#[test]
fn the_example_workbook_from_openpyxl_is_read() {
    let path = Path::new(env!("CARGO_MANIFEST_DIR")).join("examples/data/messages.xlsx");
    let format = RecordFormat::default()
        .with_prompt("{Ticket} {Received}")
        .with_column("completion", "Message");
    let options = DataOptions::default()
        .with_sheet(" inbox")
        .with_format(format);
    let records = Record::read_all_with(path, &options).unwrap();
    assert_eq!(records.len(), 10);
    assert_eq!(
        records[0],
        Record::pair(
            "00225 2026-04-27",
            "Three granary loaves for Wednesday please"
        )
    );
}

#[test]
fn a_sheet_must_be_named_only_where_several_have_data() {
    let scratch = Scratch::new();
    let rows = |answer| [["prompt", "completion"], ["a", answer]];
    let one = workbook(
        scratch.path("one.xlsx"),
        &[("Empty", &[]), ("Hidden", &rows("h")), ("Data", &rows("b"))],
    );
    assert_eq!(Record::read_all(&one).unwrap(), [Record::pair("a", "b")]);

    let two = workbook(
        scratch.path("two.xlsx"),
        &[("May", &rows("b")), ("June", &rows("c"))],
    );
    assert_refused(Record::read_all(&two), &["\"May\", \"June\"", "`sheet`"]);
    let sheet = |name: &str| Record::read_all_with(&two, &DataOptions::default().with_sheet(name));
    assert_eq!(sheet("June").unwrap(), [Record::pair("a", "c")]);
    assert_refused(sheet("July"), &["no sheet \"July\"", "\"May\", \"June\""]);

    // In a folder, a workbook is data unless it may be the source of other data.
    workbook(scratch.path("folder/source.xlsx"), &[("Data", &rows("b"))]);
    scratch.write("folder/~$source.xlsx", "lock");
    assert_eq!(
        Record::read_all(scratch.path("folder")).unwrap(),
        [Record::pair("a", "b")]
    );
    scratch.write("folder/export.csv", "prompt,completion\na,d\n");
    assert_eq!(
        Record::read_all(scratch.path("folder")).unwrap(),
        [Record::pair("a", "d")]
    );
}

/// A workbook whose one sheet has `cells` in its first row.
fn with_cells(path: &Path, cells: &str) {
    let plain = fs::File::open(workbook(path.with_extension("plain"), &[("Data", &[])])).unwrap();
    let mut plain = zip::ZipArchive::new(plain).unwrap();
    let mut archive = zip::ZipWriter::new(fs::File::create(path).unwrap());
    const SHEET: &str = "xl/worksheets/sheet1.xml";
    for index in (0..plain.len()).filter({
        let sheet = plain.index_for_name(SHEET);
        move |&index| Some(index) != sheet
    }) {
        archive
            .raw_copy_file(plain.by_index(index).unwrap())
            .unwrap();
    }
    archive
        .start_file(SHEET, zip::write::SimpleFileOptions::default())
        .unwrap();
    write!(
        archive,
        "<worksheet><sheetData><row r=\"1\">{cells}</row></sheetData></worksheet>"
    )
    .unwrap();
    archive.finish().unwrap();
}

#[test]
fn a_workbook_that_cannot_be_read_whole_is_refused() {
    let scratch = Scratch::new();
    let path = scratch.path("bad.xlsx");
    for (cells, words) in [
        (
            r#"<c r="A1"><v>1</v></c><c r="C1"><f>A1</f><v/></c>"#,
            "formula in C1",
        ),
        (
            r#"<c r="B1"><v>1</v></c><c r="A1"><v>1</v></c>"#,
            "out of order",
        ),
        (
            r#"<c r="A1" t="s"><v>99</v></c>"#,
            "cannot be read as a workbook",
        ),
        (
            r#"<c r="A1" t="str"><f>""</f><v></v></c><c r="B1"><v>1</v></c>"#,
            "row 1 has the columns",
        ),
    ] {
        with_cells(&path, cells);
        assert_refused(Record::read_all(&path), &["bad.xlsx", words]);
    }

    // The last part's entry in the directory claims 1 GiB.
    let mut bytes = fs::read(&path).unwrap();
    let entry = bytes
        .windows(4)
        .rposition(|own| own == b"PK\x01\x02")
        .unwrap();
    let whole = bytes.clone();
    bytes[entry + 24..entry + 28].copy_from_slice(&(1_u32 << 30).to_le_bytes());
    for (content, words) in [
        (&bytes[..], "unpacks to over 512.0 MiB"),
        (&whole[..whole.len() / 2], "cannot be read as a workbook"),
        (b"prompt,completion\na,b\n", "rename it to .csv"),
        (b"\xD0\xCF\x11\xE0\xA1\xB1\x1A\xE1", "password"),
    ] {
        assert_refused(
            Record::read_all(scratch.write("bad.xlsx", content)),
            &[words],
        );
    }
}

#[test]
fn numbers_round_as_in_excel_and_a_placeholder_is_no_result() {
    let scratch = Scratch::new();
    let path = scratch.path("data.xlsx");
    let cells = [
        (1.005, "0.00", "1.01"),
        (0.285, "0%", "29%"),
        (
            46_000.999_999_9,
            "yyyy-mm-dd hh:mm:ss",
            "2025-12-10 00:00:00",
        ),
    ];
    let mut workbook = Workbook::new();
    let sheet = workbook.add_worksheet();
    sheet.write(0, 0, "text").unwrap();
    for (row, (value, code, _)) in (1..).zip(cells) {
        sheet
            .write_with_format(row, 0, value, &format(code))
            .unwrap();
    }
    workbook.save(&path).unwrap();
    assert_eq!(
        Record::read_all(&path).unwrap(),
        cells.map(|(_, _, shown)| Record::text(shown))
    );

    let sheet = workbook.worksheet_from_index(0).unwrap();
    sheet.write(4, 0, Formula::new("=A2&A3")).unwrap();
    workbook.save(&path).unwrap();
    assert_refused(Record::read_all(&path), &["A5", "never been calculated"]);
}
