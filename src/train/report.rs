//! What a training run did.

use std::path::PathBuf;

use serde::Serialize;

use super::samples::SampleAnswer;
use super::tally::{describe, has_rewards};
use crate::data::AnswerKind;
use crate::eval::Evaluation;
use crate::pretrained::Pretrained;
use crate::watcher::NamedMetrics;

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
    /// The last step's mean loss.
    pub train_loss: Option<f64>,
    /// That of the validation data, with the weights of the result. Absent without such data, or if
    /// that step was not validated, as after an interrupt. Under GRPO it is the negated mean reward.
    pub valid_loss: Option<f64>,
    /// The same before the first step, if this call measured that.
    pub first_valid_loss: Option<f64>,
    /// The same at the last step.
    pub last_valid_loss: Option<f64>,
    /// The means of the objective's [metrics](crate::Loss::with_metric) over the last step.
    #[serde(skip_serializing_if = "NamedMetrics::is_empty")]
    pub metrics: NamedMetrics,
    /// Their means over the validation data, with the weights of the result.
    #[serde(skip_serializing_if = "NamedMetrics::is_empty")]
    pub valid_metrics: NamedMetrics,
    /// The entry `margin` of `metrics`, which under DPO is the mean margin in nats.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub margin: Option<f64>,
    /// The entry `accuracy`, which under DPO is the share of margins that are above zero.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub accuracy: Option<f64>,
    /// The entry `margin` of `valid_metrics`.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub valid_margin: Option<f64>,
    /// The entry `accuracy` of `valid_metrics`.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub valid_accuracy: Option<f64>,
    /// The lowest validation loss so far.
    pub best_valid_loss: Option<f64>,
    /// The step whose weights are the result.
    pub exported_step: usize,
    /// Input tokens over all ranks, per second spent in steps.
    pub tokens_per_second: f64,
    /// Why it ended.
    pub ending: Ending,
    /// The run's folder.
    pub out: PathBuf,
    /// Held-out prompts, if the job [asks for some](crate::TrainJob::sample_answers).
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub sample_answers: Vec<SampleAnswer>,
    /// The scores of the result and its base on the held-out records, if the job
    /// [asks for them](crate::TrainJob::evaluate).
    #[serde(skip_serializing_if = "Option::is_none")]
    pub evaluation: Option<Evaluation>,
    /// What the data's answers are like, if it has any.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub answer_kind: Option<AnswerKind>,
    /// Data with answers that were not trained on, for [`evaluate`](crate::Pretrained::evaluate): the
    /// job's `data` if some of that was held out, or else its `valid`.
    #[serde(skip)]
    pub held_out: Option<PathBuf>,
    /// The result of a run that [started from a model in memory](crate::Start::Model), with
    /// autodiff off.
    #[serde(skip)]
    pub model: Option<Pretrained>,
    /// Whether the result is at the top level of `out`. Only a model from memory may have no format
    /// to be written in.
    #[serde(skip)]
    pub is_exported: bool,
}

impl std::fmt::Display for TrainReport {
    fn fmt(&self, f: &mut std::fmt::Formatter) -> std::fmt::Result {
        for sample in &self.sample_answers {
            writeln!(f, "{sample}")?;
        }
        write!(f, "step {} of {}", self.steps, self.planned_steps)?;
        if let Some(loss) = self.train_loss {
            write!(f, ", training {}", describe(loss, &self.metrics))?;
        }
        if self.steps > self.resumed_from_step {
            write!(f, ", {:.0} tokens/s", self.tokens_per_second)?;
        }
        let out = if self.is_exported {
            self.out.display().to_string()
        } else {
            "memory".to_owned()
        };
        write!(
            f,
            "\nthe weights of step {} are in {out}",
            self.exported_step
        )?;
        let is_reward = has_rewards(&self.valid_metrics);
        let shown = |loss: f64| match is_reward {
            // Subtracting from zero never gives minus zero.
            true => NamedMetrics::figure(0.0 - loss),
            false => format!("{loss:.4}"),
        };
        if let Some(loss) = self.valid_loss {
            let described = describe(loss, &self.valid_metrics);
            write!(f, ", with validation {described}")?;
            if let Some(first) = self.first_valid_loss {
                let name = if is_reward { "reward" } else { "loss" };
                write!(f, "; the {name} began at {}", shown(first))?;
            }
        }
        if let Some(last) = self.last_valid_loss
            && self.exported_step != self.steps
        {
            write!(f, "; the last step had {}", shown(last))?;
        }
        writeln!(f)?;
        if let Some(evaluation) = &self.evaluation {
            write!(f, "\n{evaluation}")?;
        }
        if self.ending == Ending::Finished {
            Ok(())
        } else {
            writeln!(f, "stopped early; the run can be resumed")
        }
    }
}
