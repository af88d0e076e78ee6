//! One step: its batches' gradients, their sum over all ranks, and the update.

use std::ops::ControlFlow;
use std::time::Instant;

use burn::tensor::Tensor;

use super::Run;
use crate::error::{Error, Result};
use crate::train::gradients::GradientSum;
use crate::train::loss_scale::LossScale;
use crate::train::optimizer;
use crate::train::report::Ending;
use crate::train::rollout::Rollout;
use crate::train::save::{Progress, not_finite};
use crate::train::source::Item;
use crate::train::tally::{Tally, describe};
use crate::watcher::{StepMetrics, Task};

/// A step's gradient and loss, over all ranks.
pub(super) struct Gradient {
    /// One entry per parameter, to be divided by `divisor`.
    sums: Vec<Tensor<1>>,
    divisor: f64,
    norm: f64,
    tally: Tally,
    began: Instant,
    /// The answers that this rank sampled for it.
    pub(super) rollouts: Vec<Rollout>,
}

impl Run<'_> {
    /// The next step's gradient. A step of several batches is given up between two of them if the
    /// run must end, and a resume takes it again.
    pub(super) fn gradient(&mut self) -> Result<ControlFlow<Ending, Gradient>> {
        let began = Instant::now();
        let settings = self.settings;
        let step = self.progress.step;
        let items = self.plan.items(step);
        let seeds = self.plan.sampling_seeds(Some(step), items.len());
        let items = self.own(items.into_iter().map(Item::Train).zip(seeds));
        let batches = items.chunks(settings.batch_size);
        let count = batches.len();
        let loss_scale = self.progress.loss_scale.map_or(1.0, |own| own.scale);
        let mut sum = GradientSum::new(loss_scale);
        let mut tally = Tally::default();
        let mut rollouts = Vec::new();
        let mut interrupted = false;
        let mut late = false;
        for (done, items) in batches.enumerate() {
            if done > 0 {
                let detail = format!("batch {done}/{count} of the next");
                self.watcher
                    .advance(Task::Train, step as u64, self.plan.steps as u64, &detail);
                let end = self
                    .clock
                    .end_after_another_batch(began.elapsed().as_secs_f64() / done as f64);
                interrupted = self.watcher.interrupted();
                late = settings.max_time.is_some_and(|limit| end > limit);
            }
            if interrupted || late {
                break;
            }
            let Some(given) = self.batches(items)? else {
                interrupted = true;
                break;
            };
            tally.absorb(&given.tally);
            given
                .skipped
                .iter()
                .for_each(|batch| tally.add_skipped(batch));
            rollouts.extend(given.rollouts);
            for batch in &given.batches {
                let seed = self.plan.dropout_seed(step);
                let tokens = Some(batch.dropout_keys.as_slice().into());
                let model = self.model.decoder.with_dropout_by(seed, tokens);
                let loss = sum.add(&model, batch, &*self.setup.objective, settings.recompute)?;
                tally.add(loss, batch)?;
            }
        }
        self.model.decoder.check_files()?;
        tally.sum_over_ranks(&mut self.metric_names, self.ranks)?;
        match self.ranks.any([interrupted, late]) {
            [true, _] => return Ok(ControlFlow::Break(Ending::Interrupted)),
            [_, true] => return Ok(ControlFlow::Break(Ending::TimeLimit)),
            _ => {}
        }
        let sums = sum.total(&self.model.decoder, self.ranks);
        let divisor = tally.count * loss_scale;
        Ok(ControlFlow::Continue(Gradient {
            norm: optimizer::norm(&sums) / divisor,
            sums,
            divisor,
            tally,
            began,
            rollouts,
        }))
    }

    /// Whether the gradient overflowed f16, so that the step must be taken again. This adjusts the
    /// loss scale either way. Any other value that is not finite is an error.
    pub(super) fn has_overflowed(&mut self, gradient: &Gradient) -> Result<bool> {
        let step = self.progress.step + 1;
        if !gradient.tally.mean_loss().is_finite() {
            return Err(self.not_finite("the loss", step));
        }
        if gradient.norm.is_finite() {
            self.progress.loss_scale = self.progress.loss_scale.map(LossScale::after_good_step);
            return Ok(false);
        }
        let lower = self.progress.loss_scale.and_then(LossScale::after_overflow);
        let lower = lower.ok_or_else(|| self.not_finite("the gradient", step))?;
        self.watcher.note(&format!(
            "step {step}: the gradient overflowed f16, so it is taken again with a loss scale of {}",
            lower.scale
        ));
        self.progress.loss_scale = Some(lower);
        Ok(true)
    }

    pub(super) fn not_finite(&self, what: &str, step: usize) -> Error {
        if self.progress.loss_scale.is_some() {
            self.watcher
                .note("this model's values may be too large for f16; compute in f32, or in bf16 if the device has it");
        }
        not_finite(what, step)
    }

    pub(super) fn update(mut self, gradient: Gradient) -> (Self, StepMetrics) {
        let Gradient {
            sums, norm, tally, ..
        } = gradient;
        let settings = self.settings;
        let step = self.progress.step + 1;
        let rate = self.plan.rate(step - 1);
        let scale = optimizer::clip(norm, settings.clip_norm) / gradient.divisor;
        self.model.decoder =
            self.optimizer
                .step(self.model.decoder, (sums, scale), step, rate, settings);

        let loss = tally.mean_loss();
        self.progress = Progress {
            step,
            train_loss: Some(loss),
            train_metrics: tally.mean_metrics(),
            best: self.progress.best,
            loss_scale: self.progress.loss_scale,
            ..Progress::default()
        };
        let seconds = gradient.began.elapsed().as_secs_f64();
        self.clock.record_step(seconds, tally.tokens);
        let metrics = StepMetrics {
            train_loss: Some(loss),
            lr: Some(rate),
            grad_norm: Some(norm),
            tokens_per_second: Some(tally.tokens / seconds),
            ..StepMetrics::default()
        };
        let described = describe(loss, &self.progress.train_metrics);
        let detail = format!(
            "{described}, {:.0} tokens/s",
            self.clock.tokens_per_second()
        );
        self.watcher
            .advance(Task::Train, step as u64, self.plan.steps as u64, &detail);
        (self, metrics)
    }
}
