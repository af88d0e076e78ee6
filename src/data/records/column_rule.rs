//! How one key of a record comes from a row: as a column, or as a format filled with several.

use itertools::Itertools;
use serde_json::Value;

use super::keys::SIDES;
use super::turns::is_turn;
use crate::error::{Error, Result, excerpt, invalid};
use crate::json::{self, Fields};
use crate::text::{RecordFormat, TextFormat};

pub(super) struct Rule {
    pub(super) key: String,
    origin: Origin,
    /// By the user, and not by the model's memory.
    pub(super) is_given: bool,
}

enum Origin {
    Column(String),
    Format(TextFormat),
}

impl Rule {
    /// The formats come before the columns.
    pub(super) fn all_of(format: &RecordFormat, is_given: bool) -> Result<Vec<Self>> {
        let mut origins = Vec::new();
        for (key, format) in format.text_formats()? {
            origins.push((key.to_owned(), Origin::Format(format)));
        }
        for (key, column) in &format.columns {
            origins.push((key.clone(), Origin::Column(column.trim().to_lowercase())));
        }
        let rule = |(key, origin)| Self {
            key,
            origin,
            is_given,
        };
        Ok(origins.into_iter().map(rule).collect())
    }

    pub(super) fn columns(&self) -> Vec<&str> {
        match &self.origin {
            Origin::Column(name) => vec![name],
            Origin::Format(format) => format.columns(),
        }
    }

    /// Whether it reads `column`, or a path into it such as `column.en`.
    pub(super) fn reads(&self, column: &str) -> bool {
        self.columns().into_iter().any(|name| {
            let rest = name.strip_prefix(column);
            rest.is_some_and(|rest| rest.is_empty() || rest.starts_with('.'))
        })
    }

    /// Whether its key is all of `column`, and nothing else.
    pub(super) fn renames(&self, column: &str) -> bool {
        matches!(&self.origin, Origin::Column(name) if name == column)
    }

    /// Whether its format has `column` as a value inside JSON.
    pub(super) fn writes_as_json(&self, column: &str) -> bool {
        matches!(&self.origin, Origin::Format(format) if format.has_json_value(column))
    }

    /// Whether each of its columns is null or white space.
    pub(super) fn is_blank_in(&self, row: &Fields) -> bool {
        self.columns().iter().all(|name| match row.column(name) {
            Some(Value::String(text)) => text.trim().is_empty(),
            other => other == Some(&Value::Null),
        })
    }

    pub(super) fn is_answer(&self) -> bool {
        self.key == "completion" || self.is_preference()
    }

    pub(super) fn is_preference(&self) -> bool {
        SIDES.contains(&self.key.as_str())
    }

    pub(super) fn formats_prompt(&self) -> bool {
        self.key == "prompt" && matches!(self.origin, Origin::Format(_))
    }

    /// Whether `row` has all its columns.
    pub(super) fn fits(&self, row: &Fields) -> bool {
        self.columns().iter().all(|name| row.column(name).is_some())
    }

    pub(super) fn value(&self, row: &Fields) -> Result<Value> {
        let value = match &self.origin {
            Origin::Column(name) => row.column(name).map(Self::part_of),
            Origin::Format(format) => format.fill(|name| row.column(name)).map(Value::from),
        };
        value.ok_or_else(|| self.missing(row))
    }

    /// A single turn becomes a list of one. A boolean, or any other object, is text.
    fn part_of(value: &Value) -> Value {
        match value {
            _ if is_turn(value) => Value::Array(vec![value.clone()]),
            Value::Bool(_) | Value::Object(_) => json::to_string(value).into(),
            _ => value.clone(),
        }
    }

    /// For a row that it does not fit.
    pub(super) fn missing(&self, row: &Fields) -> Error {
        let key = &self.key;
        let mut columns = self.columns().into_iter();
        let name = columns.find(|name| row.column(name).is_none());
        let name = name.unwrap_or_default();
        if let Some((column, _)) = name.split_once('.')
            && row.has(column)
        {
            return row.refuse(column, format!("it has no {name:?} for the {key}"));
        }
        let known = if self.is_given {
            ""
        } else {
            ", as there was in this model's training"
        };
        invalid!(
            "there is no column {name:?} for the {key}{known}; the columns are {}",
            column_names(row.0.keys())
        )
    }
}

/// The first few names in quotes, for a message.
pub(crate) fn column_names<'a>(names: impl Iterator<Item = &'a String>) -> String {
    format!("{:?}", names.take(30).map(excerpt).format(", "))
}
