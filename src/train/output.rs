//! Everything that rank 0 writes during a run.

use super::manifest::Manifest;
use super::metrics::MetricsFile;
use super::prepare::Prepared;
use super::rollout;
use super::settings::Export;
use super::setup::Setup;
use super::state::States;
use super::step_log::StepLog;
use crate::error::{Result, Setting, ensure, invalid};

pub(super) struct Output {
    pub(super) states: States,
    pub(super) metrics: MetricsFile,
    pub(super) samples: Option<StepLog>,
}

impl Output {
    /// Checks that any saved run agrees with this one and can go on, and only then changes a file.
    pub(super) fn open(setup: &Setup, prepared: &Prepared) -> Result<Self> {
        let Setup { job, watcher, .. } = *setup;
        let (identity, layout) = (&prepared.identity, &prepared.layout);
        match &setup.saved {
            Some(saved) => saved.check(&job.out, identity)?,
            None => Manifest::write(job, prepared.model.name(), identity)?,
        }
        let states = States::open(&job.out, setup.format, layout, watcher)?;
        let progress = states.latest.as_ref().map(|save| &save.progress);
        let step = progress.map_or(0, |progress| progress.step);
        let steps = prepared.plan.steps;
        ensure!(
            step <= steps,
            "the saved run is at step {step}, past {} {steps}"; Setting::Steps
        );
        if prepared.plan.export != Export::Last
            && let Some((best, _)) = progress.and_then(|progress| progress.best)
            && best != step
            && let Err(error) = states.verified(best, layout)
        {
            return Err(invalid!(
                "the save of step {best}, which is the best, cannot be used ({error}); {} last goes on without it";
                Setting::Export
            ));
        }
        if let Some(held_out) = &prepared.held_out_rows {
            held_out.write(&job.out)?;
        }
        if let Some(warning) = prepared.workload.disk_warning(&job.out) {
            watcher.note(&warning);
        }
        // A resume that logs no samples must still cut back those of the run so far.
        let (path, logs_samples) = (job.out.join(rollout::FILE), setup.settings.log_samples);
        let samples = (logs_samples || path.exists()).then(|| StepLog::open(path, step, |_| {}));
        Ok(Self {
            states,
            samples: samples.transpose()?,
            metrics: MetricsFile::open(&job.out, step)?,
        })
    }
}
