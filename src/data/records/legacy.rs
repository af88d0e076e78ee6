//! How runs of format versions 1 and 2 took a row to a record. Nothing here may change.

use serde_json::{Value, json};

use super::keys::{self, Answer, SIDES};
use super::preference::{transcript_turns, turns_as_json};
use super::record::Record;
use super::turns::{self, REASONING};
use crate::error::{Diagnostic, Result};
use crate::json::{Fields, round_long_integers};
use crate::text::Role;

const VERSION1_KINDS: [&[&str]; 8] = [
    &["messages"],
    &["conversations"],
    &["prompt", "completion"],
    &["prompt", "response"],
    &["instruction", "output"],
    &["instruction", "response"],
    &["question", "answer"],
    &["text"],
];

/// A row with only the keys that version 1 read, and as it read them.
pub(crate) fn version1_fields(all: &Fields) -> Fields {
    let present = |key: &&str| {
        let is_chat = ["messages", "conversations"].contains(key);
        all.get(key).is_some_and(|value| value != "" || !is_chat)
    };
    let Some(kind) = VERSION1_KINDS
        .into_iter()
        .find(|keys| keys.iter().all(present))
    else {
        return all.clone();
    };
    let mut keys = kind.to_vec();
    let has_system_turn = all
        .get(kind[0])
        .is_some_and(|turns| turns[0]["role"] == "system");
    if kind != ["text"] && !has_system_turn {
        keys.push("system");
    }
    if kind[0] == "instruction" {
        keys.extend(["input", "context"]);
    }
    let mut kept = Fields::default();
    for key in keys {
        let mut value = all.get(key).cloned().unwrap_or_default();
        if let Some(list) = value
            .as_array()
            .filter(|list| list.iter().all(Value::is_string))
        {
            value = json!(String::from_iter(list.iter().filter_map(Value::as_str)));
        }
        kept.set(key, value);
    }
    kept
}

/// A CSV cell was text, but for turns in JSON under two names.
pub(crate) fn cell(column: &str, cell: &str) -> Value {
    let may_be_turns = ["prompt", "completion"].contains(&column) && cell.starts_with('[');
    let list = may_be_turns.then(|| cell.parse().ok()).flatten();
    list.filter(|list| turns::is_list(Some(list)))
        .unwrap_or_else(|| cell.into())
}

/// Long integers were rounded, text parts had nothing between them, and each `Assistant:` of a
/// transcript began a turn.
pub(super) fn record(
    fields: &Fields,
    answer: Answer,
    advice: &dyn Fn() -> Diagnostic,
) -> Result<Record> {
    let mut fields = fields.clone();
    for (key, value) in fields.0.iter_mut().filter(|(key, _)| keys::is_key(key)) {
        let key = key.as_str();
        let is_side = SIDES.contains(&key);
        if let Some(text) = value.as_str()
            && (is_side || ["messages", "conversations", "history"].contains(&key))
        {
            let inner: Value = text.parse().unwrap_or_else(|_| text.into());
            if let Some(turns) = inner
                .as_str()
                .and_then(transcript_turns)
                .filter(|_| is_side)
            {
                *value = turns_as_json(turns);
            } else if turns::is_list(Some(&inner))
                || turns::is_turn(&inner)
                || (!is_side && inner[0].is_array())
            {
                *value = inner;
            }
        }
        if !["tools", "functions", "documents", "chat_template_kwargs"].contains(&key) {
            join_parts(value);
        }
    }
    let mut record = Record::parse(&fields, answer, advice)?;
    for conversation in record.conversations_mut() {
        let values = conversation
            .tools
            .iter_mut()
            .chain(conversation.variables.values_mut());
        let calls = conversation
            .messages
            .iter_mut()
            .flat_map(|turn| &mut turn.tool_calls);
        values
            .chain(calls.map(|call| &mut call.arguments))
            .for_each(round_long_integers);
    }
    Ok(record)
}

/// Makes one part of the text parts in a text, a turn or a list of turns.
fn join_parts(value: &mut Value) {
    if turns::is_turn(value) {
        let name = value["role"].as_str().or(value["from"].as_str());
        let role = turns::role(&name.unwrap_or_default().trim().to_lowercase()).ok();
        for (key, member) in value.as_object_mut().into_iter().flatten() {
            let key = key.to_lowercase();
            let is_data = role == Some(Role::Tool) && turns::is_structured(member);
            if (["content", "value"].contains(&&*key) || REASONING.contains(&&*key)) && !is_data {
                join_parts(member);
            }
        }
    } else if let Value::Array(items) = value {
        let is_part = |item: &&Value| item.is_object() && !turns::is_turn(item);
        let texts = items
            .iter()
            .map(|item| turns::text_of_part(Some(item).filter(is_part)?, "").ok());
        match texts.collect::<Option<String>>() {
            Some(text) if items.len() > 1 => *items = vec![json!({"type": "text", "text": text})],
            _ => items.iter_mut().for_each(join_parts),
        }
    }
}
