//! The cache folder, laid out and locked as the Python client does, so that each uses what the
//! other fetched.

use std::fs::{self, File};
use std::hash::{BuildHasher, RandomState};
use std::path::{Path, PathBuf};
use std::time::Duration;

use super::{Kind, Request, environment};
use crate::error::{At, Error, Result};
use crate::files::{self, Lock};
use crate::watcher::Watcher;

pub(super) fn is_hex(text: &str, digits: usize) -> bool {
    text.len() == digits && text.bytes().all(|byte| byte.is_ascii_hexdigit())
}

/// One repository's part of the cache.
pub(super) struct Cache {
    root: PathBuf,
    locks: PathBuf,
}

impl Cache {
    pub(super) fn of(request: &Request) -> Result<Self> {
        let hub = environment::cache_folder().ok_or_else(|| {
            Error::Hub("there is no home folder for the hub's cache; set HF_HOME".into())
        })?;
        let kind = match request.kind {
            Kind::Model => "models",
            Kind::Dataset => "datasets",
        };
        let name = format!("{kind}--{}", request.repo.replace('/', "--"));
        Ok(Self {
            root: hub.join(&name),
            locks: hub.join(".locks").join(name),
        })
    }

    pub(super) fn commit(&self, revision: &str) -> Option<String> {
        if is_hex(revision, 40) {
            return Some(revision.to_owned());
        }
        let named = fs::read_to_string(self.root.join("refs").join(revision)).ok()?;
        is_hex(named.trim(), 40).then(|| named.trim().to_owned())
    }

    pub(super) fn set_commit(&self, revision: &str, commit: &str) -> Result<()> {
        if self.commit(revision).as_deref() == Some(commit) {
            return Ok(());
        }
        let path = with_parents(self.root.join("refs").join(revision))?;
        files::write(&path, commit)
    }

    pub(super) fn snapshot(&self, commit: &str) -> PathBuf {
        self.root.join("snapshots").join(commit)
    }

    /// Where the hub's description of a commit is kept.
    #[cfg(feature = "text")]
    pub(super) fn listing(&self, commit: &str) -> PathBuf {
        self.root.join(".listings").join(format!("{commit}.json"))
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
        let mut partial_name = format!("{etag}.incomplete");
        for attempt in 0.. {
            match files::try_lock(&lock) {
                Lock::Held => break,
                Lock::Unsupported => {
                    watcher.note(&format!(
                        "warning: the cache has no locks, so a broken download of {file} will \
                         not resume"
                    ));
                    // Another process may be fetching the same file.
                    partial_name =
                        format!("{etag}.{:x}.incomplete", RandomState::new().hash_one(0));
                    break;
                }
                Lock::Busy if attempt == 20 => {
                    watcher.note(&format!(
                        "waiting for another process that is downloading {file}"
                    ));
                }
                Lock::Busy => watcher.check()?,
            }
            std::thread::sleep(Duration::from_millis(50));
        }
        let blob = with_parents(self.root.join("blobs").join(etag))?;
        if !blob.exists() {
            let partial = blob.with_file_name(partial_name);
            download(&partial)?;
            files::rename(&partial, &blob).at(&blob)?;
        }
        files::remove(&self.absence(commit, file))?;
        let link = with_parents(self.snapshot(commit).join(file))?;
        if link.exists() {
            return Ok(());
        }
        files::remove(&link)?;
        #[cfg(unix)]
        let target = format!("{}blobs/{etag}", "../".repeat(file.split('/').count() + 1));
        #[cfg(unix)]
        if std::os::unix::fs::symlink(target, &link).is_ok() {
            return Ok(());
        }
        // Windows lets few users make symbolic links. A drive with no links of either kind has no
        // other snapshot that points to the blob.
        fs::hard_link(&blob, &link)
            .or_else(|_| files::rename(&blob, &link))
            .at(&link)
    }
}

/// `path`, after its folder has been created.
pub(super) fn with_parents(path: PathBuf) -> Result<PathBuf> {
    path.parent().map_or(Ok(()), fs::create_dir_all).at(&path)?;
    Ok(path)
}
