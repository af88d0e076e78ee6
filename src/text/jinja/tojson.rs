//! The `tojson` filter as transformers defines it: Python's `json.dumps`, in key order and with no
//! HTML escapes.

use std::fmt::Write;

use minijinja::Error;
use minijinja::value::Kwargs;
use serde_json::Value;

use super::methods::failure;

struct Style {
    indent: Option<usize>,
    comma: String,
    colon: String,
}

pub(super) fn tojson(value: minijinja::Value, options: Kwargs) -> Result<String, Error> {
    let mut value = serde_json::to_value(&value).map_err(failure)?;
    if options.get::<Option<bool>>("sort_keys")? == Some(true) {
        value.sort_all_objects();
    }
    let indent = options.get::<Option<u8>>("indent")?.map(usize::from);
    let [comma, colon] = match options.get::<Option<Vec<String>>>("separators")? {
        Some(pair) => pair
            .try_into()
            .map_err(|_| failure("separators must be a pair"))?,
        None => [if indent.is_some() { "," } else { ", " }, ": "].map(String::from),
    };
    let ascii = options.get::<Option<bool>>("ensure_ascii")? == Some(true);
    options.assert_all_used()?;
    let mut text = String::new();
    dump(
        &value,
        &Style {
            indent,
            comma,
            colon,
        },
        0,
        &mut text,
    );
    if !ascii {
        return Ok(text);
    }
    Ok(text
        .encode_utf16()
        .fold(String::new(), |mut escaped, unit| {
            let _ = if unit < 128 {
                escaped.write_char(unit as u8 as char)
            } else {
                write!(escaped, "\\u{unit:04x}")
            };
            escaped
        }))
}

fn dump(value: &Value, style: &Style, depth: usize, out: &mut String) {
    let (open, close, items): (_, _, Vec<(Option<&String>, &Value)>) = match value {
        Value::Array(list) if !list.is_empty() => {
            ('[', ']', list.iter().map(|item| (None, item)).collect())
        }
        Value::Object(map) if !map.is_empty() => (
            '{',
            '}',
            map.iter().map(|(key, item)| (Some(key), item)).collect(),
        ),
        Value::Number(number) if number.is_f64() => {
            return out.push_str(&python_float(number.as_f64().unwrap_or_default()));
        }
        plain => return out.push_str(&plain.to_string()),
    };
    let new_line = |depth: usize| {
        style.indent.map_or(String::new(), |width| {
            format!("\n{}", " ".repeat(width * depth))
        })
    };
    out.push(open);
    for (index, (key, item)) in items.into_iter().enumerate() {
        out.extend([
            if index > 0 { &style.comma } else { "" },
            &new_line(depth + 1),
        ]);
        if let Some(key) = key {
            out.extend([&Value::from(key.as_str()).to_string(), &style.colon].map(String::as_str));
        }
        dump(item, style, depth + 1, out);
    }
    out.push_str(&new_line(depth));
    out.push(close);
}

/// Python turns to an exponent at the same sizes as Rust's `Debug`, but gives it a sign and two
/// digits.
fn python_float(number: f64) -> String {
    let text = format!("{number:?}");
    match text
        .split_once('e')
        .map(|(digits, exponent)| (digits, exponent.parse::<i32>()))
    {
        Some((digits, Ok(exponent))) => format!("{digits}e{exponent:+03}"),
        _ => text,
    }
}
