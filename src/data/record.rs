//! What a record is, told from its keys.

use serde_json::Value;

use crate::error::{Result, excerpt, invalid};
use crate::json::Fields;
use crate::text::{Message, Role};

pub(super) const EXPECTED: &str =
    "expected messages, conversations, prompt + completion, instruction + output, or text";

/// The keys of each kind of record. Where a record has several kinds, the first counts.
const KINDS: [&[&str]; 8] = [
    &["messages"],
    &["conversations"],
    &["prompt", "completion"],
    &["prompt", "response"],
    &["instruction", "output"],
    &["instruction", "response"],
    &["question", "answer"],
    &["text"],
];

/// One example to train on. The assistant's turns are learnt, or all of a text.
///
/// ```
/// use rotary_lm::{Message, Record, Role};
///
/// let pair = Record::pair("Say yes.", "Yes.");
/// let same = Record::from_json(serde_json::json!({"prompt": "Say yes.", "completion": "Yes."}))?;
/// assert_eq!(pair, same);
/// let chat = Record::chat(vec![Message::new(Role::User, "Hi"), Message::new(Role::Assistant, "Hello")]);
/// let text = Record::text("The tide came in.");
/// # Ok::<(), rotary_lm::Error>(())
/// ```
#[derive(Clone, Debug, PartialEq)]
pub struct Record {
    pub(super) content: Content,
    /// The keys that it was read from, or would be written with.
    pub(super) keys: &'static [&'static str],
}

#[derive(Clone, Debug, PartialEq)]
pub(super) enum Content {
    Text(String),
    /// A user turn and its answer, which need no chat template. A system turn may come first.
    Pair(Vec<Message>),
    Chat(Vec<Message>),
}

/// Whether a record must hold the answer to its prompt.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Answer {
    Required,
    Optional,
}

pub(super) fn is_key(name: &str) -> bool {
    ["input", "context", "system"].contains(&name) || KINDS.iter().any(|keys| keys.contains(&name))
}

/// The keys that say what this record is.
pub(super) fn keys(fields: &Fields, answer: Answer) -> Option<&'static [&'static str]> {
    // A spreadsheet's unused chat column is empty, and does not make the row a chat.
    let present = |key: &&str| {
        fields
            .get(key)
            .is_some_and(|value| value != "" || !["messages", "conversations"].contains(key))
    };
    let whole = KINDS.into_iter().find(|keys| keys.iter().all(present));
    whole.or(KINDS
        .into_iter()
        .map(|keys| &keys[..1])
        .find(|keys| answer == Answer::Optional && fields.has(keys[0])))
}

impl Record {
    /// A text, all of which is learnt.
    pub fn text(text: impl Into<String>) -> Self {
        Self {
            content: Content::Text(text.into()),
            keys: &["text"],
        }
    }

    /// A prompt and its answer. They go through the chat template if the model has one, and end to
    /// end if not.
    pub fn pair(prompt: impl Into<String>, completion: impl Into<String>) -> Self {
        let turns = vec![
            Message::new(Role::User, prompt),
            Message::new(Role::Assistant, completion),
        ];
        Self {
            content: Content::Pair(turns),
            keys: &["prompt", "completion"],
        }
    }

    /// A conversation, which needs a chat template.
    pub fn chat(messages: Vec<Message>) -> Self {
        Self {
            content: Content::Chat(messages),
            keys: &["messages"],
        }
    }

    /// A record in any of the shapes that a data file's line can have.
    pub fn from_json(value: Value) -> Result<Self> {
        Self::parse(&Fields::from_json(value)?, Answer::Required)
    }

    pub(super) fn parse(fields: &Fields, answer: Answer) -> Result<Self> {
        let Some(keys) = keys(fields, answer) else {
            let described = fields.0.iter().map(|(key, value)| {
                if value.is_null() {
                    format!("{key} (null)")
                } else {
                    key.clone()
                }
            });
            return Err(invalid!(
                "this record has the keys [{}]; {EXPECTED}",
                excerpt(Vec::from_iter(described).join(", "))
            ));
        };
        let field = |key: &str| {
            fields
                .get(key)
                .map_or(Ok(String::new()), |value| content(value, key))
        };
        let is_chat = |key: &&str| {
            fields
                .get(key)
                .and_then(|value| value.get(0)?.get("role"))
                .is_some()
        };
        let mut messages = match keys {
            ["text"] => return Ok(Self::text(field("text")?)),
            ["messages" | "conversations"] => turns(fields, keys[0])?,
            _ if keys.iter().all(is_chat) => keys
                .iter()
                .map(|key| turns(fields, key))
                .collect::<Result<Vec<_>>>()?
                .concat(),
            _ => {
                let mut prompt = field(keys[0])?;
                for extra in ["input", "context"]
                    .into_iter()
                    .filter(|_| keys[0] == "instruction")
                    .map(field)
                {
                    prompt.extend(
                        Some(extra?)
                            .filter(|extra| !extra.is_empty())
                            .map(|extra| format!("\n\n{extra}")),
                    );
                }
                let answer = keys
                    .get(1)
                    .map(|key| field(key))
                    .transpose()?
                    .map(|text| Message::new(Role::Assistant, text));
                Vec::from_iter([Message::new(Role::User, prompt)].into_iter().chain(answer))
            }
        };
        let system = field("system")?;
        if !system.is_empty()
            && messages
                .first()
                .is_some_and(|first| first.role != Role::System)
        {
            messages.insert(0, Message::new(Role::System, system));
        }
        let chat = matches!(keys, ["messages" | "conversations"]) || keys.iter().all(is_chat);
        let content = if chat {
            Content::Chat(messages)
        } else {
            Content::Pair(messages)
        };
        Ok(Self { content, keys })
    }

    pub(super) fn has_empty_turn(&self) -> bool {
        let empty = |turn: &Message| turn.role != Role::System && turn.content.is_empty();
        matches!(&self.content, Content::Pair(turns) | Content::Chat(turns) if turns.iter().any(empty))
    }

    pub(super) fn plain_text(self) -> String {
        match self.content {
            Content::Text(text) => text,
            Content::Pair(turns) | Content::Chat(turns) => {
                turns.into_iter().map(|turn| turn.content + "\n").collect()
            }
        }
    }
}

/// A string, a number, or a list of text parts.
fn content(value: &Value, key: &str) -> Result<String> {
    let part = |part: &Value| match part.as_str().or(part["text"].as_str()) {
        Some(text) => Ok(text.to_owned()),
        None => Err(invalid!(
            "{key:?} has a part that is not text: {}",
            excerpt(part)
        )),
    };
    match value {
        Value::String(text) => Ok(text.clone()),
        Value::Number(number) => Ok(number.to_string()),
        Value::Array(parts) => parts.iter().map(part).collect(),
        other => Err(invalid!("{key:?} is {}; expected text", excerpt(other))),
    }
}

fn turns(fields: &Fields, key: &str) -> Result<Vec<Message>> {
    // In a CSV cell the list is JSON inside a string.
    let list = match fields.get(key) {
        Some(Value::String(text)) => serde_json::from_str(text).ok(),
        other => other.and_then(Value::as_array).cloned(),
    };
    let list: Vec<Value> =
        list.ok_or_else(|| fields.refuse(key, "expected a JSON list of turns"))?;
    list.into_iter()
        .enumerate()
        .map(|(i, value)| turn(value).map_err(|error| invalid!("turn {}: {error}", i + 1)))
        .collect()
}

fn turn(value: Value) -> Result<Message> {
    let fields = Fields::from_json(value)?;
    if fields.is_on("tool_calls") {
        return Err(invalid!(
            "tool calls are not supported; write the call into the turn's content"
        ));
    }
    let (Some(role), Some(text)) = (
        fields.text("role")?.or(fields.text("from")?),
        fields.get("content").or(fields.get("value")),
    ) else {
        return Err(invalid!(
            "expected role and content (or from and value), found {}",
            excerpt(Value::Object(fields.0))
        ));
    };
    let role = match role.trim().to_lowercase().as_str() {
        "system" | "developer" => Role::System,
        "user" | "human" => Role::User,
        "assistant" | "gpt" | "model" | "bot" => Role::Assistant,
        _ => {
            return Err(invalid!(
                "unknown role {:?}; rename it to system, user or assistant",
                excerpt(role)
            ));
        }
    };
    Ok(Message::new(role, content(text, "content")?))
}
