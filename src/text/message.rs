//! Conversations and their turns.

use serde::{Serialize, Serializer};
use serde_json::{Map, Value, json};

/// Who speaks in a turn.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "lowercase")]
#[non_exhaustive]
pub enum Role {
    /// Standing instructions.
    System,
    /// The person.
    User,
    /// The model.
    Assistant,
    /// A tool, with the result of a call.
    Tool,
}

/// One turn of a conversation. It serializes as a chat template sees it.
#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
#[non_exhaustive]
pub struct Message {
    /// Who speaks.
    pub role: Role,
    /// What is said.
    pub content: String,
    /// What the assistant thinks before it answers.
    #[serde(rename = "reasoning_content", skip_serializing_if = "Option::is_none")]
    pub reasoning: Option<String>,
    /// The tools that the assistant calls.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub tool_calls: Vec<ToolCall>,
    /// Other keys for the template, such as `name` or `tool_call_id`.
    #[serde(flatten)]
    pub extra: Map<String, Value>,
    /// Makes an assistant's turn context for later ones, and not something to learn.
    #[serde(skip)]
    pub context_only: bool,
}

impl Message {
    /// A turn.
    pub fn new(role: Role, content: impl Into<String>) -> Self {
        Self {
            role,
            content: content.into(),
            reasoning: None,
            tool_calls: Vec::new(),
            extra: Map::new(),
            context_only: false,
        }
    }

    /// Adds a call to an assistant's turn.
    pub fn with_tool_call(mut self, call: ToolCall) -> Self {
        self.tool_calls.push(call);
        self
    }

    /// Whether training learns this turn.
    pub(crate) fn is_answer(&self) -> bool {
        self.role == Role::Assistant && !self.context_only
    }
}

/// An assistant's call to a function.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct ToolCall {
    /// The function.
    pub name: String,
    /// Its arguments, as a JSON object.
    pub arguments: Value,
    /// What the result's `tool_call_id` refers to.
    pub id: Option<String>,
}

impl ToolCall {
    /// A call with no id.
    pub fn new(name: impl Into<String>, arguments: Value) -> Self {
        Self {
            name: name.into(),
            arguments,
            id: None,
        }
    }
}

impl Serialize for ToolCall {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        let function = json!({"name": self.name, "arguments": self.arguments});
        let id = self.id.as_ref().map(|id| ("id", json!(id)));
        let others = [("type", json!("function")), ("function", function)];
        serializer.collect_map(id.into_iter().chain(others))
    }
}

/// Everything that a chat template is given.
///
/// ```
/// use rotary_lm::{ChatTemplate, Conversation, Message, Role, Tokenizer, ToolCall};
/// use serde_json::json;
///
/// let call = ToolCall::new("tide", json!({"port": "Brest"}));
/// let mut conversation = Conversation::new(vec![
///     Message::new(Role::User, "When is high tide?"),
///     Message::new(Role::Assistant, "").with_tool_call(call),
///     Message::new(Role::Tool, "06:40"),
/// ]);
/// conversation.tools.push(json!({"type": "function", "function": {"name": "tide"}}));
///
/// let tokenizer = Tokenizer::bytes()?.with_template(ChatTemplate::named("chatml".as_ref())?);
/// let prompt = tokenizer.render_conversation(&conversation, true)?;
/// assert!(prompt.contains(r#"{"name": "tide", "arguments": {"port": "Brest"}}"#));
/// # Ok::<(), rotary_lm::Error>(())
/// ```
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Conversation {
    /// The turns.
    pub messages: Vec<Message>,
    /// The tools on offer, each as `{"type": "function", "function": {"name": ..}}`.
    pub tools: Vec<Value>,
    /// More variables for the template, such as `enable_thinking` or `documents`.
    pub variables: Map<String, Value>,
}

impl Conversation {
    /// Turns alone.
    pub fn new(messages: Vec<Message>) -> Self {
        Self {
            messages,
            ..Self::default()
        }
    }
}
