//! The training loop. It takes batches from a [`BatchSource`], and losses and metrics from an
//! [`Objective`](super::Objective).

mod log_samples;
mod result;
mod score;
mod step;
mod validate;

use std::ops::ControlFlow;
use std::path::PathBuf;
use std::time::Instant;

use burn::tensor::Device;

use super::clock::Clock;
use super::folder::{self, RunFolder};
use super::identity::check_agreement;
use super::job::TrainJob;
use super::manifest::Manifest;
use super::metrics::Line;
use super::optimizer::Optimizer;
use super::output::Output;
use super::parameters::{self, Layout};
use super::plan::Plan;
use super::prepare::{Prepared, prepare};
use super::ranks::Ranks;
use super::report::{Ending, TrainReport};
use super::samples::Samples;
use super::save::{self, MEANS, Progress, Save, VARIANCES, WEIGHTS};
use super::settings::Training;
use super::setup::Setup;
use super::source::{BatchSource, Batches, Item};
use super::step_log::StepLog;
use crate::data::{AnswerKind, HeldOut};
use crate::error::{Diagnostic, Error, Result, Setting, invalid};
use crate::model::Decoder;
use crate::pretrained::Pretrained;
use crate::watcher::{StepMetrics, Watcher};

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
        self.check()?;
        let (_lock, saved, scratch) = if ranks.rank() == 0 {
            let folder = RunFolder::claim(self, watcher)?;
            (Some(folder), Manifest::read(&self.out)?, self.out.clone())
        } else {
            (None, None, std::env::temp_dir())
        };
        let setup = Setup::new(self, ranks.share(0, &saved)?, ranks, device, watcher);
        let prepared = prepare(&setup, &scratch)?;
        let is_scored = self.evaluate
            && ranks.rank() == 0
            && self.config.training.max_time.is_none()
            && prepared.source.data().sampling.is_none();
        let held_out = prepared
            .held_out_rows
            .as_ref()
            .map(HeldOut::count)
            .filter(|_| is_scored);
        let mut report = Run::begin(&setup, prepared)?.finish()?;
        if let Some(count) = held_out {
            report.evaluation = score::evaluate_result(&setup, &report, count);
        }
        Ok(report)
    }
}

struct Run<'a> {
    setup: &'a Setup<'a>,
    settings: &'a Training,
    ranks: &'a Ranks,
    watcher: &'a dyn Watcher,
    model: Pretrained,
    layout: Layout,
    optimizer: Optimizer,
    source: Box<dyn BatchSource>,
    plan: Plan,
    progress: Progress,
    /// The names of the objective's metrics, in an order that all ranks share.
    metric_names: Vec<String>,
    samples: Samples,
    held_out: Option<PathBuf>,
    answer_kind: Option<AnswerKind>,
    /// The validation loss of the starting model, if this call has measured it.
    first_valid_loss: Option<f64>,
    is_exported: bool,
    /// Rank 0 alone writes.
    output: Option<Output>,
    clock: Clock,
    has_time_to_validate: bool,
    /// What this rank's source failed with. The run ends as if it was interrupted, and then returns this.
    failure: Option<Diagnostic>,
}

impl<'a> Run<'a> {
    /// Checks that the ranks and any saved run agree with this one, and loads the saved state.
    fn begin(setup: &'a Setup, prepared: Prepared) -> Result<Self> {
        let Setup { ranks, watcher, .. } = *setup;
        check_agreement(setup, &prepared.identity, &prepared.plan)?;
        let output = (ranks.rank() == 0).then(|| Output::open(setup, &prepared));
        let output = output.transpose()?;
        let Prepared {
            mut model,
            mut source,
            mut plan,
            layout,
            workload,
            ..
        } = prepared;
        let items = if source.data().sampling.is_some() {
            "prompts"
        } else {
            "sequences"
        };
        watcher.note(&format!(
            "{} steps of {} {items}, training {} parameters at a rate of {}",
            plan.steps, plan.items_per_step, workload.trainable, plan.lr
        ));

        let save = output
            .as_ref()
            .and_then(|output| output.states.latest.as_ref());
        let progress = save.map(|save| save.progress.clone()).unwrap_or_default();
        let mut progress = ranks.share(0, &progress)?;
        let in_f16 = model.decoder.computes_in_f16();
        progress.loss_scale = in_f16.then(|| progress.loss_scale.unwrap_or_default());

        // These two need the starting weights, which a resume replaces below.
        let mut samples = Samples::default();
        if output.is_some() && setup.settings.max_time.is_none() {
            samples = Samples::before(&model, source.data(), setup.job.sample_answers, watcher)?;
        }
        source.begin(setup, &model.decoder, &mut || {
            plan.items_from(progress.step)
        })?;

        let mut optimizer = Optimizer::new(&model.decoder);
        if progress.step > 0 {
            watcher.note(&format!("resuming from step {}", progress.step));
            model.decoder = with_saved_weights(model.decoder, save, &layout, ranks)?;
            save::load(save, MEANS, &layout, &mut optimizer.means, ranks)?;
            save::load(save, VARIANCES, &layout, &mut optimizer.variances, ranks)?;
        }
        Ok(Self {
            setup,
            settings: setup.settings,
            ranks,
            watcher,
            model,
            layout,
            optimizer,
            source,
            plan,
            progress,
            metric_names: Vec::new(),
            samples,
            held_out: prepared.held_out,
            answer_kind: prepared.answer_kind,
            first_valid_loss: None,
            is_exported: prepared.is_exported,
            output,
            clock: Clock::new(setup.started, workload.state_bytes()),
            has_time_to_validate: true,
            failure: None,
        })
    }

    fn finish(mut self) -> Result<TrainReport> {
        let resumed_from_step = self.progress.step;
        // Under a time limit, the time goes to training and not to a baseline.
        let wants_baseline =
            resumed_from_step == 0 && self.plan.eval_every > 0 && self.settings.max_time.is_none();
        // An interrupt may have come between a step and its validation.
        if wants_baseline || (self.validation_is_due() && self.progress.valid_loss.is_none()) {
            self.validate_and_log()?;
            self.save_if_best()?;
            self.first_valid_loss = self.progress.valid_loss.filter(|_| wants_baseline);
        }
        let ending = loop {
            let (ending, save_is_due) = self.should_stop();
            match ending {
                Some(ending) => break ending,
                None if save_is_due => self.save()?,
                None => {}
            }
            let mut gradient = match self.gradient()? {
                ControlFlow::Continue(gradient) => gradient,
                ControlFlow::Break(ending) => {
                    self.has_time_to_validate = false;
                    break ending;
                }
            };
            if self.has_overflowed(&gradient)? {
                continue;
            }
            self.log_rollouts(std::mem::take(&mut gradient.rollouts))?;
            let metrics;
            (self, metrics) = self.update(gradient);
            if self.validation_is_due() {
                self.validate()?;
            }
            self.log(metrics)?;
            if self.progress.step.is_multiple_of(self.settings.save_every) {
                self.save()?;
            } else {
                self.save_if_best()?;
            }
        };
        if ending != Ending::Interrupted
            && self.has_time_to_validate
            && self.progress.valid_loss.is_none()
        {
            self.validate_and_log()?;
        }
        let (failure, step) = (self.failure.take(), self.progress.step);
        // With nothing learnt, the folder is left free for a command that has been put right.
        let is_new = step == 0 && self.setup.saved.is_none() && self.ranks.size() == 1;
        if let Some(failure) = failure.clone().filter(|_| is_new) {
            drop(self.output);
            return folder::clear(&self.setup.job.out).and(Err(Error::Invalid(failure)));
        }
        self.save()?;
        let report = self.export(resumed_from_step, ending)?;
        match failure {
            Some(failure) => Err(invalid!(
                "{}. The run is saved at step {step}; fix that, and go on with {}"; failure, Setting::Resume
            )),
            None => Ok(report),
        }
    }

    fn is_interrupted(&self) -> bool {
        self.watcher.interrupted() || self.failure.is_some()
    }

    /// What some items give, unless the run [is interrupted](Run::is_interrupted) meanwhile. A source fails
    /// with [`Error::Invalid`] where the weights are sound, as when a check dies, so the run can be saved.
    fn batches(&mut self, items: &[(Item, u64)]) -> Result<Option<Batches>> {
        let (items, seeds): (Vec<Item>, Vec<u64>) = items.iter().copied().unzip();
        match self
            .source
            .batches(&self.model, &items, &seeds, self.watcher)
        {
            Err(Error::Interrupted) => {}
            Err(Error::Invalid(message)) => self.failure = Some(message),
            other => return other.map(Some),
        }
        Ok(None)
    }

    /// Whether the plan has a validation after the latest step.
    fn validation_is_due(&self) -> bool {
        let step = self.progress.step;
        step > 0 && (step.is_multiple_of(self.plan.eval_every) || step == self.plan.steps)
    }

    /// Whether to end, and whether the clock calls for a save. Every rank gets the same answer.
    fn should_stop(&self) -> (Option<Ending>, bool) {
        let end = self
            .clock
            .end_after_another_step(self.source.data().valid_inputs());
        let late = self.settings.max_time.is_some_and(|limit| end > limit);
        let due = self.output.is_some() && self.clock.since_save() > self.settings.save_interval;
        let [interrupted, late, due] = self.ranks.any([self.is_interrupted(), late, due]);

        let ending = if self.progress.step == self.plan.steps {
            Some(Ending::Finished)
        } else if interrupted {
            Some(Ending::Interrupted)
        } else if late {
            Some(Ending::TimeLimit)
        } else {
            None
        };
        (ending, due)
    }

    /// This rank's share of some items.
    fn own<T>(&self, items: impl IntoIterator<Item = T>) -> Vec<T> {
        items
            .into_iter()
            .skip(self.ranks.rank())
            .step_by(self.ranks.size())
            .collect()
    }

    /// Reports the latest step and its validation. `training` is empty if no step was just taken.
    fn log(&mut self, training: StepMetrics) -> Result<()> {
        let line = Line::new(training, &self.progress);
        self.watcher.metrics(&line.summary);
        self.watcher
            .named_metrics(self.progress.step, &line.metrics, &line.valid_metrics);
        match &mut self.output {
            Some(output) => output.metrics.add(line),
            None => Ok(()),
        }
    }

    fn save_if_best(&mut self) -> Result<()> {
        match self.progress.best {
            Some((best, _)) if best == self.progress.step => self.save(),
            _ => Ok(()),
        }
    }

    fn save(&mut self) -> Result<()> {
        let began = Instant::now();
        if let Some(output) = &mut self.output {
            // A viewer or a backup program may hold the chart or an old save, and the run needs neither.
            let warn =
                |what: &str, error: Error| self.watcher.note(&format!("warning: {what}: {error}"));
            if self.progress.step > 0 {
                output.metrics.flush()?;
                if let Err(error) = output.metrics.draw() {
                    warn("the chart was not redrawn", error);
                }
                output.samples.iter().try_for_each(StepLog::flush)?;
            }
            let weights = parameters::values(&self.model.decoder);
            let Optimizer { means, variances } = &self.optimizer;
            output
                .states
                .save(&self.progress, &self.layout, [&weights, means, variances])?;
            if let Err(error) = output.states.remove_old_saves(&self.progress) {
                warn("an old save was not removed", error);
            }
        }
        self.clock.record_save(began.elapsed().as_secs_f64());
        Ok(())
    }
}

/// Rank 0 has the save.
fn with_saved_weights(
    model: Decoder,
    save: Option<&Save>,
    layout: &Layout,
    ranks: &Ranks,
) -> Result<Decoder> {
    let mut weights = parameters::values(&model);
    save::load(save, WEIGHTS, layout, &mut weights, ranks)?;
    let mut weights = weights.into_iter();
    Ok(parameters::update(model, |old, _| {
        weights.next().unwrap_or(old)
    }))
}
