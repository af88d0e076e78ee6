//! Passkey retrieval: can the model find numbers that are buried in a long text?

mod report;
mod task;

use std::path::PathBuf;

use burn::config::Config;
use itertools::Itertools;

pub use report::{PasskeyReport, PasskeyRow};
pub use task::PasskeyTask;

use crate::error::{Error, Result, ensure};
use crate::generate::{Engine, EngineConfig, FinishReason, GenerateConfig, Request};
use crate::pretrained::Pretrained;
use crate::watcher::{Task, Watcher};

const FILLER: [&str; 4] = [
    " The river runs to the sea.",
    " The mill wheel turns.",
    " Clouds pass over the hill.",
    " The day goes on.",
];
/// How much of the data is read, in search of a text that is long enough.
const TOKENS_TO_SEARCH: usize = 1 << 18;
/// The least filler in a prompt whose length we choose, in tokens.
const LEAST_FILLER: usize = 8;

/// Settings for [`Pretrained::passkey`].
#[derive(Config, Debug)]
#[non_exhaustive]
pub struct PasskeyConfig {
    /// Tokens in a prompt and its answer. The default is a quarter, half and all of the model's
    /// length, or of twice that under self-extend, up to 8192.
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
    /// What to hide and ask for, if not a single key.
    pub task: Option<PasskeyTask>,
    /// A text to hide the keys in, of at least the greatest length. The default is a few sentences that
    /// repeat, among which a key stands out more.
    pub data: Option<PathBuf>,
}

impl PasskeyConfig {
    /// `shortest` is the length of a trial with no filler.
    fn check(&self, lengths: &[usize], shortest: usize) -> Result<()> {
        ensure!(
            (1..=10_000).contains(&self.trials),
            "the number of trials must be from 1 to 10000"
        );
        ensure!(
            !lengths.is_empty() && !self.depths.is_empty(),
            "there must be at least one length and one depth"
        );
        for depth in &self.depths {
            ensure!(
                (0.0..=1.0).contains(depth),
                "a depth is a fraction from 0 to 1, not {depth}"
            );
        }
        for length in lengths {
            ensure!(
                (shortest..=1 << 22).contains(length),
                "a length must be from {shortest} to 4194304 tokens, not {length}"
            );
        }
        Ok(())
    }
}

impl Pretrained {
    /// Runs the trials. If the watcher interrupts, the rows finished so far are returned.
    pub fn passkey(&self, config: &PasskeyConfig, watcher: &dyn Watcher) -> Result<PasskeyReport> {
        let task = config.task.unwrap_or_default();
        let chat = !config.raw && task.suits_chat() && self.tokenizer.template().is_some();
        let generate = GenerateConfig::new().with_max_tokens(task.answer_tokens(chat));
        let bare = task.trial(config.seed, 0, 0.0).prompt(self, &[], 0, chat)?;
        let shortest = bare.len() + generate.max_tokens;
        let lengths = config.lengths.clone().unwrap_or_else(|| {
            let longest = self.usual_length().min(8192);
            let lengths = [4, 2, 1].map(|part| (longest / part).max(shortest + LEAST_FILLER));
            lengths.into_iter().dedup().collect()
        });
        config.check(&lengths, shortest)?;
        let longest = lengths.iter().copied().max().unwrap_or(0);
        let text;
        let haystack = if let Some(data) = &config.data {
            // Files or records that are too short may come first.
            let limit = (TOKENS_TO_SEARCH / longest).max(16);
            let windows = self.whole_windows(data, None, longest, limit, watcher)?;
            text = format!("\n{}", self.tokenizer.decode(&windows[0])?);
            // A prompt has whole pieces, so they must be small beside the least room for them.
            let room = lengths.iter().min().map_or(0, |least| least - shortest);
            task::sentences(&text, (room / 2).clamp(16, 800))
        } else {
            FILLER.into_iter().cycle().take(longest / 4).collect()
        };
        if config.lengths.is_some() {
            self.warn_if_past(longest, watcher);
        }

        let mut trials = Trials {
            model: self,
            chat,
            generate,
            shortest,
            config,
            haystack,
            engine: Engine::new(self, EngineConfig::for_batches(1))?,
            done: 0,
            total: lengths.iter().sum::<usize>() * config.depths.len() * config.trials,
            watcher,
        };
        let mut report = PasskeyReport {
            model: self.name().to_owned(),
            task,
            rows: Vec::new(),
            complete: false,
            caveat: None,
            depths: config.depths.clone(),
        };
        match trials.fill(&mut report, &lengths) {
            Ok(()) | Err(Error::Interrupted) => Ok(report),
            Err(error) => Err(error),
        }
    }
}

struct Trials<'a> {
    model: &'a Pretrained,
    chat: bool,
    generate: GenerateConfig,
    /// The length of a trial with no filler.
    shortest: usize,
    config: &'a PasskeyConfig,
    haystack: Vec<&'a str>,
    /// Trials share the filler before their keys, which it reads once.
    engine: Engine,
    /// The progress, in tokens.
    done: usize,
    total: usize,
    watcher: &'a dyn Watcher,
}

impl Trials<'_> {
    fn fill(&mut self, report: &mut PasskeyReport, lengths: &[usize]) -> Result<()> {
        for &length in lengths {
            for &depth in &report.depths {
                report.rows.push(self.row(length, depth)?);
            }
        }
        report.complete = true;
        report.caveat = self.caveat(&report.rows)?;
        if let Some(caveat) = &report.caveat {
            self.watcher.note(caveat);
        }
        Ok(())
    }

    fn row(&mut self, length: usize, depth: f64) -> Result<PasskeyRow> {
        let model = self.model;
        let limit = length - self.generate.max_tokens;
        let watcher = OnlyInterrupts(self.watcher);
        let PasskeyConfig {
            task, seed, trials, ..
        } = *self.config;
        let (mut keys, mut answers, mut found) = (Vec::new(), Vec::new(), Vec::new());
        let mut prompt_tokens = 0;
        for index in 0..trials {
            let trial = task.unwrap_or_default().trial(seed, index, depth);
            let prompt = trial.prompt(model, &self.haystack, limit, self.chat)?;
            prompt_tokens = prompt.len();
            let request = Request::new(prompt, self.generate.clone());
            let mut completions = self
                .engine
                .complete(vec![request], &mut |_, _| {}, &watcher)?;
            let answer = completions.remove(0);
            if answer.finish_reason == FinishReason::Interrupted {
                return Err(Error::Interrupted);
            }
            found.push(trial.is_answered_by(&answer.text));
            keys.push(trial.keys.join(" "));
            answers.push(answer.text);
            self.done += length;
            let detail = format!("length {length}, depth {depth}");
            self.watcher
                .advance(Task::Score, self.done as u64, self.total as u64, &detail);
        }
        let correct = found.iter().filter(|&&own| own).count();
        Ok(PasskeyRow {
            length,
            depth,
            prompt_tokens,
            trials,
            correct,
            accuracy: correct as f64 / trials as f64,
            keys,
            answers,
            found,
        })
    }

    /// Why the misses among `rows` say nothing about length, if that is so. Where no row is inside
    /// the trained length, a short prompt is tried.
    fn caveat(&mut self, rows: &[PasskeyRow]) -> Result<Option<String>> {
        let (correct, trials) = tally(rows);
        if 2 * correct >= trials {
            return Ok(None);
        }
        let trained = self.model.decoder.config().trained_length();
        let shortest = self.shortest;
        if shortest > trained {
            return Ok(Some(format!(
                "this model cannot do the task inside its trained length of {trained} tokens: the shortest trial \
                 takes {shortest}"
            )));
        }
        let mut inside = Vec::from_iter(rows.iter().filter(|row| row.length <= trained).cloned());
        if inside.is_empty() {
            let length = trained.min(shortest + LEAST_FILLER);
            self.total += length * self.config.trials;
            inside.push(self.row(length, 0.5)?);
        }
        let (correct, trials) = tally(&inside);
        Ok((2 * correct < trials).then(|| {
            format!(
                "this model cannot do the task even inside its trained length of {trained} tokens, where it found \
                 {correct} of {trials} keys; a miss beyond that length shows nothing"
            )
        }))
    }
}

/// How many keys were found, and how many tried.
fn tally(rows: &[PasskeyRow]) -> (usize, usize) {
    let correct = rows.iter().map(|row| row.correct).sum();
    (correct, rows.iter().map(|row| row.trials).sum())
}

/// Keeps each trial from repeating the warning about length.
struct OnlyInterrupts<'a>(&'a dyn Watcher);

impl Watcher for OnlyInterrupts<'_> {
    fn interrupted(&self) -> bool {
        self.0.interrupted()
    }
}
