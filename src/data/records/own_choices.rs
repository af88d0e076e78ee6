//! Multiple-choice records, which carry their own choices.

use itertools::Itertools;
use serde_json::Value;

use super::turns::{parsed, text_of};
use crate::error::{Result, ensure, excerpt, invalid};
use crate::json::parse_python;

/// The choices of one record.
#[derive(Clone, Debug, Default)]
pub(crate) struct OwnChoices {
    texts: Vec<String>,
    /// What the record's answer calls each, if the record says so.
    labels: Vec<String>,
    are_strings: bool,
    /// Whether the record's answer is a number of JSON, and not a text of digits.
    pub(crate) is_answered_by_number: bool,
}

impl OwnChoices {
    /// From a list, or from `{"text": [..], "label": [..]}`, as in ARC. A cell may hold either as JSON or
    /// as Python prints it.
    pub(super) fn of(cell: &Value) -> Option<Self> {
        let value = match parsed(cell) {
            Value::String(text) => parse_python(&text)?,
            other => other,
        };
        let texts = |list: &Value| -> Option<Vec<String>> {
            let items = list.as_array().filter(|items| !items.is_empty())?;
            items
                .iter()
                .map(|item| text_of(item, "choices").ok())
                .collect()
        };
        Some(Self {
            texts: texts(&value).or_else(|| texts(&value["text"]))?,
            labels: texts(&value["label"]).unwrap_or_default(),
            are_strings: value[0].is_string(),
            is_answered_by_number: false,
        })
    }

    /// Benchmarks sometimes list a choice twice.
    pub(crate) fn distinct(&self) -> Vec<String> {
        self.texts.iter().unique().cloned().collect()
    }
}

/// How the answers of a file name their choices.
#[derive(Clone, Copy, PartialEq)]
enum Naming {
    Label,
    Text,
    Index,
    Letter,
}

impl Naming {
    fn choice<'a>(self, choices: &'a OwnChoices, answer: &str) -> Option<&'a String> {
        let answer = answer.trim();
        let place_in = |list: &[String]| list.iter().position(|own| own.trim() == answer);
        let index = match self {
            Self::Label => place_in(&choices.labels)?,
            Self::Text => place_in(&choices.texts)?,
            Self::Index => answer.parse().ok()?,
            Self::Letter => ('A'..='Z').position(|letter| answer.parse() == Ok(letter))?,
        };
        choices.texts.get(index)
    }
}

/// Replaces each answer by the choice that it names. The answer `2` could be a choice's text or its index, so
/// one naming must fit all the records. Each comes with its number.
pub(crate) fn resolve_answers(records: &mut [(usize, &OwnChoices, &mut String)]) -> Result<()> {
    let misfits = |naming: Naming| {
        let unnamed = records
            .iter()
            .positions(|(_, choices, answer)| naming.choice(choices, answer).is_none());
        (naming, Vec::from_iter(unnamed))
    };
    let namings = [Naming::Label, Naming::Text, Naming::Index, Naming::Letter].map(misfits);
    let best = namings.into_iter().min_by_key(|(_, misfits)| misfits.len());
    let (mut naming, unnamed) = best.expect("there are namings");
    if let Some(&first) = unnamed.first() {
        let (number, _, answer) = &records[first];
        return Err(invalid!(
            "the answer {:?} of record {number} is none of its choices; give every answer as its choice's text, \
             as its index from 0, or as its letter from A",
            excerpt(answer)
        ));
    }
    let has_two_readings = |(_, choices, answer): &&(usize, &OwnChoices, &mut String)| {
        Naming::Text.choice(choices, answer) != Naming::Index.choice(choices, answer)
    };
    if naming == Naming::Text
        && misfits(Naming::Index).1.is_empty()
        && let Some((number, choices, answer)) = records.iter().find(has_two_readings)
    {
        ensure!(
            choices.are_strings && choices.is_answered_by_number,
            "the answer {answer:?} of record {number} could be a choice's text or its index; give every answer as \
             its letter from A"
        );
        naming = Naming::Index;
    }
    for (_, choices, answer) in records {
        let choice = naming
            .choice(choices, answer)
            .expect("the naming fits every record");
        answer.clone_from(choice);
    }
    Ok(())
}
