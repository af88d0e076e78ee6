//! What a run minimises, with one file for each built-in loss.

mod distill;
mod dpo;
mod grpo;
mod prediction;
mod sft;

use std::sync::Arc;

use burn::tensor::Tensor;

pub(super) use distill::check_teacher;
pub(super) use grpo::advantages;
pub use prediction::Prediction;
pub(super) use sft::Sft;

use super::settings::{ObjectiveKind, Training};
use crate::error::Result;
use crate::model::Decoder;

/// A loss for a [`TrainJob`](crate::TrainJob), which does the rest: batches, accumulation, ranks,
/// validation and saves.
///
/// The job trains and saves the model alone, so it refuses an objective that has trainable
/// parameters of its own. Freeze a teacher or a layer with Burn's `no_grad`.
///
/// ```
/// use rotary_lm::{Loss, Objective, Prediction};
///
/// /// Cross-entropy that weighs a token less the likelier it already is.
/// #[derive(Debug)]
/// struct Focal;
///
/// impl Objective for Focal {
///     fn name(&self) -> String {
///         "focal".to_owned()
///     }
///
///     fn loss(&self, prediction: &Prediction) -> rotary_lm::Result<Loss> {
///         let log_probs = prediction.token_log_probs()?;
///         let weights = (log_probs.clone().exp() - 1.0).square();
///         Ok(Loss::new(-(weights * log_probs).sum(), prediction.batch().target_count))
///     }
/// }
/// # use rotary_lm::{Backend, ModelShape, Record, Start, TrainJob};
/// # let scratch = tempfile::tempdir().unwrap();
/// # let records = (0..20).map(|n| Record::pair(format!("{n}+1="), (n + 1).to_string()));
/// # let mut job = TrainJob::from_records(Start::Scratch, records, scratch.path().join("run"));
/// # job.config.model = Some(ModelShape::new(1, 16, 2));
/// # job.config.training.steps = Some(2);
///
/// job.objective = Some(std::sync::Arc::new(Focal));
/// # assert_eq!(job.run(&Backend::Auto.open()?.device, &())?.steps, 2);
/// # Ok::<(), rotary_lm::Error>(())
/// ```
pub trait Objective: std::fmt::Debug + Send + Sync {
    /// Its name with its settings. A resume, and every rank, must have the same.
    fn name(&self) -> String;

    /// Whether the records are preferences. A batch's examples are then a chosen and a rejected
    /// answer in turn, and come with their [`Prediction::starting_log_probs`].
    fn takes_preferences(&self) -> bool {
        false
    }

    /// The loss of one batch, in training and in validation.
    fn loss(&self, prediction: &Prediction) -> Result<Loss>;
}

/// The objective that the settings of a checked job name.
pub(super) fn built_in(settings: &Training, teacher: Option<&Decoder>) -> Arc<dyn Objective> {
    match settings.objective {
        ObjectiveKind::Sft => Arc::new(Sft),
        // The default is that of DPO's paper.
        ObjectiveKind::Dpo => Arc::new(dpo::Dpo {
            beta: settings.beta.unwrap_or(0.1),
        }),
        ObjectiveKind::Grpo => Arc::new(grpo::Grpo::new(settings)),
        ObjectiveKind::Distill => Arc::new(distill::Distill::new(
            teacher.expect("the job has been checked"),
        )),
    }
}

/// A batch's loss as a sum, so that a step's mean does not depend on how it is divided into batches.
#[derive(Clone, Debug)]
pub struct Loss {
    pub(super) sum: Tensor<1>,
    pub(super) count: usize,
    pub(super) metrics: Vec<(String, Vec<f32>)>,
}

impl Loss {
    /// `sum` is `[1]`, and adds up `count` terms, such as targets or pairs.
    pub fn new(sum: Tensor<1>, count: usize) -> Self {
        Self {
            sum,
            count,
            metrics: Vec::new(),
        }
    }

    /// Adds a metric, with one value for each token, example or whatever else it measures. The run
    /// reports the mean of the values over all batches and ranks, for each step and each validation.
    /// A mean that is not finite is left out.
    pub fn with_metric(mut self, name: impl Into<String>, values: Vec<f32>) -> Self {
        self.metrics.push((name.into(), values));
        self
    }

    /// Adds two metrics of preferences: `margin`, and as `accuracy` whether each is above zero.
    pub fn with_margins(self, margins: Vec<f32>) -> Self {
        let wins = Vec::from_iter(margins.iter().map(|&margin| f32::from(margin > 0.0)));
        self.with_metric(MARGIN, margins)
            .with_metric(ACCURACY, wins)
    }
}

/// The names of the two metrics that `TrainReport` and `StepMetrics` also have as fields.
pub(super) const MARGIN: &str = "margin";
pub(super) const ACCURACY: &str = "accuracy";
