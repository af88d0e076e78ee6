//! Group relative policy optimization (Shao et al., 2024), with TRL's defaults.
//!
//! The answers to one prompt are a group, and an answer's advantage says how far its reward is above the
//! group's. The loss of each token is `-advantage * log-probability`. There is one update for each batch of
//! samples, so PPO's ratio is always 1 and needs no clipping.

use std::iter::{repeat_n, zip};

use itertools::Itertools;

use super::{Loss, Objective, Prediction};
use crate::error::Result;
use crate::ops::{Host, upload};
use crate::train::settings::Training;

/// Keeps rewards that hardly differ from giving large advantages.
const EPSILON: f64 = 1e-4;

/// Each reward's distance from the mean of its group, in standard deviations.
pub(in crate::train) fn advantages(rewards: &[f64]) -> Vec<f32> {
    let count = rewards.len() as f64;
    let mean = rewards.iter().sum::<f64>() / count;
    let squares: f64 = rewards.iter().map(|reward| (reward - mean).powi(2)).sum();
    let deviation = (squares / (count - 1.0)).sqrt();
    let advantage = |reward: &f64| ((reward - mean) / (deviation + EPSILON)) as f32;
    rewards.iter().map(advantage).collect()
}

#[derive(Debug)]
pub(super) struct Grpo {
    beta: f64,
    reward: String,
}

impl Grpo {
    pub(super) fn new(settings: &Training) -> Self {
        let mut terms = settings
            .weighted_checks()
            .map(|(check, weight)| format!("{weight} x {check}"));
        Self {
            beta: settings.beta.unwrap_or(0.0),
            reward: terms.join(" + "),
        }
    }
}

impl Objective for Grpo {
    fn name(&self) -> String {
        format!(
            "grpo with beta {} and the reward {}",
            self.beta, self.reward
        )
    }

    fn loss(&self, prediction: &Prediction) -> Result<Loss> {
        let batch = prediction.batch();
        let count = batch.target_count;
        let log_probs = prediction.token_log_probs()?;
        let per_token = |values: Vec<f32>| upload(values, [count], &log_probs.device());
        let examples = zip(&batch.advantages, &batch.example_targets);
        let advantages = examples.flat_map(|(&advantage, &tokens)| repeat_n(advantage, tokens));
        let sum = -(log_probs.clone() * per_token(advantages.collect())).sum();
        if self.beta == 0.0 {
            return Ok(Loss::new(sum, count));
        }

        // Schulman's estimate of KL(model || reference), which is never negative. The ratio is 1, and its
        // gradient accounts for the samples having come from the model.
        let gap = -log_probs.clone() + per_token(batch.reference_log_probs.clone());
        let ratio = (log_probs.clone() - log_probs.detach()).exp();
        let kl = (gap.clone().exp() - gap - 1.0) * ratio;
        let values = Host::read(&kl).to_vec();
        Ok(Loss::new(sum + kl.sum() * self.beta, count).with_metric("kl", values))
    }
}
