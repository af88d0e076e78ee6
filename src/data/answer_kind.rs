//! What kind of task a data set's answers make: labels, texts with one right form, or free text.

use std::collections::BTreeMap;

use itertools::Itertools;
use serde::{Deserialize, Serialize};

use crate::error::{Result, Setting, excerpt, invalid};
use crate::text::Message;

const MOST_LABELS: usize = 200;
/// Ratings are labels, but the results of sums are not, however often they repeat.
const MOST_NUMBERS: usize = 20;
const LONGEST_LABEL: usize = 100;
/// A label has at least this many rows on average.
const ROWS_PER_LABEL: usize = 4;
/// How many rows a message names for each fault, and how many faults.
const NAMED: usize = 10;

/// What a data set's answers are like, which decides how they can be scored.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum AnswerKind {
    /// A small set of labels.
    Labels,
    /// Texts that have one right form, such as JSON, a number or a query.
    Exact,
    /// Sentences, which could as well be worded in another way.
    FreeText,
}

/// What labels that differ only in case or spaces have in common.
pub(crate) fn label_key(label: &str) -> String {
    String::from_iter(label.split_whitespace()).to_lowercase()
}

/// One way in which a label is written.
struct Spelling {
    text: String,
    count: usize,
    /// The first few, such as `row 7`.
    places: Vec<String>,
}

/// Looks at a data set's answers one by one, in bounded memory.
#[derive(Default)]
pub(crate) struct AnswerSurvey {
    answers: usize,
    free_texts: usize,
    /// By [`label_key`]. It is emptied once the answers cannot be labels.
    labels: BTreeMap<String, Vec<Spelling>>,
    has_others: bool,
}

impl AnswerSurvey {
    pub(crate) fn add_turn(&mut self, answer: &Message, place: &dyn Fn() -> String) {
        if !answer.tool_calls.is_empty() || answer.reasoning.is_some() {
            self.rule_out_labels();
        }
        self.add(&answer.content, place);
    }

    pub(crate) fn add(&mut self, answer: &str, place: &dyn Fn() -> String) {
        let text = answer.trim();
        let is_structured = text.starts_with(['{', '[', '<']) && text.ends_with(['}', ']', '>']);
        let is_free_text = !is_structured && is_prose(text);
        self.answers += 1;
        self.free_texts += usize::from(is_free_text);
        let is_long = text.contains('\n') || text.chars().count() > LONGEST_LABEL;
        if is_structured || is_free_text || is_long || self.labels.len() > MOST_LABELS {
            self.rule_out_labels();
        }
        if self.has_others {
            return;
        }
        let spellings = self.labels.entry(label_key(answer)).or_default();
        let index = spellings.iter().position(|own| own.text == answer);
        let index = index.unwrap_or_else(|| {
            spellings.push(Spelling {
                text: answer.to_owned(),
                count: 0,
                places: Vec::new(),
            });
            spellings.len() - 1
        });
        let spelling = &mut spellings[index];
        spelling.count += 1;
        if spelling.places.len() < NAMED {
            spelling.places.push(place());
        }
    }

    pub(crate) fn rule_out_labels(&mut self) {
        self.has_others = true;
        self.labels.clear();
    }

    pub(crate) fn kind(&self) -> AnswerKind {
        if self.are_labels() {
            AnswerKind::Labels
        } else {
            self.kind_without_labels()
        }
    }

    pub(crate) fn kind_without_labels(&self) -> AnswerKind {
        if 2 * self.free_texts > self.answers {
            AnswerKind::FreeText
        } else {
            AnswerKind::Exact
        }
    }

    /// Whether the answers repeat so much that a new row is unlikely to need a new one. The share of rows
    /// whose answer occurs only once estimates that chance (Good and Turing).
    fn are_labels(&self) -> bool {
        let filled = || self.labels.iter().filter(|(key, _)| !key.is_empty());
        let counts = Vec::from_iter(filled().map(|(_, spellings)| rows_of(spellings)));
        let rows: usize = counts.iter().sum();
        let once = counts.iter().filter(|&&count| count == 1).count();
        let is_number = |key: &str| {
            key.parse::<f64>()
                .is_ok_and(|number| number.to_string() == key)
        };
        let are_numbers = filled().all(|(key, _)| is_number(key));
        let most = if are_numbers {
            MOST_NUMBERS
        } else {
            MOST_LABELS
        };
        (2..=most).contains(&counts.len())
            && rows >= ROWS_PER_LABEL * counts.len()
            && 10 * once <= rows
    }

    /// Every answer that occurs, unless some cannot be a label.
    pub(crate) fn distinct(&self) -> Option<Vec<String>> {
        let texts = self.labels.values().flatten().map(|own| own.text.clone());
        (!self.has_others).then(|| texts.collect())
    }

    /// Refuses empty labels, and those that differ only in case or spaces, with their rows.
    pub(crate) fn check_labels(&self) -> Result<()> {
        let mut faults = Vec::new();
        for (key, spellings) in &self.labels {
            if key.is_empty() {
                faults.extend(
                    spellings
                        .iter()
                        .map(|own| format!("the label is empty in {}", own.rows())),
                );
                continue;
            }
            // Of equally common spellings, that with no space around it counts as the right one.
            let usual = spellings
                .iter()
                .rev()
                .max_by_key(|own| (own.count, own.text.trim() == own.text));
            let usual = usual.expect("a label has a spelling");
            for other in spellings.iter().filter(|own| own.text != usual.text) {
                let (text, usual) = (excerpt(&other.text), excerpt(&usual.text));
                faults.push(format!(
                    "{text:?} in {} differs from {usual:?} only in case or spaces",
                    other.rows()
                ));
            }
        }
        if faults.is_empty() {
            return Ok(());
        }
        if faults.len() > 2 * NAMED {
            let more = faults.drain(2 * NAMED..).count();
            faults.push(format!("and {more} more"));
        }
        let faults = faults.join("\n  ");
        Err(invalid!(
            "the answers are labels, but:\n  {faults}\ncorrect or remove these rows, or set {} to learn the answers as they are";
            Setting::NoChoices
        ))
    }
}

impl Spelling {
    fn rows(&self) -> String {
        let more = self.count - self.places.len();
        let more = (more > 0).then(|| format!("{more} more"));
        self.places.iter().chain(&more).join(", ")
    }
}

fn rows_of(spellings: &[Spelling]) -> usize {
    spellings.iter().map(|own| own.count).sum()
}

/// Whether this is a sentence of some words, or many words however they end.
fn is_prose(text: &str) -> bool {
    let words = text.split_whitespace().count();
    let text = text.trim_end_matches(['"', '”', ')']);
    (words >= 4 && text.ends_with(['.', '!', '?', '…']))
        || text.ends_with(['。', '！', '？'])
        || words > 40
}

#[cfg(test)]
mod tests {
    use super::*;

    fn kind_of(answers: impl IntoIterator<Item = impl AsRef<str>>) -> AnswerKind {
        let mut survey = AnswerSurvey::default();
        for answer in answers {
            survey.add(answer.as_ref(), &String::new);
        }
        survey.kind()
    }

    #[test]
    fn only_short_answers_that_repeat_are_labels() {
        let cycled = |texts: &'static [&str]| texts.iter().cycle().take(40);
        assert_eq!(
            kind_of(cycled(&["billing", "Billing ", "lost card", ""])),
            AnswerKind::Labels
        );
        assert_eq!(
            kind_of((0..100).map(|n| (n % 5).to_string())),
            AnswerKind::Labels
        );
        assert_eq!(
            kind_of((0..900).map(|n| format!("{:03}", n % 90))),
            AnswerKind::Labels
        );

        assert_eq!(
            kind_of((0..900).map(|n| (n % 90).to_string())),
            AnswerKind::Exact
        );
        assert_eq!(
            kind_of((0..40).map(|n| format!("SELECT {n} FROM t"))),
            AnswerKind::Exact
        );
        assert_eq!(
            kind_of(cycled(&[r#"{"a": "It is late now."}"#, "[1]"])),
            AnswerKind::Exact
        );
        assert_eq!(kind_of(cycled(&["same"])), AnswerKind::Exact);
        assert_eq!(kind_of(["yes", "no", "yes", "no"]), AnswerKind::Exact);

        assert_eq!(
            kind_of(cycled(&[
                "The sea is salty, friend.",
                "Ask me about the tide!"
            ])),
            AnswerKind::FreeText
        );
    }
}
