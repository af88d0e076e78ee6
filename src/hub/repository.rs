//! What a caller asks of the hub, and what it gets.

use std::path::PathBuf;

use crate::error::Result;

/// Which commit of which repository to read.
pub(crate) struct Request<'a> {
    pub(crate) repo: &'a str,
    /// A branch, tag or commit.
    pub(crate) revision: &'a str,
    /// Uses the cache alone.
    pub(crate) offline: bool,
    /// Asks for a newer commit than the cached one.
    pub(crate) refresh: bool,
}

/// The cache's folder for one commit.
pub(crate) struct Snapshot {
    pub(crate) folder: PathBuf,
    pub(crate) commit: String,
}

/// The files of one commit. Asking for a file puts it in the cache.
pub(crate) trait Repository {
    /// A file that must exist.
    fn required(&mut self, file: &str) -> Result<PathBuf>;

    /// One of `files`: the first that is cached, or else the first that exists. `hint` explains why
    /// none might.
    fn first_of(&mut self, files: &[&str], hint: &str) -> Result<PathBuf>;

    /// Those of `files` that exist.
    fn optional(&mut self, files: &[&str]) -> Result<()>;
}
