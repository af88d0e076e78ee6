//! Results go to stdout; notes and progress go to stderr. Neither may panic when its reader has
//! gone.

use std::cell::{Cell, RefCell};
use std::fmt::Display;
use std::io::{self, IsTerminal, Write};
use std::time::{Duration, Instant};

use indicatif::{HumanDuration, ProgressBar, ProgressStyle};
use rotary_lm::{Diagnostic, Error, Result, Task, Watcher};
use serde::Serialize;

use crate::{process, settings};

/// How often progress is written where stderr is a file or a pipe.
const LOG_INTERVAL: Duration = Duration::from_secs(10);

#[derive(Default)]
pub struct Terminal {
    /// Set on every rank but the first.
    pub quiet: Cell<bool>,
    progress: RefCell<Option<Progress>>,
    output_error: RefCell<Option<io::Error>>,
}

struct Progress {
    task: Task,
    total: u64,
    /// It clears itself when it is dropped.
    bar: ProgressBar,
    /// How much was done already when the bar was made.
    done_before: u64,
    logged: Instant,
}

/// The error for flags or input that the program refuses.
pub fn invalid(message: impl Into<Diagnostic>) -> Error {
    Error::Invalid(message.into())
}

/// `text` with each control character that a terminal would obey written as JSON writes it.
fn escaped(text: &str) -> String {
    let mut safe = String::with_capacity(text.len());
    for c in text.chars() {
        if c.is_control() && c != '\n' && c != '\t' {
            safe += &format!("\\u{:04x}", u32::from(c));
        } else {
            safe.push(c);
        }
    }
    safe
}

impl Terminal {
    /// Writes a text that is itself the result, so a file or a pipe gets it exactly.
    pub fn print(&self, text: impl Display) {
        if io::stdout().is_terminal() {
            self.print_escaped(&text.to_string());
        } else {
            self.write(text);
        }
    }

    /// Writes a text for a person to read, wherever it goes.
    pub fn print_escaped(&self, text: &str) {
        self.write(escaped(text));
    }

    /// Writes to stdout at once. A failure is kept for [`Terminal::output_result`], and stops the
    /// work in hand.
    fn write(&self, text: impl Display) {
        let mut out = io::stdout().lock();
        if let Err(error) = self.beside_bar(|| write!(out, "{text}").and_then(|()| out.flush())) {
            self.output_error.borrow_mut().get_or_insert(error);
        }
    }

    pub fn print_json(&self, value: &impl Serialize) {
        let text = serde_json::to_string(value).expect("results have only string keys");
        self.print_escaped(&(text + "\n"));
    }

    pub fn report(&self, value: &(impl Serialize + Display), json: bool) {
        self.clear_progress();
        if json {
            self.print_json(value)
        } else {
            self.print_escaped(&value.to_string())
        }
    }

    /// A reader that has seen enough, such as `head`, is no failure.
    pub fn output_result(&self) -> Result<()> {
        match self.output_error.take() {
            Some(error) if error.kind() != io::ErrorKind::BrokenPipe => {
                Err(invalid(format!("cannot write the output: {error}")))
            }
            _ => Ok(()),
        }
    }

    pub fn error(&self, error: &Diagnostic) {
        let error = error.spelled(settings::flag);
        self.clear_progress();
        let _ = io::stderr().write_all(escaped(&format!("error: {error}\n")).as_bytes());
    }

    pub fn clear_progress(&self) {
        self.progress.take();
    }

    fn beside_bar<T>(&self, write: impl FnOnce() -> T) -> T {
        match &*self.progress.borrow() {
            Some(progress) => progress.bar.suspend(write),
            None => write(),
        }
    }
}

impl Watcher for Terminal {
    fn note(&self, message: &str) {
        if !self.quiet.get() {
            let _ = self.beside_bar(|| writeln!(io::stderr(), "{}", escaped(message)));
        }
    }

    fn advise(&self, message: &Diagnostic) {
        self.note(&message.spelled(settings::flag));
    }

    fn advance(&self, task: Task, done: u64, total: u64, detail: &str) {
        if done >= total || self.quiet.get() {
            return self.clear_progress();
        }
        let mut current = self.progress.borrow_mut();
        current.take_if(|progress| (progress.task, progress.total) != (task, total));
        let style = || ProgressStyle::with_template("{bar:24} {wide_msg}").expect("it is valid");
        let progress = current.get_or_insert_with(|| Progress {
            task,
            total,
            bar: ProgressBar::new(total).with_style(style()),
            done_before: done,
            logged: Instant::now(),
        });
        let mebibytes =
            |verb: &str| format!("{verb} {}/{} MiB", done >> 20, total.div_ceil(1 << 20));
        let mut parts = vec![match task {
            Task::Download => mebibytes("downloading"),
            Task::Tokenize => mebibytes("tokenizing"),
            Task::Train => format!("step {done}/{total}"),
            Task::LearnTokenizer => "learning the tokenizer".to_owned(),
            Task::Export => format!("tensor {done}/{total}"),
            Task::Generate => format!("prompt {done}/{total}"),
            _ => format!("token {done}/{total}"),
        }];
        parts.extend((!detail.is_empty()).then(|| escaped(detail)));
        if done > progress.done_before {
            let ratio = (total - done) as f64 / (done - progress.done_before) as f64;
            let left = progress.bar.elapsed().mul_f64(ratio);
            parts.push(format!("{} left", HumanDuration(left)));
        }
        if io::stderr().is_terminal() {
            progress.bar.set_message(parts.join(", "));
            progress.bar.set_position(done);
        } else if progress.logged.elapsed() > LOG_INTERVAL {
            progress.logged = Instant::now();
            let _ = writeln!(io::stderr(), "{}", parts.join(", "));
        }
    }

    fn interrupted(&self) -> bool {
        process::signal().is_some() || self.output_error.borrow().is_some()
    }
}
