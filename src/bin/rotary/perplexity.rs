//! `rotary perplexity`

use std::path::PathBuf;

use rotary_lm::Result;
use rotary_lm::eval::PerplexityConfig;

use crate::data_flags::DataFlags;
use crate::model_flags::ModelFlags;
use crate::terminal::Terminal;

#[derive(clap::Args)]
pub struct Flags {
    /// A text file, a file of records, a folder, or hf:OWNER/NAME.
    #[arg(long, value_name = "PATH")]
    data: PathBuf,
    /// Tokens per window [default: 2048, or the model's length if less; twice that length under
    /// self-extend].
    #[arg(long, value_name = "TOKENS")]
    seq_len: Option<usize>,
    /// Stop after this many windows or records.
    #[arg(long, value_name = "N")]
    max_windows: Option<usize>,
    /// Also give each token's log-probability.
    #[arg(long)]
    per_token: bool,
    /// Print one JSON object.
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    reading: DataFlags,
    #[command(flatten)]
    model: ModelFlags,
}

impl Flags {
    pub fn run(self, terminal: &Terminal) -> Result<()> {
        let config = PerplexityConfig::new()
            .with_seq_len(self.seq_len)
            .with_max_windows(self.max_windows)
            .with_per_token(self.per_token)
            .with_data_options(Some(self.reading.options(Some(&self.model))));
        let model = self.model.load(terminal)?;
        terminal.report(&model.perplexity(&self.data, &config, terminal)?, self.json);
        Ok(())
    }
}
