//! `rotary train`

use std::path::PathBuf;

use rotary_lm::{Result, Start, TrainConfig};

use crate::model_flags::{MachineFlags, RopeFlags};
use crate::terminal::Terminal;
use crate::training_flags::TrainingFlags;

#[derive(clap::Args)]
pub struct Flags {
    /// A TOML file that describes the model, or a stock config: tiny or small. Flags override it.
    #[arg(long, value_name = "FILE", default_value = "tiny")]
    config: PathBuf,
    /// bytes; bpe:N to learn N tokens from the data; or a folder or hub name to take a tokenizer
    /// from.
    #[arg(long)]
    tokenizer: Option<String>,
    /// plain, chatml or a Jinja file, for data with conversations.
    #[arg(long, value_name = "TEMPLATE")]
    chat_template: Option<PathBuf>,
    #[command(flatten)]
    training: TrainingFlags,
    #[command(flatten)]
    rope: RopeFlags,
    #[command(flatten)]
    machine: MachineFlags,
}

impl Flags {
    pub fn run(self, terminal: &Terminal) -> Result<()> {
        let mut config = TrainConfig::open(&self.config)?;
        config.rope = self.rope.changes().or(config.rope);
        let choice = &mut config.tokenizer;
        if let Some(name) = self.tokenizer {
            choice.bpe = name.strip_prefix("bpe:").and_then(|size| size.parse().ok());
            choice.from = (choice.bpe.is_none() && name != "bytes").then(|| name.into());
        }
        choice.chat_template = self.chat_template.or(choice.chat_template.take());
        self.training
            .run(Start::Scratch, config, &self.machine, terminal)
    }
}
