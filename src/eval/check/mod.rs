//! Checks, which give an answer a score.

mod command;

use std::fmt;
use std::str::FromStr;
use std::sync::{Arc, LazyLock};

use regex::Regex;
use serde::{Deserialize, Deserializer, Serialize, Serializer};
use serde_json::{Map, Value};

use super::answers::is_exact;
use crate::data::Prompt;
use crate::error::{Error, Result, ensure, excerpt, invalid};
use crate::generate::Completion;
use crate::json;
use crate::watcher::Watcher;

/// An answer to check, with what it was asked. A checking program gets it as a line of JSON.
#[derive(Clone, Copy, Debug, Serialize)]
#[non_exhaustive]
pub struct Attempt<'a> {
    /// The last turn before the answer.
    pub prompt: &'a str,
    /// The model's answer, without any reasoning.
    pub answer: &'a str,
    /// The record's own answer, if it has one.
    pub expected: Option<&'a str>,
    /// Every field of the record.
    pub record: &'a Map<String, Value>,
}

impl<'a> Attempt<'a> {
    pub(crate) fn new(prompt: &'a Prompt, answer: &'a Completion) -> Self {
        Self {
            prompt: &prompt.text,
            answer: answer.content(),
            expected: prompt.expected.as_deref(),
            record: &prompt.fields,
        }
    }
}

/// A rule that scores answers. It is parsed from one of these, or [made](Check::new) from a closure.
///
/// | Text | An answer scores 1, and otherwise 0, if |
/// |---|---|
/// | `exact` | it is the expected answer |
/// | `number` | its last number equals that of the expected answer |
/// | `contains` | it contains the expected answer |
/// | `regex:PATTERN` | the pattern matches somewhere in it |
/// | `json` | it is JSON |
///
/// `command:PROGRAM` starts a program once, with no shell. It reads each [`Attempt`] as a line of JSON, and
/// prints a line with its score.
///
/// ```
/// use rotary_lm::eval::{Check, EvaluateConfig};
///
/// let sums = EvaluateConfig::new().with_check(Some("number".parse()?));
/// let is_brief = Check::new(|attempt| f64::from(attempt.answer.len() < 80));
/// let brevity = EvaluateConfig::new().with_check(Some(is_brief));
/// # Ok::<(), rotary_lm::Error>(())
/// ```
#[derive(Clone)]
pub struct Check {
    name: String,
    rule: Rule,
}

#[derive(Clone)]
enum Rule {
    Exact,
    Number,
    Contains,
    Regex(Regex),
    Json,
    /// The program, and then its arguments.
    Command(Vec<String>),
    Closure(Arc<dyn Fn(&Attempt) -> f64 + Send + Sync>),
}

impl Check {
    /// A check of your own. Its scores must be finite.
    pub fn new(score: impl Fn(&Attempt) -> f64 + Send + Sync + 'static) -> Self {
        Self {
            name: "closure".to_owned(),
            rule: Rule::Closure(Arc::new(score)),
        }
    }

    /// Whether it compares with a record's own answer. Otherwise prompts alone will do.
    pub(crate) fn needs_expected(&self) -> bool {
        matches!(self.rule, Rule::Exact | Rule::Number | Rule::Contains)
    }

    /// Refuses an expected answer by which every answer would be right, or none.
    pub(crate) fn check_expected(&self, expected: &str) -> Result<()> {
        match self.rule {
            Rule::Number if last_number(expected).is_none() => Err(invalid!(
                "the expected answer {:?} has no number to compare with",
                excerpt(expected)
            )),
            Rule::Contains if expected.trim().is_empty() => Err(invalid!(
                "the expected answer is empty, and every answer contains that"
            )),
            _ => Ok(()),
        }
    }

    /// Makes it ready to score. A program that cannot start fails here, before any answer is generated.
    pub(crate) fn start(&self) -> Result<Checker> {
        let program = match &self.rule {
            Rule::Command(words) => Some(command::Program::start(words)?),
            _ => None,
        };
        Ok(Checker {
            rule: self.rule.clone(),
            program,
        })
    }
}

pub(crate) struct Checker {
    rule: Rule,
    program: Option<command::Program>,
}

impl Checker {
    /// Scores the only attempts that there will be.
    pub(crate) fn score_all(
        mut self,
        attempts: &[Attempt],
        watcher: &dyn Watcher,
    ) -> Result<Vec<f64>> {
        match &mut self.program {
            Some(program) => program.score(attempts, true, watcher),
            None => self.score(attempts, watcher),
        }
    }

    pub(crate) fn score(
        &mut self,
        attempts: &[Attempt],
        watcher: &dyn Watcher,
    ) -> Result<Vec<f64>> {
        if let Some(program) = &mut self.program {
            return program.score(attempts, false, watcher);
        }
        let mut scores = Vec::new();
        for attempt in attempts {
            let (answer, expected) = (attempt.answer, attempt.expected.unwrap_or_default());
            let score = match &self.rule {
                Rule::Exact => is_exact(answer, expected).into(),
                Rule::Number => (last_number(answer) == last_number(expected)).into(),
                Rule::Contains => answer.contains(expected.trim()).into(),
                Rule::Regex(pattern) => pattern.is_match(answer.trim()).into(),
                Rule::Json => json::parse(answer).is_ok().into(),
                Rule::Closure(score) => score(attempt),
                Rule::Command(_) => unreachable!("a command has a program"),
            };
            ensure!(
                score.is_finite(),
                "the check gave {score} for the answer {:?}",
                excerpt(answer)
            );
            scores.push(score);
        }
        Ok(scores)
    }
}

/// The last number in `text`, written so that equal numbers are equal texts, whatever their size. Commas
/// may separate thousands. A dash right after a letter, a digit or a bracket is no sign.
fn last_number(text: &str) -> Option<String> {
    static NUMBER: LazyLock<Regex> = LazyLock::new(|| {
        let pattern = r"([0-9]{1,3}(?:,[0-9]{3})+\b|[0-9]+)(?:\.([0-9]+))?|\B\.([0-9]+)";
        Regex::new(pattern).expect("it is valid")
    });
    let found = NUMBER.captures_iter(text).last()?;
    let part = |group: usize| found.get(group).map_or("", |own| own.as_str());
    let whole = part(1).replace(',', "");
    let fraction = [part(2), part(3)].concat();
    let digits = format!(
        "{}.{}",
        whole.trim_start_matches('0'),
        fraction.trim_end_matches('0')
    );

    let before = text[..found.get_match().start()].trim_end_matches(['$', '€', '£']);
    let before_dash = before.strip_suffix(['-', '−']);
    let is_negative =
        before_dash.is_some_and(|rest| !rest.ends_with(|c: char| c.is_alphanumeric() || c == ')'));
    Some(if is_negative && digits != "." {
        format!("-{digits}")
    } else {
        digits
    })
}

impl FromStr for Check {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let (kind, argument) = text.split_once(':').unwrap_or((text, ""));
        let rule = match (kind.trim().to_lowercase().as_str(), argument) {
            ("exact", "") => Rule::Exact,
            ("number", "") => Rule::Number,
            ("contains", "") => Rule::Contains,
            ("json", "") => Rule::Json,
            ("regex", pattern) if !pattern.is_empty() => {
                Rule::Regex(Regex::new(pattern).map_err(|error| invalid!("{error}"))?)
            }
            ("command", line) if !line.trim().is_empty() => Rule::Command(command::words(line)?),
            _ => {
                return Err(invalid!(
                    "expected exact, number, contains, json, regex:PATTERN or command:PROGRAM"
                ));
            }
        };
        Ok(Self {
            name: text.to_owned(),
            rule,
        })
    }
}

/// Checks are told apart by their texts, so all closures are equal.
impl PartialEq for Check {
    fn eq(&self, other: &Self) -> bool {
        self.name == other.name
    }
}

impl fmt::Display for Check {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str(&self.name)
    }
}

impl fmt::Debug for Check {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.debug_tuple("Check").field(&self.name).finish()
    }
}

/// A check is saved as its text. A closure cannot be read back.
impl Serialize for Check {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.serialize_str(&self.name)
    }
}

impl<'de> Deserialize<'de> for Check {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        String::deserialize(deserializer)?
            .parse()
            .map_err(serde::de::Error::custom)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_last_number_is_compared_by_its_value() {
        for (answer, expected, is_equal) in [
            ("16 + 34 = 50", "50", true),
            ("It is 50.", "50.0", true),
            ("50, or rather 51", "50", false),
            ("$1,200.50", "1200.5", true),
            ("1,2,3", "3", true),
            ("12,3456", "3456", true),
            ("about .5", "0.50", true),
            ("16-34", "34", true),
            ("16 - 34 = -18", "−18", true),
            ("x = -18", "18", false),
            ("-$5", "-5", true),
            ("-0", "0", true),
            ("150", "15", false),
            ("89014103211118510720", "89014103211118510721", false),
            ("none", "0", false),
        ] {
            assert_eq!(
                last_number(answer) == last_number(expected),
                is_equal,
                "{answer}"
            );
        }
    }
}
