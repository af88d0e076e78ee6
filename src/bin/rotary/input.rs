//! A prompt from standard input, from `--prompt`, or from both.

use std::io::{self, IsTerminal};

use rotary_lm::{DataOptions, Error, Result, Watcher};

use crate::terminal::Terminal;

/// Beside `--prompt`, how long a pipe has to start. One that a parent process merely left open
/// never does.
#[cfg(unix)]
const PATIENCE_MS: i32 = 2000;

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
        let reads =
            self.prompt.is_none() || self.stdin || (!self.no_stdin && !typed && starts(terminal));
        let mut piped = String::new();
        if reads {
            if typed {
                terminal.note("type the prompt, then Ctrl-D");
            }
            let text = options.read_text(io::stdin());
            piped = text.map_err(|error| {
                Error::Invalid(format!("cannot read the prompt from stdin: {error}"))
            })?;
        }
        let prompt = match self.prompt.clone() {
            None => piped,
            Some(prompt) if piped.trim().is_empty() => prompt,
            Some(prompt) => format!("{}\n\n{prompt}", piped.trim_end_matches('\n')),
        };
        if prompt.is_empty() {
            return Err(Error::Invalid(
                "the prompt is empty; pass one with -p or on standard input".into(),
            ));
        }
        Ok(prompt)
    }
}

/// Whether standard input has text, or ends, within a moment.
#[cfg(unix)]
fn starts(terminal: &Terminal) -> bool {
    let mut input = libc::pollfd {
        fd: libc::STDIN_FILENO,
        events: libc::POLLIN,
        revents: 0,
    };
    // SAFETY: the call reads and writes the one entry that it is given.
    let started = unsafe { libc::poll(&mut input, 1, PATIENCE_MS) } > 0;
    if !started {
        terminal.note(
            "warning: nothing came on standard input, so it is not used; --stdin waits for it, and \
             --no-stdin does not look",
        );
    }
    started
}

#[cfg(not(unix))]
fn starts(_terminal: &Terminal) -> bool {
    true
}
