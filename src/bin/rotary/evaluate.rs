//! `rotary evaluate`

use std::path::PathBuf;

use rotary_lm::eval::{EvaluateConfig, Evaluation};
use rotary_lm::{Result, Watcher};

use crate::data_flags::DataFlags;
use crate::model_flags::ModelFlags;
use crate::terminal::{Terminal, invalid};

#[derive(clap::Args)]
pub struct Flags {
    /// Records with their answers: a file, or the test split of a folder or of hf:OWNER/NAME. Those
    /// that the model was trained on are left out.
    #[arg(long, value_name = "PATH")]
    data: PathBuf,
    /// Write every wrong answer to this file.
    #[arg(long, value_name = "FILE.csv")]
    out: Option<PathBuf>,
    /// The most tokens of an answer [default: twice those of the expected answer and its reasoning,
    /// or 64 if that is more].
    #[arg(short = 'n', long, value_name = "N")]
    max_tokens: Option<usize>,
    /// Stop after this many records.
    #[arg(long, value_name = "N")]
    max_records: Option<usize>,
    /// How many records to answer together.
    #[arg(long, value_name = "N", default_value_t = EvaluateConfig::new().batch_size)]
    batch_size: usize,
    /// Score the records that the model was trained on too.
    #[arg(long)]
    include_trained: bool,
    /// Do not answer without the adapter too.
    #[arg(long)]
    no_base: bool,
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
        if let Some(out) = &self.out {
            if same_file::is_same_file(out, &self.data).unwrap_or(false) {
                return Err(invalid("--out is the data; choose another name"));
            }
            Evaluation::check_misses_path(out)?;
        }
        let config = EvaluateConfig::new()
            .with_max_tokens(self.max_tokens)
            .with_max_records(self.max_records)
            .with_batch_size(self.batch_size)
            .with_include_trained(Some(self.include_trained))
            .with_base(!self.no_base)
            .with_data_options(self.reading.options(Some(&self.model)));
        let model = self.model.load_for_generation(terminal)?;
        let evaluation = model.evaluate(&self.data, &config, terminal)?;
        terminal.report(&evaluation, self.json);
        if let Some(out) = &self.out {
            evaluation.write_misses(out)?;
            let count = evaluation.misses.len();
            terminal.note(&format!("wrote {count} misses to {}", out.display()));
        }
        Ok(())
    }
}
