//! Evaluations, and their tables.

use std::fmt;
use std::path::PathBuf;

use itertools::Itertools;
use serde::Serialize;

use super::EvaluateConfig;
use super::compare::structure;
use super::labels::LabelScore;
use super::misses::Miss;
use super::questions::Questions;
use super::scores::Scores;
use crate::error::excerpt;
use crate::report::aligned;

/// The most fields, and the most labels, in a table.
const MOST_SHOWN: usize = 30;

/// How a model answers some records.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct Evaluation {
    /// How many records were answered.
    pub records: usize,
    /// Those of the model as it was loaded, with any adapter.
    #[serde(flatten)]
    pub scores: Scores,
    /// Those of the same model without its adapter.
    pub base: Option<Scores>,
    /// The records whose answer fails the check.
    #[serde(skip)]
    pub misses: Vec<Miss>,
    #[serde(skip)]
    pub(super) rows: Rows,
    /// What the table calls the model beside its base.
    #[serde(skip)]
    pub(super) name: &'static str,
    /// The data.
    #[serde(skip)]
    pub(super) files: Vec<PathBuf>,
}

/// How several models answer the same records.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct Comparison {
    /// How many records each has answered.
    pub records: usize,
    /// The scores of each.
    pub adapters: Vec<NamedScores>,
    /// Those of the first without its adapter.
    pub base: Option<Scores>,
    #[serde(skip)]
    pub(super) rows: Rows,
}

/// One model of a [`Comparison`].
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct NamedScores {
    /// The name that it was given.
    pub name: String,
    /// Its scores.
    #[serde(flatten)]
    pub scores: Scores,
}

/// Which rows suit the task.
#[derive(Clone, Debug)]
pub(super) struct Rows {
    check: Option<String>,
    /// What an exact match is called, if that says anything.
    exact: Option<&'static str>,
    json: bool,
}

impl Rows {
    pub(super) fn for_questions(questions: &Questions, config: &EvaluateConfig) -> Self {
        let mut expected = questions
            .prompts
            .iter()
            .flat_map(|prompt| &prompt.expected)
            .peekable();
        let has_choices = questions
            .prompts
            .iter()
            .any(|prompt| !prompt.choices.is_empty());
        let exact = if has_choices || !questions.labels.is_empty() {
            "accuracy"
        } else {
            "exact match"
        };
        Self {
            check: config
                .check
                .as_ref()
                .map(|check| format!("check {}", excerpt(check))),
            exact: expected.peek().map(|_| exact),
            json: expected.any(|own| structure(own).is_some()) || config.json_schema.is_some(),
        }
    }

    /// A column for each model. Each of `labels` gets a row with its recall.
    fn table(&self, records: usize, models: &[(&str, &Scores)], labels: &[&str]) -> String {
        let names = models.iter().map(|(name, _)| excerpt(name));
        let mut rows = vec![Vec::from_iter(
            [format!("{records} records")].into_iter().chain(names),
        )];
        let mut add_row = |name: &str, cell: &dyn Fn(&Scores) -> Option<String>| {
            let cells = models
                .iter()
                .map(|(_, scores)| cell(scores).unwrap_or("-".to_owned()));
            rows.push([name.to_owned()].into_iter().chain(cells).collect());
        };
        let all = || models.iter().map(|(_, scores)| scores);
        if let Some(name) = &self.check {
            let are_shares = all().all(|own| {
                own.score_interval
                    .iter()
                    .all(|end| (0.0..=1.0).contains(end))
            });
            add_row(name, &|own| {
                let (mean, [low, high]) = (own.score, own.score_interval);
                Some(if are_shares {
                    with_interval(mean, [low, high])
                } else {
                    format!("{mean:.3} ({low:.3} to {high:.3})")
                })
            });
        }
        if let Some(name) = self.exact {
            add_row(name, &|own| {
                Some(with_interval(own.exact_match, own.exact_match_interval))
            });
        }
        if self.json {
            add_row("valid JSON", &|own| {
                Some(with_interval(own.valid_json, own.valid_json_interval))
            });
        }
        let fields = Vec::from_iter(
            all()
                .flat_map(|own| &own.fields)
                .map(|field| &field.name)
                .unique(),
        );
        for &name in fields.iter().take(MOST_SHOWN) {
            add_row(&format!("field {:?}", excerpt(name)), &|own| {
                let field = own.fields.iter().find(|field| field.name == *name)?;
                Some(with_interval(field.accuracy, field.interval))
            });
        }
        for &name in labels.iter().take(MOST_SHOWN) {
            add_row(&format!("recall of {:?}", excerpt(name)), &|own| {
                own.labels
                    .iter()
                    .find(|label| label.name == name)
                    .map(|label| percent(label.recall))
            });
        }
        if all().any(|own| own.cut_short > 0) {
            add_row("reached max tokens", &|own| Some(own.cut_short.to_string()));
        }
        let more = more(fields.len(), "fields") + &more(labels.len(), "labels");
        aligned(&rows) + &more + "In brackets: the 95% interval.\n"
    }
}

fn percent(share: f64) -> String {
    format!("{:.1}%", 100.0 * share)
}

fn with_interval(share: f64, [low, high]: [f64; 2]) -> String {
    format!(
        "{} ({:.0} to {:.0})",
        percent(share),
        100.0 * low,
        100.0 * high
    )
}

/// A line on those of `count` things that a table has no room for.
fn more(count: usize, things: &str) -> String {
    match count.saturating_sub(MOST_SHOWN) {
        0 => String::new(),
        left => format!("and {left} more {things}\n"),
    }
}

/// The labels that occur, the worst first.
fn worst_first(scores: &Scores) -> Vec<&LabelScore> {
    let worst = |own: &LabelScore| match (own.records, own.answers) {
        (0, _) => own.precision,
        (_, 0) => own.recall,
        _ => own.recall.min(own.precision),
    };
    let occurring = scores
        .labels
        .iter()
        .filter(|own| own.records + own.answers > 0);
    occurring
        .sorted_by(|a, b| worst(a).total_cmp(&worst(b)))
        .collect()
}

/// A table, after a blank line. One with no rows is left out.
fn write_table<const N: usize>(
    f: &mut fmt::Formatter,
    header: [&str; N],
    rows: impl Iterator<Item = [String; N]>,
) -> fmt::Result {
    let rows = Vec::from_iter(
        [header.map(str::to_owned)]
            .into_iter()
            .chain(rows)
            .map(Vec::from),
    );
    if rows.len() > 1 {
        write!(f, "\n{}", aligned(&rows))?;
    }
    Ok(())
}

impl fmt::Display for Evaluation {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let scores = &self.scores;
        let models = match &self.base {
            Some(base) => vec![("base", base), (self.name, scores)],
            None => vec![("model", scores)],
        };
        f.write_str(&self.rows.table(self.records, &models, &[]))?;

        let labels = worst_first(scores);
        let share_of = |share: f64, count: usize| {
            if count > 0 {
                percent(share)
            } else {
                "-".to_owned()
            }
        };
        let rows = labels.iter().take(MOST_SHOWN).map(|own| {
            let [precision, recall] = [
                share_of(own.precision, own.answers),
                share_of(own.recall, own.records),
            ];
            [
                excerpt(&own.name),
                precision,
                recall,
                own.records.to_string(),
            ]
        });
        write_table(f, ["label", "precision", "recall", "records"], rows)?;
        f.write_str(&more(labels.len(), "labels"))?;

        let rows = scores.confusions.iter().map(|own| {
            let (expected, answer) = (excerpt(&own.expected), excerpt(&own.answer));
            [
                format!("{expected:?} taken for {answer:?}"),
                own.records.to_string(),
            ]
        });
        write_table(f, ["commonest confusions", "records"], rows)?;

        // Once the rest is right, more rows would say nothing new.
        let deferrals = scores
            .deferrals
            .iter()
            .take_while_inclusive(|own| own.accuracy < 1.0);
        let rows = deferrals.filter(|own| own.deferred > 0.0).map(|own| {
            // It is rounded down, so that the answers which it stands for still pass.
            let confidence = (own.confidence * 1e4).floor() / 1e4;
            [
                format!("{confidence:.4}"),
                percent(own.deferred),
                percent(own.accuracy),
            ]
        });
        write_table(
            f,
            [
                "confidence under",
                "left to a person",
                "accuracy of the rest",
            ],
            rows,
        )
    }
}

impl fmt::Display for Comparison {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let base = self.base.iter().map(|scores| ("base", scores));
        let models = base.chain(
            self.adapters
                .iter()
                .map(|own| (own.name.as_str(), &own.scores)),
        );
        let labels = self
            .adapters
            .iter()
            .flat_map(|own| worst_first(&own.scores));
        let labels = labels
            .filter(|own| own.records > 0)
            .map(|own| own.name.as_str())
            .unique();
        f.write_str(&self.rows.table(
            self.records,
            &Vec::from_iter(models),
            &Vec::from_iter(labels),
        ))
    }
}
