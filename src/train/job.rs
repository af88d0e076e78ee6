//! The description of a training run.

use std::path::PathBuf;

use super::config::TrainConfig;
use crate::pretrained::LoadOptions;

/// Which weights a run starts from, and which it changes.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub enum Start {
    /// Random weights, shaped by the config's `model` and `tokenizer`.
    Scratch,
    /// A frozen model under a new adapter, or under the one that the options name. The result is an adapter.
    Lora(LoadOptions),
    /// Every weight of a model. The result is a model.
    Full(LoadOptions),
}

/// One training run.
///
/// ```no_run
/// use rotary_lm::{Backend, LoadOptions, Start, TrainJob};
///
/// let start = Start::Lora(LoadOptions::new("HuggingFaceTB/SmolLM2-135M-Instruct"));
/// let mut job = TrainJob::new(start, "chats.jsonl", "runs/mine");
/// job.config.training.epochs = Some(3);
/// let report = job.run(&Backend::Auto.open()?.device, &())?;
/// println!("validation loss {:?}", report.valid_loss);
/// # Ok::<(), rotary_lm::Error>(())
/// ```
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct TrainJob {
    /// The weights to start from.
    pub start: Start,
    /// A data file or a folder of them.
    pub data: PathBuf,
    /// The run's folder, which ends up with the result at its top level.
    pub out: PathBuf,
    /// The settings.
    pub config: TrainConfig,
    /// Goes on from `out` if it holds a run. Without this, such a folder is refused.
    pub resume: bool,
}

impl TrainJob {
    /// A job with the default settings. [`Start::Scratch`] also needs `config.model`.
    pub fn new(start: Start, data: impl Into<PathBuf>, out: impl Into<PathBuf>) -> Self {
        Self {
            start,
            data: data.into(),
            out: out.into(),
            config: TrainConfig::default(),
            resume: false,
        }
    }
}
