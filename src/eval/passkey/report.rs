//! The outcome of the trials, as a table, as CSV and as a heat map.

use std::fmt;
use std::path::Path;

use serde::Serialize;

use super::task::PasskeyTask;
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
    /// How many greedy answers held their keys, and no distractor.
    pub correct: usize,
    /// `correct / trials`.
    pub accuracy: f64,
    /// The key of each trial, or its several keys with spaces between them.
    pub keys: Vec<String>,
    /// The model's answer in each trial.
    pub answers: Vec<String>,
    /// Whether each answer is correct.
    pub found: Vec<bool>,
}

/// The finished rows, by length and then by depth.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct PasskeyReport {
    /// The model's name.
    pub model: String,
    /// What was hidden and asked for.
    pub task: PasskeyTask,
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

impl PasskeyReport {
    /// Refuses a folder in which [`PasskeyReport::write`] would replace anything but an earlier,
    /// unedited report.
    pub fn check_folder(folder: &Path) -> crate::Result<()> {
        report::check_replaceable(&folder.join("passkey.csv"))?;
        report::check_replaceable(&folder.join("passkey.html"))
    }

    /// Writes `passkey.csv` and `passkey.html`, a heat map, into `folder`.
    pub fn write(&self, folder: &Path) -> crate::Result<()> {
        let mut csv = "length,depth,trials,correct,accuracy\n".to_owned();
        for row in &self.rows {
            let (length, depth, trials) = (row.length, row.depth, row.trials);
            csv += &format!(
                "{length},{depth},{trials},{},{}\n",
                row.correct, row.accuracy
            );
        }
        report::write(&folder.join("passkey.csv"), &csv)?;

        let mut page = Page::new("Passkey retrieval");
        page.element("p", &format!("Model: {}. Task: {}.", self.model, self.task));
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
            let PasskeyRow { length, depth, .. } = row;
            for (key, answer, found) in itertools::izip!(&row.keys, &row.answers, &row.found) {
                if !found {
                    let miss = format!("Length {length}, depth {depth}, key {key}: {answer:?}");
                    page.element("p", &miss);
                }
            }
        }
        report::write(&folder.join("passkey.html"), page.finish())
    }

    fn grid(&self, shade: impl Fn(f64) -> &'static str) -> Vec<Vec<String>> {
        let mut header = vec!["length".to_owned()];
        header.extend(self.depths.iter().map(|depth| format!("depth {depth}")));
        let mut grid = vec![header];
        for rows in self.rows.chunks(self.depths.len()) {
            let mut line = vec![rows[0].length.to_string()];
            for row in rows {
                let shade = shade(row.accuracy);
                line.push(format!("{shade}{}/{}", row.correct, row.trials));
            }
            // An interruption can leave the last line unfinished.
            line.resize(grid[0].len(), String::new());
            grid.push(line);
        }
        grid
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
