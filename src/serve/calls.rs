//! Finding the tool calls in an answer. Models write one as JSON with a `name`, either between
//! `<tool_call>` tags or as their whole answer.

use serde_json::Value;

use crate::data::read_tool_calls;
use crate::text::ToolCall;

pub(super) const OPEN: &str = "<tool_call>";
pub(super) const CLOSE: &str = "</tool_call>";

/// Passes an answer's text on until a call may be starting, and holds the rest until the end.
pub(super) struct CallReader {
    names: Vec<Value>,
    held: String,
    has_spoken: bool,
}

impl CallReader {
    /// A reader for calls to these `tools`.
    pub(super) fn new(tools: &[Value]) -> Self {
        let names = tools.iter().map(|tool| tool["function"]["name"].clone());
        Self {
            names: names.collect(),
            held: String::new(),
            has_spoken: false,
        }
    }

    /// Adds text, and returns what is surely no part of a call.
    pub(super) fn push(&mut self, piece: &str) -> String {
        self.held.push_str(piece);
        if !self.has_spoken && self.held.trim_start().starts_with(['{', '[']) {
            return String::new();
        }
        let may_open = |&at: &usize| {
            let rest = &self.held[at..];
            rest.starts_with(OPEN) || OPEN.starts_with(rest)
        };
        let mut places = self.held.char_indices().map(|(at, _)| at);
        let end = places.find(may_open).unwrap_or(self.held.len());
        let certain = self.held[..end].trim_end().len();
        self.has_spoken |= certain > 0;
        self.held.drain(..certain).collect()
    }

    /// The rest of the text, and the calls. What only looks like a call stays text.
    pub(super) fn finish(self) -> (String, Vec<ToolCall>) {
        self.parse().unwrap_or((self.held, Vec::new()))
    }

    fn parse(&self) -> Option<(String, Vec<ToolCall>)> {
        let mut rest = self.held.trim();
        if !rest.starts_with(OPEN) {
            return Some((String::new(), self.calls(&rest.parse().ok()?)?));
        }
        let mut text = String::new();
        let mut calls = Vec::new();
        while let Some((before, inside)) = rest.split_once(OPEN) {
            if !before.trim().is_empty() {
                text += before;
            }
            let mut values = serde_json::Deserializer::from_str(inside).into_iter();
            calls.extend(self.calls(&values.next()?.ok()?)?);
            let after = inside[values.byte_offset()..].trim_start();
            rest = after.strip_prefix(CLOSE).unwrap_or(after);
        }
        Some((text + rest, calls))
    }

    fn calls(&self, value: &Value) -> Option<Vec<ToolCall>> {
        let calls = read_tool_calls(value).ok()?;
        let is_offered = |call: &ToolCall| self.names.iter().any(|name| *name == call.name);
        (!calls.is_empty() && calls.iter().all(is_offered)).then_some(calls)
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    /// The text and the calls' arguments, when the answer comes a character at a time.
    fn read(answer: &str) -> (String, Vec<Value>) {
        let mut reader = CallReader::new(&[json!({"function": {"name": "tide"}})]);
        let shown: String = answer
            .chars()
            .map(|c| reader.push(&c.to_string()))
            .collect();
        let (rest, calls) = reader.finish();
        (
            shown + &rest,
            calls.into_iter().map(|call| call.arguments).collect(),
        )
    }

    #[test]
    fn calls_are_found_in_each_familys_form() {
        let call = r#"{"name": "tide", "arguments": {"port": "</tool_call>"}}"#;
        let port = json!({"port": "</tool_call>"});
        let tagged = format!("{OPEN}\n{call}\n{CLOSE}");
        for (answer, text, count) in [
            (tagged.clone(), "", 1),
            (
                format!("One é moment.\n{tagged}\n{tagged}"),
                "One é moment.",
                2,
            ),
            (format!("{OPEN}{call}"), "", 1),
            (format!("{tagged} Done."), " Done.", 1),
            (call.replace("arguments", "parameters"), "", 1),
            (format!(" [{call}, {call}]"), "", 2),
        ] {
            assert_eq!(read(&answer), (text.to_owned(), vec![port.clone(); count]));
        }
    }

    #[test]
    fn what_is_no_call_stays_text() {
        for answer in [
            "a < b, and <tool> \n",
            "[]",
            r#"{"name": "Ada"}"#,
            r#"Say {"name": "tide", "arguments": {}}"#,
            r#"<tool_call>{"name": "wind", "arguments": {}}</tool_call>"#,
            r#"Well. <tool_call>{"name": "tide", "argu"#,
        ] {
            assert_eq!(read(answer), (answer.to_owned(), Vec::new()));
        }
    }
}
