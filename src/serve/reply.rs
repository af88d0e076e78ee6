//! From the engine's updates to OpenAI's JSON, whole or in chunks.

use std::mem::take;
use std::sync::Arc;

use serde::Serialize;
use serde_json::{Value, json};

use super::choice::Choice;
use super::error::ApiResult;
use super::logprobs::Logprobs;
use super::model::ServedModel;
use super::options::{Options, random};
use crate::generate::{Request, TokenScore, Update, Vocabulary, as_object};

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

/// A reply or a chunk, as it is sent.
#[derive(Serialize)]
struct Envelope<'a> {
    id: &'a str,
    object: &'static str,
    created: i64,
    model: &'a str,
    choices: Vec<ChoiceJson>,
    usage: Value,
}

#[derive(Serialize)]
struct ChoiceJson {
    index: usize,
    #[serde(flatten)]
    content: Content,
    logprobs: Option<Logprobs>,
    finish_reason: Option<&'static str>,
    #[serde(skip_serializing_if = "Option::is_none")]
    confidence: Option<f64>,
    #[serde(skip_serializing_if = "Vec::is_empty", serialize_with = "as_object")]
    choices: Vec<(String, f64)>,
}

#[derive(Serialize)]
#[serde(rename_all = "lowercase")]
enum Content {
    Text(String),
    Message(Value),
    Delta(Value),
}

pub(super) struct Reply {
    endpoint: Endpoint,
    model: Arc<ServedModel>,
    id: String,
    created: i64,
    choices: Vec<Choice>,
    pub(super) options: Options,
    /// It spells the tokens, if their log-probabilities are asked for.
    vocabulary: Option<Arc<Vocabulary>>,
    prompt_tokens: usize,
    cached_tokens: usize,
    completion_tokens: usize,
}

impl Reply {
    pub(super) fn new(
        endpoint: Endpoint,
        model: &Arc<ServedModel>,
        options: Options,
        choices: Vec<Choice>,
    ) -> ApiResult<Self> {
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
            // It is made now so that the HTTP thread never waits for it.
            vocabulary: options.logprobs.map(|_| model.vocabulary()).transpose()?,
            options,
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
        choice.add_text(&update.text);
        if let Some(vocabulary) = &self.vocabulary {
            let end_tokens = &self.model.pretrained.generation.end_tokens;
            if self.endpoint == Endpoint::Chat {
                let is_text = |score: &TokenScore| !end_tokens.contains(&score.token);
                update.tokens.retain(is_text);
            }
            for score in update.prompt_scores.into_iter().chain(update.tokens) {
                choice.add_token(score, vocabulary);
            }
        }
        if let Some(completion) = completion {
            choice.finish(completion.finish_reason);
            choice.confidence = completion.confidence;
            choice.labels = completion.choices;
            // Each prompt has `n` choices in a row, and counts once.
            if index.is_multiple_of(self.options.n) {
                self.prompt_tokens += completion.prompt_tokens.len();
                self.cached_tokens += completion.cached_tokens;
            }
            self.completion_tokens += completion.tokens.len();
        }
        Ok(())
    }

    /// The reply to a client that does not stream, once it is finished.
    pub(super) fn whole(mut self) -> String {
        let choices = Vec::from_iter((0..self.choices.len()).map(|index| self.take_choice(index)));
        self.envelope(choices, self.usage())
    }

    /// The chunks that open a stream. Clients expect each choice of a chat to start with its role
    /// alone, and in the order of the choices.
    pub(super) fn opening_chunks(&self) -> Vec<String> {
        if self.endpoint == Endpoint::Text {
            return Vec::new();
        }
        let chunk = |index| {
            let choice = ChoiceJson {
                index,
                content: Content::Delta(json!({"role": "assistant", "content": null})),
                logprobs: None,
                finish_reason: None,
                confidence: None,
                choices: Vec::new(),
            };
            self.envelope(vec![choice], Value::Null)
        };
        (0..self.choices.len()).map(chunk).collect()
    }

    /// The chunks for what has been absorbed for the choice at `index`.
    pub(super) fn take_chunks(&mut self, index: usize) -> Vec<String> {
        let choice = &self.choices[index];
        let has_tokens = self.vocabulary.is_some() && !choice.tokens.is_empty();
        let mut chunks = Vec::new();
        if has_tokens || choice.has_text() || choice.finish_reason.is_some() {
            let choice = self.take_choice(index);
            chunks.push(self.envelope(vec![choice], Value::Null));
        }
        if self.options.stream_usage && self.is_finished() {
            chunks.push(self.envelope(Vec::new(), self.usage()));
        }
        chunks
    }

    fn take_choice(&mut self, index: usize) -> ChoiceJson {
        let choice = &mut self.choices[index];
        let logprobs = self.vocabulary.clone().map(|vocabulary| Logprobs {
            endpoint: self.endpoint,
            tokens: take(&mut choice.tokens),
            vocabulary,
        });
        let content = match self.endpoint {
            Endpoint::Text => Content::Text(take(&mut choice.text)),
            Endpoint::Chat if self.options.stream => Content::Delta(choice.take_message(true)),
            Endpoint::Chat => Content::Message(choice.take_message(false)),
        };
        ChoiceJson {
            index,
            content,
            logprobs,
            finish_reason: choice.finish_reason,
            confidence: choice.confidence,
            choices: take(&mut choice.labels),
        }
    }

    fn envelope(&self, choices: Vec<ChoiceJson>, usage: Value) -> String {
        let envelope = Envelope {
            id: &self.id,
            object: match self.endpoint {
                Endpoint::Text => "text_completion",
                Endpoint::Chat if self.options.stream => "chat.completion.chunk",
                Endpoint::Chat => "chat.completion",
            },
            created: self.created,
            model: &self.model.name,
            choices,
            usage,
        };
        serde_json::to_string(&envelope).expect("a reply has only string keys")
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
