//! Which files a model needs from the Hugging Face hub, and when to ask for them.
//!
//! `hf-hub` is not used: one line of it ignores `HF_HUB_OFFLINE`, the other the system's certificates.

mod cache;
mod client;

use std::path::PathBuf;

use cache::Cache;
use client::Client;

use super::source::{Found, Source, Wanted};
use super::tensors::{INDEX, SINGLE, shard_names};
use crate::error::{Error, Result};
use crate::watcher::Watcher;

const TEXT_FILES: [&str; 4] = [
    "tokenizer.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "chat_template.jinja",
];

fn variable(name: &str) -> Option<String> {
    std::env::var(name).ok().filter(|value| !value.is_empty())
}

pub(super) fn fetch(
    source: &Source,
    repo: &str,
    revision: &str,
    wanted: Wanted,
    watcher: &dyn Watcher,
) -> Result<Found> {
    let switched_on = |name| {
        variable(name).is_some_and(|v| ["1", "true", "yes", "on"].contains(&&*v.to_lowercase()))
    };
    let offline =
        source.offline || switched_on("HF_HUB_OFFLINE") || switched_on("TRANSFORMERS_OFFLINE");
    let cache = Cache::of(repo)?;
    let commit = cache
        .commit(revision)
        .filter(|_| offline || !source.refresh);
    let client = (!offline).then(|| Client::new(repo, cache::token()));
    let mut fetch = Fetch {
        repo,
        revision,
        cache,
        commit,
        client,
        downloaded: false,
        watcher,
    };

    let optional: &[&str] = match wanted {
        Wanted::Model => {
            // An unsupported model is refused before its weights are downloaded.
            super::ModelFile::read(&fetch.required("config.json")?)?;
            fetch.weights()?;
            fetch.optional(&["generation_config.json"])?;
            &TEXT_FILES
        }
        Wanted::Adapter => {
            fetch.required(super::adapter::CONFIG)?;
            fetch.required(super::adapter::WEIGHTS)?;
            &[super::adapter::OURS, TEXT_FILES[3]]
        }
        Wanted::Tokenizer => {
            fetch.required(TEXT_FILES[0])?;
            &TEXT_FILES
        }
    };
    fetch.optional(optional)?;
    let commit = fetch.commit.expect("a required file was found in it");
    // The reference moves last, so that a broken refresh leaves the old commit in use.
    fetch.cache.set_commit(revision, &commit)?;
    Ok(Found {
        folder: fetch.cache.snapshot(&commit),
        name: repo.to_owned(),
        commit: Some(commit),
    })
}

struct Fetch<'a> {
    repo: &'a str,
    revision: &'a str,
    cache: Cache,
    /// Once known, every file comes from this commit.
    commit: Option<String>,
    /// Absent when offline.
    client: Option<Client>,
    downloaded: bool,
    watcher: &'a dyn Watcher,
}

impl Fetch<'_> {
    fn cached(&self, file: &str) -> Option<PathBuf> {
        Some(self.cache.snapshot(self.commit.as_ref()?).join(file)).filter(|path| path.exists())
    }

    /// The file, or `None` if the repository has none (or, offline, the cache).
    fn get(&mut self, file: &str, patient: bool) -> Result<Option<PathBuf>> {
        let known_absent = self
            .commit
            .as_ref()
            .is_some_and(|commit| self.cache.is_absent(commit, file));
        let Some(client) = self
            .client
            .as_ref()
            .filter(|_| !known_absent && self.cached(file).is_none())
        else {
            return Ok(self.cached(file));
        };
        let Some(remote) = client.look_up(
            self.commit.as_deref().unwrap_or(self.revision),
            file,
            patient,
            self.watcher,
        )?
        else {
            self.commit
                .iter()
                .for_each(|commit| self.cache.mark_absent(commit, file));
            return Ok(None);
        };
        let commit = self.commit.get_or_insert_with(|| remote.commit.clone());
        self.downloaded = true;
        self.cache
            .store(commit, file, &remote.etag, self.watcher, |partial| {
                client.download(&remote, partial, self.watcher)
            })?;
        Ok(self.cached(file))
    }

    fn required(&mut self, file: &str) -> Result<PathBuf> {
        self.get(file, true)?.ok_or_else(|| self.lacks(file))
    }

    fn lacks(&self, file: &str) -> Error {
        let repo = self.repo;
        let revision = self.revision;
        Error::Hub(match (&self.client, &self.commit) {
            (None, _) => {
                format!("{repo} is not a folder, its {file} is not cached, and offline mode is on")
            }
            (_, None) => {
                format!(
                    "{repo} is not a folder, and the hub has no {file} for it at {revision}; check the name"
                )
            }
            (_, Some(_)) => {
                format!("{repo} has no {file} on the hub (GGUF and .bin weights are not supported)")
            }
        })
    }

    fn weights(&mut self) -> Result<()> {
        if self.cached(INDEX).is_none() && self.get(SINGLE, true)?.is_some()
            || self.cached(SINGLE).is_some()
        {
            return Ok(());
        }
        let index = self.get(INDEX, true)?.ok_or_else(|| self.lacks(SINGLE))?;
        shard_names(&index)?
            .iter()
            .try_for_each(|shard| self.required(shard).map(drop))
    }

    /// A model that is already cached must start without a network, so the hub then gets one short try.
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
