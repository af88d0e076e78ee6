//! Training from scratch, fully or with LoRA: the settings, the loop, and a run folder that survives a kill.

mod config;
mod estimate;
mod folder;
mod gradients;
mod metrics;
mod optimizer;
mod parameters;
mod plan;
mod prepare;
mod ranks;
mod run;
mod settings;
mod state;

use std::path::PathBuf;
use std::time::Instant;

use burn::tensor::Device;
use serde::Serialize;

pub use config::{ModelShape, TokenizerChoice, TrainConfig};
pub use estimate::DryRun;
pub use ranks::Ranks;
pub use settings::{Export, Schedule, Training};

use crate::error::Result;
use crate::pretrained::LoadOptions;
use crate::watcher::Watcher;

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

/// Why a run ended. In each case its state is saved and its result exported.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum Ending {
    /// Every step was taken.
    Finished,
    /// Another step would have passed [`Training::max_time`].
    TimeLimit,
    /// The [`Watcher`] asked to stop.
    Interrupted,
}

/// What a run did.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct TrainReport {
    /// The steps taken so far, before a resume too.
    pub steps: usize,
    /// The steps of the whole run.
    pub planned_steps: usize,
    /// The step that this call started from: 0 for a new run.
    pub resumed_from_step: usize,
    /// The last step's mean loss per target.
    pub train_loss: Option<f64>,
    /// The mean loss per validation target, at the last step. Absent without validation data or after an interrupt.
    pub valid_loss: Option<f64>,
    /// The lowest validation loss so far.
    pub best_valid_loss: Option<f64>,
    /// The step whose weights are at the folder's top level.
    pub exported_step: usize,
    /// Input tokens over all ranks, per second spent in steps.
    pub tokens_per_second: f64,
    /// Why it ended.
    pub ending: Ending,
    /// The run's folder.
    pub out: PathBuf,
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

    /// Trains in this process alone. `device` need not have autodiff turned on.
    pub fn run(&self, device: &Device, watcher: &dyn Watcher) -> Result<TrainReport> {
        self.run_among(&Ranks::alone(), device, watcher)
    }

    /// Trains as one of several processes, each of which makes this call. After an error, call [`Ranks::abort`].
    pub fn run_among(
        &self,
        ranks: &Ranks,
        device: &Device,
        watcher: &dyn Watcher,
    ) -> Result<TrainReport> {
        let started = Instant::now();
        self.config.training.check()?;
        let folder = (ranks.rank() == 0)
            .then(|| folder::RunFolder::claim(self))
            .transpose()?;
        let scratch = folder
            .as_ref()
            .map_or_else(std::env::temp_dir, |_| self.out.clone());
        let prepared = prepare::prepare(
            self,
            ranks,
            &scratch,
            &device.clone().without_autodiff(),
            watcher,
        )?;
        run::Run::begin(self, prepared, folder, ranks, watcher, started)?.finish()
    }

    /// Reads the data and times one batch, to say what the run would need. Nothing is written to `out`.
    pub fn dry_run(&self, device: &Device, watcher: &dyn Watcher) -> Result<DryRun> {
        self.config.training.check()?;
        folder::check_usable(self)?;
        let device = device.clone().without_autodiff();
        estimate::dry_run(
            self,
            prepare::prepare(
                self,
                &Ranks::alone(),
                &std::env::temp_dir(),
                &device,
                watcher,
            )?,
        )
    }
}

impl std::fmt::Display for TrainReport {
    fn fmt(&self, f: &mut std::fmt::Formatter) -> std::fmt::Result {
        write!(f, "step {} of {}", self.steps, self.planned_steps)?;
        for (name, loss) in [
            ("training", self.train_loss),
            ("validation", self.valid_loss),
        ] {
            loss.map_or(Ok(()), |loss| write!(f, ", {name} loss {loss:.4}"))?;
        }
        if self.steps > self.resumed_from_step {
            write!(f, ", {:.0} tokens/s", self.tokens_per_second)?;
        }
        writeln!(
            f,
            "\nthe weights of step {} are in {}",
            self.exported_step,
            self.out.display()
        )?;
        if self.ending == Ending::Finished {
            Ok(())
        } else {
            writeln!(f, "stopped early; the same command with --resume goes on")
        }
    }
}
