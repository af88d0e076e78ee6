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
    /// The [`Watcher`](crate::Watcher) asked to stop.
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
    /// Prompt tokens that were not yet cached, per second, over the whole batch.
    pub prefill_tokens_per_second: f64,
    /// New tokens after the first, per second, over the whole batch.
    pub decode_tokens_per_second: f64,
}
