//! From JSON to a template's values and back, with every digit of a long integer.

use std::fmt;
use std::sync::Arc;

use minijinja::value::{Object, ObjectRepr, Serde, ValueKind};
use minijinja::{Error, Value};
use serde::Serialize;
use serde_json::{Map, Value as Json, json};

use super::methods::failure;
use crate::json;

/// How deep a value may nest to be written. A template can build one that holds itself.
const DEPTH: usize = 256;

/// An integer that is too long even for MiniJinja's 128 bits.
#[derive(Debug)]
struct Digits(String);

impl Object for Digits {
    fn repr(self: &Arc<Self>) -> ObjectRepr {
        ObjectRepr::Plain
    }

    fn render(self: &Arc<Self>, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0)
    }
}

/// A turn, a tool or a variable, as a template sees it.
pub(in crate::text) fn value_of(value: &impl Serialize) -> Value {
    from_json(&json!(value))
}

fn from_json(value: &Json) -> Value {
    if let Some(digits) = json::long_integer(value) {
        let number = digits.parse::<i128>().map(Value::from);
        return number.unwrap_or_else(|_| Value::from_object(Digits(digits.to_owned())));
    }
    match value {
        Json::Array(items) => Vec::from_iter(items.iter().map(from_json)).into(),
        Json::Object(members) => {
            let pairs = members.iter();
            Value::from_pairs(pairs.map(|(key, member)| (key.as_str(), from_json(member))))
        }
        plain => Serde(plain).into(),
    }
}

/// `depth` is the number of lists and objects around `value`.
pub(super) fn to_json(value: &Value, depth: usize) -> Result<Json, Error> {
    if depth > DEPTH {
        return Err(failure("a value nests too deeply to be written as JSON"));
    }
    if value.is_integer() || value.downcast_object_ref::<Digits>().is_some() {
        return Ok(json::from_digits(&value.to_string()));
    }
    match value.kind() {
        ValueKind::Seq | ValueKind::Iterable => {
            let items = value.try_iter()?;
            items.map(|item| to_json(&item, depth + 1)).collect()
        }
        ValueKind::Map => {
            let mut members = Map::new();
            for key in value.try_iter()? {
                let member = to_json(&value.get_item(&key)?, depth + 1)?;
                let name = match to_json(&key, depth + 1)? {
                    Json::String(name) => name,
                    other => json::to_string(&other),
                };
                members.insert(name, member);
            }
            Ok(members.into())
        }
        _ => serde_json::to_value(value).map_err(failure),
    }
}
