//! How long jobs report to their caller. The library itself never prints.

use crate::error::{Error, Result};

/// Receives notes and progress, and can stop a job. `()` is the watcher that does nothing.
pub trait Watcher {
    /// Something that a user should read: a warning, a conversion, a summary.
    fn note(&self, _message: &str) {}

    /// `done` of `total` units of `task` are finished. `detail` is a few words on the latest unit.
    fn advance(&self, _task: Task, _done: u64, _total: u64, _detail: &str) {}

    /// Whether to stop at the next safe point. A job that has results by then keeps them.
    fn interrupted(&self) -> bool {
        false
    }
}

impl Watcher for () {}

/// The kind of work that [`Watcher::advance`] reports on.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Task {
    /// Bytes of one file.
    Download,
    /// Bytes of data.
    Tokenize,
    /// Tokens.
    Score,
    /// Prompts.
    Generate,
    /// Optimizer steps.
    Train,
}

impl dyn Watcher + '_ {
    /// A safe point for a job that has nothing to keep.
    pub(crate) fn check(&self) -> Result<()> {
        if self.interrupted() {
            Err(Error::Interrupted)
        } else {
            Ok(())
        }
    }
}
