//! Reading the tool calls that are not JSON objects: those of Qwen3.5, LFM2, Ministral 3 and Gemma 4.

use serde_json::{Map, Value};

use super::json_at;
use crate::json::{self, parse_python, parse_python_calls};
use crate::text::{ARGUMENTS_TAG, CallFormat, GEMMA_QUOTE, ToolCall};

/// The same limit as `serde_json` has.
const DEPTH: usize = 128;
/// The keywords of a schema that allow any value.
pub(in crate::serve) const ANNOTATIONS: [&str; 7] = [
    "title",
    "description",
    "default",
    "examples",
    "$comment",
    "$schema",
    "$id",
];

/// The calls that `text` starts with, after their opening tag, and the text after them.
pub(super) fn calls_at<'a>(
    format: CallFormat,
    text: &'a str,
    tools: &[Value],
) -> Option<(Vec<ToolCall>, &'a str)> {
    let (name, arguments, rest) = match format {
        CallFormat::Python => {
            let (calls, rest) = parse_python_calls(text)?;
            let calls = calls
                .into_iter()
                .map(|(name, own)| ToolCall::new(name, own));
            return Some((calls.collect(), rest));
        }
        CallFormat::Xml => xml_call(text, tools)?,
        CallFormat::Mistral => {
            let (name, rest) = text.split_once(ARGUMENTS_TAG)?;
            let (arguments, rest) = json_at(rest).filter(|(own, _)| own.is_object())?;
            (name, arguments, rest)
        }
        CallFormat::Gemma => {
            let text = text.trim_start().strip_prefix("call:")?;
            let (name, rest) = text.split_at(text.find('{')?);
            let (arguments, rest) = gemma_value(rest, 0)?;
            (name, arguments, rest)
        }
        _ => return None,
    };
    Some((vec![ToolCall::new(name.trim(), arguments)], rest))
}

fn xml_call<'a>(text: &'a str, tools: &[Value]) -> Option<(&'a str, Value, &'a str)> {
    let (name, mut rest) = text
        .trim_start()
        .strip_prefix("<function=")?
        .split_once('>')?;
    let tool = tools.iter().find(|tool| tool["function"]["name"] == name)?;
    let mut arguments = Map::new();
    while let Some(parameter) = rest.trim_start().strip_prefix("<parameter=") {
        let (key, value) = parameter.split_once('>')?;
        let (value, after) = until_end_of_parameter(value)?;
        let schema = &tool["function"]["parameters"]["properties"][key];
        let value = value.strip_prefix('\n').unwrap_or(value);
        let value = value.strip_suffix('\n').unwrap_or(value);
        arguments.insert(key.to_owned(), xml_value(value, schema));
        rest = after;
    }
    Some((
        name,
        arguments.into(),
        rest.trim_start().strip_prefix("</function>")?,
    ))
}

/// A value may itself hold the closing tag, so that counts only before another parameter or the call's end.
fn until_end_of_parameter(text: &str) -> Option<(&str, &str)> {
    text.match_indices("</parameter>").find_map(|(at, tag)| {
        let after = text[at + tag.len()..].trim_start();
        let is_end = after.starts_with("<parameter=") || after.starts_with("</function>");
        is_end.then_some((&text[..at], after))
    })
}

/// Strings have no quotes here, so only the schema tells the text 12 from the number.
fn xml_value(text: &str, schema: &Value) -> Value {
    let parsed = json::parse(text)
        .ok()
        .or_else(|| parse_python(&format!("[{text}]")).and_then(only_item));
    match parsed {
        Some(value)
            if !is_plain_string(schema)
                && (has_type_of(schema, &value) || !has_type(schema, "string")) =>
        {
            value
        }
        _ => text.into(),
    }
}

fn only_item(list: Value) -> Option<Value> {
    let [item]: [Value; 1] = serde_json::from_value(list).ok()?;
    Some(item)
}

/// Whether a schema asks for any string, or for one of a list.
pub(in crate::serve) fn is_plain_string(schema: &Value) -> bool {
    let is_plain =
        |key: &String| key == "type" || key == "enum" || ANNOTATIONS.contains(&key.as_str());
    let are_strings =
        |choices: &Vec<Value>| !choices.is_empty() && choices.iter().all(Value::is_string);
    schema["type"] == "string"
        && schema["enum"].as_array().is_none_or(are_strings)
        && schema
            .as_object()
            .is_some_and(|own| own.keys().all(is_plain))
}

fn has_type_of(schema: &Value, value: &Value) -> bool {
    match value {
        Value::Null => has_type(schema, "null"),
        Value::Bool(_) => has_type(schema, "boolean"),
        Value::Number(_) => has_type(schema, "number") || has_type(schema, "integer"),
        Value::String(_) => true,
        Value::Array(_) => has_type(schema, "array"),
        Value::Object(_) => has_type(schema, "object"),
    }
}

/// Whether the schema or one of its cases names this type.
fn has_type(schema: &Value, name: &str) -> bool {
    let list = |key| schema[key].as_array().into_iter().flatten();
    schema["type"] == name
        || list("type").any(|own| own == name)
        || list("anyOf")
            .chain(list("oneOf"))
            .any(|case| has_type(case, name))
}

/// Gemma writes JSON with bare keys, and with [`GEMMA_QUOTE`] around strings in place of escapes.
fn gemma_value(text: &str, depth: usize) -> Option<(Value, &str)> {
    let text = Some(text.trim_start()).filter(|_| depth < DEPTH)?;
    if let Some(rest) = text.strip_prefix(GEMMA_QUOTE) {
        let (string, rest) = rest.split_once(GEMMA_QUOTE)?;
        return Some((string.into(), rest));
    }
    if let Some(rest) = text.strip_prefix("None") {
        return Some((Value::Null, rest));
    }
    let Some(mut rest) = text.strip_prefix(['{', '[']) else {
        return json_at(text);
    };
    let is_object = text.starts_with('{');
    let (mut members, mut items) = (Map::new(), Vec::new());
    loop {
        rest = rest.trim_start();
        if let Some(after) = rest.strip_prefix(if is_object { '}' } else { ']' }) {
            return Some((
                if is_object {
                    members.into()
                } else {
                    items.into()
                },
                after,
            ));
        }
        let value;
        if is_object {
            let (key, after) = gemma_key(rest)?;
            (value, rest) = gemma_value(after, depth + 1)?;
            members.insert(key, value);
        } else {
            (value, rest) = gemma_value(rest, depth + 1)?;
            items.push(value);
        }
        rest = rest.trim_start().strip_prefix(',').unwrap_or(rest);
    }
}

/// A key, with quotes or without, and the text after its colon.
fn gemma_key(text: &str) -> Option<(String, &str)> {
    if !text.starts_with('"') && !text.starts_with(GEMMA_QUOTE) {
        let (key, rest) = text.split_once(':')?;
        return Some((key.to_owned(), rest));
    }
    let (key, rest) = gemma_value(text, 0)?;
    Some((
        key.as_str()?.to_owned(),
        rest.trim_start().strip_prefix(':')?,
    ))
}
