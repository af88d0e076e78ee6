//! `rotary passkey`

use std::path::PathBuf;

use rotary_lm::Result;
use rotary_lm::eval::{PasskeyConfig, PasskeyReport, PasskeyTask};

use crate::model_flags::ModelFlags;
use crate::process;
use crate::terminal::Terminal;

#[derive(clap::Args)]
pub struct Flags {
    /// single; multi-key, one of four keys; multi-value, three keys at once; or chain, a key that is passed
    /// on twice.
    #[arg(long, default_value_t)]
    task: PasskeyTask,
    /// A text to hide the keys in [default: a few sentences that repeat].
    #[arg(long, value_name = "FILE")]
    data: Option<PathBuf>,
    /// Lengths in tokens [default: a quarter, half and all of the model's length, or of twice that
    /// under self-extend, up to 8192].
    #[arg(long, value_name = "LIST", value_delimiter = ',')]
    lengths: Option<Vec<usize>>,
    /// Where the key goes, from 0 (first) to 1 (last).
    #[arg(long, value_name = "LIST", value_delimiter = ',', default_values_t = PasskeyConfig::new().depths)]
    depths: Vec<f64>,
    /// Keys for each length and depth.
    #[arg(long, value_name = "N", default_value_t = PasskeyConfig::new().trials)]
    trials: usize,
    /// Chooses the keys.
    #[arg(long, default_value_t = 0)]
    seed: u64,
    /// Leave out the chat template.
    #[arg(long)]
    raw: bool,
    /// Write passkey.csv and passkey.html here.
    #[arg(long, value_name = "DIR")]
    out: Option<PathBuf>,
    /// Print one JSON object.
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    model: ModelFlags,
}

impl Flags {
    pub fn run(self, terminal: &Terminal) -> Result<()> {
        if let Some(folder) = &self.out {
            PasskeyReport::check_folder(folder)?;
        }
        let model = self.model.load(terminal)?;
        let config = PasskeyConfig::new()
            .with_task(Some(self.task))
            .with_data(self.data)
            .with_lengths(self.lengths)
            .with_depths(self.depths)
            .with_trials(self.trials)
            .with_seed(self.seed)
            .with_raw(self.raw);
        let report = process::gracefully(|| model.passkey(&config, terminal))?;
        terminal.report(&report, self.json);
        self.out.map_or(Ok(()), |folder| report.write(&folder))
    }
}
