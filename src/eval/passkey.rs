//! Passkey retrieval: can the model repeat a number that is buried in filler?

use std::fmt;
use std::path::Path;

use burn::config::Config;
use rand::rngs::ChaCha8Rng;
use rand::{RngExt, SeedableRng};
use serde::Serialize;

use crate::error::{At, ensure};
use crate::files;
use crate::generate::{FinishReason, GenerateConfig};
use crate::pretrained::Pretrained;
use crate::report::{self, Page};
use crate::watcher::{Task, Watcher};

const OPENING: &str = "This text holds a secret number. Keep it in mind.";
/// What comes before the key. Without the `#`, a base model goes on to say what a pass key is, and
/// not which.
const CUE: &str = " The pass key is #";
const FILLER: [&str; 4] = [
    " The river runs to the sea.",
    " The mill wheel turns.",
    " Clouds pass over the hill.",
    " The day goes on.",
];
const QUESTION: &str = "\nWhat is the pass key?";

/// Settings for [`Pretrained::passkey`].
#[derive(Config, Debug)]
#[non_exhaustive]
pub struct PasskeyConfig {
    /// Tokens in a prompt and its answer. The default is a quarter, half and all of the model's
    /// length, up to 8192.
    pub lengths: Option<Vec<usize>>,
    /// Where the key goes, from 0 at the start of the filler to 1 at its end.
    #[config(default = "vec![0.1, 0.5, 0.9]")]
    pub depths: Vec<f64>,
    /// Keys to try for each length and depth.
    #[config(default = 3)]
    pub trials: usize,
    /// Chooses the keys, which are the same for each length and depth.
    #[config(default = 0)]
    pub seed: u64,
    /// Skips the chat template.
    #[config(default = false)]
    pub raw: bool,
}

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
    #[serde(skip)]
    depths: Vec<f64>,
}

impl Pretrained {
    /// Runs the trials. If the watcher interrupts, the rows finished so far are returned.
    pub fn passkey(
        &self,
        config: &PasskeyConfig,
        watcher: &dyn Watcher,
    ) -> crate::Result<PasskeyReport> {
        let chat = !config.raw && self.tokenizer.template().is_some();
        // A chat model answers in a sentence, and a base model only finishes ours.
        let generate = GenerateConfig::new().with_max_tokens(if chat { 32 } else { 8 });
        let shortest = self.passkey_prompt("10000", 0, 0.0, chat)?.len() + generate.max_tokens;
        let lengths = config.lengths.clone().unwrap_or_else(|| {
            let mut lengths = [4, 2, 1]
                .map(|part| (self.reach.min(8192) / part).max(shortest + 8))
                .to_vec();
            lengths.dedup();
            lengths
        });
        ensure!(
            (1..=10_000).contains(&config.trials),
            "the number of trials must be from 1 to 10000"
        );
        ensure!(
            !lengths.is_empty() && !config.depths.is_empty(),
            "there must be at least one length and one depth"
        );
        for depth in &config.depths {
            ensure!(
                (0.0..=1.0).contains(depth),
                "a depth is a fraction from 0 to 1, not {depth}"
            );
        }
        for length in &lengths {
            ensure!(
                (shortest..=1 << 22).contains(length),
                "a length must be from {shortest} to 4194304 tokens, not {length}"
            );
        }
        self.warn_if_past(lengths.iter().copied().max().unwrap_or(0), watcher);

        let mut generator = ChaCha8Rng::seed_from_u64(config.seed);
        let keys: Vec<String> = (0..config.trials)
            .map(|_| generator.random_range(10_000..100_000).to_string())
            .collect();
        let mut done = 0;
        let total = (lengths.iter().sum::<usize>() * config.depths.len() * keys.len()) as u64;
        let mut report = PasskeyReport {
            model: self.name().to_owned(),
            rows: Vec::new(),
            complete: false,
            depths: config.depths.clone(),
        };
        for (&length, &depth) in lengths
            .iter()
            .flat_map(|length| config.depths.iter().map(move |depth| (length, depth)))
        {
            let mut answers = Vec::new();
            let mut prompt_tokens = 0;
            for key in &keys {
                let prompt =
                    self.longest_passkey_prompt(key, length - generate.max_tokens, depth, chat)?;
                prompt_tokens = prompt.len();
                let answer = self
                    .generate(
                        &[prompt],
                        &generate,
                        &mut |_, _| {},
                        &OnlyInterrupts(watcher),
                    )?
                    .remove(0);
                if answer.finish_reason == FinishReason::Interrupted {
                    return Ok(report);
                }
                answers.push(answer.text);
                done += length as u64;
                watcher.advance(
                    Task::Score,
                    done,
                    total,
                    &format!("length {length}, depth {depth}"),
                );
            }
            let numbers = |answer: &str| {
                answer
                    .split(|c: char| !c.is_ascii_digit())
                    .map(str::to_owned)
                    .collect::<Vec<_>>()
            };
            let correct = keys
                .iter()
                .zip(&answers)
                .filter(|(key, answer)| numbers(answer).contains(key))
                .count();
            let trials = keys.len();
            let keys = keys.clone();
            let accuracy = correct as f64 / trials as f64;
            report.rows.push(PasskeyRow {
                length,
                depth,
                prompt_tokens,
                trials,
                correct,
                accuracy,
                keys,
                answers,
            });
        }
        Ok(PasskeyReport {
            complete: true,
            ..report
        })
    }

    fn passkey_prompt(
        &self,
        key: &str,
        sentences: usize,
        depth: f64,
        chat: bool,
    ) -> crate::Result<Vec<u32>> {
        let filler = |range: std::ops::Range<usize>| {
            range.map(|i| FILLER[i % FILLER.len()]).collect::<String>()
        };
        let at = (sentences as f64 * depth).round() as usize;
        let text = format!(
            "{OPENING}{}{CUE}{key}.{}{QUESTION}",
            filler(0..at),
            filler(at..sentences)
        );
        if chat {
            self.prompt(&text, None)
        } else {
            self.tokenizer.encode(&format!("{text}{CUE}"))
        }
    }

    /// The prompt with the most filler that fits in `limit` tokens.
    fn longest_passkey_prompt(
        &self,
        key: &str,
        limit: usize,
        depth: f64,
        chat: bool,
    ) -> crate::Result<Vec<u32>> {
        let prompt = |sentences| self.passkey_prompt(key, sentences, depth, chat);
        let bare = prompt(0)?.len();
        let per_round = prompt(FILLER.len())?.len().saturating_sub(bare).max(1);
        let mut sentences = (limit.saturating_sub(bare) / per_round + 1) * FILLER.len();
        loop {
            let tokens = prompt(sentences)?;
            if tokens.len() <= limit || sentences == 0 {
                return Ok(tokens);
            }
            sentences -= 1;
        }
    }
}

/// Keeps each trial from repeating the warning about length.
struct OnlyInterrupts<'a>(&'a dyn Watcher);

impl Watcher for OnlyInterrupts<'_> {
    fn interrupted(&self) -> bool {
        self.0.interrupted()
    }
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
                .filter(|(key, answer)| !answer.contains(*key))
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
