//! One answer against the one that was expected.

use serde::de::IgnoredAny;
use serde_json::{Deserializer, Value};

use crate::json;
use crate::text::split_reasoning;

/// How an answer stands.
#[derive(Clone, Debug)]
pub(super) struct Verdict {
    pub(super) is_exact: bool,
    /// Each field of an expected object, by its path such as `address.city`, and whether the answer
    /// has its value.
    pub(super) fields: Vec<(String, bool)>,
}

impl Verdict {
    /// Space around a text does not count, nor does reasoning before it. Where an object or a list
    /// is expected, the two are compared as JSON, and so is an object inside a text, such as a tool
    /// call.
    pub(super) fn of(answer: &str, expected: &str) -> Self {
        let answer = final_text(answer);
        let given = json::parse(answer).ok().map(normalized);
        let mut verdict = Self {
            is_exact: pieces(answer) == pieces(final_text(expected)),
            fields: Vec::new(),
        };
        if let Some(wanted) = structure(expected).map(normalized) {
            verdict.is_exact = given.as_ref() == Some(&wanted);
            verdict.add_fields("", given.as_ref(), &wanted);
        }
        verdict
    }

    fn add_fields(&mut self, prefix: &str, given: Option<&Value>, wanted: &Value) {
        for (key, wanted) in wanted.as_object().into_iter().flatten() {
            let path = format!("{prefix}{key}");
            let given = given.and_then(|object| object.get(key));
            let has_fields = wanted.as_object().is_some_and(|inner| !inner.is_empty());
            if has_fields && json::long_integer(wanted).is_none() {
                self.add_fields(&format!("{path}."), given, wanted);
            } else {
                self.fields.push((path, given == Some(wanted)));
            }
        }
    }
}

/// See [`Verdict::of`].
pub(in crate::eval) fn is_exact(answer: &str, expected: &str) -> bool {
    Verdict::of(answer, expected).is_exact
}

fn final_text(text: &str) -> &str {
    split_reasoning(text)
        .map_or(text, |(_, after)| after)
        .trim()
}

/// The JSON object or list that `text` is.
pub(super) fn structure(text: &str) -> Option<Value> {
    let text = final_text(text);
    json::parse(text)
        .ok()
        .filter(|_| text.starts_with(['{', '[']))
}

/// The JSON objects in `text`, and the trimmed texts around them.
fn pieces(text: &str) -> Vec<Value> {
    let mut pieces = Vec::new();
    let mut done = 0;
    for (start, _) in text.match_indices('{') {
        let mut values = Deserializer::from_str(&text[start..]).into_iter::<IgnoredAny>();
        if start < done || !matches!(values.next(), Some(Ok(_))) {
            continue;
        }
        let end = start + values.byte_offset();
        if let Ok(object) = json::parse(&text[start..end]) {
            pieces.extend([text[done..start].trim().into(), normalized(object)]);
            done = end;
        }
    }
    pieces.push(text[done..].trim().into());
    pieces
}

/// `value` with each whole number as an integer, so that 2.0 equals 2. The order of keys never counts.
fn normalized(value: Value) -> Value {
    match value {
        Value::Array(items) => items.into_iter().map(normalized).collect(),
        Value::Object(object) => {
            let entries = object.into_iter().map(|(key, own)| (key, normalized(own)));
            entries.collect()
        }
        _ => match value.as_f64() {
            // Adding zero takes the sign from -0.
            Some(float) if value.is_f64() && float.fract() == 0.0 => {
                json::from_digits(&format!("{:.0}", float + 0.0))
            }
            _ => value,
        },
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn texts_must_be_the_same_but_for_outer_space() {
        assert!(Verdict::of("<think>hm</think>\nyes\n", " yes").is_exact);
        assert!(!Verdict::of("Yes", "yes").is_exact);
        assert!(!Verdict::of("2.0", "2").is_exact);
    }

    #[test]
    fn objects_inside_a_text_are_compared_as_json() {
        let call =
            |arguments: &str| format!("<tool_call>\n{{\"arguments\": {arguments}}}\n</tool_call>");
        let expected = call(r#"{"id": 89014103211118510720, "n": 9007199254740993}"#);
        for (arguments, is_exact) in [
            (r#"{"n":9007199254740993,"id":89014103211118510720}"#, true),
            (r#"{"n":9007199254740993,"id":89014103211118510721}"#, false),
            (
                r#"{"n":9007199254740992.0,"id":89014103211118510720}"#,
                false,
            ),
        ] {
            assert_eq!(Verdict::of(&call(arguments), &expected).is_exact, is_exact);
        }
        assert!(!Verdict::of(&expected.repeat(2), &expected).is_exact);
        assert!(!Verdict::of(&expected.replace("tool_call", "x"), &expected).is_exact);
    }

    #[test]
    fn objects_are_compared_field_by_field() {
        let expected = r#"{"n": 2, "to": {"city": "Brest", "zip": null}, "tags": [1]}"#;
        for (answer, is_exact, right) in [
            (
                r#"{"tags":[1.0],"to":{"zip":null,"city":"Brest"},"n":2.0}"#,
                true,
                [true; 4],
            ),
            (
                r#"{"n":2,"to":{"city":"Brest","zip":null},"tags":[1],"x":0}"#,
                false,
                [true; 4],
            ),
            (
                r#"{"n":"2","to":{"city":"Brest"},"tags":[1,1]}"#,
                false,
                [false, true, false, false],
            ),
            (r#"{"n": 2, "to""#, false, [false; 4]),
        ] {
            let verdict = Verdict::of(answer, expected);
            assert_eq!(verdict.is_exact, is_exact, "{answer}");
            let names = ["n", "to.city", "to.zip", "tags"].map(str::to_owned);
            assert_eq!(verdict.fields, Vec::from_iter(names.into_iter().zip(right)));
        }
    }
}
