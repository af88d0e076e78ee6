//! What the model thought of a token, and of its rivals.

use super::sampler::{Sample, log_sum_exp};
use crate::error::{Error, Result};

/// A token under the model's own distribution, before hooks and sampling change that.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct TokenScore {
    /// Its id.
    pub token: u32,
    /// Its log-probability.
    pub log_prob: f32,
    /// The likeliest tokens at its place, best first: see
    /// [`Request::with_likeliest`](crate::Request::with_likeliest).
    pub likeliest: Vec<Sample>,
}

impl TokenScore {
    pub(super) fn new(token: u32, logits: &[f32], likeliest: usize) -> Result<Self> {
        let normalizer = log_sum_exp(&mut logits.to_vec());
        if !normalizer.is_finite() {
            return Err(Error::NonFinite("the model's logits are not finite".into()));
        }
        let sample = |token: u32| Sample {
            token,
            log_prob: logits[token as usize] - normalizer,
        };
        Ok(Self {
            token,
            log_prob: sample(token).log_prob,
            likeliest: top_ids(logits, likeliest).into_iter().map(sample).collect(),
        })
    }
}

/// The ids of the `count` largest logits. Of equal ones the lower id wins, as in greedy decoding.
fn top_ids(logits: &[f32], count: usize) -> Vec<u32> {
    let mut best: Vec<u32> = Vec::new();
    if count == 0 {
        return best;
    }
    for (&logit, id) in logits.iter().zip(0..) {
        if best.len() == count && logit <= logits[best[count - 1] as usize] {
            continue;
        }
        let place = best.partition_point(|&other| logits[other as usize] >= logit);
        best.insert(place, id);
        best.truncate(count);
    }
    best
}
