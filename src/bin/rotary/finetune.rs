//! `rotary finetune`

use std::path::PathBuf;

use rotary_lm::{Result, Start, TrainConfig};

use crate::model_flags::ModelFlags;
use crate::objective_flags::ObjectiveFlags;
use crate::terminal::Terminal;
use crate::training_flags::TrainingFlags;

#[derive(clap::Args)]
pub struct Flags {
    /// A TOML file, or a stock config: lora or long-context. Flags override it.
    #[arg(long, value_name = "FILE")]
    config: Option<PathBuf>,
    /// How many held-out prompts to answer before and after.
    #[arg(long, value_name = "N", default_value_t = 3)]
    sample_answers: usize,
    /// Train every weight and write a model, not an adapter.
    #[arg(long, conflicts_with_all = ["lora_rank", "lora_alpha", "lora_targets", "lora_tokens", "lora_dropout", "rslora"])]
    full: bool,
    /// The adapter's rank [default: 8].
    #[arg(long, value_name = "R")]
    lora_rank: Option<usize>,
    /// The update is scaled by alpha / rank [default: twice the rank].
    #[arg(long, value_name = "A")]
    lora_alpha: Option<f64>,
    /// Projections such as q_proj,v_proj [default: every linear layer but the head].
    #[arg(long, value_name = "LIST", value_delimiter = ',')]
    lora_targets: Option<Vec<String>>,
    /// Token ids whose own rows are trained too; the flag alone means none [default: the
    /// template's, if the model has not learnt them].
    #[arg(long, value_name = "IDS", value_delimiter = ',', num_args = 0..=1)]
    lora_tokens: Option<Vec<u32>>,
    /// The chance that training hides an input from the adapter [default: 0].
    #[arg(long, value_name = "P")]
    lora_dropout: Option<f64>,
    /// Scale by alpha / sqrt(rank).
    #[arg(long)]
    rslora: bool,
    #[command(flatten)]
    objective: ObjectiveFlags,
    #[command(flatten)]
    training: TrainingFlags,
    #[command(flatten)]
    model: ModelFlags,
}

impl Flags {
    pub fn run(self, terminal: &Terminal) -> Result<()> {
        let mut config = match self.config {
            Some(path) => TrainConfig::open(path)?,
            None => TrainConfig::default(),
        };
        let lora = &mut config.lora;
        lora.rank = self.lora_rank.unwrap_or(lora.rank);
        lora.alpha = self.lora_alpha.or(lora.alpha);
        lora.targets = self.lora_targets.unwrap_or(lora.targets.clone());
        lora.tokens = self.lora_tokens.or(lora.tokens.take());
        lora.dropout = self.lora_dropout.unwrap_or(lora.dropout);
        lora.rank_stabilized |= self.rslora;
        self.objective.apply(&mut config.training);
        let options = self.model.options()?;
        let start = if self.full {
            Start::Full(options)
        } else {
            Start::Lora(options)
        };
        let mut job = self.training.job(start, config, Some(&self.model));
        job.sample_answers = self.sample_answers;
        let teacher = |device: &_| self.objective.load_teacher(&self.model, device, terminal);
        self.training
            .run(job, &self.model.machine, teacher, terminal)
    }
}
