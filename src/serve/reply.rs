//! From the engine's updates to OpenAI's JSON, whole or in chunks.

use std::mem::take;
use std::sync::Arc;

use serde_json::{Value, json};

use super::calls::CallReader;
use super::error::ApiResult;
use super::logprobs::{self, Listed};
use super::model::ServedModel;
use super::options::{Options, random};
use crate::generate::{Completion, FinishReason, Request, Update};
use crate::text::ToolCall;

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Endpoint {
    Chat,
    Text,
}

/// A client's request, ready for the engine. Each of the requests is one choice of the reply.
pub(super) struct Prepared {
    pub(super) requests: Vec<Request>,
    pub(super) reply: Reply,
}

/// One answer. It holds what the client has not been sent yet.
#[derive(Default)]
pub(super) struct Choice {
    text: String,
    calls: Vec<ToolCall>,
    tokens: Vec<Listed>,
    finish_reason: Option<&'static str>,
    reader: Option<CallReader>,
    /// Where the next token starts in the text.
    offset: isize,
    has_begun: bool,
}

impl Choice {
    /// An answer in which `reader` looks for tool calls.
    pub(super) fn reading(reader: Option<CallReader>) -> Self {
        Self {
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

    fn finish(&mut self, reason: FinishReason) {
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
}

pub(super) struct Reply {
    endpoint: Endpoint,
    model: Arc<ServedModel>,
    id: String,
    created: i64,
    choices: Vec<Choice>,
    /// How many choices in a row share a prompt.
    n: usize,
    lists_logprobs: bool,
    pub(super) is_stream: bool,
    streams_usage: bool,
    prompt_tokens: usize,
    cached_tokens: usize,
    completion_tokens: usize,
}

impl Reply {
    pub(super) fn new(
        endpoint: Endpoint,
        model: &Arc<ServedModel>,
        options: &Options,
        choices: Vec<Choice>,
    ) -> ApiResult<Self> {
        if options.logprobs.is_some() {
            // It spells the tokens, and is made now so that the HTTP thread never waits for it.
            model.vocabulary()?;
        }
        let kind = match endpoint {
            Endpoint::Chat => "chatcmpl",
            Endpoint::Text => "cmpl",
        };
        Ok(Self {
            endpoint,
            model: model.clone(),
            id: format!("{kind}-{:016x}", random()),
            created: jiff::Timestamp::now().as_second(),
            choices,
            n: options.n,
            lists_logprobs: options.logprobs.is_some(),
            is_stream: options.stream,
            streams_usage: options.stream_usage,
            prompt_tokens: 0,
            cached_tokens: 0,
            completion_tokens: 0,
        })
    }

    pub(super) fn is_finished(&self) -> bool {
        let mut choices = self.choices.iter();
        choices.all(|choice| choice.finish_reason.is_some())
    }

    /// Adds an update to the choice at `index`.
    pub(super) fn absorb(&mut self, index: usize, mut update: Update) -> ApiResult<()> {
        let completion = update.outcome.take().transpose()?;
        let choice = &mut self.choices[index];
        choice.text += &match &mut choice.reader {
            Some(reader) => reader.push(&update.text),
            None => update.text,
        };
        if self.lists_logprobs {
            let vocabulary = self.model.vocabulary()?;
            let end_tokens = &self.model.pretrained.generation.end_tokens;
            if self.endpoint == Endpoint::Chat {
                update
                    .tokens
                    .retain(|score| !end_tokens.contains(&score.token));
            }
            for score in update.prompt_scores.into_iter().chain(update.tokens) {
                let token = score.token;
                choice.tokens.push(Listed {
                    token,
                    score: Some(score),
                    offset: choice.offset.max(0).cast_unsigned(),
                });
                choice.offset += vocabulary.characters(token).cast_signed();
            }
        }
        if let Some(completion) = completion {
            choice.finish(completion.finish_reason);
            self.count(index, &completion);
        }
        Ok(())
    }

    fn count(&mut self, index: usize, completion: &Completion) {
        if index.is_multiple_of(self.n) {
            self.prompt_tokens += completion.prompt_tokens.len();
            self.cached_tokens += completion.cached_tokens;
        }
        self.completion_tokens += completion.tokens.len();
    }

    /// The reply to a client that does not stream, once it is finished.
    pub(super) fn whole(mut self) -> ApiResult<Value> {
        let mut choices = Vec::new();
        for index in 0..self.choices.len() {
            choices.push(self.take_choice(index)?);
        }
        Ok(self.envelope(choices, self.usage()))
    }

    /// The chunks for what has been absorbed for the choice at `index`.
    pub(super) fn take_chunks(&mut self, index: usize) -> ApiResult<Vec<Value>> {
        let choice = &self.choices[index];
        let has_tokens = self.lists_logprobs && !choice.tokens.is_empty();
        let mut chunks = Vec::new();
        if has_tokens || !choice.text.is_empty() || choice.finish_reason.is_some() {
            let choice = self.take_choice(index)?;
            chunks.push(self.envelope(vec![choice], Value::Null));
        }
        if self.streams_usage && self.is_finished() {
            chunks.push(self.envelope(Vec::new(), self.usage()));
        }
        Ok(chunks)
    }

    fn take_choice(&mut self, index: usize) -> ApiResult<Value> {
        let choice = &mut self.choices[index];
        let tokens = take(&mut choice.tokens);
        let logprobs = match self.endpoint {
            _ if !self.lists_logprobs => Value::Null,
            Endpoint::Chat => logprobs::for_chat(&tokens, self.model.vocabulary()?),
            Endpoint::Text => logprobs::for_text(&tokens, self.model.vocabulary()?),
        };
        let (key, content) = match self.endpoint {
            Endpoint::Text => ("text", take(&mut choice.text).into()),
            Endpoint::Chat if self.is_stream => ("delta", take_message(choice, true)),
            Endpoint::Chat => ("message", take_message(choice, false)),
        };
        Ok(json!({
            "index": index,
            key: content,
            "logprobs": logprobs,
            "finish_reason": choice.finish_reason,
        }))
    }

    fn envelope(&self, choices: Vec<Value>, usage: Value) -> Value {
        let object = match self.endpoint {
            Endpoint::Text => "text_completion",
            Endpoint::Chat if self.is_stream => "chat.completion.chunk",
            Endpoint::Chat => "chat.completion",
        };
        json!({
            "id": self.id,
            "object": object,
            "created": self.created,
            "model": self.model.name,
            "choices": choices,
            "usage": usage,
        })
    }

    fn usage(&self) -> Value {
        json!({
            "prompt_tokens": self.prompt_tokens,
            "completion_tokens": self.completion_tokens,
            "total_tokens": self.prompt_tokens + self.completion_tokens,
            "prompt_tokens_details": {"cached_tokens": self.cached_tokens},
        })
    }
}

/// The assistant's turn, or the next part of it.
fn take_message(choice: &mut Choice, is_stream: bool) -> Value {
    let mut message = json!({});
    if !std::mem::replace(&mut choice.has_begun, true) {
        message["role"] = "assistant".into();
    }
    let text = take(&mut choice.text);
    let has_content = !text.is_empty() || choice.calls.is_empty();
    message["content"] = has_content.then_some(text).into();
    let mut calls = Vec::new();
    for (index, call) in take(&mut choice.calls).into_iter().enumerate() {
        // Mistral's templates insist on ids of nine letters or digits.
        let mut call = json!({
            "id": format!("c{:08x}", random() as u32),
            "type": "function",
            "function": {"name": call.name, "arguments": call.arguments.to_string()},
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
