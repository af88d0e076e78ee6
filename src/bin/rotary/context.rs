//! `rotary context`

use std::path::PathBuf;

use rotary_lm::eval::{Candidate, ContextConfig, ContextReport};
use rotary_lm::{Result, Watcher};

use crate::data_flags::DataFlags;
use crate::model_flags::ModelFlags;
use crate::process;
use crate::terminal::Terminal;

#[derive(clap::Args)]
pub struct Flags {
    /// A text of at least --seq-len tokens.
    #[arg(long, value_name = "FILE")]
    data: PathBuf,
    /// The length to reach. Each scaling's factor is this over the trained length.
    #[arg(long, value_name = "TOKENS")]
    seq_len: usize,
    /// Any of none, sliding-window, restart, self-extend, linear, ntk, dynamic, yarn, llama3, own,
    /// base=N, and base for a search [default: all but llama3 and base=N, and own only for a
    /// scaled model].
    #[arg(long, value_name = "LIST", value_delimiter = ',')]
    compare: Option<Vec<Candidate>>,
    /// How many bases the search may score. Each costs as much as a row.
    #[arg(long, value_name = "N", default_value_t = ContextConfig::new(0).search_budget)]
    search_budget: usize,
    /// Average over up to this many windows of the text [default: as many as are cheap, up to 32].
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u32).range(1..))]
    max_windows: Option<u32>,
    /// Leave recall out, which halves the time.
    #[arg(long)]
    no_recall: bool,
    /// How many bands of positions to show.
    #[arg(long, value_name = "N", default_value_t = ContextConfig::new(0).bands)]
    bands: usize,
    /// Write context.csv, context.html and context.svg here, again after each row.
    #[arg(long, value_name = "DIR")]
    out: Option<PathBuf>,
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
        if let Some(folder) = &self.out {
            ContextReport::check_folder(folder)?;
        }
        let model = self.model.load(terminal)?;
        let config = ContextConfig::new(self.seq_len)
            .with_compare(self.compare)
            .with_search_budget(self.search_budget)
            .with_windows(self.max_windows.unwrap_or(0) as usize)
            .with_recall(Some(!self.no_recall))
            .with_bands(self.bands)
            .with_data_options(Some(self.reading.options(Some(&self.model))));
        let mut keep = |report: &ContextReport| {
            if let Some(row) = report.rows.last().filter(|_| !report.complete) {
                terminal.note(&format!("{}: loss {:.4}", row.label(), row.loss));
            }
            self.out.iter().try_for_each(|folder| report.write(folder))
        };
        let compare = || model.compare_scalings(&self.data, &config, &mut keep, terminal);
        terminal.report(&process::gracefully(compare)?, self.json);
        Ok(())
    }
}
