//! Holding the work before the first step to a run's time limit.

use std::time::{Duration, Instant};

use crate::error::{Error, Result, invalid};
use crate::watcher::{Task, Watcher};

/// Work that takes no longer than this is let through, so a short limit still gets a result.
const GRACE: Duration = Duration::from_secs(3);

/// When a run must end.
#[derive(Clone, Copy)]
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
                "the time ran out while {what}, before the first step; raise `max_time`"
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

    fn advance(&self, task: Task, done: u64, total: u64, detail: &str) {
        self.watcher.advance(task, done, total, detail);
    }

    fn interrupted(&self) -> bool {
        self.watcher.interrupted() || self.end.is_some_and(|end| Instant::now() > end)
    }
}
