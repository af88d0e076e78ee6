//! The end of a run: which step's weights are its result, writing them, and the report.

use std::iter::zip;

use burn::module::Module;

use super::{Run, with_saved_weights};
use crate::error::{Result, diagnostic};
use crate::eval::Estimate;
use crate::train::objective::{ACCURACY, MARGIN};
use crate::train::save::{Progress, Save};
use crate::train::state::Exported;
use crate::train::{Ending, Export, Start, TrainReport};

impl Run<'_> {
    pub(super) fn export(
        mut self,
        resumed_from_step: usize,
        ending: Ending,
    ) -> Result<TrainReport> {
        let last = self.progress.clone();
        let mut best = last.best;
        // A validation at an early end counts for this result, and not for the rest of the run.
        if let Some(loss) = last.valid_loss
            && last.step > 0
            && best.is_none_or(|(_, best)| loss < best)
        {
            best = Some((last.step, loss));
        }
        // A run that was resumed from an earlier save may have ended before the folder's result.
        let saved = self.output.as_ref().and_then(|output| output.states.result);
        let later = saved.filter(|saved| saved.reached > last.step && ending != Ending::Finished);
        let mut model = None;
        let result = if let Some(later) = self.ranks.share(0, &later)? {
            self.watcher
                .note("the folder's result is from a later step than this, so it stays");
            Progress {
                step: later.step,
                ..Progress::default()
            }
        } else {
            let result = self.write_result(best.map_or(last.step, |(step, _)| step))?;
            if let Start::Model(given) = &self.setup.job.start {
                let mut decoder = self.model.decoder.valid();
                // The run's compute dtype was for training.
                decoder.set_compute(given.decoder.compute());
                decoder.set_cache_dtype(given.decoder.cache_dtype());
                model = Some(self.model.clone().with_decoder(decoder)?);
            }
            result
        };

        let mut sample_answers = Vec::new();
        if ending == Ending::Finished {
            // The result is saved by now, so an error here is only a warning.
            match self.samples.after(&self.model, self.watcher) {
                Ok(answers) => sample_answers = answers,
                Err(error) => self.watcher.advise(
                    &diagnostic!("warning: the result cannot answer: {}"; error.diagnostic()),
                ),
            }
        }
        Ok(TrainReport {
            steps: last.step,
            planned_steps: self.plan.steps,
            resumed_from_step,
            train_loss: last.train_loss,
            valid_loss: result.valid_loss,
            first_valid_loss: self.first_valid_loss,
            last_valid_loss: last.valid_loss,
            margin: last.train_metrics.get(MARGIN),
            accuracy: last.train_metrics.get(ACCURACY),
            valid_margin: result.valid_metrics.get(MARGIN),
            valid_accuracy: result.valid_metrics.get(ACCURACY),
            metrics: last.train_metrics,
            valid_metrics: result.valid_metrics,
            best_valid_loss: best.map(|(_, loss)| loss),
            exported_step: result.step,
            tokens_per_second: self.clock.tokens_per_second(),
            ending,
            out: self.setup.job.out.to_string_lossy().into_owned().into(),
            sample_answers,
            evaluation: None,
            answer_kind: self.answer_kind,
            held_out: self.held_out,
            model,
            is_exported: self.is_exported,
        })
    }

    /// Gives every rank the weights of the result, writes them, and returns what is known of their
    /// step.
    fn write_result(&mut self, best: usize) -> Result<Progress> {
        let save = self.better_save(best)?;
        let chosen = save.as_ref().map_or(&self.progress, |save| &save.progress);
        let result = self.ranks.share(0, chosen)?;
        let reached = self.progress.step;
        if result.step != reached {
            let last = self.model.decoder.clone();
            self.model.decoder = with_saved_weights(last, save.as_ref(), &self.layout, self.ranks)?;
        }
        if let Some(output) = &mut self.output
            && self.is_exported
        {
            let step = result.step;
            self.model
                .write_result(&self.setup.job.out, self.settings.save_dtype)?;
            output.states.record_result(Exported { reached, step })?;
        }
        // The other ranks wait here until the files are written.
        self.ranks.share(0, &result)
    }

    /// On rank 0, the save of the `best` validated step, if that is the result and not the last step.
    fn better_save(&self, best: usize) -> Result<Option<Save>> {
        let is_candidate = self.plan.export != Export::Last && best != self.progress.step;
        let Some(output) = self.output.as_ref().filter(|_| is_candidate) else {
            return Ok(None);
        };
        let save = output.states.verified(best, &self.layout)?;
        // A paired t-test at 95% over the parts of the validation data tells a better step from a
        // luckier one.
        let parts = zip(&self.progress.valid_parts, &save.progress.valid_parts);
        let is_better = || Estimate::of(parts.map(|(last, best)| last - best)).is_positive();
        Ok((self.plan.export == Export::Best || is_better()).then_some(save))
    }
}
