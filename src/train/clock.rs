//! How long the parts of a run take, to end it in time and to report its speed. Durations are in
//! seconds.

use std::time::{Duration, Instant};

use crate::error::{Diagnostic, Error, Result, Setting, invalid};
use crate::watcher::{Task, Watcher};

/// Bytes a second that a save is taken to reach, until one has been timed.
const DISK_SPEED: f64 = 200e6;

pub(super) struct Clock {
    started: Instant,
    saved: Instant,
    last_step: f64,
    last_validation: Option<f64>,
    longest_save: f64,
    in_steps: f64,
    tokens: f64,
}

impl Clock {
    pub(super) fn new(started: Instant, state_bytes: u64) -> Self {
        Self {
            started,
            saved: started,
            last_step: 0.0,
            last_validation: None,
            longest_save: 0.1 + state_bytes as f64 / DISK_SPEED,
            in_steps: 0.0,
            tokens: 0.0,
        }
    }

    pub(super) fn record_step(&mut self, seconds: f64, tokens: f64) {
        self.last_step = seconds;
        self.in_steps += seconds;
        self.tokens += tokens;
    }

    pub(super) fn record_validation(&mut self, seconds: f64) {
        self.last_validation = Some(seconds);
    }

    pub(super) fn record_save(&mut self, seconds: f64) {
        self.longest_save = self.longest_save.max(seconds);
        self.saved = Instant::now();
    }

    pub(super) fn since_save(&self) -> f64 {
        self.saved.elapsed().as_secs_f64()
    }

    pub(super) fn tokens_per_second(&self) -> f64 {
        self.tokens / self.in_steps.max(1e-9)
    }

    /// How long the run would have lasted after one more batch of this many seconds, a save and the
    /// export.
    pub(super) fn end_after_another_batch(&self, seconds: f64) -> f64 {
        self.started.elapsed().as_secs_f64() + 1.2 * seconds + 1.5 * self.longest_save
    }

    /// How long the run would have lasted after one more step, a validation, a save and the export.
    pub(super) fn end_after_another_step(&self, valid_tokens: usize) -> f64 {
        // A forward pass is under half of a step. The export is the size of a third of a save.
        let per_token = 0.5 * self.in_steps / self.tokens.max(1.0);
        let validation = self
            .last_validation
            .unwrap_or(valid_tokens as f64 * per_token);
        self.end_after_another_batch(self.last_step + validation)
    }
}

/// Work that takes no longer than this is let through, so a short limit still gets a result.
pub(super) const GRACE: Duration = Duration::from_secs(3);

/// When a run must end. It applies the time limit to the work before the first step.
#[derive(Clone, Copy, Default)]
pub(super) struct Deadline(Option<Instant>);

impl Deadline {
    /// A limit of 0 asks for the result of a saved run with no more steps, however long that takes.
    pub(super) fn new(started: Instant, limit: Option<f64>) -> Self {
        let limit = limit.filter(|&seconds| seconds > 0.0);
        let limit = limit.and_then(|seconds| Duration::try_from_secs_f64(seconds).ok());
        Self(limit.and_then(|limit| started.checked_add(limit)))
    }

    /// Runs `work` with a watcher that also interrupts it at the deadline. `what` is for the error.
    pub(super) fn bound<T>(
        self,
        what: &str,
        watcher: &dyn Watcher,
        work: impl FnOnce(&dyn Watcher) -> Result<T>,
    ) -> Result<T> {
        let end = self.0.map(|end| end.max(Instant::now() + GRACE));
        match work(&Bounded { watcher, end }) {
            Err(Error::Interrupted) if !watcher.interrupted() => Err(invalid!(
                "the time ran out while {what}, before the first step; raise {}"; Setting::MaxTime
            )),
            result => result,
        }
    }
}

struct Bounded<'a> {
    watcher: &'a dyn Watcher,
    end: Option<Instant>,
}

impl Watcher for Bounded<'_> {
    fn note(&self, message: &str) {
        self.watcher.note(message);
    }

    fn advise(&self, message: &Diagnostic) {
        self.watcher.advise(message);
    }

    fn advance(&self, task: Task, done: u64, total: u64, detail: &str) {
        self.watcher.advance(task, done, total, detail);
    }

    fn interrupted(&self) -> bool {
        self.watcher.interrupted() || self.end.is_some_and(|end| Instant::now() > end)
    }
}
