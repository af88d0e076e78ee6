//! What generation returns.

use serde::Serialize;

/// Why an answer ended.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "lowercase")]
#[non_exhaustive]
pub enum FinishReason {
    /// An end token or a stop text.
    Stop,
    /// The limit on new tokens.
    Length,
    /// The [`Watcher`](crate::Watcher) asked to stop, or the request was cancelled.
    Interrupted,
}

/// The answer to one prompt.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct Completion {
    /// The new text, without special tokens or the stop text.
    pub text: String,
    /// The prompt.
    pub prompt_tokens: Vec<u32>,
    /// The new tokens, the end token included.
    pub tokens: Vec<u32>,
    /// The model's log-probability of each new token, before sampling changes it.
    pub logprobs: Vec<f32>,
    /// Why it ended.
    pub finish_reason: FinishReason,
    /// How many of the prompt's tokens had been computed for an earlier request.
    pub cached_tokens: usize,
    /// How many tokens were guessed ahead, rightly or wrongly.
    pub guessed_tokens: usize,
    /// How many of those were right, and so saved a pass.
    pub accepted_tokens: usize,
    /// Prompt tokens that were not yet cached, per second, over all the requests that ran beside it.
    pub prefill_tokens_per_second: f64,
    /// New tokens after the first, per second, over the same requests.
    pub decode_tokens_per_second: f64,
}
