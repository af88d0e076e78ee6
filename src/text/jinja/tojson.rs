//! The `tojson` filter as transformers defines it: Python's `json.dumps`, in key order and with no
//! HTML escapes.

use minijinja::Error;
use minijinja::value::Kwargs;
use serde_json::{Value, json};

use super::methods::failure;
use super::values::to_json;
use crate::json;

struct Style<'a> {
    indent: Option<usize>,
    comma: &'a str,
    colon: &'a str,
}

/// What `json.dumps` does by default.
const USUAL: Style = Style {
    indent: None,
    comma: ", ",
    colon: ": ",
};

pub(super) fn tojson(value: minijinja::Value, options: Kwargs) -> Result<String, Error> {
    let mut value = to_json(&value, 0)?;
    if options.get::<Option<bool>>("sort_keys")? == Some(true) {
        value.sort_all_objects();
    }
    let mut style = USUAL;
    style.indent = options.get::<Option<u8>>("indent")?.map(usize::from);
    let separators = options.get::<Option<Vec<String>>>("separators")?;
    match separators.as_deref() {
        Some([comma, colon]) => (style.comma, style.colon) = (comma, colon),
        Some(_) => return Err(failure("separators must be a pair")),
        None if style.indent.is_some() => style.comma = ",",
        None => {}
    }
    let ascii = options.get::<Option<bool>>("ensure_ascii")? == Some(true);
    options.assert_all_used()?;
    let mut text = dump(&value, &style, 0);
    let escaped = |unit: u16| match unit {
        ..128 => char::from(unit as u8).to_string(),
        _ => format!("\\u{unit:04x}"),
    };
    if ascii {
        text = text.encode_utf16().map(escaped).collect();
    }
    Ok(text)
}

/// `json.dumps` with its usual spaces, and with letters of any script as they are.
pub(in crate::text) fn dumps(value: &Value) -> String {
    dump(value, &USUAL, 0)
}

fn dump(value: &Value, style: &Style, depth: usize) -> String {
    if let Some(digits) = json::long_integer(value) {
        return digits.to_owned();
    }
    let item = |item| dump(item, style, depth + 1);
    let member = |(key, value)| format!("{}{}{}", json!(key), style.colon, item(value));
    let (open, items, close): (_, Vec<_>, _) = match value {
        Value::Array(list) if !list.is_empty() => ('[', list.iter().map(item).collect(), ']'),
        Value::Object(map) if !map.is_empty() => ('{', map.iter().map(member).collect(), '}'),
        Value::Number(number) if number.is_f64() => {
            return python_float(number.as_f64().unwrap_or_default());
        }
        plain => return plain.to_string(),
    };
    let [inner, outer] = [depth + 1, depth].map(|depth| match style.indent {
        Some(width) => format!("\n{}", " ".repeat(width * depth)),
        None => String::new(),
    });
    let items = items.join(&format!("{}{inner}", style.comma));
    format!("{open}{inner}{items}{outer}{close}")
}

/// Python turns to an exponent at the same sizes as Rust's `Debug`, but gives it a sign and two
/// digits.
fn python_float(number: f64) -> String {
    let text = format!("{number:?}");
    let (digits, exponent) = text.split_once('e').unwrap_or_default();
    match exponent.parse::<i32>() {
        Ok(exponent) => format!("{digits}e{exponent:+03}"),
        Err(_) => text,
    }
}
