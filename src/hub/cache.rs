//! The cache folder, laid out and locked as the Python client does, so that each uses what the
//! other fetched.

use std::fs::{self, File, TryLockError};
use std::path::{Path, PathBuf};
use std::time::Duration;

use crate::error::{At, Error, Result};
use crate::files;
use crate::watcher::Watcher;

/// An environment variable, unless it is empty.
pub(super) fn variable(name: &str) -> Option<String> {
    std::env::var(name).ok().filter(|value| !value.is_empty())
}

fn home() -> Option<PathBuf> {
    let cache = || {
        variable("XDG_CACHE_HOME")
            .map(PathBuf::from)
            .or_else(|| Some(std::env::home_dir()?.join(".cache")))
    };
    variable("HF_HOME")
        .map(PathBuf::from)
        .or_else(|| Some(cache()?.join("huggingface")))
}

/// From `HF_TOKEN`, or from the file that `hf auth login` writes.
pub(super) fn token() -> Option<String> {
    let path = || {
        variable("HF_TOKEN_PATH")
            .map(PathBuf::from)
            .or_else(|| Some(home()?.join("token")))
    };
    let token = variable("HF_TOKEN").or_else(|| fs::read_to_string(path()?).ok())?;
    Some(token.trim().to_owned()).filter(|token| !token.is_empty())
}

pub(super) fn is_hex(text: &str, digits: usize) -> bool {
    text.len() == digits && text.bytes().all(|byte| byte.is_ascii_hexdigit())
}

/// One repository's part of the cache.
pub(super) struct Cache {
    root: PathBuf,
    locks: PathBuf,
}

impl Cache {
    pub(super) fn of(repo: &str) -> Result<Self> {
        let hub = variable("HF_HUB_CACHE")
            .map(PathBuf::from)
            .or_else(|| Some(home()?.join("hub")));
        let hub = hub.ok_or_else(|| {
            Error::Hub("there is no home folder for the hub's cache; set HF_HOME".into())
        })?;
        let name = format!("models--{}", repo.replace('/', "--"));
        Ok(Self {
            root: hub.join(&name),
            locks: hub.join(".locks").join(name),
        })
    }

    pub(super) fn commit(&self, revision: &str) -> Option<String> {
        let named = || {
            Some(
                fs::read_to_string(self.root.join("refs").join(revision))
                    .ok()?
                    .trim()
                    .to_owned(),
            )
        };
        if is_hex(revision, 40) {
            Some(revision.to_owned())
        } else {
            named().filter(|commit| is_hex(commit, 40))
        }
    }

    pub(super) fn set_commit(&self, revision: &str, commit: &str) -> Result<()> {
        if self.commit(revision).as_deref() == Some(commit) {
            return Ok(());
        }
        files::write(
            &with_parents(self.root.join("refs").join(revision))?,
            commit,
        )
    }

    pub(super) fn snapshot(&self, commit: &str) -> PathBuf {
        self.root.join("snapshots").join(commit)
    }

    fn absence(&self, commit: &str, file: &str) -> PathBuf {
        self.root.join(".no_exist").join(commit).join(file)
    }

    pub(super) fn is_absent(&self, commit: &str, file: &str) -> bool {
        self.absence(commit, file).exists()
    }

    /// The mark only saves a request, so a cache that is read-only does without it.
    pub(super) fn mark_absent(&self, commit: &str, file: &str) {
        let _ = with_parents(self.absence(commit, file)).map(File::create);
    }

    /// Links a blob into a snapshot. If the blob is not there, `download` completes a partial file
    /// first.
    pub(super) fn store(
        &self,
        commit: &str,
        file: &str,
        etag: &str,
        watcher: &dyn Watcher,
        download: impl FnOnce(&Path) -> Result<()>,
    ) -> Result<()> {
        let lock_path = with_parents(self.locks.join(format!("{etag}.lock")))?;
        let lock = files::lock_file(&lock_path)?;
        for attempt in 0.. {
            match lock.try_lock() {
                Ok(()) => break,
                Err(TryLockError::Error(error)) => return Err(error).at(&lock_path),
                Err(TryLockError::WouldBlock) if attempt == 20 => {
                    watcher.note(&format!(
                        "waiting for another process that is downloading {file}"
                    ));
                }
                Err(TryLockError::WouldBlock) => watcher.check()?,
            }
            std::thread::sleep(Duration::from_millis(50));
        }
        let blob = with_parents(self.root.join("blobs").join(etag))?;
        if !blob.exists() {
            let partial = blob.with_file_name(format!("{etag}.incomplete"));
            download(&partial)?;
            fs::rename(&partial, &blob).at(&blob)?;
        }
        let link = with_parents(self.snapshot(commit).join(file))?;
        if link.exists() {
            return Ok(());
        }
        files::remove(&link)?;
        #[cfg(unix)]
        if std::os::unix::fs::symlink(
            format!("{}blobs/{etag}", "../".repeat(file.split('/').count() + 1)),
            &link,
        )
        .is_ok()
        {
            return Ok(());
        }
        files::write_with(&link, |copy| {
            std::io::copy(&mut File::open(&blob)?, copy).map(drop)
        })
    }
}

fn with_parents(path: PathBuf) -> Result<PathBuf> {
    path.parent().map_or(Ok(()), fs::create_dir_all).at(&path)?;
    Ok(path)
}
