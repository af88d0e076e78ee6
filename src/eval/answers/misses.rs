//! An evaluation's wrong answers, as a spreadsheet.

use std::io::Cursor;
use std::path::{Path, PathBuf};

use super::report::Evaluation;
use super::scores::Outcome;
use crate::data::Prompt;
use crate::error::{At, Error, Result};
use crate::report::{self, Cell, Spreadsheet};

const HEADER: [&str; 5] = ["record", "prompt", "expected", "answer", "wrong_fields"];

/// A wrong answer.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Miss {
    /// The record's number in the data, from 1.
    pub record: usize,
    /// Its last turn before the answer.
    pub prompt: String,
    /// Its own answer, which is empty if it has none.
    pub expected: String,
    /// The model's.
    pub answer: String,
    /// The fields of an expected object that are wrong or missing.
    pub wrong_fields: Vec<String>,
    /// The answer without the adapter.
    pub base_answer: Option<String>,
    /// Under choices, the probability of the answer.
    pub confidence: Option<f64>,
}

impl Miss {
    /// Those of the `outcomes` whose score is below 1.
    pub(super) fn all(
        prompts: &[Prompt],
        outcomes: &[Outcome],
        base: Option<&Vec<Outcome>>,
    ) -> Vec<Self> {
        let mut misses = Vec::new();
        for (index, outcome) in outcomes
            .iter()
            .enumerate()
            .filter(|(_, own)| own.score < 1.0)
        {
            let fields = outcome.verdict.iter().flat_map(|verdict| &verdict.fields);
            let wrong = fields.filter(|(_, is_right)| !is_right);
            misses.push(Self {
                record: prompts[index].number,
                prompt: prompts[index].text.clone(),
                expected: outcome.expected.clone().unwrap_or_default(),
                answer: outcome.answer.text.clone(),
                wrong_fields: wrong.map(|(name, _)| name.clone()).collect(),
                base_answer: base.map(|all| all[index].answer.text.clone()),
                confidence: outcome.answer.confidence,
            });
        }
        misses
    }

    fn cells(&self) -> Vec<Cell> {
        let fields = self.wrong_fields.join(", ");
        let texts = [&self.prompt, &self.expected, &self.answer, &fields];
        let mut cells = vec![Cell::number(self.record as f64)];
        cells.extend(texts.into_iter().chain(&self.base_answer).map(Cell::text));
        cells.extend(self.confidence.map(Cell::number));
        cells
    }
}

impl Evaluation {
    /// Refuses a path that holds anything but an earlier, unedited list of misses, so that you can
    /// know before the work.
    pub fn check_misses_path(path: impl AsRef<Path>) -> Result<()> {
        let path = path.as_ref();
        Spreadsheet::named(path)?;
        let extension = path.extension().unwrap_or_default().to_ascii_lowercase();
        if extension == "json" || extension == "jsonl" {
            return Err(Error::file(
                path,
                "misses are written as a table; end the name in .csv or .xlsx",
            ));
        }
        report::check_replaceable(path)
    }

    /// Writes the misses as a workbook if the name ends in `.xlsx`, and otherwise as CSV. There, a text
    /// that a spreadsheet would take for a formula gets a `'` before it. An earlier list is replaced unless
    /// it has been edited or is the data.
    pub fn write_misses(&self, path: impl AsRef<Path>) -> Result<()> {
        let path = path.as_ref();
        let is_same = |file: &PathBuf| same_file::is_same_file(file, path).unwrap_or(false);
        if self.files.iter().any(is_same) {
            let message = "this is the data that was scored; choose another name";
            return Err(Error::file(path, message));
        }
        Self::check_misses_path(path)?;
        let mut header = HEADER.map(str::to_owned).to_vec();
        header.extend(self.base.as_ref().map(|_| "base_answer".to_owned()));
        let has_confidence = self.misses.iter().any(|miss| miss.confidence.is_some());
        header.extend(has_confidence.then(|| "confidence".to_owned()));

        let mut content = Cursor::new(Vec::new());
        let kind = Spreadsheet::named(path)?.unwrap_or(Spreadsheet::Csv);
        let rows = self.misses.iter().map(|miss| Ok(miss.cells()));
        kind.write(&header, rows, &mut content).at(path)?;
        report::write(path, content.into_inner())
    }
}
