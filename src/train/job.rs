//! The description of a training run.

use std::path::PathBuf;
use std::sync::Arc;

use super::config::TrainConfig;
use super::objective::Objective;
use super::settings::ObjectiveKind;
use crate::data::{DataOptions, Record};
use crate::error::{Result, Setting, ensure};
use crate::ops::Compute;
use crate::pretrained::{LoadOptions, Pretrained};
use crate::quant::WeightType;

/// Which weights a run starts from, and which it changes.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub enum Start {
    /// Random weights, shaped by the config's `model` and `tokenizer`.
    Scratch,
    /// A frozen model under a new adapter, or under the one that the options name. The result is an
    /// adapter.
    Lora(LoadOptions),
    /// Every weight of a model. The result is a model.
    Full(LoadOptions),
    /// A model in memory, which `Start::from` wraps. The run trains those of its parameters that are
    /// trainable, or a new adapter if none is, and returns the result as
    /// [`TrainReport::model`](crate::TrainReport::model). The model that you pass in is not changed,
    /// and a resume needs that same model again.
    ///
    /// The result is also written to the run's folder, unless neither a model folder nor an adapter
    /// can hold it. That is so for a decoder with a token mixer of your own.
    Model(Box<Pretrained>),
}

impl From<Pretrained> for Start {
    fn from(model: Pretrained) -> Self {
        Self::Model(Box::new(model))
    }
}

/// One training run.
///
/// ```no_run
/// use rotary_lm::{Backend, LoadOptions, Start, TrainJob};
///
/// let start = Start::Lora(LoadOptions::new("HuggingFaceTB/SmolLM2-135M-Instruct"));
/// let mut job = TrainJob::new(start, "chats.jsonl", "runs/mine");
/// job.config.training.epochs = Some(3);
/// let report = job.run(&Backend::Auto.open()?.device, &())?;
/// println!("validation loss {:?}", report.valid_loss);
/// # Ok::<(), rotary_lm::Error>(())
/// ```
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct TrainJob {
    /// The weights to start from.
    pub start: Start,
    /// A data file, a folder of them, or `hf:OWNER/NAME`. It is empty where the job has `records`.
    pub data: PathBuf,
    /// Data to validate on, in place of a share or a split of `data`.
    pub valid: Option<PathBuf>,
    /// How to read the data. The result remembers its `format`.
    pub data_options: DataOptions,
    /// Examples in memory, in place of `data`.
    pub records: Vec<Record>,
    /// Examples to validate on, in place of a share of the training data.
    pub valid_records: Vec<Record>,
    /// The run's folder, which ends up with the result at its top level.
    pub out: PathBuf,
    /// The settings.
    pub config: TrainConfig,
    /// Goes on from `out` if it holds a run. Without this, such a folder is refused.
    pub resume: bool,
    /// A loss of your own, in place of that of the settings.
    pub objective: Option<Arc<dyn Objective>>,
    /// The model to learn from under [distillation](ObjectiveKind::Distill). It must have the same tokens,
    /// and may be quantized.
    pub teacher: Option<Pretrained>,
    /// How many held-out prompts are answered before and after the run, for its report. A run with
    /// a time limit spends none of it on them.
    pub sample_answers: usize,
    /// Ends by [evaluating](Pretrained::evaluate) the result and its base on up to 500 of the records that
    /// were held out of the job's files. A run on free text, with sampled answers or with a time
    /// limit does not.
    pub evaluate: bool,
}

impl TrainJob {
    /// A job with the default settings. [`Start::Scratch`] also needs `config.model`.
    pub fn new(start: Start, data: impl Into<PathBuf>, out: impl Into<PathBuf>) -> Self {
        Self {
            start,
            data: data.into(),
            valid: None,
            data_options: DataOptions::default(),
            records: Vec::new(),
            valid_records: Vec::new(),
            out: out.into(),
            config: TrainConfig::default(),
            resume: false,
            objective: None,
            teacher: None,
            sample_answers: 0,
            evaluate: false,
        }
    }

    /// [`TrainJob::new`] for examples in memory.
    ///
    /// ```
    /// use std::cell::RefCell;
    ///
    /// use rotary_lm::{Backend, ModelShape, Record, Start, StepMetrics, TrainJob, Watcher};
    /// # let scratch = tempfile::tempdir().unwrap();
    /// # let out = scratch.path().join("run");
    ///
    /// #[derive(Default)]
    /// struct Losses(RefCell<Vec<f64>>);
    ///
    /// impl Watcher for Losses {
    ///     fn metrics(&self, metrics: &StepMetrics) {
    ///         self.0.borrow_mut().extend(metrics.train_loss);
    ///     }
    /// }
    ///
    /// let records = (0..20).map(|n| Record::pair(format!("{n}+1="), (n + 1).to_string()));
    /// let mut job = TrainJob::from_records(Start::Scratch, records, out);
    /// job.config.model = Some(ModelShape::new(1, 16, 2));
    /// job.config.training.steps = Some(5);
    ///
    /// let losses = Losses::default();
    /// job.run(&Backend::Auto.open()?.device, &losses)?;
    /// assert_eq!(losses.0.borrow().len(), 5);
    /// # Ok::<(), rotary_lm::Error>(())
    /// ```
    pub fn from_records(
        start: Start,
        records: impl IntoIterator<Item = Record>,
        out: impl Into<PathBuf>,
    ) -> Self {
        Self {
            records: records.into_iter().collect(),
            ..Self::new(start, PathBuf::new(), out)
        }
    }

    pub(super) fn check(&self) -> Result<()> {
        let settings = &self.config.training;
        settings.check()?;
        self.data_options.format.check()?;
        ensure!(
            self.objective.is_none() || settings.objective == ObjectiveKind::Sft,
            "a job takes an objective of your own or one of the settings, not both"
        );
        ensure!(
            self.teacher.is_some() == (settings.objective == ObjectiveKind::Distill),
            "{} distill and {} go together; give both or neither"; Setting::Objective, Setting::Teacher
        );
        ensure!(
            self.valid.is_none() || self.valid_records.is_empty(),
            "a job takes {} or `valid_records`, not both"; Setting::Valid
        );
        ensure!(
            self.valid.is_none() || settings.valid_fraction.is_none(),
            "{} replaces the share that {} holds out; give one of them"; Setting::Valid, Setting::ValidFraction
        );
        Ok(())
    }

    /// How the frozen weights are held, if there are any.
    pub(super) fn weight_type(&self) -> WeightType {
        match &self.start {
            Start::Lora(options) => options.weight_type,
            _ => WeightType::Auto,
        }
    }

    /// The compute dtype that is asked for.
    pub(super) fn compute(&self) -> Compute {
        match (&self.start, self.config.training.compute) {
            (Start::Lora(options) | Start::Full(options), _)
                if options.compute != Compute::Auto =>
            {
                options.compute
            }
            (Start::Model(model), Compute::Auto) => model.decoder.compute(),
            (_, asked) => asked,
        }
    }
}
