//! `rotary inspect`

use rotary_lm::{Ranks, Result};

use crate::model_flags::ModelFlags;
use crate::terminal::Terminal;

#[derive(clap::Args)]
pub struct Flags {
    /// Print one JSON object.
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    model: ModelFlags,
}

impl Flags {
    pub fn run(self, terminal: &Terminal) -> Result<()> {
        self.model.machine.open(&Ranks::alone(), terminal)?;
        terminal.report(
            &self.model.options()?.for_generation().inspect(terminal)?,
            self.json,
        );
        Ok(())
    }
}
