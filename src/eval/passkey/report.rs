//! The outcome of the trials, as a table, as CSV and as a heat map.

use std::fmt;
use std::path::Path;

use serde::Serialize;

use crate::error::At;
use crate::files;
use crate::report::{self, Page};

/// The trials of one length and depth.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct PasskeyRow {
    /// The length asked for.
    pub length: usize,
    /// The depth asked for.
    pub depth: f64,
    /// Tokens in the last prompt. The rest of the length is left for the answer.
    pub prompt_tokens: usize,
    /// How many keys were tried.
    pub trials: usize,
    /// How many greedy answers held their key.
    pub correct: usize,
    /// `correct / trials`.
    pub accuracy: f64,
    /// The keys.
    pub keys: Vec<String>,
    /// The model's answer for each key.
    pub answers: Vec<String>,
}

/// The finished rows, by length and then by depth.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct PasskeyReport {
    /// The model's name.
    pub model: String,
    /// One row for each length and depth.
    pub rows: Vec<PasskeyRow>,
    /// False if the trials were interrupted.
    pub complete: bool,
    /// Set if the model cannot do the task even inside its length, so that a miss beyond it shows
    /// nothing. It says why, in words.
    pub caveat: Option<String>,
    #[serde(skip)]
    pub(super) depths: Vec<f64>,
}

/// Whether `key` is one of the numbers in `answer`.
pub(super) fn holds_key(answer: &str, key: &str) -> bool {
    let mut numbers = answer.split(|c: char| !c.is_ascii_digit());
    numbers.any(|number| number == key)
}

impl PasskeyReport {
    /// Writes `passkey.csv` and `passkey.html`, a heat map, into `folder`.
    pub fn write(&self, folder: &Path) -> crate::Result<()> {
        std::fs::create_dir_all(folder).at(folder)?;
        let mut table = vec![
            ["length", "depth", "trials", "correct", "accuracy"]
                .map(String::from)
                .to_vec(),
        ];
        let numbers = |row: &PasskeyRow| {
            [
                row.length as f64,
                row.depth,
                row.trials as f64,
                row.correct as f64,
                row.accuracy,
            ]
        };
        table.extend(
            self.rows
                .iter()
                .map(|row| numbers(row).map(|number| number.to_string()).to_vec()),
        );
        files::write(&folder.join("passkey.csv"), report::csv(&table))?;

        let mut page = Page::new("Passkey retrieval");
        page.element("p", &format!("Model: {}.", self.model));
        if let Some(caveat) = &self.caveat {
            page.element("p", &format!("Note: {caveat}."));
        }
        page.element(
            "p",
            "Keys found, by the prompt's length in tokens and the key's depth in it. Blue is all, and orange none.",
        );
        let cell = |line: usize, column: usize| {
            self.rows
                .get(line * self.depths.len() + column.checked_sub(1)?)
        };
        page.table(&self.grid(|_| ""), |line, column| {
            cell(line, column).map(|row| row.accuracy)
        });
        if self.rows.iter().any(|row| row.correct < row.trials) {
            page.element("h2", "Misses");
        }
        for row in &self.rows {
            for (key, answer) in row
                .keys
                .iter()
                .zip(&row.answers)
                .filter(|(key, answer)| !holds_key(answer, key))
            {
                page.element(
                    "p",
                    &format!(
                        "Length {}, depth {}, key {key}: {answer:?}",
                        row.length, row.depth
                    ),
                );
            }
        }
        files::write(&folder.join("passkey.html"), page.finish())
    }

    fn grid(&self, shade: impl Fn(f64) -> &'static str) -> Vec<Vec<String>> {
        let header = ["length".to_owned()]
            .into_iter()
            .chain(self.depths.iter().map(|depth| format!("depth {depth}")));
        let line = |rows: &[PasskeyRow]| {
            let cell = |i: usize| {
                rows.get(i)
                    .map(|row| format!("{}{}/{}", shade(row.accuracy), row.correct, row.trials))
            };
            [rows[0].length.to_string()]
                .into_iter()
                .chain((0..self.depths.len()).map(|i| cell(i).unwrap_or_default()))
                .collect()
        };
        [header.collect()]
            .into_iter()
            .chain(self.rows.chunks(self.depths.len()).map(line))
            .collect()
    }
}

impl fmt::Display for PasskeyReport {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let shade = |accuracy: f64| {
            ["···· ", "░░░░ ", "▒▒▒▒ ", "▓▓▓▓ ", "████ "][(accuracy * 4.0).round() as usize]
        };
        f.write_str(&report::aligned(&self.grid(shade)))
    }
}
