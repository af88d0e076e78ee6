//! Tells a preference from other records, and reads it: a prompt with a chosen and a rejected
//! answer, as TRL and ShareGPT write it.

use serde_json::Value;

use super::keys::{self, ANSWERS, Answer, SIDES, as_context};
use super::record::{Content, PREFERENCE_KEYS, Record};
use super::turns::{self, is_empty, parsed, text_of};
use crate::error::{Diagnostic, Result, Setting, ensure, invalid};
use crate::json::Fields;
use crate::text::{Message, Role};

/// Where a prompt may be, if the answers do not hold it.
const PROMPTS: [&str; 6] = [
    "messages",
    "conversations",
    "prompt",
    "instruction",
    "question",
    "input",
];

impl Record {
    /// A record in any of the shapes that a data file's line can have.
    pub fn from_json(value: Value) -> Result<Self> {
        let advice = || "or prompt + chosen + rejected".into();
        Self::parse(&Fields::from_json(value)?, Answer::Required, &advice)
    }

    /// A preference or any other record. `advice` ends the message about one of no known kind.
    pub(super) fn parse(
        fields: &Fields,
        answer: Answer,
        advice: &dyn Fn() -> Diagnostic,
    ) -> Result<Self> {
        keys::refuse_media(fields)?;
        // Where only the prompt is wanted, it may still be inside the two answers.
        let needs_answers = answer == Answer::Required || keys::kind(fields, answer).is_none();
        if needs_answers && keys::is_preference(fields) {
            return preference(fields);
        }
        keys::parse(fields, answer, advice)
    }
}

fn preference(fields: &Fields) -> Result<Record> {
    let mut chosen = side(fields, "chosen")?;
    let mut rejected = side(fields, "rejected")?;
    let are_texts = SIDES.iter().all(|key| turn_list(fields, key).is_none());

    let mut prompt = fields.clone();
    prompt.0.retain(|key, _| !SIDES.contains(&key.as_str()));
    let mut unused = remove(&mut prompt, &ANSWERS);
    let mut shared = Vec::new();
    if chosen[0].role != Role::Assistant {
        // Each side is a whole conversation, and a prompt beside them is a copy of their start.
        shared = take_shared_turns(&mut chosen, &mut rejected)?;
        unused.extend(remove(&mut prompt, &PROMPTS));
        prompt.set("messages", serde_json::json!(shared));
    } else if !PROMPTS.iter().any(|key| prompt.get(key).is_some()) {
        ensure!(are_texts, "this record has two answers and no prompt");
        let text = take_shared_text(&mut chosen[0], &mut rejected[0])?;
        prompt.set("prompt", text);
    }
    unused.extend(remove(&mut prompt, &["text"]));

    let mut record = keys::parse(&prompt, Answer::Optional, &|| "and a prompt".into())?;
    let is_pair = matches!(record.content, Content::Pair(_)) && are_texts && shared.is_empty();
    let (Content::Pair(mut start) | Content::Chat(mut start)) = record.content else {
        unreachable!("there is no key `text`");
    };
    let last = start.messages.last().map(|turn| turn.role);
    ensure!(
        matches!(last, Some(Role::User | Role::Tool)),
        "the prompt must end with a turn that the two answers reply to"
    );
    start.messages = as_context(start.messages);
    let with_answer = |answer: Vec<Message>| {
        let mut conversation = start.clone();
        conversation.messages.extend(answer);
        if is_pair {
            Content::Pair(conversation)
        } else {
            Content::Chat(conversation)
        }
    };
    record.content = with_answer(chosen);
    record.rejected = Some(with_answer(rejected));
    record.keys = PREFERENCE_KEYS;
    record.unused.extend(unused);
    Ok(record)
}

/// The value of `key` as a list of turns, if it is that or a single turn.
fn turn_list(fields: &Fields, key: &str) -> Option<Value> {
    let list = match parsed(fields.get(key)?) {
        one if one.get("content").or(one.get("value")).is_some() => Value::Array(vec![one]),
        Value::String(text) => turns_as_json(merged(transcript_turns(&text)?)),
        other => other,
    };
    turns::is_list(Some(&list)).then_some(list)
}

/// The turns of a text in which each starts with a blank line and `Human:` or `Assistant:`, as in
/// Anthropic's HH-RLHF.
pub(super) fn transcript_turns(text: &str) -> Option<Vec<(&str, String)>> {
    if !text.trim_start().starts_with("Human:") || !text.contains("\n\nAssistant:") {
        return None;
    }
    let mut turns: Vec<(&str, String)> = Vec::new();
    for paragraph in text.trim_start().split("\n\n") {
        match paragraph.split_once(':') {
            Some((role @ ("Human" | "Assistant"), content)) => {
                let content = content.strip_prefix(' ').unwrap_or(content);
                turns.push((role, content.to_owned()));
            }
            _ => turns.last_mut()?.1.extend(["\n\n", paragraph]),
        }
    }
    Some(turns)
}

/// To TRL a transcript is one text. So where a speaker seems to follow itself, the second
/// `Assistant:` is part of what it says.
fn merged(mut turns: Vec<(&str, String)>) -> Vec<(&str, String)> {
    turns.dedup_by(|(role, content), (earlier_role, earlier)| {
        if role == earlier_role {
            *earlier += &format!("\n\n{role}: {content}");
        }
        role == earlier_role
    });
    turns
}

pub(super) fn turns_as_json(turns: Vec<(&str, String)>) -> Value {
    let as_turn = |(role, content): (&str, String)| serde_json::json!({"role": role.to_lowercase(), "content": content});
    turns.into_iter().map(as_turn).collect()
}

/// One side, which has one turn at least.
fn side(fields: &Fields, key: &str) -> Result<Vec<Message>> {
    if let Some(list) = turn_list(fields, key) {
        let mut only = Fields::default();
        only.set(key, list);
        return turns::read(&only, key).map_err(|error| invalid!("{key:?}: {error}"));
    }
    let value = turns::filled(fields, key)
        .ok_or_else(|| invalid!("a preference needs two answers, but {key:?} is empty"))?;
    Ok(vec![Message::new(Role::Assistant, text_of(value, key)?)])
}

/// Removes `keys`, and returns those that held something.
fn remove(fields: &mut Fields, keys: &[&str]) -> Vec<String> {
    let mut filled = Vec::new();
    for &key in keys {
        let value = fields.0.shift_remove(key);
        if value.is_some_and(|value| !is_empty(&value)) {
            filled.push(key.to_owned());
        }
    }
    filled
}

/// Takes the turns that both conversations start with. Each keeps its last.
fn take_shared_turns(
    chosen: &mut Vec<Message>,
    rejected: &mut Vec<Message>,
) -> Result<Vec<Message>> {
    let same = chosen.iter().zip(&*rejected).take_while(|(a, b)| a == b);
    let mut count = same.count().min(chosen.len() - 1).min(rejected.len() - 1);
    ensure!(
        chosen[count].role == Role::Assistant && rejected[count].role == Role::Assistant,
        "\"chosen\" and \"rejected\" must be the same up to an assistant's turn, but part at turn {}",
        count + 1
    );
    // An answer of several turns starts with the first of them.
    while count > 1 && chosen[count - 1].role == Role::Assistant {
        count -= 1;
    }
    rejected.drain(..count);
    Ok(chosen.drain(..count).collect())
}

/// Takes the whole words that both texts start with.
fn take_shared_text(chosen: &mut Message, rejected: &mut Message) -> Result<String> {
    let pairs = chosen.content.char_indices().zip(rejected.content.chars());
    let same = pairs.take_while(|((_, a), b)| a == b);
    let last_space = same.filter(|((_, c), _)| c.is_whitespace()).last();
    let Some(((end, _), _)) = last_space.filter(|((end, _), _)| *end > 0) else {
        return Err(invalid!(
            "this record has no prompt, and its two answers share no first words; name the prompt \
             with {}"; Setting::Columns
        ));
    };
    rejected.content.drain(..end);
    Ok(chosen.content.drain(..end).collect())
}
