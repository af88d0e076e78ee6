//! Where a classifier fails: on which labels, in favour of which others, and at what confidence.

use std::cmp::Reverse;

use itertools::Itertools;
use serde::Serialize;

use super::scores::Outcome;

/// The most confusions that are listed.
const CONFUSIONS: usize = 5;
/// The shares of the least confident answers that are left to a person, in percent.
const DEFERRED: [usize; 6] = [0, 5, 10, 20, 30, 50];

/// How one label fares. A share of no records is 0.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct LabelScore {
    /// The label.
    pub name: String,
    /// The share of its `answers` that are right.
    pub precision: f64,
    /// The share of its `records` that get it.
    pub recall: f64,
    /// The records that expect it.
    pub records: usize,
    /// The records that get it.
    pub answers: usize,
}

/// A wrong answer that some records with one label get.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct Confusion {
    /// Their label.
    pub expected: String,
    /// The model's.
    pub answer: String,
    /// How many they are.
    pub records: usize,
}

/// What comes of accepting only confident answers, and leaving the others to a person.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct Deferral {
    /// The least confidence that is accepted.
    pub confidence: f64,
    /// The share of the records that is below that.
    pub deferred: f64,
    /// The share of the accepted answers that are right.
    pub accuracy: f64,
}

/// Each expected label with its answer.
fn pairs(outcomes: &[Outcome]) -> impl Iterator<Item = (&str, &str)> + Clone {
    let labelled = outcomes
        .iter()
        .filter_map(|own| Some((own.expected.as_deref()?, own.answer.content())));
    labelled.map(|(expected, answer)| (expected.trim(), answer.trim()))
}

pub(super) fn label_scores(outcomes: &[Outcome], labels: &[String]) -> Vec<LabelScore> {
    let counts = pairs(outcomes).counts();
    let expected = pairs(outcomes).counts_by(|(expected, _)| expected);
    let given = pairs(outcomes).counts_by(|(_, answer)| answer);
    let score = |label: &String| {
        let label = label.as_str();
        let right = counts.get(&(label, label)).copied().unwrap_or(0);
        let [records, answers] =
            [&expected, &given].map(|all| all.get(label).copied().unwrap_or(0));
        LabelScore {
            name: label.to_owned(),
            precision: right as f64 / answers.max(1) as f64,
            recall: right as f64 / records.max(1) as f64,
            records,
            answers,
        }
    };
    labels.iter().map(score).collect()
}

/// The commonest come first.
pub(super) fn confusions(outcomes: &[Outcome]) -> Vec<Confusion> {
    let wrong = pairs(outcomes)
        .filter(|(expected, answer)| expected != answer)
        .counts();
    let commonest = wrong
        .into_iter()
        .k_smallest_by_key(CONFUSIONS, |&(pair, count)| (Reverse(count), pair));
    Vec::from_iter(commonest.map(|((expected, answer), records)| Confusion {
        expected: expected.to_owned(),
        answer: answer.to_owned(),
        records,
    }))
}

/// From accepting every answer to accepting half. There are none unless the answers have confidences.
pub(super) fn deferrals(outcomes: &[Outcome]) -> Vec<Deferral> {
    let judged = |own: &Outcome| Some((own.answer.confidence?, own.verdict.as_ref()?.is_exact));
    let mut answers = Vec::from_iter(outcomes.iter().filter_map(judged));
    answers.sort_by(|a, b| a.0.total_cmp(&b.0));
    let mut deferrals: Vec<Deferral> = Vec::new();
    for percent in DEFERRED {
        let Some(&(confidence, _)) = answers.get(answers.len() * percent / 100) else {
            break;
        };
        let accepted = &answers[answers.partition_point(|own| own.0 < confidence)..];
        let right = accepted.iter().filter(|(_, is_right)| *is_right).count();
        deferrals.push(Deferral {
            confidence,
            deferred: (answers.len() - accepted.len()) as f64 / answers.len() as f64,
            accuracy: right as f64 / accepted.len() as f64,
        });
    }
    deferrals.dedup_by_key(|own| own.confidence);
    deferrals
}
