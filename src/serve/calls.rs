//! Finding the tool calls in an answer's content. Models write one as JSON with a `name`, either
//! after a tag or as all of their content.

use serde::de::IgnoredAny;
use serde_json::Value;

use crate::data::read_tool_calls;
use crate::json;
use crate::text::{CALL_TAGS, LIST_TAGS, ToolCall, before_tag};

const TAGS: [[&str; 2]; 2] = [CALL_TAGS, LIST_TAGS];

/// Passes an answer's content on until a call may be starting, and holds the rest until the end.
#[derive(Clone)]
pub(super) struct CallReader {
    names: Vec<Value>,
    most_calls: usize,
    held: String,
    has_spoken: bool,
}

impl CallReader {
    /// A reader that keeps the first `most_calls` calls to these `tools`.
    pub(super) fn new(tools: &[Value], most_calls: usize) -> Self {
        let names = tools.iter().map(|tool| tool["function"]["name"].clone());
        Self {
            names: names.collect(),
            most_calls,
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
        let [first, second] = TAGS.map(|[open, _]| before_tag(&self.held, open));
        let certain = self.held[..first.min(second)].trim_end().len();
        self.has_spoken |= certain > 0;
        self.held.drain(..certain).collect()
    }

    /// The rest of the text, and the calls. What only looks like a call stays text.
    pub(super) fn finish(self) -> (String, Vec<ToolCall>) {
        let bare = self.calls_at(&self.held);
        let (text, mut calls) = match bare {
            Some((calls, rest)) if rest.trim().is_empty() => (String::new(), calls),
            _ => self.tagged_calls(),
        };
        calls.truncate(self.most_calls);
        (text, calls)
    }

    fn tagged_calls(&self) -> (String, Vec<ToolCall>) {
        let mut text = String::new();
        let mut calls = Vec::new();
        let mut rest = self.held.as_str();
        let first_tag = |text: &str| {
            let found = TAGS.map(|[open, close]| Some((text.find(open)?, open, close)));
            found.into_iter().flatten().min()
        };
        while let Some((at, open, close)) = first_tag(rest) {
            let (through_tag, inside) = rest.split_at(at + open.len());
            let Some((found, after)) = self.calls_at(inside) else {
                text += through_tag;
                rest = inside;
                continue;
            };
            text += rest[..at].trim_end();
            calls.extend(found);
            rest = after.trim_start().strip_prefix(close).unwrap_or(after);
        }
        if !calls.is_empty() {
            rest = rest.trim_end();
        }
        (text + rest, calls)
    }

    /// The calls in the JSON that `text` starts with, and the text after it.
    fn calls_at<'a>(&self, text: &'a str) -> Option<(Vec<ToolCall>, &'a str)> {
        let mut values = serde_json::Deserializer::from_str(text).into_iter::<IgnoredAny>();
        values.next()?.ok()?;
        let (value, rest) = text.split_at(values.byte_offset());
        let calls = read_tool_calls(&json::parse(value).ok()?).ok()?;
        let is_offered = |call: &ToolCall| self.names.iter().any(|name| *name == call.name);
        (!calls.is_empty() && calls.iter().all(is_offered)).then_some((calls, rest))
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    /// The text and the calls' arguments, when the answer comes a character at a time.
    fn read(answer: &str) -> (String, Vec<Value>) {
        let mut reader = CallReader::new(&[json!({"function": {"name": "tide"}})], 9);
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
        let [open, close] = CALL_TAGS;
        let call = r#"{"name": "tide", "arguments": {"port": "</tool_call>"}}"#;
        let port = json!({"port": "</tool_call>"});
        let tagged = format!("{open}\n{call}\n{close}");
        for (answer, text, count) in [
            (tagged.clone(), "", 1),
            (
                format!("One é moment.\n{tagged}\n{tagged}"),
                "One é moment.",
                2,
            ),
            (format!("{open}{call}"), "", 1),
            (format!("{tagged} Done."), " Done.", 1),
            (
                format!("In {open} tags: {tagged}"),
                "In <tool_call> tags:",
                1,
            ),
            (format!("[1] says so. {tagged}"), "[1] says so.", 1),
            (call.replace("arguments", "parameters"), "", 1),
            (format!(" [{call}, {call}]"), "", 2),
            (format!("<|tool_call|>[{call}, {call}]"), "", 2),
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
