//! The run's folder: who may use it.
//!
//! ```text
//! run.lock   run.json   metrics.jsonl   loss.svg   samples.jsonl   state/latest.json   state/step-N/   the exported result
//! ```

use std::fs::{self, File};
use std::path::{Path, PathBuf};

use super::manifest::{self, Manifest};
use super::{Start, TrainJob, metrics, rollout};
use crate::data::HeldOut;
use crate::error::{At, Error, Result, Setting, diagnostic};
use crate::files::{self, Lock, TEMPORARY_PREFIX};
use crate::watcher::Watcher;

const LOCK: &str = "run.lock";

/// A folder that this process alone may write to.
pub(super) struct RunFolder {
    path: PathBuf,
    /// How many folders at the end of the path were made for it.
    created: usize,
    lock: Option<File>,
}

/// Refuses a folder that holds anything but this job's own run.
pub(super) fn check_usable(job: &TrainJob) -> Result<()> {
    let Ok(out) = fs::canonicalize(&job.out) else {
        return Ok(());
    };
    if let Start::Lora(options) | Start::Full(options) = &job.start {
        let is_out = |path: PathBuf| path == out || (path.is_file() && path.parent() == Some(&out));
        let mut sources = options.model.iter().chain(&options.adapter);
        if sources.any(|source| fs::canonicalize(&source.name).is_ok_and(is_out)) {
            return Err(Error::file(
                &job.out,
                diagnostic!("{} is the model or adapter being read; choose another folder"; Setting::Out),
            ));
        }
    }
    let names = files::list(&job.out)?;
    let refusal = match names
        .iter()
        .find(|name| *name != LOCK && *name != "lost+found" && !name.starts_with(TEMPORARY_PREFIX))
    {
        None => return Ok(()),
        Some(other) if !out.join(manifest::FILE).exists() => {
            diagnostic!(
                "holds {other} and no run.json, so it is not a training run; choose a new or empty folder"
            )
        }
        Some(_) if !job.resume => {
            diagnostic!("already holds a run; add {} to go on with it, or choose another folder"; Setting::Resume)
        }
        Some(_) => return Manifest::read(&out).map(drop),
    };
    Err(Error::file(&job.out, refusal))
}

/// Removes what a new run writes before its first save.
pub(super) fn clear(folder: &Path) -> Result<()> {
    let names = [metrics::FILE, rollout::FILE, HeldOut::FILE, manifest::FILE];
    names
        .iter()
        .try_for_each(|name| files::remove(&folder.join(name)))
}

impl RunFolder {
    pub(super) fn claim(job: &TrainJob, watcher: &dyn Watcher) -> Result<Self> {
        let path = job.out.clone();
        let created = path
            .ancestors()
            .take_while(|folder| !folder.exists())
            .count();
        let lock_path = path.join(LOCK);
        // A folder that holds something else is not given a lock file, and a run in progress is reported as such.
        if !lock_path.exists() {
            check_usable(job)?;
        }
        fs::create_dir_all(&path).at(&path)?;
        let lock = files::lock_file(&lock_path)?;
        match files::try_lock(&lock) {
            Lock::Held => {}
            Lock::Busy => return Err(Error::file(&path, "another run is using this folder")),
            Lock::Unsupported => {
                let advice = "make sure that no other run uses this folder";
                let folder = path.display();
                watcher.note(&format!("warning: {folder} cannot be locked; {advice}"));
            }
        }
        check_usable(job)?;
        files::remove_temporary(&path)?;
        Ok(Self {
            path,
            created,
            lock: Some(lock),
        })
    }
}

/// A run that failed before it began leaves nothing behind.
impl Drop for RunFolder {
    fn drop(&mut self) {
        if self.path.join(manifest::FILE).exists() || fs::remove_file(self.path.join(LOCK)).is_err()
        {
            return;
        }
        // On Windows and NFS, a removed file stays in its folder for as long as it is open.
        drop(self.lock.take());
        for folder in self.path.ancestors().take(self.created) {
            let _ = fs::remove_dir(folder);
        }
    }
}
