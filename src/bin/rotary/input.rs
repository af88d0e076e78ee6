//! A prompt from standard input, from `--prompt`, or from both.

use std::io::{self, BufRead, IsTerminal};
use std::sync::mpsc;
use std::thread;
use std::time::Duration;

use rotary_lm::{DataOptions, Diagnostic, Result, Watcher};

use crate::terminal::{Terminal, invalid};

/// Beside `--prompt`, how long a pipe has to start. One that a parent process merely left open
/// never does, and cannot be told from one whose writer is slow.
const PATIENCE: Duration = Duration::from_secs(5);

#[derive(clap::Args)]
pub struct InputFlags {
    /// The prompt [default: standard input]. Text that is piped in comes before it.
    #[arg(short, long, allow_hyphen_values = true)]
    prompt: Option<String>,
    /// With --prompt, wait for standard input however late it starts.
    #[arg(long, conflicts_with = "no_stdin")]
    stdin: bool,
    /// With --prompt, leave standard input unread.
    #[arg(long, requires = "prompt")]
    no_stdin: bool,
}

impl InputFlags {
    pub fn read(&self, options: &DataOptions, terminal: &Terminal) -> Result<String> {
        let typed = io::stdin().is_terminal();
        let is_asked_for = self.prompt.is_none() || self.stdin;
        let reads = is_asked_for || (!self.no_stdin && !typed);
        if reads && !is_asked_for && !starts() {
            return Err(invalid(
                "standard input is open, but nothing has come on it; add --stdin to wait for it, or \
                 --no-stdin to answer without it",
            ));
        }
        let mut piped = String::new();
        if reads {
            if typed {
                terminal.note("type the prompt, then Ctrl-D");
            }
            let text = options.read_text(io::stdin());
            piped = text.map_err(|error| {
                let cause = error.downcast::<Diagnostic>();
                let cause = cause.unwrap_or_else(|other| other.to_string().into());
                invalid(Diagnostic::from("cannot read the prompt from stdin: ").and(cause))
            })?;
        }
        let prompt = match self.prompt.clone() {
            None => piped,
            Some(prompt) if piped.trim().is_empty() => prompt,
            Some(prompt) => format!("{}\n\n{prompt}", piped.trim_end_matches('\n')),
        };
        if prompt.is_empty() {
            let message = "the prompt is empty; pass one with -p or on standard input";
            return Err(invalid(message));
        }
        Ok(prompt)
    }
}

/// Whether standard input has text, or ends, within a moment.
fn starts() -> bool {
    let (sender, receiver) = mpsc::channel();
    // What this reads stays in the buffer of standard input.
    thread::spawn(move || sender.send(io::stdin().lock().fill_buf().is_ok()));
    receiver.recv_timeout(PATIENCE).is_ok()
}
