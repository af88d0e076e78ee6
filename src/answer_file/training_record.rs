//! Making a row and its answer a record that training reads as just that prompt with that answer.

use serde_json::{Map, Value, json};

use super::journal::Entry;
use crate::data::{Record, is_key};
use crate::text::Conversation;

/// Beside a record's parts, these keys change what training does with it.
const SWITCHES: [&str; 3] = ["label", "weight", "train"];

/// A prompt as a record of `messages`, without its answer.
pub(super) fn conversation_fields(conversation: &Conversation) -> Map<String, Value> {
    let mut turns = Vec::new();
    for message in &conversation.messages {
        let mut turn = json!(message);
        // Only the new answer is to be learnt.
        if turn["role"] == "assistant" {
            turn["weight"] = 0.into();
        }
        turns.push(turn);
    }
    let mut fields = Map::from_iter([("messages".to_owned(), turns.into())]);
    if !conversation.tools.is_empty() {
        fields.insert("tools".to_owned(), json!(conversation.tools));
    }
    if !conversation.variables.is_empty() {
        fields.insert(
            "chat_template_kwargs".to_owned(),
            json!(conversation.variables),
        );
    }
    fields
}

/// `row` already has the answer's columns. It gets the first of these changes that is enough: none, a
/// `prompt`, `messages`, or `messages` and `record_` before each key that is in their way.
pub(super) fn of(
    row: Map<String, Value>,
    mut chat: Map<String, Value>,
    entry: &Entry,
) -> Map<String, Value> {
    let turns = chat["messages"].as_array_mut().expect("it was made above");
    let is_blank = turns.is_empty();
    let prompt = turns
        .last()
        .map(|turn| turn["content"].clone())
        .unwrap_or_default();
    if is_blank {
        turns.push(json!({"role": "user", "content": ""}));
    }
    let mut answer = json!({"role": "assistant", "content": entry.answer});
    if !entry.reasoning.is_empty() {
        answer["reasoning_content"] = entry.reasoning.as_str().into();
    }
    if is_blank {
        answer["weight"] = 0.into();
    }
    turns.push(answer);

    let read = |record: &Map<String, Value>| Record::from_json(record.clone().into()).ok();
    let wanted = read(&chat);
    let with_prompt = Map::from_iter([("prompt".to_owned(), prompt)]);
    for mut addition in [Map::new(), with_prompt, chat.clone()] {
        addition.retain(|key, _| !row.keys().any(|own| own.eq_ignore_ascii_case(key)));
        let record = Map::from_iter(row.clone().into_iter().chain(addition));
        if read(&record)
            .zip(wanted.as_ref())
            .is_some_and(|(own, wanted)| own.has_turns_of(wanted))
        {
            return record;
        }
    }
    let mut record = Map::new();
    for (key, value) in &row {
        let mut name = key.clone();
        let lower = key.to_lowercase();
        // Beside `messages`, an `answer` goes unread.
        if (is_key(&lower) && lower != "answer") || SWITCHES.contains(&lower.as_str()) {
            while row.contains_key(&name) {
                name.insert_str(0, "record_");
            }
        }
        record.insert(name, value.clone());
    }
    record.extend(chat);
    record
}
