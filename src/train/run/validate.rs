//! The loss on the validation data.

use std::time::Instant;

use burn::module::Module;

use super::Run;
use crate::error::Result;
use crate::train::clock::GRACE;
use crate::train::objective::Prediction;
use crate::train::source::Item;
use crate::train::tally::{Tally, describe};
use crate::watcher::StepMetrics;

impl Run<'_> {
    /// Validates and records the loss, unless there is no data, or an interrupt or the time limit comes first.
    pub(super) fn validate(&mut self) -> Result<()> {
        let began = Instant::now();
        let model = self.model.decoder.valid();
        let step = self.progress.step;
        let (count, part_count) = (self.source.data().valid.len(), self.plan.valid_parts);
        let part_of = |index: usize| index * part_count / count;
        let mut parts = vec![Tally::default(); part_count];
        let seeds = self.plan.sampling_seeds(None, count);
        let mut is_late = false;
        let own = self.own(0..count);
        let by_part = own.chunk_by(|&a, &b| part_of(a) == part_of(b));
        for indices in by_part.flat_map(|part| part.chunks(self.settings.batch_size)) {
            is_late = began.elapsed() > GRACE
                && self.settings.max_time.is_some_and(|limit| {
                    limit > 0.0 && self.clock.end_after_another_batch(0.0) > limit
                });
            if self.is_interrupted() || is_late {
                break;
            }
            let items = Vec::from_iter(
                indices
                    .iter()
                    .map(|&index| (Item::Valid(index), seeds[index])),
            );
            let Some(given) = self.batches(&items)? else {
                break;
            };
            let part = &mut parts[part_of(indices[0])];
            part.absorb(&given.tally);
            for batch in &given.batches {
                let prediction = Prediction::in_run(&model, batch)?;
                part.add(self.setup.objective.loss(&prediction)?, batch)?;
            }
        }
        let mut tally = Tally::default();
        for part in &mut parts {
            part.sum_over_ranks(&mut self.metric_names, self.ranks)?;
            tally.absorb(part);
        }
        let [interrupted, is_late] = self.ranks.any([self.is_interrupted(), is_late]);
        if is_late {
            self.watcher.note(&format!(
                "step {step}: there is no time to finish the validation"
            ));
            self.has_time_to_validate = false;
        }
        if tally.count == 0.0 || interrupted || is_late {
            return Ok(());
        }
        let loss = tally.mean_loss();
        if !loss.is_finite() {
            return Err(self.not_finite("the validation loss", step));
        }
        self.progress.valid_metrics = tally.mean_metrics();
        let described = describe(loss, &self.progress.valid_metrics);
        self.watcher
            .note(&format!("step {step}: validation {described}"));
        if self.validation_is_due() && self.progress.best.is_none_or(|(_, best)| loss < best) {
            self.progress.best = Some((step, loss));
        }
        self.progress.valid_loss = Some(loss);
        if parts.len() > 1 {
            self.progress.valid_parts = parts.iter().map(Tally::mean_loss).collect();
        }
        self.clock.record_validation(began.elapsed().as_secs_f64());
        Ok(())
    }

    pub(super) fn validate_and_log(&mut self) -> Result<()> {
        self.validate()?;
        if self.progress.valid_loss.is_some() {
            self.log(StepMetrics::default())?;
        }
        Ok(())
    }
}
