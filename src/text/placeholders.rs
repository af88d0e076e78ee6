//! A text with the names of columns in braces, such as `Table: {Table}\nQuestion: {Request}`.
//!
//! Braces are JSON's too. So a placeholder is a pair of them around a name with no quote, brace or
//! line break in it, and every other brace is text. A format that has `{{` is read as Python reads
//! one, with `{{` and `}}` for single braces.

use std::ops::Range;

use itertools::Itertools;
use serde::de::IgnoredAny;
use serde_json::{Deserializer, Value};

use crate::error::{Result, ensure, excerpt, invalid};
use crate::json;

/// Takes a placeholder's place while JSON is looked for. It is valid inside a string and as a whole
/// value, and nowhere else.
const STAND_IN: &str = "[]";

#[derive(Clone, Debug, PartialEq)]
pub(crate) struct TextFormat {
    /// The text before each placeholder, and then that after the last.
    fixed: Vec<String>,
    placeholders: Vec<Placeholder>,
}

#[derive(Clone, Debug, PartialEq)]
struct Placeholder {
    column: String,
    place: Place,
}

/// Where a placeholder stands, which decides how its value is written.
#[derive(Clone, Copy, Debug, PartialEq)]
enum Place {
    Text,
    JsonString,
    JsonValue,
}

impl TextFormat {
    pub(crate) fn parse(format: &str) -> Result<Self> {
        let (skeleton, columns) = find_placeholders(format);
        ensure!(
            !columns.is_empty(),
            "{:?} names no column; write one in single braces, as in {{Question}}",
            excerpt(format)
        );
        let places = places_in(&skeleton, &columns)?;
        let mut parsed = Self {
            fixed: Vec::new(),
            placeholders: Vec::new(),
        };
        let mut start = 0;
        for (at, column) in columns {
            parsed.fixed.push(unescape(&skeleton, start..at, &places));
            let place = places[at];
            parsed.placeholders.push(Placeholder { column, place });
            start = at + STAND_IN.len();
        }
        let last = unescape(&skeleton, start..skeleton.len(), &places);
        parsed.fixed.push(last);
        Ok(parsed)
    }

    /// The columns that it names, each once.
    pub(crate) fn columns(&self) -> Vec<&str> {
        let columns = self.placeholders.iter().map(|own| own.column.as_str());
        columns.unique().collect()
    }

    /// Whether `column` stands as a value inside JSON, and not in a string or in plain text.
    pub(crate) fn has_json_value(&self, column: &str) -> bool {
        let mut placeholders = self.placeholders.iter();
        placeholders.any(|own| own.column == column && own.place == Place::JsonValue)
    }

    /// The text, unless `value_of` lacks one of the columns.
    pub(crate) fn fill<'v>(&self, value_of: impl Fn(&str) -> Option<&'v Value>) -> Option<String> {
        let mut text = self.fixed[0].clone();
        for (placeholder, after) in self.placeholders.iter().zip(&self.fixed[1..]) {
            let value = value_of(&placeholder.column)?;
            match placeholder.place {
                Place::Text => text += &as_text(value),
                Place::JsonString => {
                    let quoted = Value::from(as_text(value)).to_string();
                    text += &quoted[1..quoted.len() - 1];
                }
                Place::JsonValue => text += &as_json(value),
            }
            text += after;
        }
        Some(text)
    }

    /// Whether `text` has all the fixed parts, in their places.
    pub(crate) fn matches(&self, text: &str) -> bool {
        let [first, middle @ .., last] = &self.fixed[..] else {
            unreachable!("there is a placeholder");
        };
        let inside = text.strip_prefix(first.as_str());
        let Some(mut rest) = inside.and_then(|rest| rest.strip_suffix(last.as_str())) else {
            return false;
        };
        for part in middle {
            match rest.split_once(part.as_str()) {
                Some((_, after)) => rest = after,
                None => return false,
            }
        }
        true
    }
}

/// `format` with a stand-in for each placeholder, and where each of those is with its column.
fn find_placeholders(format: &str) -> (String, Vec<(usize, String)>) {
    let doubles_braces = format.contains("{{");
    let mut skeleton = String::new();
    let mut columns = Vec::new();
    let mut rest = format;
    while let Some(next) = rest.chars().next() {
        if doubles_braces && (rest.starts_with("{{") || rest.starts_with("}}")) {
            skeleton.push(next);
            rest = &rest[2..];
        } else if let Some((column, after)) = placeholder(rest) {
            columns.push((skeleton.len(), column.trim().to_lowercase()));
            skeleton += STAND_IN;
            rest = after;
        } else {
            skeleton.push(next);
            rest = &rest[next.len_utf8()..];
        }
    }
    (skeleton, columns)
}

/// The name in the placeholder that `text` starts with, and the text after it.
fn placeholder(text: &str) -> Option<(&str, &str)> {
    let inside = text.strip_prefix('{')?;
    let (name, rest) = inside.split_at(inside.find(['{', '}', '"', '\n'])?);
    let after = rest.strip_prefix('}')?;
    (!name.trim().is_empty()).then_some((name, after))
}

/// The place of each byte. JSON is any object in the text, or a list that is all of it. A mere
/// sketch of an object, such as `{"item": ...}`, is text unless it holds one of the `columns`.
fn places_in(skeleton: &str, columns: &[(usize, String)]) -> Result<Vec<Place>> {
    let mut places = vec![Place::Text; skeleton.len()];
    let whole = skeleton.trim();
    if whole != STAND_IN && serde_json::from_str::<Vec<IgnoredAny>>(whole).is_ok() {
        mark_json(skeleton, &mut places);
        return Ok(places);
    }
    let mut done = 0;
    for (start, _) in skeleton.match_indices('{') {
        if start < done || !skeleton[start + 1..].trim_start().starts_with('"') {
            continue;
        }
        let mut values = Deserializer::from_str(&skeleton[start..]).into_iter::<IgnoredAny>();
        if let Some(Err(error)) = values.next() {
            let next = columns.iter().find(|(at, _)| *at > start);
            if next.is_none_or(|(at, _)| is_closed(&skeleton[start..*at])) {
                continue;
            }
            let message = error.to_string();
            let cause = message.split(" at line ").next().unwrap_or_default();
            return Err(invalid!("the JSON in it is not valid: {cause}"));
        }
        done = start + values.byte_offset();
        mark_json(&skeleton[start..done], &mut places[start..done]);
    }
    Ok(places)
}

/// Whether the brace that `text` starts with is closed in it.
fn is_closed(text: &str) -> bool {
    let mut places = vec![Place::Text; text.len()];
    mark_json(text, &mut places);
    let mut depth = 0;
    for (byte, place) in text.bytes().zip(places) {
        match (byte, place) {
            (b'{', Place::JsonValue) => depth += 1,
            (b'}', Place::JsonValue) if depth == 1 => return true,
            (b'}', Place::JsonValue) => depth -= 1,
            _ => {}
        }
    }
    false
}

fn mark_json(json: &str, places: &mut [Place]) {
    let mut in_string = false;
    let mut escaped = false;
    for (byte, place) in json.bytes().zip(places) {
        if byte == b'"' && !escaped {
            in_string = !in_string;
        }
        escaped = byte == b'\\' && !escaped;
        *place = if in_string {
            Place::JsonString
        } else {
            Place::JsonValue
        };
    }
}

/// A part of the skeleton. Outside JSON, `\n`, `\t` and `\\` stand for what a shell makes hard to
/// type.
fn unescape(skeleton: &str, part: Range<usize>, places: &[Place]) -> String {
    let mut text = String::new();
    let mut chars = skeleton[part.clone()].char_indices().peekable();
    while let Some((at, c)) = chars.next() {
        let may_escape = c == '\\' && places[part.start + at] == Place::Text;
        match chars.next_if(|(_, next)| may_escape && ['n', 't', '\\'].contains(next)) {
            Some((_, 'n')) => text.push('\n'),
            Some((_, 't')) => text.push('\t'),
            _ => text.push(c),
        }
    }
    text
}

fn as_text(value: &Value) -> String {
    match value {
        Value::String(text) => text.clone(),
        Value::Null => String::new(),
        other => json::to_string(other),
    }
}

/// A cell has no type. So one that spells a number, a boolean, a list or an object is that, an empty
/// one is null, and any other is a string.
fn as_json(value: &Value) -> String {
    let Some(cell) = value.as_str().map(str::trim) else {
        return json::to_string(value);
    };
    match cell.to_lowercase().as_str() {
        "" => "null".to_owned(),
        truth @ ("true" | "false") => truth.to_owned(),
        _ => match cell.parse() {
            Ok(Value::Number(_) | Value::Array(_) | Value::Object(_)) => cell.to_owned(),
            _ => value.to_string(),
        },
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;
    use serde_json::json;

    use super::*;

    fn filled(format: &str, row: &Value) -> String {
        let format = TextFormat::parse(format).unwrap();
        let text = format.fill(|column| row.get(column)).unwrap();
        assert!(format.matches(&text), "{text}");
        text
    }

    #[test]
    fn values_are_written_for_their_place() {
        let row = json!({"a": "say \"hi\"\n", "n": "19.90", "zip": "007", "ok": "TRUE", "no": ""});
        for (format, expected) in [
            (r"{A}\n\\n{ n }\d", "say \"hi\"\n\n\\n19.90\\d"),
            ("[{zip}] \"{a}\" {}", "[007] \"say \"hi\"\n\" {}"),
            (r#"{"a": "\n{a}"}"#, r#"{"a": "\nsay \"hi\"\n"}"#),
            (r#"{"x": {"y": {n}}}"#, r#"{"x": {"y": 19.90}}"#),
            (r#"{{"x": {{"y": {n}}}}}"#, r#"{"x": {"y": 19.90}}"#),
            (
                r#"{"x": ...}: {n} {"y": ?}"#,
                r#"{"x": ...}: 19.90 {"y": ?}"#,
            ),
            ("[{zip}, {ok}, {no}]", r#"["007", true, null]"#),
            (r#"{zip}:\n{"z": {zip}}"#, "007:\n{\"z\": \"007\"}"),
        ] {
            assert_eq!(filled(format, &row), expected);
        }
    }

    #[test]
    fn broken_formats_are_refused() {
        for (format, cause) in [
            ("{{Question}}", "names no column"),
            (r#"{"a": {a},}"#, "not valid"),
            (r#"{"b": "}", "a": {a},}"#, "not valid"),
            (r#"{"a": {a}.5}"#, "not valid"),
            (r#"{"a": "\{a}"}"#, "not valid"),
        ] {
            let message = TextFormat::parse(format).unwrap_err().to_string();
            assert!(message.contains(cause), "{format}: {message}");
        }
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(0), ..ProptestConfig::default() })]

        #[test]
        fn json_stays_valid_whatever_the_cell(cell in r#"[\x00-\x1f"\\{}\[\],:0-9a-eé. -]{0,12}"#) {
            let text = filled(r#"{"quoted": "<{a}>", "bare": {a}}"#, &json!({"a": cell}));
            let parsed: Value = text.parse().unwrap();
            prop_assert_eq!(&parsed["quoted"], &json!(format!("<{cell}>")));
        }
    }
}
