//! Turns and tools as OpenAI's format and ShareGPT's write them.

use serde_json::{Value, json};

use crate::error::{Result, excerpt, invalid};
use crate::json::{self, Fields};
use crate::text::{Message, Role, ToolCall};

pub(crate) const REASONING: [&str; 3] = ["reasoning_content", "reasoning", "thinking"];
/// Each of these says whether a turn is learnt.
const SWITCHES: [&str; 4] = ["weight", "train", "training", "loss"];
pub(super) const MEDIA: [&str; 8] = [
    "image",
    "images",
    "image_url",
    "image_path",
    "audio",
    "audios",
    "video",
    "videos",
];
pub(crate) const ARGUMENTS: [&str; 4] = ["arguments", "parameters", "args", "input"];
const READ: [&str; 6] = [
    "role",
    "from",
    "content",
    "value",
    "tool_calls",
    "function_call",
];

pub(super) fn is_empty(value: &Value) -> bool {
    match value {
        Value::Null => true,
        Value::String(text) => text.is_empty(),
        Value::Array(list) => list.is_empty(),
        Value::Object(object) => object.is_empty(),
        _ => false,
    }
}

/// The value of `key`, unless it is absent or empty.
pub(super) fn filled<'a>(fields: &'a Fields, key: &str) -> Option<&'a Value> {
    fields.get(key).filter(|value| !is_empty(value))
}

/// A list or an object is often kept as JSON inside a string, and in a CSV cell always.
pub(crate) fn parsed(value: &Value) -> Value {
    let inner = value.as_str().and_then(|text| json::parse(text).ok());
    inner.unwrap_or_else(|| value.clone())
}

/// A value as yes or no, in the ways that programs and spreadsheets write those.
pub(super) fn as_boolean(value: &Value) -> Option<bool> {
    let text = value
        .as_str()
        .map_or_else(|| value.to_string(), str::to_lowercase);
    match text.trim().trim_end_matches(".0") {
        "true" | "1" | "yes" => Some(true),
        "false" | "0" | "-1" | "no" => Some(false),
        _ => None,
    }
}

/// A key that can take something out of training. It is on where it is absent.
pub(super) fn switch(fields: &Fields, key: &str) -> Result<bool> {
    let Some(value) = filled(fields, key) else {
        return Ok(true);
    };
    let reason =
        "expected 1 to learn it or 0 for context only; repeat a record to give it more weight";
    as_boolean(value).ok_or_else(|| fields.refuse(key, reason))
}

/// A string, a number, or a list of text parts. Each part starts a line, as in llama.cpp.
pub(super) fn text_of(value: &Value, key: &str) -> Result<String> {
    if let Some(digits) = json::long_integer(value) {
        return Ok(digits.to_owned());
    }
    match value {
        Value::String(text) => Ok(text.clone()),
        Value::Number(number) => Ok(number.to_string()),
        Value::Array(list) if list.len() > 1 && list.iter().any(Value::is_string) => Err(invalid!(
            "{key:?} is the list {}; choose one item, or join them into one text",
            excerpt(value)
        )),
        Value::Array(parts) => {
            let texts = parts.iter().map(|part| text_of_part(part, key));
            Ok(texts.collect::<Result<Vec<_>>>()?.join("\n"))
        }
        other => Err(invalid!("{key:?} is {}; expected text", excerpt(other))),
    }
}

pub(super) fn text_of_part<'a>(part: &'a Value, key: &str) -> Result<&'a str> {
    let is_text = part["type"]
        .as_str()
        .is_none_or(|kind| ["text", "input_text", "output_text"].contains(&kind));
    let places = [part, &part["text"], &part["value"], &part["content"]];
    let text = places.into_iter().find_map(Value::as_str);
    text.filter(|_| is_text)
        .ok_or_else(|| invalid!("{key:?} has a part that is not text: {}", excerpt(part)))
}

/// Whether a value is a list of turns.
pub(crate) fn is_list(value: Option<&Value>) -> bool {
    let first = value.and_then(|value| value.get(0));
    first.is_some_and(|turn| turn.get("role").or(turn.get("from")).is_some())
}

/// Whether a value is a single turn.
pub(crate) fn is_turn(value: &Value) -> bool {
    let has_any = |keys: &[&str]| keys.iter().any(|key| value.get(key).is_some());
    has_any(&["role", "from"]) && has_any(&["content", "value", "tool_calls"])
}

fn list(fields: &Fields, key: &str, items: &str) -> Result<Vec<Value>> {
    match fields.get(key).map(parsed) {
        Some(Value::Array(list)) => Ok(list),
        _ => Err(fields.refuse(key, format!("expected a JSON list of {items}"))),
    }
}

/// The turns under `key`.
pub(crate) fn read(fields: &Fields, key: &str) -> Result<Vec<Message>> {
    let mut messages = Vec::new();
    for (index, value) in list(fields, key, "turns")?.into_iter().enumerate() {
        messages.push(turn(value).map_err(|error| invalid!("turn {}: {error}", index + 1))?);
    }
    Ok(messages)
}

/// The turns under `history`, which may be pairs of a question and its answer.
pub(super) fn history(fields: &Fields) -> Result<Vec<Message>> {
    let mut messages = Vec::new();
    for item in list(fields, "history", "[question, answer] pairs or of turns")? {
        if let Some([question, answer]) = item.as_array().map(Vec::as_slice) {
            messages.push(Message::new(Role::User, text_of(question, "history")?));
            messages.push(Message::new(Role::Assistant, text_of(answer, "history")?));
        } else {
            messages.push(turn(item).map_err(|error| invalid!("\"history\": {error}"))?);
        }
    }
    Ok(messages)
}

/// The tools under `key`, in the form that templates expect.
pub(crate) fn tools(fields: &Fields, key: &str) -> Result<Vec<Value>> {
    let mut tools = Vec::new();
    for tool in list(fields, key, "tools")?.iter().map(parsed) {
        if tool["function"]["name"].is_string() {
            tools.push(tool);
        } else if tool["name"].is_string() {
            tools.push(json!({"type": "function", "function": tool}));
        } else {
            return Err(invalid!("the tool {} has no name", excerpt(tool)));
        }
    }
    Ok(tools)
}

fn turn(value: Value) -> Result<Message> {
    let fields = Fields::from_json(value)?;
    let incomplete = || {
        let found = excerpt(Value::Object(fields.0.clone()));
        invalid!("expected role and content (or from and value), found {found}")
    };
    let name = fields.text("role")?.or(fields.text("from")?);
    let name = name.ok_or_else(incomplete)?.trim().to_lowercase();
    let mut message = Message::new(role(&name)?, "");
    let mut content = fields.get("content").or(fields.get("value"));
    if name == "function_call" || name == "tool_call" {
        let call = content.take().ok_or_else(incomplete)?;
        // Where the turn names the function, its content is the arguments alone.
        message.tool_calls = match fields.text("name")? {
            Some(name) if !ARGUMENTS.iter().any(|key| parsed(call).get(key).is_some()) => {
                tool_calls(&json!({"name": name, "arguments": call}))?
            }
            _ => tool_calls(call)?,
        };
    }
    for key in ["tool_calls", "function_call"] {
        if let Some(calls) = filled(&fields, key).filter(|_| message.tool_calls.is_empty()) {
            message.tool_calls = tool_calls(calls)?;
        }
    }
    message.content = match content {
        Some(result) if message.role == Role::Tool && is_structured(result) => {
            json::to_string(result)
        }
        // Only a record's own numbers are read digit for digit.
        Some(Value::Number(number)) if number.is_f64() => {
            return Err(invalid!(
                "the content is the number {number}; put it in quotes"
            ));
        }
        Some(content) => text_of(content, "content")?,
        None if message.tool_calls.is_empty() => return Err(incomplete()),
        None => String::new(),
    };

    for (key, value) in fields.0.iter().filter(|(_, value)| !is_empty(value)) {
        let key = key.as_str();
        if SWITCHES.contains(&key) {
            message.context_only |= !switch(&fields, key)? && message.role == Role::Assistant;
        } else if REASONING.contains(&key) {
            message.reasoning = Some(text_of(value, key)?);
        } else if MEDIA.contains(&key) {
            return Err(fields.refuse(key, "these models take only text"));
        } else if !READ.contains(&key) {
            message.extra.insert(key.to_owned(), value.clone());
        }
    }
    Ok(message)
}

/// Whether a tool's result is data, and not a text or a list of text parts.
pub(super) fn is_structured(result: &Value) -> bool {
    match result {
        Value::Array(items) => items.is_empty() || items.iter().any(|item| item["type"] != "text"),
        other => other.is_object() || other.is_boolean(),
    }
}

pub(super) fn role(name: &str) -> Result<Role> {
    match name {
        "system" | "developer" => Ok(Role::System),
        "user" | "human" => Ok(Role::User),
        "assistant" | "gpt" | "model" | "bot" | "function_call" | "tool_call" => {
            Ok(Role::Assistant)
        }
        "tool" | "function" | "observation" | "function_response" | "tool_response" | "ipython" => {
            Ok(Role::Tool)
        }
        _ => Err(invalid!(
            "unknown role {:?}; rename it to system, user, assistant or tool",
            excerpt(name)
        )),
    }
}

/// One call or a list of them.
pub(crate) fn tool_calls(value: &Value) -> Result<Vec<ToolCall>> {
    let list = match parsed(value) {
        Value::Array(list) => list,
        one => vec![one],
    };
    let mut calls = Vec::new();
    for call in list {
        let function = call.get("function").unwrap_or(&call);
        let given = ARGUMENTS.iter().find_map(|key| function.get(key));
        let arguments = given
            .filter(|given| !is_empty(given))
            .map_or(json!({}), parsed);
        // Any other key may be the arguments, under a name that is not known here.
        let is_known = |key: &String| ["name", "id", "type"].contains(&key.as_str());
        let keys = function.as_object().map(|all| all.keys());
        let is_whole = given.is_some() || keys.is_some_and(|mut keys| keys.all(is_known));
        let is_object = arguments.is_object() && json::long_integer(&arguments).is_none();
        let Some(name) = function["name"].as_str().filter(|_| is_whole && is_object) else {
            return Err(invalid!(
                "expected a tool call with a name, and a JSON object as its arguments, found {}",
                excerpt(call)
            ));
        };
        calls.push(ToolCall {
            id: call["id"].as_str().map(str::to_owned),
            ..ToolCall::new(name, arguments)
        });
    }
    Ok(calls)
}
