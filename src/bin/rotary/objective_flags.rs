//! The flags of `finetune` that say what is learnt.

use std::path::PathBuf;

use rotary_lm::burn::tensor::Device;
use rotary_lm::eval::Check;
use rotary_lm::{LoadOptions, ObjectiveKind, Pretrained, Result, Training, Watcher, WeightType};

use crate::model_flags::ModelFlags;
use crate::terminal::Terminal;

#[derive(clap::Args)]
#[command(next_help_heading = "Objective")]
pub struct ObjectiveFlags {
    /// sft learns the answers (the default), dpo favours chosen answers over rejected ones, grpo learns
    /// from --check's rewards, and distill from a --teacher.
    #[arg(long, value_name = "NAME")]
    objective: Option<ObjectiveKind>,
    /// How closely the model is held to the starting one under dpo [default: 0.1], or to the base without
    /// its adapter under grpo [default: 0].
    #[arg(long, value_name = "F")]
    beta: Option<f64>,
    /// Under grpo, what rewards an answer: exact, number, contains, regex:PATTERN, json, or command:PROGRAM,
    /// which reads JSON lines and prints scores. May be repeated.
    #[arg(long)]
    check: Vec<Check>,
    /// The weight of each --check in the reward, as in 1,0.2 [default: 1 for each].
    #[arg(
        long,
        value_name = "LIST",
        value_delimiter = ',',
        allow_hyphen_values = true
    )]
    check_weights: Vec<f64>,
    /// Answers to sample for each prompt [default: 8 for grpo, 1 for distill].
    #[arg(long, value_name = "N")]
    samples: Option<usize>,
    /// The most tokens of a sampled answer [default: twice those of the longest expected answer and at least
    /// 64, or 256 with no answers].
    #[arg(long, value_name = "N")]
    max_tokens: Option<usize>,
    /// Write the sampled answers and their rewards to samples.jsonl in the run's folder.
    #[arg(long)]
    log_samples: bool,
    /// The model, or the folder of an adapter, to distil. It must have the same tokens, and implies --objective distill.
    #[arg(long, value_name = "MODEL")]
    teacher: Option<PathBuf>,
    /// How the teacher's weights are held: auto (as in the file), f32, bf16, f16, q8 or q4.
    #[arg(long, value_name = "DTYPE", default_value_t, requires = "teacher")]
    teacher_dtype: WeightType,
}

impl ObjectiveFlags {
    pub fn apply(&self, settings: &mut Training) {
        let implied = self.teacher.as_ref().map(|_| ObjectiveKind::Distill);
        settings.objective = self.objective.or(implied).unwrap_or(settings.objective);
        settings.beta = self.beta.or(settings.beta);
        if !self.check.is_empty() {
            settings.checks.clone_from(&self.check);
            settings.check_weights.clear();
        }
        if !self.check_weights.is_empty() {
            settings.check_weights.clone_from(&self.check_weights);
        }
        settings.samples = self.samples.or(settings.samples);
        settings.max_tokens = self.max_tokens.or(settings.max_tokens);
        settings.log_samples |= self.log_samples;
    }

    pub fn load_teacher(
        &self,
        flags: &ModelFlags,
        device: &Device,
        terminal: &Terminal,
    ) -> Result<Option<Pretrained>> {
        let Some(name) = &self.teacher else {
            return Ok(None);
        };
        terminal.note("loading the teacher");
        let mut options = LoadOptions::default()
            .for_generation()
            .with_weight_type(self.teacher_dtype)
            .with_compute(flags.machine.compute.unwrap_or_default());
        if name.join("adapter_config.json").is_file() {
            options.adapter = Some(flags.source(name));
        } else {
            options.model = Some(flags.source(name));
        }
        Pretrained::load(&options, device, terminal).map(Some)
    }
}
