//! Holding examples out for validation.

use std::collections::{HashMap, HashSet};

use itertools::Itertools;
use rand::SeedableRng;
use rand::rngs::ChaCha8Rng;
use rand::seq::SliceRandom;

use super::corpus::{Corpus, Span};
use crate::data::AnswerKind;

/// The usual share, and the most tokens that it may come to.
const USUAL_FRACTION: f64 = 0.05;
const MOST_TOKENS: f64 = 250_000.0;
/// A score of 90% on this many records is known to within about 6 points.
const RECORDS_FOR_A_SCORE: usize = 100;
const RECORDS_FOR_A_LABEL: usize = 10;
/// The share that a small data set gives up for its score.
const MOST_FRACTION: f64 = 0.2;

impl Corpus {
    /// The share to hold out by default. Answers that can be scored get enough records for that.
    pub(crate) fn usual_valid_fraction(&self, kind: AnswerKind) -> f64 {
        let rows = &self.index.rows;
        let wanted = match kind {
            AnswerKind::FreeText => 0,
            AnswerKind::Exact => RECORDS_FOR_A_SCORE,
            AnswerKind::Labels => {
                let labels = rows.iter().map(|row| row.answer).unique().count();
                RECORDS_FOR_A_SCORE.max(RECORDS_FOR_A_LABEL * labels)
            }
        };
        let fraction =
            (wanted as f64 / rows.len().max(1) as f64).clamp(USUAL_FRACTION, MOST_FRACTION);
        fraction.min(MOST_TOKENS / (self.bytes() / 4) as f64)
    }

    /// The examples for training and for validation. Records are drawn at random, whole and with their
    /// copies; of plain text the end is taken. Records that the model has `learnt` in an earlier run are
    /// skipped, since their loss says nothing about new ones.
    ///
    /// Where answers are scored, records with the same prompt count as copies. Each label gives its share.
    pub(crate) fn hold_out(
        &self,
        kind: AnswerKind,
        learnt: &HashSet<u32>,
        fraction: f64,
        seed: u64,
    ) -> (Vec<Span>, Vec<Span>) {
        // For each record, the first with its prompt, and the label of that.
        let mut groups = HashMap::new();
        if kind != AnswerKind::FreeText {
            let mut by_prompt = HashMap::new();
            for row in &self.index.rows {
                let label = if kind == AnswerKind::Labels {
                    row.answer
                } else {
                    0
                };
                groups.insert(
                    row.record,
                    *by_prompt.entry(row.prompt).or_insert((row.record, label)),
                );
            }
        }
        let group = |record: u32| groups.get(&record).copied().unwrap_or((record, 0));
        let learnt = learnt.iter().map(|&record| group(record).0).collect();

        let records = self
            .spans
            .iter()
            .map(|span| span.record)
            .filter(|&record| record != 0);
        let firsts = records.map(group).sorted_unstable().dedup();
        let mut held = HashSet::new();
        let mut generator = ChaCha8Rng::seed_from_u64(seed);
        let by_label = firsts.map(|(first, label)| (label, first)).into_group_map();
        for records in by_label.into_values().sorted() {
            held.extend(draw(records, &learnt, fraction, &mut generator));
        }

        let windows = self.spans.iter().filter(|span| span.record == 0).count();
        let mut seen = 0;
        self.spans.iter().partition(|span| {
            seen += usize::from(span.record == 0);
            if span.record == 0 {
                seen <= windows - share(windows, fraction)
            } else {
                !held.contains(&group(span.record).0)
            }
        })
    }
}

/// At least one, but never all.
fn share(count: usize, fraction: f64) -> usize {
    if fraction == 0.0 || count < 2 {
        return 0;
    }
    ((count as f64 * fraction).round() as usize).clamp(1, count - 1)
}

/// A share of `records`. Others take the places of those that are `learnt`, but never more than half of
/// the new ones.
fn draw(
    mut records: Vec<u32>,
    learnt: &HashSet<u32>,
    fraction: f64,
    generator: &mut ChaCha8Rng,
) -> Vec<u32> {
    records.shuffle(generator);
    let wanted = share(records.len(), fraction);
    let is_new = |record: &u32| !learnt.contains(record);
    let drawn = records[..wanted].iter().copied().filter(is_new).count();
    records.retain(is_new);
    records.truncate(drawn.max(wanted.min(records.len() / 2)));
    records
}
