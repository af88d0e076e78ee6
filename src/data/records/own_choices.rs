//! Multiple-choice records, which carry their own choices.

use itertools::Itertools;
use serde_json::Value;

use super::turns::{parsed, text_of};
use crate::error::{Result, excerpt, invalid};
use crate::json::parse_python;

/// The choices of one record.
#[derive(Clone, Debug, Default)]
pub(crate) struct OwnChoices {
    texts: Vec<String>,
    /// What the record's answer calls each, if the record says so.
    labels: Vec<String>,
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
        })
    }

    /// Benchmarks sometimes list a choice twice.
    pub(crate) fn distinct(&self) -> Vec<String> {
        self.texts.iter().unique().cloned().collect()
    }
}

/// How the answers of a file name their choices.
#[derive(Clone, Copy)]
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
    let (naming, misfits) = best.expect("there are namings");
    if let Some(&first) = misfits.first() {
        let (number, _, answer) = &records[first];
        return Err(invalid!(
            "the answer {:?} of record {number} is none of its choices; give every answer as its choice's text, \
             as its index from 0, or as its letter from A",
            excerpt(answer)
        ));
    }
    for (_, choices, answer) in records {
        let choice = naming
            .choice(choices, answer)
            .expect("the naming fits every record");
        answer.clone_from(choice);
    }
    Ok(())
}
