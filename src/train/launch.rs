//! Running a job.

use std::time::Instant;

use burn::tensor::Device;

use super::dry_run::{DryRun, dry_run};
use super::folder::{self, RunFolder};
use super::job::TrainJob;
use super::prepare::prepare;
use super::ranks::Ranks;
use super::report::TrainReport;
use super::run::Run;
use crate::error::Result;
use crate::watcher::Watcher;

impl TrainJob {
    /// Trains in this process alone. `device` need not have autodiff turned on.
    pub fn run(&self, device: &Device, watcher: &dyn Watcher) -> Result<TrainReport> {
        self.run_among(&Ranks::alone(), device, watcher)
    }

    /// Trains as one of several processes, each of which makes this call. After an error, call
    /// [`Ranks::abort`].
    pub fn run_among(
        &self,
        ranks: &Ranks,
        device: &Device,
        watcher: &dyn Watcher,
    ) -> Result<TrainReport> {
        let started = Instant::now();
        self.config.training.check()?;
        let mut folder = None;
        let mut scratch = std::env::temp_dir();
        if ranks.rank() == 0 {
            folder = Some(RunFolder::claim(self)?);
            scratch.clone_from(&self.out);
        }
        let device = device.clone().without_autodiff();
        let prepared = prepare(self, ranks, &scratch, &device, watcher)?;
        Run::begin(self, prepared, folder, ranks, watcher, started)?.finish()
    }

    /// Reads the data and times one batch, to say what the run would need. Nothing is written to
    /// `out`.
    pub fn dry_run(&self, device: &Device, watcher: &dyn Watcher) -> Result<DryRun> {
        self.config.training.check()?;
        folder::check_usable(self)?;
        let device = device.clone().without_autodiff();
        let scratch = std::env::temp_dir();
        let prepared = prepare(self, &Ranks::alone(), &scratch, &device, watcher)?;
        dry_run(self, prepared)
    }
}
