//! From the checks' scores to each answer's reward, and noticing a reward that teaches nothing.

use std::iter::zip;

use crate::data::{Corpus, Prompt};
use crate::error::{Result, Setting, diagnostic, ensure, invalid};
use crate::eval::{Attempt, Checker};
use crate::generate::{Completion, FinishReason};
use crate::train::rollout::REWARD;
use crate::train::setup::Setup;
use crate::train::tally::Tally;
use crate::watcher::Watcher;

/// A run is judged by this many of its first groups.
const FIRST_GROUPS: usize = 16;
/// It cannot learn if this share of them have equal rewards.
const NEARLY_ALL: f64 = 0.9;

/// The squares of larger rewards could overflow.
const LARGEST_REWARD: f64 = 1e100;

pub(super) struct Rewards {
    /// Each with its weight.
    checkers: Vec<(Checker, f64)>,
    opening: Opening,
}

/// The first groups of a run, as far as they have been seen.
#[derive(Default)]
struct Opening {
    wanted: usize,
    groups: usize,
    equal_groups: usize,
    answers: usize,
    unfinished_answers: usize,
    reward: f64,
}

impl Rewards {
    /// Refuses prompts that a check could not score, and starts any programs.
    pub(super) fn start(setup: &Setup, corpora: &[Corpus]) -> Result<Self> {
        let settings = setup.settings;
        let mut checkers = Vec::new();
        for (check, weight) in settings.weighted_checks() {
            for (corpus, name) in zip(corpora, ["data", "validation data"]) {
                for Prompt {
                    number, expected, ..
                } in corpus.prompts()
                {
                    ensure!(
                        expected.is_some() || !check.needs_expected(),
                        "record {number} of the {name} has no answer for the check {check} to compare with; name \
                         its column with {} completion=COLUMN, or use a check that needs none"; Setting::Columns
                    );
                    let checked = check.check_expected(expected.as_deref().unwrap_or_default());
                    checked.map_err(
                        |error| invalid!("record {number} of the {name}: {}"; error.diagnostic()),
                    )?;
                }
            }
            checkers.push((check.start()?, weight));
        }
        let own_items = settings.items_per_step().div_ceil(setup.ranks.size());
        let wanted = settings
            .steps
            .map_or(FIRST_GROUPS, |steps| FIRST_GROUPS.min(steps * own_items));
        Ok(Self {
            checkers,
            opening: Opening {
                wanted,
                ..Opening::default()
            },
        })
    }

    /// The reward of each answer. `tally` gets them as a metric, and the scores of each of several checks.
    pub(super) fn of(
        &mut self,
        answers: &[(&Prompt, Completion)],
        tally: &mut Tally,
        watcher: &dyn Watcher,
    ) -> Result<Vec<f64>> {
        let attempts = Vec::from_iter(
            answers
                .iter()
                .map(|(prompt, answer)| Attempt::new(prompt, answer)),
        );
        let mut rewards = vec![0.0; answers.len()];
        let mut all_scores = Vec::new();
        for (checker, weight) in &mut self.checkers {
            let scores = checker.score(&attempts, watcher)?;
            for (reward, score) in zip(&mut rewards, &scores) {
                *reward += *weight * score;
            }
            all_scores.push(scores);
        }
        if let Some(huge) = rewards.iter().find(|reward| reward.abs() > LARGEST_REWARD) {
            return Err(invalid!(
                "the checks gave a reward of {huge:e}, and the limit is {LARGEST_REWARD:e}"
            ));
        }
        tally.add_metric(REWARD, rewards.iter().copied());
        if all_scores.len() > 1 {
            for (number, scores) in zip(1.., all_scores) {
                tally.add_metric(&format!("check_{number}"), scores);
            }
        }
        Ok(rewards)
    }

    /// Takes note of a group that is trained on, and says once if the first ones teach nearly nothing.
    pub(super) fn watch(
        &mut self,
        answers: &[(&Prompt, Completion)],
        rewards: &[f64],
        watcher: &dyn Watcher,
    ) {
        let seen = &mut self.opening;
        seen.groups += 1;
        seen.equal_groups += usize::from(are_equal(rewards));
        seen.answers += answers.len();
        seen.unfinished_answers += answers
            .iter()
            .filter(|(_, own)| own.finish_reason == FinishReason::Length)
            .count();
        seen.reward += rewards.iter().sum::<f64>();
        let Opening {
            groups,
            equal_groups,
            ..
        } = *seen;
        if groups != seen.wanted || (equal_groups as f64) < NEARLY_ALL * groups as f64 {
            return;
        }
        let mean = seen.reward / seen.answers as f64;
        let mut message = diagnostic!(
            "warning: the run cannot learn like this: for {equal_groups} of the first {groups} prompts, all answers \
             got the same reward (the mean is {mean:.2}). If none is right, try a check that gives partial credit, \
             more {}, easier prompts, or a fine-tune on a few solutions first. If all are, use harder prompts";
            Setting::GroupSize
        );
        if 2 * seen.unfinished_answers > seen.answers {
            message = diagnostic!("{}. Most answers reached their limit, so first raise {}, or any {}"; message, Setting::MaxTokens, Setting::SeqLen);
        }
        watcher.advise(&message);
    }
}

/// Whether every answer of a group has an advantage of zero.
pub(super) fn are_equal(rewards: &[f64]) -> bool {
    rewards.iter().all(|&reward| reward == rewards[0])
}
