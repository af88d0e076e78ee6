//! Fetches files from the Hugging Face hub into its standard cache. Which files is the caller's
//! business.
//!
//! `hf-hub` is not used: one line of it ignores `HF_HUB_OFFLINE`, the other the system's
//! certificates.

#[cfg(feature = "hub")]
mod cache;
#[cfg(feature = "hub")]
mod client;
#[cfg(feature = "hub")]
mod environment;
#[cfg(feature = "hub")]
mod fetch;
mod name;
mod repository;
#[cfg(feature = "hub")]
mod retry;

#[cfg(feature = "hub")]
pub(crate) use fetch::fetch;
pub(crate) use name::{parse_gguf_name, parse_hub_name};
pub(crate) use repository::{Repository, Request};

#[cfg(not(feature = "hub"))]
pub(crate) fn fetch(
    request: &Request,
    _download: &dyn Fn(&mut dyn Repository) -> crate::Result<()>,
    _watcher: &dyn crate::Watcher,
) -> crate::Result<repository::Snapshot> {
    Err(crate::Error::Hub(format!(
        "there is no folder {}, and downloading needs the `hub` feature",
        request.repo
    )))
}
