//! The text that a workbook shows for a cell. A code such as `00123` and a date are both numbers with a
//! format.

use calamine::{DataRef, Style};
use ssfmt::{DateSystem, FormatOptions, NumberFormat};

use crate::data::read::row::TypedCell;

const GENERAL: &str = "General";
/// From 1 January 1900, as Excel counts, to the day from which old Mac workbooks count.
const DAYS_TO_1904: f64 = 1462.0;

/// The number format of each of a workbook's styles.
pub(super) struct Formats {
    codes: Vec<String>,
    options: FormatOptions,
}

impl Formats {
    pub(super) fn new(styles: &[Style], is_1904: bool) -> Self {
        let code = |style: &Style| match &style.number_format {
            // Excel shows these two in the order of the reader's country. ISO's order is the same for all.
            Some(format) if format.format_id == Some(14) => "yyyy-mm-dd".to_owned(),
            Some(format) if format.format_id == Some(22) => "yyyy-mm-dd hh:mm".to_owned(),
            Some(format) => format.format_code.clone(),
            None => GENERAL.to_owned(),
        };
        let mut options = FormatOptions::default();
        if is_1904 {
            options.date_system = DateSystem::Date1904;
        }
        Self {
            codes: styles.iter().map(code).collect(),
            options,
        }
    }

    /// The cell's text, and what it holds if that is not the text.
    pub(super) fn show(&self, cell: &DataRef, style: usize) -> (String, Option<TypedCell>) {
        let code = self.codes.get(style).map_or(GENERAL, String::as_str);
        let text = match cell {
            &DataRef::Int(value) => return self.number(value as f64, code, 0.0),
            &DataRef::Float(value) => return self.number(value, code, 0.0),
            DataRef::DateTime(time) => {
                let value = time.as_f64();
                let is_day = time.is_datetime() && value >= 1.0;
                let is_shifted = is_day && self.options.date_system == DateSystem::Date1904;
                let code = match code {
                    GENERAL if value.fract() == 0.0 => "yyyy-mm-dd",
                    GENERAL => "yyyy-mm-dd hh:mm:ss",
                    own => own,
                };
                return self.number(value, code, if is_shifted { DAYS_TO_1904 } else { 0.0 });
            }
            &DataRef::Bool(value) => {
                return (
                    value.to_string().to_uppercase(),
                    Some(TypedCell::Boolean(value)),
                );
            }
            DataRef::SharedString(text) => (*text).to_owned(),
            DataRef::String(text) | DataRef::DateTimeIso(text) | DataRef::DurationIso(text) => {
                text.clone()
            }
            DataRef::Error(error) => error.to_string(),
            DataRef::Empty => String::new(),
        };
        (text.replace("\r\n", "\n"), None)
    }

    /// `shift` makes the value one of a workbook that counts from 1900.
    fn number(&self, value: f64, code: &str, shift: f64) -> (String, Option<TypedCell>) {
        let is_plain = code.eq_ignore_ascii_case(GENERAL) || code == "@";
        let format = NumberFormat::parse(code).ok().filter(|_| !is_plain);
        let text = match format.and_then(|format| {
            format
                .try_format(as_excel_rounds(value, &format), &self.options)
                .ok()
        }) {
            Some(text) if !text.trim().is_empty() => text.trim().to_owned(),
            _ => plain(value),
        };
        let typed = TypedCell::Number {
            value: value + shift,
            format: code.to_owned(),
        };
        (text, value.is_finite().then_some(typed))
    }
}

/// Excel rounds a time to the second, which may carry into the next day. It rounds a number as a decimal, and
/// 1.005 is a little less than that in binary.
fn as_excel_rounds(value: f64, format: &NumberFormat) -> f64 {
    const HALF_A_SECOND: f64 = 0.5 / 86_400.0;
    match value.fract() {
        0.0 => value,
        fraction if format.is_date_format() && fraction > 1.0 - HALF_A_SECOND => value.ceil(),
        _ => value * (1.0 + 2.0 * f64::EPSILON),
    }
}

/// All the digits of a whole number, and the 15 that Excel keeps of any other. Excel itself would show a
/// long order number as `1.23457E+11`.
fn plain(value: f64) -> String {
    if value.fract() == 0.0 {
        return value.to_string();
    }
    let rounded = format!("{value:.14e}").parse();
    rounded.unwrap_or(value).to_string()
}
