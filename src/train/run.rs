//! The training loop.

use std::time::Instant;

use burn::module::Module;

use super::clock::Clock;
use super::folder::RunFolder;
use super::gradients::GradientSum;
use super::identity::{Identity, differences};
use super::metrics::Metrics;
use super::optimizer::{self, Optimizer};
use super::plan::Plan;
use super::prepare::Prepared;
use super::rows::{Rows, inputs};
use super::state::{MEANS, Progress, States, VARIANCES, WEIGHTS, not_finite};
use super::{Ending, Export, Ranks, TrainJob, TrainReport, Training, parameters};
use crate::error::{Error, Result, ensure};
use crate::pretrained::Pretrained;
use crate::watcher::{StepMetrics, Task, Watcher};

pub(super) struct Run<'a> {
    settings: &'a Training,
    model: Pretrained,
    optimizer: Optimizer,
    data: Rows,
    plan: Plan,
    progress: Progress,
    states: States,
    /// Rank 0 alone writes.
    output: Option<(RunFolder, Metrics)>,
    ranks: &'a Ranks,
    watcher: &'a dyn Watcher,
    clock: Clock,
    out: &'a std::path::Path,
}

impl<'a> Run<'a> {
    /// Checks that the ranks and any saved run agree with this one, and loads the saved state.
    pub(super) fn begin(
        job: &'a TrainJob,
        Prepared {
            model,
            data,
            plan,
            identity,
            workload,
        }: Prepared,
        folder: Option<RunFolder>,
        ranks: &'a Ranks,
        watcher: &'a dyn Watcher,
        started: Instant,
    ) -> Result<Self> {
        let settings = &job.config.training;
        check_agreement(&identity, &plan, settings, ranks)?;
        let states = States::of(&job.out);
        let mut progress = Progress::default();
        let mut output = None;
        if let Some(folder) = folder {
            folder.record(model.name(), &job.data, &identity)?;
            progress = states.latest()?.unwrap_or_default();
            ensure!(
                progress.step <= plan.steps,
                "the saved run is at step {}, past --steps {}",
                progress.step,
                plan.steps
            );
            states.tidy(&progress)?;
            if let Some(warning) = workload.disk_warning(&folder.path) {
                watcher.note(&warning);
            }
            let metrics = Metrics::open(&folder.path, progress.step)?;
            output = Some((folder, metrics));
        }
        let progress = ranks.share(0, &progress)?;
        let steps = plan.steps;
        let trainable = workload.trainable;
        let rate = plan.lr;
        watcher.note(&format!(
            "{steps} steps of {} rows, training {trainable} parameters at a rate of {rate}",
            plan.rows_per_step
        ));

        let clock = Clock::new(started, workload.state_bytes());
        let optimizer = Optimizer::new(&model.decoder);
        let mut run = Self {
            settings,
            model,
            optimizer,
            data,
            plan,
            progress,
            states,
            output,
            ranks,
            watcher,
            clock,
            out: &job.out,
        };
        if let step @ 1.. = run.progress.step {
            watcher.note(&format!("resuming from step {step}"));
            run = run.with_weights_of(step, ranks)?;
            run.states
                .load(step, MEANS, &mut run.optimizer.means, ranks)?;
            run.states
                .load(step, VARIANCES, &mut run.optimizer.variances, ranks)?;
        }
        Ok(run)
    }

    pub(super) fn finish(mut self) -> Result<TrainReport> {
        let resumed_from_step = self.progress.step;
        // Under a time limit, the time goes to training and not to a baseline.
        if resumed_from_step == 0 && self.plan.eval_every > 0 && self.settings.max_time.is_none() {
            self.validate_and_log()?;
        }
        let ending = loop {
            let (ending, save_is_due) = self.should_stop();
            match ending {
                Some(ending) => break ending,
                None if save_is_due => self.save()?,
                None => {}
            }
            let mut figures;
            (self, figures) = self.step()?;
            let step = self.progress.step;
            if step.is_multiple_of(self.plan.eval_every) || step == self.plan.steps {
                figures.valid_loss = self.validate()?;
            }
            self.log(figures)?;
            if step.is_multiple_of(self.settings.save_every)
                || self.progress.best.is_some_and(|(best, _)| best == step)
            {
                self.save()?;
            }
        };
        if ending != Ending::Interrupted && self.progress.valid_loss.is_none() {
            self.validate_and_log()?;
        }
        self.save()?;

        let Progress {
            step,
            train_loss,
            valid_loss,
            best,
            ..
        } = self.progress;
        let exported_step = best
            .filter(|_| self.settings.export == Export::Best)
            .map_or(step, |(best, _)| best);
        if self.output.is_some() {
            if exported_step != step {
                self = self.with_weights_of(exported_step, &Ranks::alone())?;
            }
            self.model
                .write_result(self.out, self.settings.save_dtype)?;
        }
        Ok(TrainReport {
            steps: step,
            planned_steps: self.plan.steps,
            resumed_from_step,
            train_loss,
            valid_loss,
            best_valid_loss: best.map(|(_, loss)| loss),
            exported_step,
            tokens_per_second: self.clock.tokens_per_second(),
            ending,
            out: self.out.to_string_lossy().into_owned().into(),
        })
    }

    /// Whether to end, and whether the clock calls for a save. Every rank gets the same answer.
    fn should_stop(&self) -> (Option<Ending>, bool) {
        let valid_tokens = self.data.valid.iter().map(inputs).sum();
        let end = self.clock.end_after_another_step(valid_tokens);
        let late = self.settings.max_time.is_some_and(|limit| end > limit);
        let due = self.output.is_some() && self.clock.since_save() > self.settings.save_interval;
        let own = [self.watcher.interrupted(), late, due];
        let votes = self.ranks.sum(&own.map(f64::from));
        let [interrupted, late, due] = [0, 1, 2].map(|i| votes[i] > 0.0);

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

    /// This rank's share of some rows.
    fn own<T>(&self, rows: impl IntoIterator<Item = T>) -> Vec<T> {
        rows.into_iter()
            .skip(self.ranks.rank())
            .step_by(self.ranks.size())
            .collect()
    }

    fn step(mut self) -> Result<(Self, StepMetrics)> {
        let began = Instant::now();
        let settings = self.settings;
        let step = self.progress.step + 1;
        let rows = self.plan.rows(step - 1);
        let mut sum = GradientSum::default();
        let mut loss = 0.0;
        let mut targets = 0.0;
        let mut tokens = 0.0;
        for rows in self.own(rows).chunks(settings.batch_size) {
            let batch = self
                .data
                .training_batch(rows.iter().map(|&row| &self.data.train[row]));
            loss += sum.add(&self.model.decoder, &batch, settings.recompute)?;
            targets += batch.target_count as f64;
            tokens += batch.token_count as f64;
        }
        let totals = self.ranks.sum(&[loss, targets, tokens]);
        let loss = totals[0] / totals[1];
        let targets = totals[1];
        let tokens = totals[2];
        let grads = sum.total(&self.model.decoder, self.ranks);
        let norm = optimizer::norm(&grads) / targets;
        let rate = self.plan.rate(step - 1);
        if !loss.is_finite() {
            return Err(not_finite("the loss", step));
        }
        if !norm.is_finite() {
            return Err(not_finite("the gradient", step));
        }
        let scale = optimizer::clip(norm, settings.clip_norm) / targets;
        self.model.decoder =
            self.optimizer
                .step(self.model.decoder, (grads, scale), step, rate, settings);

        self.progress.step = step;
        self.progress.train_loss = Some(loss);
        self.progress.valid_loss = None;
        let seconds = began.elapsed().as_secs_f64();
        self.clock.record_step(seconds, tokens);
        let speed = self.clock.tokens_per_second();
        let detail = format!("loss {loss:.4}, {speed:.0} tokens/s");
        self.watcher
            .advance(Task::Train, step as u64, self.plan.steps as u64, &detail);
        let figures = StepMetrics {
            step,
            train_loss: Some(loss),
            valid_loss: None,
            lr: Some(rate),
            grad_norm: Some(norm),
            tokens_per_second: Some(tokens / seconds),
        };
        Ok((self, figures))
    }

    /// The validation loss, unless there is no such data or an interrupt came first.
    fn validate(&mut self) -> Result<Option<f64>> {
        let began = Instant::now();
        let model = self.model.decoder.valid();
        let step = self.progress.step;
        let mut loss = 0.0;
        let mut targets = 0.0;
        for rows in self
            .own(&self.data.valid)
            .chunks(self.settings.batch_size)
            .take_while(|_| !self.watcher.interrupted())
        {
            let batch = self.data.validation_batch(rows.iter().copied());
            loss += f64::from(
                model
                    .loss(&batch.inputs, &batch.targets, &batch.layout)?
                    .into_scalar::<f32>(),
            );
            targets += batch.target_count as f64;
        }
        let totals = self
            .ranks
            .sum(&[loss, targets, self.watcher.interrupted().into()]);
        if totals[1] == 0.0 || totals[2] > 0.0 {
            return Ok(None);
        }
        let loss = totals[0] / totals[1];
        if !loss.is_finite() {
            return Err(not_finite("the validation loss", step));
        }
        self.watcher
            .note(&format!("step {step}: validation loss {loss:.4}"));
        if step > 0 && self.progress.best.is_none_or(|(_, best)| loss < best) {
            self.progress.best = Some((step, loss));
        }
        self.progress.valid_loss = Some(loss);
        self.clock.record_validation(began.elapsed().as_secs_f64());
        Ok(Some(loss))
    }

    fn validate_and_log(&mut self) -> Result<()> {
        let Some(loss) = self.validate()? else {
            return Ok(());
        };
        self.log(StepMetrics {
            step: self.progress.step,
            valid_loss: Some(loss),
            ..StepMetrics::default()
        })
    }

    fn log(&mut self, figures: StepMetrics) -> Result<()> {
        self.watcher.metrics(&figures);
        match &mut self.output {
            Some((_, metrics)) => metrics.add(figures),
            None => Ok(()),
        }
    }

    fn save(&mut self) -> Result<()> {
        let began = Instant::now();
        if let Some((_, metrics)) = self.output.as_ref().filter(|_| self.progress.step > 0) {
            metrics.flush()?;
            let weights = parameters::values(&self.model.decoder);
            let Optimizer { means, variances } = &self.optimizer;
            self.states.save(
                &self.progress,
                [(WEIGHTS, &weights), (MEANS, means), (VARIANCES, variances)],
            )?;
        }
        self.clock.record_save(began.elapsed().as_secs_f64());
        Ok(())
    }

    fn with_weights_of(mut self, step: usize, ranks: &Ranks) -> Result<Self> {
        let mut weights = parameters::values(&self.model.decoder);
        self.states.load(step, WEIGHTS, &mut weights, ranks)?;
        let mut weights = weights.into_iter();
        self.model.decoder =
            parameters::update(self.model.decoder, |old, _| weights.next().unwrap_or(old));
        Ok(self)
    }
}

/// Ranks must agree on the result, and on every setting that decides when they next wait for each
/// other.
fn check_agreement(
    identity: &Identity,
    plan: &Plan,
    settings: &Training,
    ranks: &Ranks,
) -> Result<()> {
    let mut ours = identity.clone();
    ours.insert("steps".into(), plan.steps.into());
    ours.insert("eval_every".into(), plan.eval_every.into());
    ours.insert("save_every".into(), settings.save_every.into());
    ours.insert("batch_size".into(), settings.batch_size.into());
    let first = ranks.share(0, &ours)?;
    for rank in 1..ranks.size() {
        let lines = differences(
            &first,
            &ranks.share(rank, &ours)?,
            ["on rank 0", &format!("on rank {rank}")],
        );
        if !lines.is_empty() {
            return Err(Error::Invalid(format!(
                "the ranks disagree; give each the same model, data and flags:{lines}"
            )));
        }
    }
    Ok(())
}
