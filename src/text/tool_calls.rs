//! How a model writes its tool calls, as far as its chat template shows that.

use itertools::Itertools;
use serde_json::{Value, json};

use super::jinja;
use super::message::{Message, ToolCall};
use super::template::ChatTemplate;
use super::tokenizer::Tokenizer;

/// Between a function's name and its arguments, in [`CallFormat::Mistral`].
pub(crate) const ARGUMENTS_TAG: &str = "[ARGS]";
/// Around a string, in [`CallFormat::Gemma`].
#[cfg(feature = "serve")]
pub(crate) const GEMMA_QUOTE: &str = r#"<|"|>"#;

/// What stands between a format's [tags](CallFormat::tags).
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum CallFormat {
    /// One JSON object with a `name`, as in Qwen3, SmolLM3 and Granite 4.0.
    Tagged,
    /// A list of such objects, as in Granite 3, which leaves out the closing tag.
    List,
    /// No tags: one such object is the whole answer, and has its arguments under this key. Llama's is
    /// `parameters`.
    Bare(&'static str),
    /// Qwen3.5's `<function=NAME><parameter=KEY>VALUE</parameter></function>`.
    Xml,
    /// LFM2's `[NAME(KEY=VALUE)]`.
    Python,
    /// Ministral 3's `NAME[ARGS]{"KEY": VALUE}`, with no closing tag.
    Mistral,
    /// Gemma 4's `call:NAME{KEY:VALUE}`.
    Gemma,
}

impl CallFormat {
    pub(crate) fn of(template: Option<&ChatTemplate>) -> Self {
        let source = template.map_or("", ChatTemplate::source);
        let has_tag = |format: Self| source.contains(format.tags()[0]);
        if has_tag(Self::Xml) && source.contains("<function=") {
            Self::Xml
        } else if has_tag(Self::Tagged) {
            Self::Tagged
        } else if has_tag(Self::List) {
            Self::List
        } else if has_tag(Self::Gemma) {
            Self::Gemma
        } else if has_tag(Self::Python) || source.contains("List of tools: ") {
            // LFM2's first templates offer tools in those words, and write no calls.
            Self::Python
        } else if source.contains(ARGUMENTS_TAG) && !source.contains("[CALL_ID]") {
            Self::Mistral
        } else if source.contains(r#""parameters": "#) {
            Self::Bare("parameters")
        } else {
            Self::Bare("arguments")
        }
    }

    /// The tags before and after a call. A model whose calls are bare may yet write the usual ones.
    pub(crate) fn tags(self) -> [&'static str; 2] {
        match self {
            Self::Tagged | Self::Xml | Self::Bare(_) => ["<tool_call>", "</tool_call>"],
            Self::List => ["<|tool_call|>", "<|/tool_call|>"],
            Self::Python => ["<|tool_call_start|>", "<|tool_call_end|>"],
            Self::Mistral => ["[TOOL_CALLS]", ""],
            Self::Gemma => ["<|tool_call>", "<tool_call|>"],
        }
    }

    /// Every tag that a call may have, from a model with this format.
    #[cfg(feature = "serve")]
    pub(crate) fn all_tags(self) -> impl Iterator<Item = &'static str> {
        let tags = [self, Self::Tagged, Self::List]
            .into_iter()
            .flat_map(Self::tags);
        tags.chain([ARGUMENTS_TAG, GEMMA_QUOTE])
    }

    pub(crate) fn arguments_key(self) -> &'static str {
        match self {
            Self::Bare(key) => key,
            _ => "arguments",
        }
    }

    /// Moves a turn's calls to the end of its content, for a template that writes nothing else.
    pub(super) fn write_into_content(self, message: &mut Message) {
        let write = |call: ToolCall| match self {
            Self::Python => in_python(&call),
            _ => jinja::dumps(&json!({"name": call.name, self.arguments_key(): call.arguments})),
        };
        let calls = Vec::from_iter(message.tool_calls.drain(..).map(write));
        let [open, close] = self.tags();
        let list = format!("[{}]", calls.join(", "));
        let text = match (self, &calls[..]) {
            (_, []) => return,
            (Self::Python, _) => format!("{open}{list}{close}"),
            (Self::List, _) => format!("{open}{list}"),
            (Self::Bare(_), [only]) => only.clone(),
            (Self::Bare(_), _) => list,
            _ => calls
                .iter()
                .map(|call| format!("{open}\n{call}\n{close}"))
                .join("\n"),
        };
        let is_in_a_line = !message.content.is_empty() && !message.content.ends_with('\n');
        if is_in_a_line && self != Self::Python {
            message.content.push('\n');
        }
        message.content += &text;
    }
}

fn in_python(call: &ToolCall) -> String {
    let argument = |(key, value): (&String, &Value)| match value {
        Value::Null => format!("{key}=None"),
        Value::Bool(true) => format!("{key}=True"),
        Value::Bool(false) => format!("{key}=False"),
        _ => format!("{key}={}", jinja::dumps(value)),
    };
    let arguments = call.arguments.as_object().into_iter().flatten();
    format!("{}({})", call.name, arguments.map(argument).join(", "))
}

impl Tokenizer {
    /// The token with which a model stops for the results of its calls, if that is not the end of a turn.
    pub(crate) fn end_of_calls(&self) -> Option<u32> {
        let is_gemma = CallFormat::of(self.template_for(true)) == CallFormat::Gemma;
        is_gemma.then(|| self.markers_in("<|tool_response>").pop())?
    }
}
