//! Integers of over 64 bits, such as the 20 digits of a SIM card's number.
//!
//! `serde_json` rounds them to floats, and its feature `arbitrary_precision` would change how every
//! crate in a user's program reads JSON. So in a [`Value`], such an integer is an object that holds
//! its digits under one reserved key.

use itertools::Itertools;
#[cfg(feature = "text")]
use serde::de::IgnoredAny;
use serde_json::{Value, json};

const KEY: &str = "rotary_long_integer";

/// Reads JSON, and keeps every digit of every integer. Write the result with [`to_string`].
#[cfg(feature = "text")]
pub(crate) fn parse(text: &str) -> serde_json::Result<Value> {
    let mut rewritten = String::new();
    let mut copied = 0;
    let mut at = 0;
    while at < text.len() {
        let len = token_len(&text.as_bytes()[at..]);
        if let Some(digits) = text.get(at..at + len).filter(|token| is_long(token)) {
            rewritten += &text[copied..at];
            rewritten += &format!(r#"{{"{KEY}":"{digits}"}}"#);
            copied = at + len;
        }
        at += len;
    }
    if copied == 0 {
        return serde_json::from_str(text);
    }
    // An error should point into the text as it was given.
    serde_json::from_str::<IgnoredAny>(text)?;
    serde_json::from_str(&(rewritten + &text[copied..]))
}

/// The length of the string or the number that `text` starts with, or else 1.
#[cfg(feature = "text")]
fn token_len(text: &[u8]) -> usize {
    if text[0] != b'"' {
        let in_number = |byte: &&u8| byte.is_ascii_digit() || b"+-.eE".contains(byte);
        return text.iter().take_while(in_number).count().max(1);
    }
    let mut at = 1;
    while at < text.len() && text[at] != b'"' {
        at += if text[at] == b'\\' { 2 } else { 1 };
    }
    text.len().min(at + 1)
}

fn is_long(token: &str) -> bool {
    let digits = token.strip_prefix('-').unwrap_or(token);
    digits.starts_with(|first| ('1'..='9').contains(&first))
        && digits.bytes().all(|byte| byte.is_ascii_digit())
        && token.parse::<i64>().is_err()
        && token.parse::<u64>().is_err()
}

/// The integer that `digits` spells, whatever its size.
#[cfg(feature = "text")]
pub(crate) fn from_digits(digits: &str) -> Value {
    if is_long(digits) {
        json!({ KEY: digits })
    } else {
        digits.parse().unwrap_or_default()
    }
}

/// The digits of `value`, if it is an integer of over 64 bits.
pub(crate) fn long_integer(value: &Value) -> Option<&str> {
    let object = value.as_object().filter(|object| object.len() == 1)?;
    object.get(KEY)?.as_str().filter(|digits| is_long(digits))
}

/// Replaces each long integer in `value` with what `replacement` makes of its digits.
#[cfg(feature = "text")]
pub(crate) fn replace_long_integers(value: &mut Value, replacement: fn(&str) -> Value) {
    if let Some(digits) = long_integer(value) {
        *value = replacement(digits);
    } else if let Value::Array(items) = value {
        for item in items {
            replace_long_integers(item, replacement);
        }
    } else if let Value::Object(members) = value {
        for member in members.values_mut() {
            replace_long_integers(member, replacement);
        }
    }
}

/// Makes `value` what `serde_json` would have read, for code that knows only its numbers.
#[cfg(feature = "text")]
pub(crate) fn round_long_integers(value: &mut Value) {
    replace_long_integers(value, |digits| digits.parse().unwrap_or_default());
}

/// Compact JSON, in which a long integer is a number again.
pub(crate) fn to_string(value: &Value) -> String {
    if let Some(digits) = long_integer(value) {
        return digits.to_owned();
    }
    let member = |(key, value): (&String, &Value)| format!("{}:{}", json!(key), to_string(value));
    match value {
        Value::Array(items) => format!("[{}]", items.iter().map(to_string).join(",")),
        Value::Object(members) => format!("{{{}}}", members.iter().map(member).join(",")),
        plain => plain.to_string(),
    }
}
