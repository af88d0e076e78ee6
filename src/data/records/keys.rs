//! From a record's keys to a [`Record`].
//!
//! A key that may change a record's meaning is used or refused. Every other key is listed as
//! unused.

use itertools::chain;
use serde_json::Value;

use super::record::{Content, PREFERENCE_KEYS, Record};
use super::turns::{self, MEDIA, REASONING, filled, is_empty, parsed, text_of};
use crate::error::{Diagnostic, Result, ensure, excerpt, invalid};
use crate::json::Fields;
use crate::text::{Conversation, Message, Role};

pub(crate) const EXPECTED: &str =
    "expected messages, conversations, prompt + completion, instruction + output, or text";

/// The keys of each kind of record. Where a record has several kinds, the first counts.
const KINDS: [&[&str]; 13] = [
    &["messages"],
    &["conversations"],
    &["prompt", "completion"],
    &["prompt", "response"],
    &["instruction", "output"],
    &["instruction", "response"],
    &["question", "answer"],
    &["question", "response"],
    &["input", "output"],
    &["text"],
    &["prompt", "answer"],
    &["instruction", "answer"],
    &["input", "answer"],
];
pub(super) const ANSWERS: [&str; 4] = ["completion", "response", "output", "answer"];
pub(super) const SIDES: [&str; 2] = ["chosen", "rejected"];
/// Each of these follows the prompt after a blank line.
const CONTEXT: [&str; 2] = ["input", "context"];
const SYSTEM: [&str; 2] = ["system", "system_prompt"];
const TOOLS: [&str; 2] = ["tools", "functions"];
const OTHERS: [&str; 3] = ["history", "documents", "chat_template_kwargs"];
/// A model cannot learn to choose among what it is not shown, and there is no one way to show these.
const CHOICES: [&str; 2] = ["choices", "options"];

/// Whether a record must hold the answer to its prompt.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Answer {
    Required,
    Optional,
}

/// The keys that add to what a model is shown or must write.
fn additions() -> impl Iterator<Item = &'static str> {
    chain!(CONTEXT, SYSTEM, TOOLS, OTHERS, CHOICES, REASONING)
}

pub(crate) fn is_key(name: &str) -> bool {
    let mut kinds = KINDS.iter().chain([&PREFERENCE_KEYS]);
    additions().any(|key| key == name) || kinds.any(|keys| keys.contains(&name))
}

/// The keys that say what this record is.
pub(super) fn kind(fields: &Fields, answer: Answer) -> Option<&'static [&'static str]> {
    // In a spreadsheet, the columns of the kinds that a row is not are there but empty.
    let is_used = |keys: &&[&str]| keys.iter().any(|key| filled(fields, key).is_some());
    let is_whole = |keys: &&[&str]| keys.iter().all(|key| fields.get(key).is_some());
    let mut whole = KINDS.into_iter().filter(is_whole);
    let found = whole.clone().find(is_used).or(whole.next());
    if found.is_some() || answer == Answer::Required {
        return found;
    }
    let mut prompts = KINDS.into_iter().map(|keys| &keys[..1]);
    prompts.find(|keys| fields.has(keys[0]))
}

/// A record of any kind but a preference. `advice` ends the message about one of no known kind.
pub(super) fn parse(
    fields: &Fields,
    answer: Answer,
    advice: &dyn Fn() -> Diagnostic,
) -> Result<Record> {
    let keys = kind(fields, answer).ok_or_else(|| {
        let mut names = Vec::new();
        for (key, value) in &fields.0 {
            let null = if value.is_null() { " (null)" } else { "" };
            names.push(format!("{key}{null}"));
        }
        let names = excerpt(names.join(", "));
        invalid!(
            "this record has the keys [{names}]; {EXPECTED}; {}";
            advice()
        )
    })?;
    let mut reader = Reader {
        fields,
        used: keys.to_vec(),
    };
    let content = match keys {
        ["text"] => Content::Text(reader.document()?),
        _ => reader.dialogue(keys, answer)?,
    };
    let mut record = Record::new(content, keys);
    for (key, value) in fields.0.iter().filter(|(key, _)| reader.is_left(key)) {
        // Many data sets have a record's parts a second time, under keys of their own.
        let is_copy = || {
            value
                .as_str()
                .is_some_and(|text| record.plain_text().contains(text.trim()))
        };
        let is_setting = REASONING.contains(&key.as_str()) && is_setting(value);
        if additions().any(|addition| addition == key) && !is_copy() && !is_setting {
            let kind = keys.join(" + ");
            let reason = format!(
                "a record of {kind} has no place for it; write it into the text, or remove it"
            );
            return Err(fields.refuse(key, &reason));
        }
        record.unused.push(key.clone());
    }
    Ok(record)
}

/// Whether the value of a key such as `reasoning` says how much to reason, and is not reasoning.
fn is_setting(value: &Value) -> bool {
    let words = ["on", "off", "none", "low", "medium", "high"];
    let text = value.as_str().unwrap_or_default().to_lowercase();
    turns::as_boolean(value).is_some() || words.contains(&&*text)
}

fn holds_something(fields: &Fields, key: &str) -> bool {
    // A CSV cell holds an empty list as `[]`.
    let value = fields.get(key).map(parsed);
    value.is_some_and(|value| !is_empty(&value) && !value.is_boolean())
}

/// Whether a record holds either answer of a preference.
pub(super) fn is_preference(fields: &Fields) -> bool {
    SIDES.iter().any(|key| holds_something(fields, key))
}

/// Whether the keys make any kind of record, with or without its answer.
pub(crate) fn is_record(fields: &Fields) -> bool {
    kind(fields, Answer::Optional).is_some() || is_preference(fields)
}

pub(super) fn refuse_media(fields: &Fields) -> Result<()> {
    if let Some(key) = MEDIA.into_iter().find(|key| holds_something(fields, key)) {
        let reason = "these models take only text; remove the records that need it, and the key";
        return Err(fields.refuse(key, reason));
    }
    Ok(())
}

/// Keeps track of which keys have been read.
struct Reader<'a> {
    fields: &'a Fields,
    used: Vec<&'static str>,
}

impl<'a> Reader<'a> {
    fn is_left(&self, key: &str) -> bool {
        !self.used.contains(&key) && filled(self.fields, key).is_some()
    }

    /// The first of `keys` that holds something and has not been read.
    fn take(&mut self, keys: &[&'static str]) -> Option<(&'static str, &'a Value)> {
        let key = *keys.iter().find(|key| self.is_left(key))?;
        self.used.push(key);
        Some((key, self.fields.get(key)?))
    }

    fn take_text(&mut self, keys: &[&'static str]) -> Result<Option<String>> {
        let found = self.take(keys);
        found.map(|(key, value)| text_of(value, key)).transpose()
    }

    /// A record of `text`, unless that is only a remark on a pair whose answer is missing.
    fn document(&mut self) -> Result<String> {
        let fields = self.fields;
        for keys in KINDS {
            if let [prompt, answer] = keys
                && filled(fields, prompt).is_some()
                && fields.has(answer)
                && fields.get(answer).is_none()
            {
                return Err(fields.refuse(answer, "fill it in, or remove this record"));
            }
        }
        if fields.get("label") == Some(&false.into()) {
            return Err(bad_example(fields));
        }
        if !self.is_trained()? {
            return Ok(String::new());
        }
        text_of(fields.get("text").unwrap_or(&"".into()), "text")
    }

    fn dialogue(&mut self, keys: &[&'static str], answer: Answer) -> Result<Content> {
        let fields = self.fields;
        let is_chat = matches!(keys, ["messages" | "conversations"]);
        let mut messages = if is_chat {
            turns::read(fields, keys[0])?
        } else {
            self.pair(keys, answer)?
        };
        let awaits_answer = messages
            .last()
            .is_some_and(|turn| turn.role != Role::Assistant);
        if is_chat
            && awaits_answer
            && let Some(text) = self.take_text(&ANSWERS)?
        {
            messages.push(Message::new(Role::Assistant, text));
        }
        if answer == Answer::Required {
            self.check_label()?;
            if !self.is_trained()? {
                messages = as_context(messages);
            }
        }
        if let Some(last) = messages.last_mut()
            && last.role == Role::Assistant
            && last.reasoning.is_none()
            && !last.content.contains("</think>")
        {
            let keys = REASONING
                .into_iter()
                .filter(|key| !fields.get(key).is_some_and(is_setting));
            last.reasoning = self.take_text(&Vec::from_iter(keys))?;
        } else if answer == Answer::Optional {
            self.take(&REASONING);
        }

        let has_system = messages
            .first()
            .is_some_and(|turn| turn.role == Role::System);
        if self.take(&["history"]).is_some() {
            let at = usize::from(has_system);
            messages.splice(at..at, as_context(turns::history(fields)?));
        }
        if let Some(system) = self.take_text(&SYSTEM)? {
            if !has_system {
                messages.insert(0, Message::new(Role::System, &system));
            }
            ensure!(
                messages[0].content == system,
                "this record has a \"system\" key and another system turn; keep one"
            );
        }

        let mut conversation = Conversation::new(messages);
        if let Some((key, _)) = self.take(&TOOLS) {
            conversation.tools = turns::tools(fields, key)?;
        }
        if let Some((key, value)) = self.take(&["chat_template_kwargs"]) {
            let Value::Object(variables) = parsed(value) else {
                return Err(fields.refuse(key, "expected a JSON object"));
            };
            conversation.variables = variables;
        }
        if let Some((key, value)) = self.take(&["documents"]) {
            conversation.variables.insert(key.to_owned(), parsed(value));
        }
        let has_turns = keys.iter().any(|key| turns::is_list(fields.get(key)));
        Ok(if is_chat || has_turns {
            Content::Chat(conversation)
        } else {
            Content::Pair(conversation)
        })
    }

    /// A prompt and, if `keys` names one, its answer. Either may be a list of turns.
    fn pair(&mut self, keys: &[&'static str], answer: Answer) -> Result<Vec<Message>> {
        let fields = self.fields;
        let side = |key: &str, role: Role| match fields.get(key) {
            list if turns::is_list(list) => turns::read(fields, key),
            Some(value) => Ok(vec![Message::new(role, text_of(value, key)?)]),
            None => Ok(vec![Message::new(role, "")]),
        };
        let mut messages = as_context(side(keys[0], Role::User)?);
        if let Some(prompt) = messages.last_mut().filter(|turn| turn.role == Role::User) {
            let mut context_keys = CONTEXT.to_vec();
            if keys[0] == "instruction" {
                context_keys.push("question");
            }
            while let Some(context) = self.take_text(&context_keys)? {
                prompt.content = format!("{}\n\n{context}", prompt.content);
            }
        }
        match keys.get(1).map(|key| side(key, Role::Assistant)) {
            Some(Ok(turns)) => messages.extend(turns),
            Some(Err(error)) if answer == Answer::Required => return Err(error),
            _ => {}
        }
        Ok(messages)
    }

    /// A label that says yes or no judges the answer. Any other is a category, and goes unused.
    fn check_label(&mut self) -> Result<()> {
        match self.fields.get("label").and_then(turns::as_boolean) {
            Some(false) => return Err(bad_example(self.fields)),
            Some(true) => self.used.push("label"),
            None => {}
        }
        Ok(())
    }

    fn is_trained(&mut self) -> Result<bool> {
        self.used.push("weight");
        let train = self.fields.get("train").and_then(turns::as_boolean);
        if train.is_some() {
            self.used.push("train");
        }
        Ok(turns::switch(self.fields, "weight")? && train != Some(false))
    }
}

fn bad_example(fields: &Fields) -> crate::Error {
    fields.refuse(
        "label",
        "this marks a bad example, which would be learnt as a good one; remove such records, \
         or the key if it means something else",
    )
}

pub(super) fn as_context(mut messages: Vec<Message>) -> Vec<Message> {
    for message in &mut messages {
        message.context_only = message.role == Role::Assistant;
    }
    messages
}
