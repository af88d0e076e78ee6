//! A user's program as a check. It reads a line of JSON for each answer, and prints a line with a number.

use std::io::{BufRead, BufReader, Read, Write};
use std::iter::from_fn;
use std::path::Path;
use std::process::{Child, Command, Stdio};
use std::sync::mpsc::{self, Receiver, RecvTimeoutError, Sender};
use std::thread;
use std::time::{Duration, Instant};

use super::Attempt;
use crate::error::{Result, ensure, excerpt, invalid};
use crate::watcher::Watcher;

/// How long a program may take over one score.
const PATIENCE: Duration = Duration::from_secs(60);
/// How long it may take to end after its input has.
const LAST_WORDS: Duration = Duration::from_secs(2);
/// How long a line too many is waited for, while its input stays open.
const PAUSE: Duration = Duration::from_millis(5);
/// The most bytes of one line that are kept.
const LONGEST_LINE: u64 = 4096;

/// The program and its arguments. Quotes group words as in a shell, and nothing else is special. The name of
/// a file needs no quotes.
pub(super) fn words(line: &str) -> Result<Vec<String>> {
    if Path::new(line).is_file() {
        return Ok(vec![line.to_owned()]);
    }
    // On Windows, a backslash separates folders.
    let escaped = if cfg!(windows) {
        line.replace('\\', "\\\\")
    } else {
        line.to_owned()
    };
    let words = shlex::split(&escaped).filter(|words| !words.is_empty());
    words.ok_or_else(|| invalid!("a quote is left open in the command {:?}", excerpt(line)))
}

/// Dropping it ends its input, and kills the process unless it then ends by itself.
pub(super) struct Program {
    name: String,
    child: Child,
    /// Without this, its input has ended.
    input: Option<Sender<String>>,
    lines: Receiver<String>,
    has_scored: bool,
}

impl Program {
    pub(super) fn start(words: &[String]) -> Result<Self> {
        let name = &words[0];
        let mut command = Command::new(name);
        command
            .args(&words[1..])
            // Python would otherwise hold back what it prints to a pipe.
            .env("PYTHONUNBUFFERED", "1")
            .stdin(Stdio::piped())
            .stdout(Stdio::piped());
        let mut child = command.spawn().map_err(|error| {
            invalid!(
                "the check {name:?} cannot be started: {error}; give its path, as in command:./check.py, or its \
                 interpreter, as in 'command:python3 check.py'"
            )
        })?;
        let mut output = BufReader::new(child.stdout.take().expect("it is piped"));
        let (sender, lines) = mpsc::sync_channel(1);
        thread::spawn(move || {
            let next_line = || {
                let mut line = Vec::new();
                let len = output
                    .by_ref()
                    .take(LONGEST_LINE)
                    .read_until(b'\n', &mut line)
                    .ok()?;
                (len > 0).then(|| String::from_utf8_lossy(&line).trim().to_owned())
            };
            from_fn(next_line).try_for_each(|line| sender.send(line))
        });
        let mut stdin = child.stdin.take().expect("it is piped");
        let (input, texts) = mpsc::channel::<String>();
        // A program that stops reading shows that by the scores which it does not print.
        thread::spawn(move || {
            texts
                .iter()
                .try_for_each(|text| stdin.write_all(text.as_bytes()))
        });
        Ok(Self {
            name: excerpt(words.join(" ")),
            child,
            input: Some(input),
            lines,
            has_scored: false,
        })
    }

    /// If these are the last attempts, its input ends after them, so it need not flush its output.
    pub(super) fn score(
        &mut self,
        attempts: &[Attempt],
        are_last: bool,
        watcher: &dyn Watcher,
    ) -> Result<Vec<f64>> {
        if self.has_scored {
            self.check_is_silent(Duration::ZERO, watcher)?;
        }
        self.has_scored = true;
        let line = |attempt| serde_json::json!(attempt).to_string() + "\n";
        if let Some(input) = &self.input {
            let _ = input.send(attempts.iter().map(line).collect());
        }
        self.input.take_if(|_| are_last);

        let name = &self.name;
        let mut scores = Vec::new();
        for attempt in attempts {
            let fault = match self.next_line(PATIENCE, watcher)? {
                Ok(line) => match line.parse::<f64>() {
                    Ok(score) if score.is_finite() => {
                        scores.push(score);
                        continue;
                    }
                    _ => format!("printed {:?}, which is not a finite number,", excerpt(line)),
                },
                Err(RecvTimeoutError::Timeout) => {
                    let hint = if are_last {
                        ""
                    } else {
                        " (it must flush its output after each line)"
                    };
                    format!("printed no score in {} s{hint}", PATIENCE.as_secs())
                }
                Err(RecvTimeoutError::Disconnected) => "ended with no score".to_owned(),
            };
            let (answer, prompt) = (excerpt(attempt.answer), excerpt(attempt.prompt));
            return Err(invalid!(
                "the check {name:?} {fault} for the answer {answer:?} to {prompt:?}"
            ));
        }
        self.check_is_silent(if are_last { LAST_WORDS } else { PAUSE }, watcher)?;
        Ok(scores)
    }

    /// A line too many would give each later score to the wrong answer.
    fn check_is_silent(&self, patience: Duration, watcher: &dyn Watcher) -> Result<()> {
        let line = self.next_line(patience, watcher)?.unwrap_or_default();
        ensure!(
            line.is_empty(),
            "the check {:?} printed more lines than there are answers; write anything else to stderr",
            self.name
        );
        Ok(())
    }

    fn next_line(
        &self,
        patience: Duration,
        watcher: &dyn Watcher,
    ) -> Result<Result<String, RecvTimeoutError>> {
        let began = Instant::now();
        loop {
            let line = self
                .lines
                .recv_timeout(patience.min(Duration::from_millis(100)));
            watcher.check()?;
            if line != Err(RecvTimeoutError::Timeout) || began.elapsed() > patience {
                return Ok(line);
            }
        }
    }
}

impl Drop for Program {
    fn drop(&mut self) {
        self.input = None;
        let began = Instant::now();
        while matches!(self.child.try_wait(), Ok(None)) && began.elapsed() < LAST_WORDS {
            let _ = self.lines.try_recv();
            thread::sleep(PAUSE);
        }
        let _ = self.child.kill();
        let _ = self.child.wait();
    }
}
