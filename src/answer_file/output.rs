//! The finished file: each row of the input, and the columns of its answer.

use std::collections::HashSet;
use std::io::{self, Write};
use std::iter::{repeat_n, zip};
use std::path::Path;

use itertools::Itertools;
use serde_json::{Map, Value};

use super::journal::{Entry, Journal};
use super::spool::{Row, Spool};
use super::training_record;
use crate::data::TypedCell;
use crate::error::{At, Result};
use crate::files::Staged;
use crate::json;
use crate::report::{Cell, Spreadsheet};

/// The most columns for the fields of answers. The answer's own column has every field anyway.
const MOST_FIELDS: usize = 200;

/// A column that is added to the input's.
#[derive(PartialEq)]
enum Column {
    Answer,
    Confidence,
    Sample,
    Reasoning,
    FinishReason,
    /// A field of answers that are JSON objects, by its path, such as `address.city`.
    Field(String),
}

impl Column {
    fn name(&self) -> &str {
        match self {
            Self::Answer => "answer",
            Self::Confidence => "confidence",
            Self::Sample => "sample",
            Self::Reasoning => "reasoning",
            Self::FinishReason => "finish_reason",
            Self::Field(path) => path,
        }
    }

    /// `fields` are those of the entry, which is the prompt's answer number `sample`.
    fn value(&self, entry: &Entry, fields: &Map<String, Value>, sample: usize) -> Value {
        match self {
            Self::Answer => entry.answer.as_str().into(),
            Self::Confidence => entry.confidence.into(),
            Self::Sample => sample.into(),
            Self::Reasoning => entry.reasoning.as_str().into(),
            Self::FinishReason => if entry.cut_short { "length" } else { "stop" }.into(),
            Self::Field(path) => fields.get(path).cloned().unwrap_or_default(),
        }
    }
}

/// Writes `out` as a `spreadsheet`, or else as JSON Lines. Returns how many answers reached `max_tokens`.
pub(super) fn write(
    out: &Path,
    spreadsheet: Option<Spreadsheet>,
    spool: &Spool,
    journal: &Journal,
    samples: usize,
) -> Result<usize> {
    let (columns, cut_short) = columns_for(journal, samples).at(&journal.path)?;
    let rows = spool
        .rows()
        .at(out)?
        .map_ok(|row| repeat_n(row, samples))
        .flatten_ok();
    let entries = journal.entries().at(&journal.path)?;
    let answered = zip(rows, entries).enumerate().map(|(index, (row, entry))| {
        let entry = entry?;
        let fields = fields_of(&entry.answer);
        let values = columns
            .iter()
            .map(|column| column.value(&entry, &fields, 1 + index % samples));
        io::Result::Ok((row?, Vec::from_iter(values), entry))
    });

    let staged = Staged::write(out, |file| match spreadsheet {
        Some(kind) => {
            let header = [spool.columns.clone(), free_names(&columns, &spool.columns)].concat();
            let cells = answered.map_ok(|(row, values, _)| {
                let own = spool.columns.iter().map(|name| input_cell(&row, name));
                own.chain(values.iter().map(cell)).collect()
            });
            kind.write(&header, cells, file)
        }
        None => {
            for one in answered {
                let (row, values, entry) = one?;
                let mut record = row.fields;
                let names = free_names(&columns, &Vec::from_iter(record.keys().cloned()));
                record.extend(zip(names, values));
                writeln!(
                    file,
                    "{}",
                    Value::from(training_record::of(record, row.conversation, &entry))
                )?;
            }
            Ok(())
        }
    })?;
    staged.create()?;
    Ok(cut_short)
}

/// The columns that some answer has a use for, and how many answers reached `max_tokens`.
fn columns_for(journal: &Journal, samples: usize) -> io::Result<(Vec<Column>, usize)> {
    let mut fields = Vec::new();
    let (mut has_confidence, mut has_reasoning, mut cut_short) = (false, false, 0);
    for entry in journal.entries()? {
        let entry = entry?;
        has_confidence |= entry.confidence.is_some();
        has_reasoning |= !entry.reasoning.is_empty();
        cut_short += usize::from(entry.cut_short);
        for (path, _) in fields_of(&entry.answer) {
            let field = Column::Field(path);
            if fields.len() < MOST_FIELDS && !fields.contains(&field) {
                fields.push(field);
            }
        }
    }
    let mut columns = vec![Column::Answer];
    columns.extend(has_confidence.then_some(Column::Confidence));
    columns.extend((samples > 1).then_some(Column::Sample));
    columns.extend(has_reasoning.then_some(Column::Reasoning));
    columns.extend((cut_short > 0).then_some(Column::FinishReason));
    columns.extend(fields);
    Ok((columns, cut_short))
}

/// The names of `columns`. One that is taken, in any letter case, gets `model_` before it.
fn free_names(columns: &[Column], taken: &[String]) -> Vec<String> {
    let mut taken: HashSet<String> = taken.iter().map(|name| name.to_lowercase()).collect();
    let mut names = Vec::new();
    for column in columns {
        let mut name = column.name().to_owned();
        while !taken.insert(name.to_lowercase()) {
            name.insert_str(0, "model_");
        }
        names.push(name);
    }
    names
}

/// The values of an answer that is a JSON object, by their paths. A list is one value.
fn fields_of(answer: &str) -> Map<String, Value> {
    fn add(prefix: &str, object: Map<String, Value>, fields: &mut Map<String, Value>) {
        for (key, value) in object {
            match value {
                Value::Object(inner) if !inner.is_empty() => {
                    add(&format!("{prefix}{key}."), inner, fields)
                }
                other => drop(fields.insert(format!("{prefix}{key}"), other)),
            }
        }
    }
    let mut fields = Map::new();
    let mut value = json::parse(answer).unwrap_or_default();
    json::replace_long_integers(&mut value, |digits| digits.into());
    if let Value::Object(object) = value {
        add("", object, &mut fields);
    }
    fields
}

fn input_cell(row: &Row, column: &str) -> Cell {
    let mut cell = row.fields.get(column).map(cell).unwrap_or_default();
    cell.typed = row.typed.get(column).cloned().or(cell.typed);
    cell
}

pub(super) fn cell(value: &Value) -> Cell {
    /// A spreadsheet rounds a larger whole number.
    const LARGEST: f64 = 1e15;
    let typed = match value {
        Value::Null => return Cell::default(),
        Value::String(text) => return Cell::text(text),
        &Value::Bool(value) => Some(TypedCell::Boolean(value)),
        _ => value
            .as_f64()
            .filter(|number| number.abs() < LARGEST)
            .and_then(|number| Cell::number(number).typed),
    };
    Cell {
        text: value.to_string(),
        typed,
    }
}
