//! How long jobs report to their caller. The library itself never prints.

use std::fmt;

use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};

use crate::error::Diagnostic;
#[cfg(any(feature = "text", feature = "hub"))]
use crate::error::{Error, Result};

/// Receives notes and progress, and can stop a job. `()` is the watcher that does nothing.
pub trait Watcher {
    /// Something that a user should read: a warning, a conversion, a summary.
    fn note(&self, _message: &str) {}

    /// A note that names settings. Implement it to show them under your own names.
    fn advise(&self, message: &Diagnostic) {
        self.note(message);
    }

    /// `done` of `total` units of `task` are finished. `detail` is a few words on the latest unit.
    fn advance(&self, _task: Task, _done: u64, _total: u64, _detail: &str) {}

    /// A training run's metrics: after each step, and after a validation that stands alone, such as
    /// that at step 0.
    fn metrics(&self, _metrics: &StepMetrics) {}

    /// The objective's own metrics over the step and over any validation, straight after each call
    /// of [`Watcher::metrics`].
    fn named_metrics(&self, _step: usize, _training: &NamedMetrics, _validation: &NamedMetrics) {}

    /// Whether to stop at the next safe point. A job that has results by then keeps them.
    fn interrupted(&self) -> bool {
        false
    }
}

impl Watcher for () {}

/// The metrics of one training step. They are also a line of the run's `metrics.jsonl`.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct StepMetrics {
    /// The steps taken so far.
    pub step: usize,
    /// The step's mean loss per target, or per pair.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub train_loss: Option<f64>,
    /// That of the validation data, where the step was followed by a validation.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub valid_loss: Option<f64>,
    /// The mean margin of the step's preferences, in nats.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub margin: Option<f64>,
    /// The share of them whose margin is above zero.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub accuracy: Option<f64>,
    /// The mean margin of the validation data.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub valid_margin: Option<f64>,
    /// The accuracy on the validation data.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub valid_accuracy: Option<f64>,
    /// The step's learning rate.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub lr: Option<f64>,
    /// The norm of all gradients together, before clipping.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub grad_norm: Option<f64>,
    /// The step's input tokens over all ranks, per second.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub tokens_per_second: Option<f64>,
}

/// The means of the metrics that an objective reports, in the order in which it gave them.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(transparent)]
pub struct NamedMetrics(Map<String, Value>);

impl NamedMetrics {
    /// The metric of this name.
    pub fn get(&self, name: &str) -> Option<f64> {
        self.0.get(name)?.as_f64()
    }

    /// Each name with its value.
    pub fn iter(&self) -> impl Iterator<Item = (&str, f64)> {
        let entries = self.0.iter();
        entries.filter_map(|(name, value)| Some((name.as_str(), value.as_f64()?)))
    }

    /// Whether there are none.
    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// A metric's value, for a person to read.
    pub(crate) fn figure(value: f64) -> String {
        let decimals = if value.abs() < 0.1 { 4 } else { 2 };
        format!("{value:.decimals$}")
    }
}

/// JSON cannot hold a value that is not finite, so those are left out.
impl FromIterator<(String, f64)> for NamedMetrics {
    fn from_iter<T: IntoIterator<Item = (String, f64)>>(entries: T) -> Self {
        let finite = entries.into_iter().filter(|(_, value)| value.is_finite());
        Self(finite.map(|(name, value)| (name, value.into())).collect())
    }
}

/// A metric whose name ends in `accuracy` is shown as a percentage.
impl fmt::Display for NamedMetrics {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let shown = self.iter().map(|(name, value)| match value {
            _ if name.ends_with("accuracy") => format!("{name} {:.0}%", 100.0 * value),
            _ => format!("{name} {}", Self::figure(value)),
        });
        f.write_str(&Vec::from_iter(shown).join(", "))
    }
}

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
    /// Learning a BPE tokenizer. It is one unit, since how far it has come is not known.
    LearnTokenizer,
    /// Tensors.
    Export,
}

#[cfg(any(feature = "text", feature = "hub"))]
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
