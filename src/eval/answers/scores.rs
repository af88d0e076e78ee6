//! The shares of answers that are right, each with its interval.

use itertools::Itertools;
use serde::Serialize;

use super::compare::Verdict;
use super::labels::{self, Confusion, Deferral, LabelScore};
use super::questions::Questions;
use crate::data::Prompt;
use crate::eval::Estimate;
use crate::generate::{Completion, FinishReason};
use crate::json;

/// The 97.5% point of the normal distribution.
const Z: f64 = 1.959_963_985;

/// One model's answer to one record.
pub(super) struct Outcome {
    pub(super) expected: Option<String>,
    pub(super) answer: Completion,
    /// Only where an answer is expected.
    pub(super) verdict: Option<Verdict>,
    /// That of the check.
    pub(super) score: f64,
}

impl Outcome {
    pub(super) fn new(prompt: &Prompt, answer: Completion, score: f64) -> Self {
        let expected = prompt.expected.clone();
        Self {
            verdict: expected
                .as_ref()
                .map(|own| Verdict::of(answer.content(), own)),
            expected,
            answer,
            score,
        }
    }
}

/// One model's scores. Each is a share from 0 to 1, and each interval is Wilson's at 95%.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct Scores {
    /// The mean of the [check](super::EvaluateConfig::check), which may give any numbers.
    pub score: f64,
    /// Its interval. Unless every score is 0 or 1, that is Student's.
    pub score_interval: [f64; 2],
    /// The answers that are the expected one. JSON objects and lists are compared as JSON. It is NaN if
    /// no record has an answer.
    pub exact_match: f64,
    /// Its interval.
    pub exact_match_interval: [f64; 2],
    /// The answers that are JSON.
    pub valid_json: f64,
    /// Its interval.
    pub valid_json_interval: [f64; 2],
    /// One entry for each field of the expected objects.
    pub fields: Vec<FieldScore>,
    /// One entry for each label, if the answers are labels.
    pub labels: Vec<LabelScore>,
    /// The commonest wrong labels.
    pub confusions: Vec<Confusion>,
    /// Under choices, how the accuracy rises as doubtful records are left to a person.
    pub deferrals: Vec<Deferral>,
    /// How many answers reached `max_tokens`.
    pub cut_short: usize,
}

/// How often one field of the expected objects is right.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct FieldScore {
    /// Its path, such as `address.city`.
    pub name: String,
    /// The share of `records` whose answer has the expected value there.
    pub accuracy: f64,
    /// Its interval.
    pub interval: [f64; 2],
    /// The records that expect the field.
    pub records: usize,
}

#[derive(Clone, Copy)]
struct Share {
    right: usize,
    total: usize,
}

impl Share {
    fn of(outcomes: &[bool]) -> Self {
        let right = outcomes.iter().filter(|&&is_right| is_right).count();
        let total = outcomes.len();
        Self { right, total }
    }

    fn value(self) -> f64 {
        self.right as f64 / self.total as f64
    }

    /// Unlike the usual one, Wilson's interval is not empty at 0 and at 1.
    fn interval(self) -> [f64; 2] {
        if self.total == 0 {
            return [0.0, 1.0];
        }
        let n = self.total as f64;
        let p = self.value();
        let shrink = 1.0 + Z * Z / n;
        let centre = (p + Z * Z / (2.0 * n)) / shrink;
        let half = Z * (p * (1.0 - p) / n + Z * Z / (4.0 * n * n)).sqrt() / shrink;
        [(centre - half).clamp(0.0, p), (centre + half).clamp(p, 1.0)]
    }
}

impl Scores {
    pub(super) fn of(outcomes: &[Outcome], questions: &Questions) -> Self {
        let verdicts = outcomes.iter().filter_map(|own| own.verdict.as_ref());
        let is_json = |own: &Outcome| json::parse(own.answer.content()).is_ok();
        let exact = Share::of(&verdicts.clone().map(|own| own.is_exact).collect_vec());
        let json = Share::of(&outcomes.iter().map(is_json).collect_vec());
        let (score, score_interval) = mean_score(outcomes);
        let is_cut_short = |own: &&Outcome| own.answer.finish_reason == FinishReason::Length;
        let fields = verdicts.flat_map(|own| &own.fields);
        let by_name = fields.clone().cloned().into_group_map();
        let field = |name: &String| {
            let share = Share::of(&by_name[name]);
            FieldScore {
                name: name.clone(),
                accuracy: share.value(),
                interval: share.interval(),
                records: share.total,
            }
        };
        let has_labels = !questions.labels.is_empty();
        Self {
            score,
            score_interval,
            exact_match: exact.value(),
            exact_match_interval: exact.interval(),
            valid_json: json.value(),
            valid_json_interval: json.interval(),
            fields: fields.map(|(name, _)| name).unique().map(field).collect(),
            labels: labels::label_scores(outcomes, &questions.labels),
            confusions: if has_labels {
                labels::confusions(outcomes)
            } else {
                Vec::new()
            },
            deferrals: labels::deferrals(outcomes),
            cut_short: outcomes.iter().filter(is_cut_short).count(),
        }
    }
}

fn mean_score(outcomes: &[Outcome]) -> (f64, [f64; 2]) {
    let scores = outcomes.iter().map(|own| own.score);
    if scores.clone().all(|score| score == 0.0 || score == 1.0) {
        let share = Share::of(&scores.map(|score| score == 1.0).collect_vec());
        return (share.value(), share.interval());
    }
    let Estimate { mean, margin, .. } = Estimate::of(scores);
    (mean, [mean - margin, mean + margin])
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn intervals_are_those_of_newcombe_1998() {
        for (right, total, expected) in [
            (81, 263, [0.2553, 0.3662]),
            (15, 148, [0.0624, 0.1605]),
            (0, 20, [0.0, 0.1611]),
            (1, 29, [0.0061, 0.1718]),
        ] {
            let interval = Share { right, total }.interval();
            for (found, expected) in interval.into_iter().zip(expected) {
                assert!((found - expected).abs() < 5e-5, "{right}/{total}: {found}");
            }
        }
    }
}
