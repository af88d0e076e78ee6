//! How a model writes its tool calls, as far as its chat template shows that.

use serde_json::json;

use super::jinja;
use super::message::Message;
use super::template::ChatTemplate;

/// The tags before and after a call, in Qwen's and SmolLM3's answers.
pub(crate) const CALL_TAGS: [&str; 2] = ["<tool_call>", "</tool_call>"];
/// Those around a list of calls. Granite writes only the first.
pub(crate) const LIST_TAGS: [&str; 2] = ["<|tool_call|>", "<|/tool_call|>"];

/// In each format, a call is a JSON object with a `name`.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum CallFormat {
    /// Each call stands between [`CALL_TAGS`].
    Tagged,
    /// A list of calls follows the first of [`LIST_TAGS`].
    List,
    /// The call is the whole answer, and has its arguments under this key. Llama's is `parameters`.
    Bare(&'static str),
}

impl CallFormat {
    pub(crate) fn of(template: Option<&ChatTemplate>) -> Self {
        let source = template.map_or("", ChatTemplate::source);
        if source.contains(CALL_TAGS[0]) {
            Self::Tagged
        } else if source.contains(LIST_TAGS[0]) {
            Self::List
        } else if source.contains(r#""parameters": "#) {
            Self::Bare("parameters")
        } else {
            Self::Bare("arguments")
        }
    }

    pub(crate) fn arguments_key(self) -> &'static str {
        match self {
            Self::Bare(key) => key,
            _ => "arguments",
        }
    }

    /// Moves a turn's calls to the end of its content, for a template that writes nothing else.
    pub(super) fn write_into_content(self, message: &mut Message) {
        let mut calls = Vec::new();
        for call in message.tool_calls.drain(..) {
            let call = json!({"name": call.name, self.arguments_key(): call.arguments});
            calls.push(jinja::dumps(&call));
        }
        let [open, close] = CALL_TAGS;
        let text = match (self, &calls[..]) {
            (_, []) => return,
            (Self::Tagged, _) => {
                let tagged = calls.iter().map(|call| format!("{open}\n{call}\n{close}"));
                Vec::from_iter(tagged).join("\n")
            }
            (Self::List, _) => format!("{}[{}]", LIST_TAGS[0], calls.join(", ")),
            (Self::Bare(_), [only]) => only.clone(),
            (Self::Bare(_), _) => format!("[{}]", calls.join(", ")),
        };
        if !message.content.is_empty() && !message.content.ends_with('\n') {
            message.content.push('\n');
        }
        message.content += &text;
    }
}
