//! Finding the tool calls in an answer's content. Most models write one as JSON with a `name`, either
//! after a tag or as all of their content, and that is understood from any model. `syntax` has the rest.

mod syntax;

use std::sync::Arc;

use serde::de::IgnoredAny;
use serde_json::Value;

pub(super) use syntax::{ANNOTATIONS, is_plain_string};

use crate::data::read_tool_calls;
use crate::json;
use crate::text::{CallFormat, ToolCall, before_tag};

/// Passes an answer's content on until a call may be starting, and holds the rest until the end.
#[derive(Clone)]
pub(super) struct CallReader {
    tools: Arc<[Value]>,
    format: CallFormat,
    most_calls: usize,
    held: String,
    has_spoken: bool,
}

impl CallReader {
    /// A reader that keeps the first `most_calls` calls to these `tools`.
    pub(super) fn new(tools: &[Value], format: CallFormat, most_calls: usize) -> Self {
        Self {
            tools: tools.into(),
            format,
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
        let starts = self.tags().map(|[open, _]| before_tag(&self.held, open));
        let certain = self.held[..starts.into_iter().fold(usize::MAX, usize::min)]
            .trim_end()
            .len();
        self.has_spoken |= certain > 0;
        self.held.drain(..certain).collect()
    }

    fn tags(&self) -> [[&'static str; 2]; 3] {
        [self.format, CallFormat::Tagged, CallFormat::List].map(CallFormat::tags)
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
            let found = self
                .tags()
                .map(|[open, close]| Some((text.find(open)?, open, close)));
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

    /// The calls that `text` starts with, and the text after them.
    fn calls_at<'a>(&self, text: &'a str) -> Option<(Vec<ToolCall>, &'a str)> {
        let in_json =
            json_at(text).and_then(|(value, rest)| Some((read_tool_calls(&value).ok()?, rest)));
        let (calls, rest) = in_json.or_else(|| syntax::calls_at(self.format, text, &self.tools))?;
        let is_offered = |call: &ToolCall| {
            self.tools
                .iter()
                .any(|own| own["function"]["name"] == call.name)
        };
        (!calls.is_empty() && calls.iter().all(is_offered)).then_some((calls, rest))
    }
}

/// The JSON value that `text` starts with, and the text after it.
fn json_at(text: &str) -> Option<(Value, &str)> {
    let mut values = serde_json::Deserializer::from_str(text).into_iter::<IgnoredAny>();
    values.next()?.ok()?;
    let (value, rest) = text.split_at(values.byte_offset());
    Some((json::parse(value).ok()?, rest))
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    /// The text and the calls' arguments, when the answer comes a character at a time.
    fn read(answer: &str) -> (String, Vec<Value>) {
        read_as(CallFormat::Tagged, answer)
    }

    fn read_as(format: CallFormat, answer: &str) -> (String, Vec<Value>) {
        let properties = json!({
            "port": {"type": "string"}, "days": {"type": "integer"},
            "code": {"anyOf": [{"type": "string"}, {"type": "null"}]},
        });
        let tool = json!({"function": {"name": "tide", "parameters": {"properties": properties}}});
        let mut reader = CallReader::new(&[tool], format, 9);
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
        let [open, close] = CallFormat::Tagged.tags();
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

    /// Each is written as the family's published template writes it.
    #[test]
    fn calls_that_are_not_json_keep_their_types() {
        let expected = json!({
            "port": "it's {a}, \"b\"", "days": 2, "code": "12", "exact": true, "at": [1.5, null], "in": {"x": "é"},
        });
        let xml = [
            ("port", "it's {a}, \"b\""),
            ("days", "2"),
            ("code", "12"),
            ("exact", "True"),
            ("at", "[1.5, null]"),
            ("in", r#"{"x": "é"}"#),
        ];
        let xml = xml.map(|(key, value)| format!("<parameter={key}>\n{value}\n</parameter>\n"));
        let python = r#"tide(port='it's {a}, "b"', days=2, code='12', exact=True, at=[1.5, None], in={"x": "é"})"#;
        let gemma = r#"call:tide{at:[1.5,None],code:~12~,days:2,exact:true,in:{x:~é~},port:~it's {a}, "b"~}"#;
        let gemma = gemma.replace('~', r#"<|"|>"#);
        for (format, call) in [
            (
                CallFormat::Xml,
                format!(
                    "<tool_call>\n<function=tide>\n{}</function>\n</tool_call>",
                    xml.concat()
                ),
            ),
            (
                CallFormat::Python,
                format!("<|tool_call_start|>[{python}]<|tool_call_end|>"),
            ),
            (
                CallFormat::Mistral,
                format!("[TOOL_CALLS]tide[ARGS]{expected}"),
            ),
            (
                CallFormat::Gemma,
                format!("<|tool_call>{gemma}<tool_call|>"),
            ),
        ] {
            let found = read_as(format, &format!("One moment.{call}{call}"));
            assert_eq!(
                found,
                ("One moment.".to_owned(), vec![expected.clone(); 2]),
                "{call}"
            );
            for broken in [
                call.replace("tide", "wind"),
                call[..call.find("days").unwrap()].to_owned(),
            ] {
                assert_eq!(read_as(format, &broken), (broken, Vec::new()));
            }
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
