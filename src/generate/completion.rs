//! What generation returns.

use serde::{Serialize, Serializer};

use crate::text::ParsedText;

/// Why an answer ended.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize)]
#[serde(rename_all = "lowercase")]
#[non_exhaustive]
pub enum FinishReason {
    /// An end token or a stop text.
    #[default]
    Stop,
    /// The limit on new tokens.
    Length,
    /// The [`Watcher`](crate::Watcher) asked to stop, or the request was cancelled.
    Interrupted,
}

/// The answer to one prompt. The default is the empty answer to no prompt.
#[derive(Clone, Debug, Default, Serialize)]
#[non_exhaustive]
pub struct Completion {
    /// The new text, without special tokens or the stop text. It starts with any reasoning.
    pub text: String,
    /// The text's two parts, if it has reasoning.
    #[serde(flatten)]
    pub(super) parts: Option<ParsedText>,
    /// Each of the request's [choices](crate::Request::with_choices) with its probability: that of its
    /// tokens and the end token, divided by the sum of that over all choices. In JSON it is an object.
    #[serde(skip_serializing_if = "Vec::is_empty", serialize_with = "as_object")]
    pub choices: Vec<(String, f64)>,
    /// The probability of the choice that is the answer.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub confidence: Option<f64>,
    /// The prompt.
    pub prompt_tokens: Vec<u32>,
    /// The new tokens, the end token included.
    pub tokens: Vec<u32>,
    /// The model's log-probability of each new token, before sampling changes it.
    pub logprobs: Vec<f32>,
    /// Why it ended.
    pub finish_reason: FinishReason,
    /// How many of the prompt's tokens came from the KV cache of an earlier request.
    pub cached_tokens: usize,
    /// How many tokens speculative decoding proposed, by prompt lookup or with a draft model.
    pub guessed_tokens: usize,
    /// How many of those were accepted, and so saved a forward pass.
    pub accepted_tokens: usize,
    /// Prompt tokens that were not yet cached, per second, over all the requests that ran beside it.
    pub prefill_tokens_per_second: f64,
    /// New tokens after the first, per second, over the same requests.
    pub decode_tokens_per_second: f64,
}

pub(crate) fn as_object<S: Serializer>(
    choices: &[(String, f64)],
    serializer: S,
) -> Result<S::Ok, S::Error> {
    serializer.collect_map(
        choices
            .iter()
            .map(|(text, probability)| (text, probability)),
    )
}

impl Completion {
    /// What the model thought before it answered, without the `<think>` tags. It is empty if the
    /// model did not reason.
    pub fn reasoning(&self) -> &str {
        self.parts.as_ref().map_or("", |parts| &parts.reasoning)
    }

    /// The text after the reasoning, or all of the text if there is no reasoning.
    pub fn content(&self) -> &str {
        self.parts
            .as_ref()
            .map_or(&self.text, |parts| &parts.content)
    }
}
