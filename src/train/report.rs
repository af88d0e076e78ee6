//! What a training run did.

use std::path::PathBuf;

use serde::Serialize;

/// Why a run ended. In each case its state is saved and its result exported.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum Ending {
    /// Every step was taken.
    Finished,
    /// Another step would have passed [`Training::max_time`](crate::Training::max_time).
    TimeLimit,
    /// The [`Watcher`](crate::Watcher) asked to stop.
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
    /// The mean loss per validation target, at the last step. Absent without validation data or
    /// after an interrupt.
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

impl std::fmt::Display for TrainReport {
    fn fmt(&self, f: &mut std::fmt::Formatter) -> std::fmt::Result {
        write!(f, "step {} of {}", self.steps, self.planned_steps)?;
        for (name, loss) in [
            ("training", self.train_loss),
            ("validation", self.valid_loss),
        ] {
            if let Some(loss) = loss {
                write!(f, ", {name} loss {loss:.4}")?;
            }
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
