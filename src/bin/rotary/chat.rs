//! `rotary chat`

use std::io::{self, IsTerminal, Write};

use rotary_lm::{Chat, Error, Result, Watcher};

use crate::model_flags::ModelFlags;
use crate::sampling_flags::SamplingFlags;
use crate::terminal::Terminal;
use crate::{generate, process};

#[derive(clap::Args)]
pub struct Flags {
    /// The first message, before those from standard input.
    #[arg(short, long, allow_hyphen_values = true)]
    prompt: Option<String>,
    #[command(flatten)]
    model: ModelFlags,
    #[command(flatten)]
    sampling: SamplingFlags,
}

impl Flags {
    pub fn run(self, terminal: &Terminal) -> Result<()> {
        let model = self.model.load(terminal)?;
        let mut config = self.sampling.config(&model);
        let system = self.sampling.system.as_deref();
        let mut chat = Chat::new(&model, system)?;
        let interactive = io::stdin().is_terminal();
        if interactive {
            terminal
                .note("Ctrl-C stops an answer, /reset starts again, and /exit or Ctrl-D leaves.");
        }
        let mut lines = self
            .prompt
            .clone()
            .map(Ok)
            .into_iter()
            .chain(io::stdin().lines());
        while !terminal.interrupted() {
            if interactive {
                let _ = write!(io::stderr(), "> ");
            }
            let line = lines
                .next()
                .transpose()
                .map_err(|error| Error::Invalid(format!("cannot read stdin: {error}")))?;
            let Some(line) = line else { break };
            match line.trim() {
                "" => {}
                "/exit" | "/quit" => break,
                "/reset" => chat = Chat::new(&model, system)?,
                _ => {
                    let answer = process::gracefully(|| {
                        chat.send(&line, &config, &mut |piece| terminal.print(piece), terminal)
                    })?;
                    terminal.print("\n");
                    terminal.note(&generate::speed(&answer));
                    config.seed = config.seed.wrapping_add(1);
                    if interactive {
                        process::forget_interrupt();
                    }
                }
            }
        }
        Ok(())
    }
}
