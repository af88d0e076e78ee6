//! An answer that the model in training wrote, and `samples.jsonl`, which lists them.

use serde::{Deserialize, Serialize};

use crate::error::excerpt;

pub(super) const FILE: &str = "samples.jsonl";
const VERSION: u32 = 1;

/// The names of the metrics of sampled answers.
pub(super) const REWARD: &str = "reward";
pub(super) const ANSWER_LENGTH: &str = "answer_length";
pub(super) const ENTROPY: &str = "entropy";

#[derive(Clone, Serialize, Deserialize)]
pub(super) struct Rollout {
    /// The last turn before the answer.
    pub(super) prompt: String,
    pub(super) answer: String,
    pub(super) prompt_tokens: Vec<u32>,
    /// With the end token, unless the answer reached its limit.
    pub(super) tokens: Vec<u32>,
    /// Distillation has none.
    pub(super) reward: Option<f64>,
}

/// A line of the file.
#[derive(Serialize)]
pub(super) struct Line<'a> {
    version: u32,
    /// The step that learnt from it, from 1.
    step: usize,
    #[serde(flatten)]
    rollout: &'a Rollout,
}

impl Rollout {
    pub(super) fn line(&self, step: usize) -> Line<'_> {
        Line {
            version: VERSION,
            step,
            rollout: self,
        }
    }
}

/// The best and the worst answer to the first prompt, for a person to read.
pub(super) fn show(rollouts: &[Rollout]) -> Option<String> {
    let first = rollouts.first()?;
    let group = rollouts
        .iter()
        .filter(|own| own.prompt_tokens == first.prompt_tokens);
    let mut group = Vec::from_iter(group);
    group.sort_by(|a, b| b.reward.unwrap_or(0.0).total_cmp(&a.reward.unwrap_or(0.0)));
    if let [best, .., worst] = group[..] {
        group = vec![best, worst];
    }
    let mut text = format!("  prompt        {:?}", excerpt(&first.prompt));
    for rollout in group {
        let label = rollout
            .reward
            .map_or("answer".to_owned(), |reward| format!("reward {reward:.2}"));
        text += &format!("\n  {label:<13} {:?}", rollout.answer);
    }
    Some(text)
}
