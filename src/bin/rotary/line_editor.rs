//! The user's turns: edited at a terminal, or else a line at a time from standard input.

use std::io::{self, IsTerminal};

use rotary_lm::{Error, Result, Watcher};
use rustyline::error::ReadlineError;
use rustyline::{Behavior, Config, DefaultEditor};

use crate::process;
use crate::terminal::{Terminal, invalid};

pub enum Turns {
    Typed(Box<DefaultEditor>),
    Piped,
}

impl Turns {
    pub fn open() -> Result<Self> {
        if !io::stdin().is_terminal() {
            return Ok(Self::Piped);
        }
        process::remember_terminal();
        // The editor draws on the terminal itself, so stdout gets only the answers.
        let config = Config::builder()
            .behavior(Behavior::PreferTerm)
            .auto_add_history(true)
            .build();
        let editor = DefaultEditor::with_config(config).map_err(unreadable)?;
        Ok(Self::Typed(Box::new(editor)))
    }

    pub fn is_typed(&self) -> bool {
        matches!(self, Self::Typed(_))
    }

    /// The next turn, or nothing at the end of the input.
    pub fn read(&mut self, terminal: &Terminal) -> Result<Option<String>> {
        let Self::Typed(editor) = self else {
            return io::stdin().lines().next().transpose().map_err(unreadable);
        };
        match editor.readline("> ") {
            Ok(text) => Ok(Some(text)),
            Err(ReadlineError::Eof) => Ok(None),
            // Ctrl-C drops what was typed.
            Err(ReadlineError::Interrupted) => Ok(Some(String::new())),
            Err(ReadlineError::Io(error)) if error.kind() == io::ErrorKind::InvalidData => {
                terminal.note(
                    "\nthat turn was not UTF-8, and is dropped; check the terminal's encoding",
                );
                Ok(Some(String::new()))
            }
            Err(error) => Err(unreadable(error)),
        }
    }
}

fn unreadable(error: impl std::fmt::Display) -> Error {
    invalid(format!("cannot read stdin: {error}"))
}
