//! One answer of a reply: its text, sorted into reasoning, content and tool calls.

use std::mem::take;

use serde_json::{Value, json};

use super::calls::CallReader;
use super::logprobs::Listed;
use super::options::random;
use crate::generate::{FinishReason, TokenScore, Vocabulary};
use crate::json;
use crate::text::{ParsedText, ReasoningParser, ToolCall};

/// It holds what the client has not been sent yet.
#[derive(Clone, Default)]
pub(super) struct Choice {
    pub(super) text: String,
    reasoning: String,
    pub(super) calls: Vec<ToolCall>,
    pub(super) tokens: Vec<Listed>,
    pub(super) finish_reason: Option<&'static str>,
    /// Under labels, the probability of the answer and of each label.
    pub(super) confidence: Option<f64>,
    pub(super) labels: Vec<(String, f64)>,
    parser: Option<ReasoningParser>,
    /// It sees the content alone, so a call that the model only considers is none.
    reader: Option<CallReader>,
    /// Where the next token starts in the text.
    offset: isize,
}

impl Choice {
    /// An assistant's turn.
    pub(super) fn in_chat(parser: ReasoningParser, reader: Option<CallReader>) -> Self {
        Self {
            parser: Some(parser),
            reader,
            ..Self::default()
        }
    }

    /// An answer that starts with its prompt's text. The prompt's second token starts at
    /// `offset`, which is negative if the tokenizer put something before the text.
    pub(super) fn echoing(text: String, first_token: u32, offset: isize) -> Self {
        let first = Listed {
            token: first_token,
            score: None,
            offset: 0,
        };
        Self {
            text,
            tokens: vec![first],
            offset,
            ..Self::default()
        }
    }

    pub(super) fn add_text(&mut self, piece: &str) {
        match &mut self.parser {
            Some(parser) => {
                let parsed = parser.push(piece);
                self.add_parsed(&parsed);
            }
            None => self.text += piece,
        }
    }

    fn add_parsed(&mut self, parsed: &ParsedText) {
        self.reasoning += &parsed.reasoning;
        match &mut self.reader {
            Some(reader) => self.text += &reader.push(&parsed.content),
            None => self.text += &parsed.content,
        }
    }

    pub(super) fn add_token(&mut self, score: TokenScore, vocabulary: &Vocabulary) {
        let token = score.token;
        self.tokens.push(Listed {
            token,
            score: Some(score),
            offset: self.offset.max(0).cast_unsigned(),
        });
        self.offset += vocabulary.characters(token).cast_signed();
    }

    pub(super) fn finish(&mut self, reason: FinishReason) {
        if let Some(parser) = self.parser.take() {
            self.add_parsed(&parser.finish(""));
        }
        if let Some(reader) = self.reader.take() {
            let (rest, calls) = reader.finish();
            self.text += &rest;
            self.calls = calls;
        }
        self.finish_reason = Some(match reason {
            FinishReason::Stop if self.calls.is_empty() => "stop",
            FinishReason::Stop => "tool_calls",
            _ => "length",
        });
    }

    pub(super) fn has_text(&self) -> bool {
        !self.text.is_empty() || !self.reasoning.is_empty()
    }

    /// The assistant's turn, or in a stream the next part of it.
    pub(super) fn take_message(&mut self, is_stream: bool) -> Value {
        let mut message = json!({});
        if !is_stream {
            message["role"] = "assistant".into();
        }
        // A turn with calls and no words has null as its content, not an empty text.
        let is_plain_ending = self.finish_reason.is_some() && self.calls.is_empty();
        let has_content = !self.text.is_empty() || is_plain_ending;
        message["content"] = has_content.then(|| take(&mut self.text)).into();
        if !self.reasoning.is_empty() {
            message["reasoning_content"] = take(&mut self.reasoning).into();
        }
        let mut calls = Vec::new();
        for (index, call) in take(&mut self.calls).into_iter().enumerate() {
            // Mistral's templates insist on ids of nine letters or digits.
            let mut call = json!({
                "id": format!("c{:08x}", random() as u32),
                "type": "function",
                "function": {"name": call.name, "arguments": json::to_string(&call.arguments)},
            });
            if is_stream {
                call["index"] = index.into();
            }
            calls.push(call);
        }
        if !calls.is_empty() {
            message["tool_calls"] = calls.into();
        }
        message
    }
}
