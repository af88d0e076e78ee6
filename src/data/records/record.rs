//! One example to train on.

use derive_new::new;
use sha2::{Digest, Sha256};

use crate::text::{Conversation, Message, Role};

pub(super) const PREFERENCE_KEYS: &[&str] = &["prompt", "chosen", "rejected"];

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
#[derive(Clone, Debug, PartialEq, new)]
#[new(visibility = "pub(super)")]
pub struct Record {
    pub(crate) content: Content,
    /// The same prompt with a worse answer, in a preference.
    #[new(default)]
    pub(crate) rejected: Option<Content>,
    /// The keys that say what it is.
    pub(crate) keys: &'static [&'static str],
    /// The keys that it came with and that nothing reads.
    #[new(default)]
    pub(crate) unused: Vec<String>,
}

#[derive(Clone, Debug, PartialEq)]
pub(crate) enum Content {
    Text(String),
    /// A user turn and its answer, which need no chat template.
    Pair(Conversation),
    Chat(Conversation),
}

impl Record {
    /// A text, all of which is learnt.
    pub fn text(text: impl Into<String>) -> Self {
        Self::new(Content::Text(text.into()), &["text"])
    }

    /// A prompt and its answer. They go through the chat template if the model has one, and end to
    /// end if not.
    pub fn pair(prompt: impl Into<String>, completion: impl Into<String>) -> Self {
        let turns = Conversation::new(vec![
            Message::new(Role::User, prompt),
            Message::new(Role::Assistant, completion),
        ]);
        Self::new(Content::Pair(turns), &["prompt", "completion"])
    }

    /// A prompt alone, which the model answers itself under [GRPO](crate::ObjectiveKind::Grpo) or
    /// [distillation](crate::ObjectiveKind::Distill).
    pub fn prompt(prompt: impl Into<String>) -> Self {
        let turns = Conversation::new(vec![Message::new(Role::User, prompt)]);
        Self::new(Content::Pair(turns), &["prompt"])
    }

    /// A prompt with a better and a worse answer, for [DPO](crate::ObjectiveKind::Dpo).
    pub fn preference(
        prompt: impl Into<String>,
        chosen: impl Into<String>,
        rejected: impl Into<String>,
    ) -> Self {
        let prompt = prompt.into();
        Self {
            rejected: Some(Self::pair(&prompt, rejected).content),
            keys: PREFERENCE_KEYS,
            ..Self::pair(prompt, chosen)
        }
    }

    /// Some turns, which need a chat template.
    pub fn chat(messages: Vec<Message>) -> Self {
        Self::conversation(Conversation::new(messages))
    }

    /// [`Record::chat`] with tools and variables for the template.
    pub fn conversation(conversation: Conversation) -> Self {
        Self::new(Content::Chat(conversation), &["messages"])
    }

    /// The turns. A text has none.
    pub(crate) fn messages(&self) -> &[Message] {
        match &self.content {
            Content::Text(_) => &[],
            Content::Pair(conversation) | Content::Chat(conversation) => &conversation.messages,
        }
    }

    /// None for a text, two for a preference, and otherwise one.
    pub(super) fn conversations_mut(&mut self) -> impl Iterator<Item = &mut Conversation> {
        let contents = [&mut self.content].into_iter().chain(&mut self.rejected);
        contents.filter_map(|content| match content {
            Content::Text(_) => None,
            Content::Pair(conversation) | Content::Chat(conversation) => Some(conversation),
        })
    }

    /// What the user says last before the first answer.
    pub(crate) fn question(&self) -> Option<&str> {
        let turns = self.messages();
        let answer = turns.iter().position(Message::is_answer)?;
        let question = turns[..answer].iter().rfind(|turn| turn.role == Role::User);
        question.map(|turn| &*turn.content)
    }

    /// Whether nothing is asked: the last turn before any final answer is the user's, and is blank.
    pub(crate) fn has_blank_prompt(&self) -> bool {
        let turns = match self.messages() {
            [earlier @ .., last] if last.role == Role::Assistant => earlier,
            all => all,
        };
        turns
            .last()
            .is_some_and(|turn| turn.role == Role::User && turn.content.trim().is_empty())
    }

    /// Whether both are the same conversation, whatever keys they came with.
    pub(crate) fn has_turns_of(&self, other: &Self) -> bool {
        let (Content::Pair(own) | Content::Chat(own)) = &self.content else {
            return false;
        };
        let is_same = matches!(&other.content, Content::Pair(theirs) | Content::Chat(theirs) if own == theirs);
        is_same && self.rejected.is_none()
    }

    pub(crate) fn ends_with_answer(&self) -> bool {
        self.messages()
            .last()
            .is_some_and(|turn| turn.role == Role::Assistant)
    }

    /// A copy with another text as its last answer.
    pub(crate) fn with_answer(&self, text: &str) -> Self {
        let mut record = self.clone();
        for conversation in record.conversations_mut() {
            conversation
                .messages
                .pop_if(|last| last.role == Role::Assistant);
            conversation
                .messages
                .push(Message::new(Role::Assistant, text));
        }
        record
    }

    /// Whether it has turns, and does not end with an answer that says anything.
    pub(crate) fn awaits_answer(&self) -> bool {
        let is_blank =
            |turn: &Message| turn.content.trim().is_empty() && turn.tool_calls.is_empty();
        let last = self.messages().last();
        last.is_some_and(|turn| turn.role != Role::Assistant || is_blank(turn))
    }

    pub(crate) fn has_empty_turn(&self) -> bool {
        self.messages().iter().any(|turn| {
            turn.role != Role::System && turn.content.is_empty() && turn.tool_calls.is_empty()
        })
    }

    pub(crate) fn plain_text(&self) -> String {
        if let Content::Text(text) = &self.content {
            return text.clone();
        }
        let lines = self
            .messages()
            .iter()
            .flat_map(|turn| [&turn.content, "\n"]);
        lines.collect()
    }

    /// Each turn, with a hash of the conversation up to and with it. It identifies a record
    /// whichever file or format that comes from. Saved models hold these, so they must not change.
    /// `added_system` is a system turn that the settings give every record,
    /// and so is no part of one.
    pub(crate) fn turn_hashes(&self, added_system: Option<&str>) -> Vec<(&Message, u64)> {
        let mut hasher = Sha256::new();
        let mut hashes = Vec::new();
        for turn in self.messages() {
            if turn.role == Role::System && Some(&*turn.content) == added_system {
                continue;
            }
            let text = turn.content.trim().replace("\r\n", "\n");
            let calls = Vec::from_iter(turn.tool_calls.iter().map(|call| &call.name));
            hasher.update(serde_json::json!([turn.role, text, calls]).to_string());
            let digest = hasher.clone().finalize();
            let start = digest.first_chunk().expect("a digest has 32 bytes");
            hashes.push((turn, u64::from_be_bytes(*start)));
        }
        hashes
    }
}
