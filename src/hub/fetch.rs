//! When to ask the hub for a file, and when the cache will do.

use std::path::PathBuf;

#[cfg(feature = "text")]
use serde::Deserialize;

#[cfg(feature = "text")]
use super::Listing;
use super::cache::Cache;
#[cfg(feature = "text")]
use super::cache::{is_hex, with_parents};
use super::client::{Client, Lookup};
use super::{Repository, Request, Snapshot, environment};
use crate::error::{Error, Result};
#[cfg(feature = "text")]
use crate::files;
use crate::watcher::Watcher;

/// Lets `download` ask for files, of which it must require one at least.
pub(crate) fn fetch(
    request: &Request,
    download: &dyn Fn(&mut dyn Repository) -> Result<()>,
    watcher: &dyn Watcher,
) -> Result<Snapshot> {
    let offline = request.offline || environment::is_offline();
    let cache = Cache::of(request)?;
    let commit = cache.commit(request.revision);
    let mut fetch = Fetch {
        request,
        cache,
        commit: commit.filter(|_| offline || !request.refresh),
        client: (!offline).then(|| Client::new(request)),
        downloaded: false,
        unknown: Vec::new(),
        watcher,
    };

    download(&mut fetch)?;
    // Some mirrors answer so for every absent file, which is said once and not at every start.
    if !fetch.unknown.is_empty() && (fetch.downloaded || request.refresh) {
        watcher.note(&format!(
            "going on without {}: the server gave a 404 that the hub does not confirm",
            fetch.unknown.join(", ")
        ));
    }
    let commit = fetch.commit.expect("a required file was found in it");
    // The reference moves last, so that a broken refresh leaves the old commit in use.
    fetch.cache.set_commit(request.revision, &commit)?;
    Ok(Snapshot {
        folder: fetch.cache.snapshot(&commit),
        commit,
    })
}

struct Fetch<'a> {
    request: &'a Request<'a>,
    cache: Cache,
    /// Once known, every file comes from this commit.
    commit: Option<String>,
    /// Absent when offline.
    client: Option<Client>,
    downloaded: bool,
    /// The files that got a 404 which may not be the hub's own.
    unknown: Vec<String>,
    watcher: &'a dyn Watcher,
}

impl Fetch<'_> {
    fn cached(&self, file: &str) -> Option<PathBuf> {
        Some(self.cache.snapshot(self.commit.as_ref()?).join(file)).filter(|path| path.exists())
    }

    /// The file, or `None` if the repository has none (or, offline, the cache).
    fn get(&mut self, file: &str, patient: bool) -> Result<Option<PathBuf>> {
        if let Some(path) = self.cached(file) {
            return Ok(Some(path));
        }
        let Some(client) = &self.client else {
            return Ok(None);
        };
        let revision = match &self.commit {
            Some(commit) if !self.request.refresh && self.cache.is_absent(commit, file) => {
                return Ok(None);
            }
            Some(commit) => commit,
            None => self.request.revision,
        };
        let remote = match client.look_up(revision, file, patient, self.watcher)? {
            Lookup::Found(remote) => remote,
            Lookup::Absent(commit) => {
                self.cache.mark_absent(&commit, file);
                return Ok(None);
            }
            Lookup::Unknown => {
                self.unknown.push(file.to_owned());
                return Ok(None);
            }
        };
        let commit = self.commit.get_or_insert_with(|| remote.commit.clone());
        self.downloaded = true;
        self.cache
            .store(commit, file, &remote.etag, self.watcher, |partial| {
                client.download(&remote, partial, self.watcher)
            })?;
        Ok(self.cached(file))
    }

    fn lacks(&self, file: &str, hint: &str) -> Error {
        let Request { repo, revision, .. } = self.request;
        Error::Hub(if self.client.is_none() {
            format!(
                "there is no {repo}/{file} on disk; as a file on the hub it is not cached, and offline mode is on"
            )
        } else if self.commit.is_none() {
            format!(
                "{repo} is not a folder, and the hub has no {file} for it at {revision}; check the name"
            )
        } else {
            format!("{repo} has no {file} on the hub; {hint}")
        })
    }
}

impl Repository for Fetch<'_> {
    fn first_of(&mut self, files: &[&str], hint: &str) -> Result<PathBuf> {
        if let Some(path) = files.iter().find_map(|file| self.cached(file)) {
            return Ok(path);
        }
        for file in files {
            if let Some(path) = self.get(file, true)? {
                return Ok(path);
            }
        }
        Err(self.lacks(files[0], hint))
    }

    /// A model that is already cached must start without a network, so the hub then gets one short
    /// try.
    fn optional(&mut self, files: &[&str]) -> Result<()> {
        for file in files {
            match self.get(file, self.downloaded) {
                Err(Error::Hub(cause)) if !self.downloaded => {
                    self.watcher
                        .note(&format!("using the cached files alone: {cause}"));
                    self.client = None;
                }
                result => drop(result?),
            }
        }
        Ok(())
    }
}

/// The reply to `GET /api/datasets/OWNER/NAME/revision/REVISION`.
#[cfg(feature = "text")]
#[derive(Deserialize)]
struct Reply {
    sha: String,
    siblings: Vec<Sibling>,
    #[serde(default, rename = "cardData")]
    card: serde_json::Value,
}

#[cfg(feature = "text")]
#[derive(Deserialize)]
struct Sibling {
    rfilename: String,
}

/// The files of a data set. The reply is cached as it came, so that a later run needs no network.
#[cfg(feature = "text")]
pub(crate) fn list(request: &Request, watcher: &dyn Watcher) -> Result<Listing> {
    let repo = request.repo;
    let cache = Cache::of(request)?;
    let offline = request.offline || environment::is_offline();
    if (offline || !request.refresh)
        && let Some(commit) = cache.commit(request.revision)
        && let Ok(reply) = std::fs::read(cache.listing(&commit))
        && let Some(listing) = parse_listing(&reply)
    {
        return Ok(listing);
    }
    if offline {
        return Err(Error::Hub(format!(
            "the data set {repo} is not cached, and offline mode is on"
        )));
    }
    let client = Client::new(request);
    let reply = client.describe_repository(request.revision, watcher)?;
    let listing = parse_listing(&reply).ok_or_else(|| {
        Error::Hub(format!(
            "the server gave no commit and files for {repo}; is it a hub?"
        ))
    })?;
    files::write(&with_parents(cache.listing(&listing.commit))?, reply)?;
    Ok(listing)
}

/// Points `revision` of the repository at `commit`.
#[cfg(feature = "text")]
pub(crate) fn keep_revision(request: &Request, revision: &str, commit: &str) -> Result<()> {
    Cache::of(request)?.set_commit(revision, commit)
}

#[cfg(feature = "text")]
fn parse_listing(reply: &[u8]) -> Option<Listing> {
    let reply: Reply = serde_json::from_slice(reply).ok()?;
    let mut names = Vec::from_iter(reply.siblings.into_iter().map(|file| file.rfilename));
    names.retain(|name| files::stays_inside(name) && !name.starts_with('.'));
    names.sort();
    is_hex(&reply.sha, 40).then_some(Listing {
        commit: reply.sha,
        files: names,
        card: reply.card,
    })
}
