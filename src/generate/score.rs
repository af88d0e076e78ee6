//! A token's log-probability, and those of the likeliest tokens at its position.

use itertools::Itertools;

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
    /// The likeliest tokens at its position, best first: see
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
        // Of equal logits the lower id comes first, as in greedy decoding.
        let rank = |&id: &u32| (-logits[id as usize], id);
        let best = (0..logits.len() as u32).k_smallest_by(likeliest, |a, b| {
            rank(a).partial_cmp(&rank(b)).expect("no logit is NaN")
        });
        Ok(Self {
            token,
            log_prob: sample(token).log_prob,
            likeliest: best.map(sample).collect(),
        })
    }
}
