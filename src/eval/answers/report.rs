//! An evaluation as a table, and its misses as a spreadsheet.

use std::fmt;
use std::path::{Path, PathBuf};

use serde::Serialize;

use super::scores::Scores;
use crate::error::{Error, Result, excerpt};
use crate::report::{self, aligned, spreadsheet_text};

/// Excel reads UTF-8 only after this mark.
const BYTE_ORDER_MARK: &str = "\u{FEFF}";
const HEADER: [&str; 5] = ["record", "prompt", "expected", "answer", "wrong_fields"];
/// The most fields in the table.
const FIELDS_SHOWN: usize = 30;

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
    /// The records whose answer is no exact match.
    #[serde(skip)]
    pub misses: Vec<Miss>,
    #[serde(skip)]
    pub(super) expects_json: bool,
    /// The data.
    #[serde(skip)]
    pub(super) files: Vec<PathBuf>,
}

/// A wrong answer.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Miss {
    /// The record's number in the data, from 1.
    pub record: usize,
    /// Its last turn before the answer.
    pub prompt: String,
    /// Its own answer.
    pub expected: String,
    /// The model's.
    pub answer: String,
    /// The fields of an expected object that are wrong or missing.
    pub wrong_fields: Vec<String>,
    /// The answer without the adapter.
    pub base_answer: Option<String>,
}

impl Evaluation {
    /// Refuses a path that holds anything but an earlier, unedited list of misses, so that you can
    /// know before the work.
    pub fn check_misses_path(path: impl AsRef<Path>) -> Result<()> {
        report::check_replaceable(path.as_ref())
    }

    /// Writes the misses as CSV for a spreadsheet. A text that one would take for a formula gets a
    /// `'` before it. An earlier list is replaced unless it has been edited or is the data.
    pub fn write_misses(&self, path: impl AsRef<Path>) -> Result<()> {
        let path = path.as_ref();
        let is_same = |file: &PathBuf| same_file::is_same_file(file, path).unwrap_or(false);
        if self.files.iter().any(is_same) {
            let message = "this is the data that was scored; choose another name";
            return Err(Error::file(path, message));
        }
        Self::check_misses_path(path)?;
        let mut rows = vec![HEADER.map(str::to_owned).to_vec()];
        if self.base.is_some() {
            rows[0].push("base_answer".to_owned());
        }
        for miss in &self.misses {
            let record = miss.record.to_string();
            let fields = miss.wrong_fields.join(", ");
            let cells = [&record, &miss.prompt, &miss.expected, &miss.answer, &fields];
            let cells = cells.into_iter().chain(&miss.base_answer);
            rows.push(cells.map(|cell| spreadsheet_text(cell)).collect());
        }
        report::write(path, &(BYTE_ORDER_MARK.to_owned() + &report::csv(&rows)))
    }
}

fn percent(share: f64, [low, high]: [f64; 2]) -> String {
    let [share, low, high] = [share, low, high].map(|part| 100.0 * part);
    format!("{share:.1}% ({low:.0} to {high:.0})")
}

impl fmt::Display for Evaluation {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let mut header = vec![format!("{} records", self.records)];
        match self.base {
            Some(_) => header.extend(["base", "adapter"].map(str::to_owned)),
            None => header.push("model".to_owned()),
        }
        let mut rows = vec![header];
        let mut add_row = |label: &str, cell: &dyn Fn(&Scores) -> String| {
            let cells = self.base.iter().chain([&self.scores]).map(cell);
            rows.push([label.to_owned()].into_iter().chain(cells).collect());
        };
        add_row("exact match", &|own| {
            percent(own.exact_match, own.exact_match_interval)
        });
        if self.expects_json {
            add_row("valid JSON", &|own| {
                percent(own.valid_json, own.valid_json_interval)
            });
        }
        let fields = &self.scores.fields;
        for (index, field) in fields.iter().enumerate().take(FIELDS_SHOWN) {
            add_row(&format!("field {:?}", excerpt(&field.name)), &|own| {
                percent(own.fields[index].accuracy, own.fields[index].interval)
            });
        }
        let mut all = self.base.iter().chain([&self.scores]);
        if all.any(|own| own.cut_short > 0) {
            add_row("reached max tokens", &|own| own.cut_short.to_string());
        }
        write!(f, "{}", aligned(&rows))?;
        if fields.len() > FIELDS_SHOWN {
            writeln!(f, "and {} more fields", fields.len() - FIELDS_SHOWN)?;
        }
        writeln!(f, "In brackets: the 95% interval.")
    }
}
