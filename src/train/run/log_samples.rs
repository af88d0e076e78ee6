//! Showing and logging the answers that a step sampled.

use super::Run;
use crate::error::Result;
use crate::train::rollout::{self, Rollout};

/// Answers are shown at the first step, and about this many times after it.
const SHOWINGS: usize = 10;

impl Run<'_> {
    /// `own` are this rank's answers for the step that is about to be taken.
    pub(super) fn log_rollouts(&mut self, own: Vec<Rollout>) -> Result<()> {
        let step = self.progress.step + 1;
        let is_shown = step == 1 || step.is_multiple_of(self.plan.steps.div_ceil(SHOWINGS));
        if is_shown && let Some(shown) = rollout::show(&own) {
            self.watcher
                .note(&format!("step {step}: sampled answers\n{shown}"));
        }
        if !self.settings.log_samples {
            return Ok(());
        }
        for rank in 0..self.ranks.size() {
            let theirs = self.ranks.share(rank, &own)?;
            if let Some(log) = self
                .output
                .as_mut()
                .and_then(|output| output.samples.as_mut())
            {
                theirs
                    .iter()
                    .try_for_each(|rollout| log.add(&rollout.line(step)))?;
            }
        }
        Ok(())
    }
}
