//! The `[training]` settings.

use std::fmt;
use std::str::FromStr;

use serde::de::IntoDeserializer;
use serde::{Deserialize, Serialize};

use crate::data::MAX_SEQ_LEN;
use crate::error::{Error, Result, Setting, ensure, invalid};
use crate::eval::Check;
use crate::ops::Compute;
use crate::quant::FloatType;

/// How the learning rate falls after the warm-up.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
#[non_exhaustive]
pub enum Schedule {
    /// Along half a cosine, to zero.
    Cosine,
    /// In a straight line, to zero.
    Linear,
    /// Not at all.
    Constant,
}

/// Which weights go to the top of the run's folder.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
#[non_exhaustive]
pub enum Export {
    /// Those with the lowest validation loss, if the validation data shows that they are better than
    /// the last step's beyond chance. Otherwise those of the last step.
    Auto,
    /// Those of the last step.
    Last,
    /// Those with the lowest validation loss.
    Best,
}

/// The built-in objectives.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
#[non_exhaustive]
pub enum ObjectiveKind {
    /// Supervised fine-tuning: learns to write the answers.
    Sft,
    /// Direct preference optimization: learns to favour chosen answers over rejected ones, more than
    /// the starting model does.
    Dpo,
    /// Group relative policy optimization: samples several answers to each prompt, and learns to
    /// favour those that the [checks](Training::checks) score above the others.
    Grpo,
    /// Knowledge distillation: learns a [teacher](crate::TrainJob::teacher)'s distribution over each next
    /// token, on the records' answers, or on the model's own where a record has only a prompt.
    Distill,
}

macro_rules! as_words {
    ($($kind:ty),*) => {$(
        impl FromStr for $kind {
            type Err = Error;

            fn from_str(text: &str) -> Result<Self> {
                Self::deserialize(text.into_deserializer()).map_err(|error: serde::de::value::Error| invalid!("{error}"))
            }
        }

        impl fmt::Display for $kind {
            fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
                self.serialize(f)
            }
        }
    )*};
}

as_words!(Schedule, Export, ObjectiveKind);

/// The loop's settings. Each has the name of its flag. Those left as `None` are chosen from the
/// model and the data.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
#[non_exhaustive]
pub struct Training {
    /// What is minimised.
    pub objective: ObjectiveKind,
    /// How closely the model is held to a reference model: under DPO the starting one, by 0.1 unless this
    /// is set, and under GRPO the base without any adapter, by 0.
    pub beta: Option<f64>,
    /// Under GRPO, what scores each answer. Its reward is the weighted sum of their scores.
    pub checks: Vec<Check>,
    /// One weight for each check. The default is 1 for all.
    pub check_weights: Vec<f64>,
    /// The answers that are sampled for each prompt: 8 under GRPO, and 1 under distillation.
    pub samples: Option<usize>,
    /// The most tokens of a sampled answer. The default is twice those of the longest expected answer
    /// and at least 64, or 256 if the records have no answers.
    pub max_tokens: Option<usize>,
    /// Writes every sampled answer that is trained on to `samples.jsonl` in the run's folder.
    pub log_samples: bool,
    /// Optimizer steps, through as many epochs as they need.
    pub steps: Option<usize>,
    /// Passes over the data. With neither this nor `steps`: 2 (for preferences or prompts 1), or up
    /// to 10 for little data.
    pub epochs: Option<usize>,
    /// Packed sequences that go through the model at once. Under DPO it counts pairs, and where answers are
    /// sampled, prompts.
    pub batch_size: usize,
    /// Batches per step. A step is `batch_size * grad_accum` sequences, over all ranks.
    pub grad_accum: usize,
    /// The most tokens in a packed sequence, or in each side of a preference. Without it, a pair or
    /// a chat may be as long as the model allows, and text and shorter records are packed to 512
    /// tokens. Under a RoPE scaling they are packed to the new length, which for self-extend is twice
    /// the model's.
    pub seq_len: Option<usize>,
    /// Leaves out the pairs and chats that are too long. Without this, one is an error.
    pub skip_long: bool,
    /// The peak learning rate. The default is 1e-3 from scratch, 5e-4 for LoRA and 5e-5 for a full
    /// fine-tune, a tenth of that for preferences, and a fifth for GRPO. LoRA on labels gets 2e-3.
    pub lr: Option<f64>,
    /// How the rate falls.
    pub schedule: Schedule,
    /// Steps over which the rate rises. The default is a tenth of the run, up to 100.
    pub warmup_steps: Option<usize>,
    /// AdamW's decay, on matrices and not on norms or biases.
    pub weight_decay: f64,
    /// The decay of AdamW's mean.
    pub beta1: f64,
    /// The decay of AdamW's mean square.
    pub beta2: f64,
    /// The largest norm of all gradients together. 0 turns clipping off.
    pub clip_norm: f64,
    /// The share of the data held out, unless it has its own `valid.*`. The default is 0.05, up to
    /// 250,000 tokens.
    pub valid_fraction: Option<f64>,
    /// Steps between validations. The default is a tenth of the run. 0 validates only at the end.
    pub eval_every: Option<usize>,
    /// Steps between saves, beside those by the clock and at each best validation. 0 is never.
    pub save_every: usize,
    /// Seconds between saves.
    pub save_interval: f64,
    /// Whether short examples are packed into one sequence. Unless `steps` is given, prompts with
    /// answers are packed only as far as leaves the run 50 steps for each nat of their starting loss,
    /// up to 200.
    pub pack: bool,
    /// Turns on gradient checkpointing, which keeps only each block's input and computes the rest
    /// again. That takes far less memory, and about a third more time.
    pub recompute: bool,
    /// The compute dtype of the matmuls, where the model or its load options leave it on auto. Auto here
    /// is int8 on Flex and ndarray, except for preferences, or a model in f32 or narrower than 128. A resumed run
    /// keeps its type.
    pub compute: Compute,
    /// Decides the random weights, the validation split and the order of the data.
    pub seed: u64,
    /// The type of the exported weights.
    pub save_dtype: FloatType,
    /// Which weights are exported.
    pub export: Export,
    /// Seconds after which the run must have ended, with its result saved.
    pub max_time: Option<f64>,
    /// Bytes of memory that the run may need. The default is what is free.
    pub max_memory: Option<u64>,
}

impl Default for Training {
    fn default() -> Self {
        Self {
            objective: ObjectiveKind::Sft,
            beta: None,
            checks: Vec::new(),
            check_weights: Vec::new(),
            samples: None,
            max_tokens: None,
            log_samples: false,
            steps: None,
            epochs: None,
            batch_size: 2,
            grad_accum: 1,
            seq_len: None,
            skip_long: false,
            lr: None,
            schedule: Schedule::Cosine,
            warmup_steps: None,
            weight_decay: 0.0,
            beta1: 0.9,
            beta2: 0.999,
            clip_norm: 1.0,
            valid_fraction: None,
            eval_every: None,
            save_every: 0,
            save_interval: 600.0,
            pack: true,
            recompute: false,
            compute: Compute::Auto,
            seed: 0,
            save_dtype: FloatType::F32,
            export: Export::Auto,
            max_time: None,
            max_memory: None,
        }
    }
}

impl Training {
    /// The items of a step, over all ranks.
    pub(super) fn items_per_step(&self) -> usize {
        self.batch_size * self.grad_accum
    }

    /// Refuses the settings of one objective under another, where they would do nothing.
    fn check_objective(&self) -> Result<()> {
        let is_grpo = self.objective == ObjectiveKind::Grpo;
        let may_sample = is_grpo || self.objective == ObjectiveKind::Distill;
        let has_beta = is_grpo || self.objective == ObjectiveKind::Dpo;
        for (setting, is_given, applies, objectives) in [
            (Setting::Beta, self.beta.is_some(), has_beta, "dpo or grpo"),
            (Setting::Checks, !self.checks.is_empty(), is_grpo, "grpo"),
            (
                Setting::CheckWeights,
                !self.check_weights.is_empty(),
                is_grpo,
                "grpo",
            ),
            (
                Setting::GroupSize,
                self.samples.is_some(),
                may_sample,
                "grpo or distill",
            ),
            (
                Setting::MaxTokens,
                self.max_tokens.is_some(),
                may_sample,
                "grpo or distill",
            ),
            (
                Setting::LogSamples,
                self.log_samples,
                may_sample,
                "grpo or distill",
            ),
        ] {
            ensure!(applies || !is_given, "{} is for {} {objectives}"; setting, Setting::Objective);
        }
        if let Some(beta) = self.beta {
            let least = if is_grpo { "at least" } else { "above" };
            let is_enough = beta > 0.0 || (is_grpo && beta == 0.0);
            ensure!(is_enough && beta.is_finite(), "{} must be {least} 0, not {beta}"; Setting::Beta);
        }
        if !is_grpo {
            return Ok(());
        }
        let (checks, weights) = (self.checks.len(), &self.check_weights);
        ensure!(checks > 0, "GRPO learns from a reward; say what scores an answer with {}"; Setting::Checks);
        ensure!(
            weights.is_empty() || (weights.len() == checks && weights.iter().all(|weight| weight.is_finite())),
            "{} must be one finite number for each of the {checks} checks"; Setting::CheckWeights
        );
        ensure!(
            self.samples.is_none_or(|samples| samples >= 2),
            "GRPO compares the answers to a prompt, so {} must be at least 2"; Setting::GroupSize
        );
        Ok(())
    }

    /// Each check with its weight.
    pub(super) fn weighted_checks(&self) -> impl Iterator<Item = (&Check, f64)> {
        let weights = self
            .check_weights
            .iter()
            .copied()
            .chain(std::iter::repeat(1.0));
        self.checks.iter().zip(weights)
    }

    pub(super) fn check(&self) -> Result<()> {
        ensure!(
            self.steps.is_none() || self.epochs.is_none(),
            "give steps or epochs, not both"
        );
        self.check_objective()?;
        let counts = [
            ("steps", self.steps, 1, 1 << 30),
            ("epochs", self.epochs, 1, 1 << 20),
            ("batch_size", Some(self.batch_size), 1, 1 << 16),
            ("grad_accum", Some(self.grad_accum), 1, 1 << 12),
            ("seq_len", self.seq_len, 2, MAX_SEQ_LEN),
            ("samples", self.samples, 1, 1 << 10),
            ("max_tokens", self.max_tokens, 1, MAX_SEQ_LEN),
        ];
        for (name, value, low, high) in counts {
            let value = value.unwrap_or(low);
            ensure!(
                (low..=high).contains(&value),
                "{name} must be from {low} to {high}, not {value}"
            );
        }
        let numbers = [
            ("lr", self.lr, f64::INFINITY),
            ("weight_decay", Some(self.weight_decay), f64::INFINITY),
            ("clip_norm", Some(self.clip_norm), f64::INFINITY),
            ("save_interval", Some(self.save_interval), f64::INFINITY),
            ("max_time", self.max_time, f64::INFINITY),
            ("beta1", Some(self.beta1), 1.0),
            ("beta2", Some(self.beta2), 1.0),
            ("valid_fraction", self.valid_fraction, 1.0),
        ];
        for (name, value, above) in numbers {
            let value = value.unwrap_or(0.0);
            let limit = if above == 1.0 { "below 1" } else { "finite" };
            ensure!(
                (0.0..above).contains(&value),
                "{name} must be at least 0 and {limit}, not {value}"
            );
        }
        Ok(())
    }
}
