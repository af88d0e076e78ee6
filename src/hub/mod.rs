//! Fetches files from the Hugging Face hub into its standard cache. The caller chooses the files.
//!
//! The `hf-hub` crate is not used: one of its release lines ignores `HF_HUB_OFFLINE`, and the other
//! ignores the system's certificates.

#[cfg(feature = "hub")]
mod cache;
#[cfg(feature = "hub")]
mod client;
#[cfg(feature = "hub")]
mod environment;
#[cfg(feature = "hub")]
mod fetch;
mod name;
#[cfg(feature = "hub")]
mod retry;

use std::path::PathBuf;

#[cfg(feature = "hub")]
pub(crate) use fetch::fetch;
#[cfg(all(feature = "hub", feature = "text"))]
pub(crate) use fetch::{keep_revision, list};
pub(crate) use name::{parse_gguf_name, parse_hub_name};
#[cfg(not(feature = "hub"))]
pub(crate) use without_hub::fetch;
#[cfg(all(not(feature = "hub"), feature = "text"))]
pub(crate) use without_hub::{keep_revision, list};

use crate::error::Result;

#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Kind {
    Model,
    #[cfg_attr(not(feature = "text"), expect(dead_code, reason = "for data sets"))]
    Dataset,
}

/// Which commit of which repository to read.
#[cfg_attr(not(feature = "hub"), expect(dead_code, reason = "for the client"))]
pub(crate) struct Request<'a> {
    pub(crate) kind: Kind,
    pub(crate) repo: &'a str,
    /// A branch, tag or commit.
    pub(crate) revision: &'a str,
    /// Uses the cache alone.
    pub(crate) offline: bool,
    /// Asks for a newer commit than the cached one.
    pub(crate) refresh: bool,
}

/// What one commit of a repository holds.
#[cfg(feature = "text")]
pub(crate) struct Listing {
    pub(crate) commit: String,
    /// In name order.
    pub(crate) files: Vec<String>,
    /// The header of its README.
    pub(crate) card: serde_json::Value,
}

/// The cache's folder for one commit.
pub(crate) struct Snapshot {
    pub(crate) folder: PathBuf,
    pub(crate) commit: String,
}

/// The files of one commit. Asking for a file puts it in the cache.
pub(crate) trait Repository {
    /// A file that must exist.
    fn required(&mut self, file: &str) -> Result<PathBuf> {
        self.first_of(&[file], "check the name and the revision")
    }

    /// One of `files`: the first that is cached, or else the first that exists. `hint` explains why
    /// none might.
    fn first_of(&mut self, files: &[&str], hint: &str) -> Result<PathBuf>;

    /// Those of `files` that exist.
    fn optional(&mut self, files: &[&str]) -> Result<()>;
}

#[cfg(not(feature = "hub"))]
mod without_hub {
    use super::{Repository, Request, Snapshot};
    use crate::{Error, Result, Watcher};

    fn refuse<T>(request: &Request) -> Result<T> {
        Err(Error::Hub(format!(
            "there is no folder {}, and downloading needs the `hub` feature",
            request.repo
        )))
    }

    pub(crate) fn fetch(
        request: &Request,
        _download: &dyn Fn(&mut dyn Repository) -> Result<()>,
        _watcher: &dyn Watcher,
    ) -> Result<Snapshot> {
        refuse(request)
    }

    #[cfg(feature = "text")]
    pub(crate) fn list(request: &Request, _watcher: &dyn Watcher) -> Result<super::Listing> {
        refuse(request)
    }

    #[cfg(feature = "text")]
    pub(crate) fn keep_revision(request: &Request, _revision: &str, _commit: &str) -> Result<()> {
        refuse(request)
    }
}
