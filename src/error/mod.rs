//! The one error type, and the messages that it carries.

mod diagnostic;
mod setting;

use std::path::{Path, PathBuf};

pub use diagnostic::Diagnostic;
pub(crate) use diagnostic::{Builder, diagnostic};
pub use setting::Setting;

/// The result of anything that depends on a user's files, settings or machine.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// What went wrong. Each message names the cause and, where there is one, the way out. The
/// settings that it names are also there as data: see [`Error::settings`].
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// The system refused to read or write a file.
    #[error("{}: {source}", path.display())]
    #[non_exhaustive]
    Io {
        /// The file or folder.
        path: PathBuf,
        /// The system's reason.
        source: std::io::Error,
    },
    /// A file holds something that cannot be used.
    #[error("{}: {message}", path.display())]
    #[non_exhaustive]
    File {
        /// The file or folder.
        path: PathBuf,
        /// The line or key, the value and the way out.
        message: Diagnostic,
    },
    /// A setting or an argument is out of range.
    #[error("{0}")]
    Invalid(Diagnostic),
    /// A backend cannot start, or the job does not fit in its memory.
    #[error("{0}")]
    Device(Diagnostic),
    /// A download failed or was refused.
    #[error("{0}")]
    Hub(String),
    /// The model produced an infinity or a NaN.
    #[error("{0}")]
    NonFinite(Diagnostic),
    /// The caller asked for the work to stop.
    #[error("interrupted")]
    Interrupted,
}

impl Error {
    /// The settings that the message names, as its cause or as the way out.
    pub fn settings(&self) -> Vec<Setting> {
        self.diagnostic().settings()
    }

    /// The whole message, which [`Diagnostic::spelled`] can show with your own names for settings.
    pub fn diagnostic(&self) -> Diagnostic {
        let at = |path: &Path, message: &Diagnostic| {
            diagnostic!("{}: ", path.display()).and(message.clone())
        };
        match self {
            Self::Invalid(message) | Self::Device(message) | Self::NonFinite(message) => {
                message.clone()
            }
            Self::File { path, message } => at(path, message),
            // Our text reader can fail only through `io::Error`, and puts its message inside.
            Self::Io { path, source } => {
                match source.get_ref().and_then(|own| own.downcast_ref()) {
                    Some(message) => at(path, message),
                    None => self.to_string().into(),
                }
            }
            Self::Hub(_) | Self::Interrupted => self.to_string().into(),
        }
    }

    pub(crate) fn file(path: &Path, message: impl Into<Diagnostic>) -> Self {
        Self::File {
            path: path.to_owned(),
            message: message.into(),
        }
    }

    /// Blames `path` for a bad value that was read from it.
    pub(crate) fn in_file(self, path: &Path) -> Self {
        match self {
            Self::Invalid(message) => Self::file(path, message),
            other => other,
        }
    }
}

/// Adds the path to an I/O error.
pub(crate) trait At<T> {
    fn at(self, path: &Path) -> Result<T>;
}

impl<T> At<T> for std::io::Result<T> {
    fn at(self, path: &Path) -> Result<T> {
        self.map_err(|source| Error::Io {
            path: path.to_owned(),
            source,
        })
    }
}

/// Builds an [`Error::Invalid`] from the arguments of [`diagnostic!`].
macro_rules! invalid {
    ($($message:tt)+) => { $crate::error::Error::Invalid($crate::error::diagnostic!($($message)+)) };
}

/// Returns an [`Error::Invalid`] unless the condition holds. A comparison with NaN does not hold.
macro_rules! ensure {
    ($condition:expr, $($message:tt)+) => {
        let holds: bool = $condition;
        if !holds {
            return Err($crate::error::invalid!($($message)+));
        }
    };
}

pub(crate) use {ensure, invalid};

/// The start of a value from a user's file, short enough to quote in a message.
pub(crate) fn excerpt(value: impl ToString) -> String {
    let text = value.to_string();
    match text.char_indices().nth(80) {
        Some((end, _)) => format!("{}...", &text[..end]),
        None => text,
    }
}

/// A byte count in the unit that a person would use.
pub(crate) fn size(bytes: u64) -> String {
    match bytes as f64 / (1 << 20) as f64 {
        mib if mib >= 1024.0 => format!("{:.1} GiB", mib / 1024.0),
        mib => format!("{mib:.1} MiB"),
    }
}
