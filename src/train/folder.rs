//! The run's folder: who may use it, and its manifest.
//!
//! ```text
//! run.lock   run.json   metrics.jsonl   loss.svg   state/latest.json   state/step-N/   the exported result
//! ```

use std::fs::{self, File, TryLockError};
use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};

use super::identity::{Identity, differences};
use super::{Start, TrainJob};
use crate::error::{At, Error, Result};
use crate::files::{self, TEMPORARY_PREFIX};

/// The version of every file of ours in a run's folder.
pub(super) const VERSION: u32 = 1;
const LOCK: &str = "run.lock";
const MANIFEST: &str = "run.json";

#[derive(Serialize, Deserialize)]
struct Manifest {
    version: u32,
    /// For a person who finds the folder later. A resume does not compare these two.
    model: String,
    data: PathBuf,
    identity: Identity,
}

/// A folder that this process alone may write to.
pub(super) struct RunFolder {
    pub(super) path: PathBuf,
    created: bool,
    _lock: File,
}

/// Refuses a folder that holds anything but this job's own run.
pub(super) fn check_usable(job: &TrainJob) -> Result<()> {
    let Ok(out) = fs::canonicalize(&job.out) else {
        return Ok(());
    };
    if let Start::Lora(options) | Start::Full(options) = &job.start {
        let read = options
            .model
            .iter()
            .chain(&options.adapter)
            .filter_map(|source| fs::canonicalize(&source.name).ok());
        if read
            .into_iter()
            .any(|path| path == out || (path.is_file() && path.parent() == Some(&out)))
        {
            return Err(Error::file(
                &job.out,
                "--out is the model or adapter being read; choose another folder",
            ));
        }
    }
    let names = files::list(&job.out)?;
    let refusal = match names
        .iter()
        .find(|name| *name != LOCK && !name.starts_with(TEMPORARY_PREFIX))
    {
        None => return Ok(()),
        Some(other) if !out.join(MANIFEST).exists() => {
            format!("holds {other} and is not a training run; choose a new or empty folder")
        }
        Some(_) if !job.resume => {
            "already holds a run; add --resume to go on with it, or choose another folder"
                .to_owned()
        }
        Some(_) => {
            return files::read_versioned::<Manifest>(&out.join(MANIFEST), VERSION).map(drop);
        }
    };
    Err(Error::file(&job.out, refusal))
}

impl RunFolder {
    pub(super) fn claim(job: &TrainJob) -> Result<Self> {
        let path = job.out.clone();
        let created = !job.out.exists();
        let lock_path = path.join(LOCK);
        // A stranger's folder is not given a lock file, and a run in progress is reported as such.
        if !lock_path.exists() {
            check_usable(job)?;
        }
        fs::create_dir_all(&path).at(&path)?;
        let lock = files::lock_file(&lock_path)?;
        match lock.try_lock() {
            Err(TryLockError::WouldBlock) => {
                return Err(Error::file(&path, "another run is using this folder"));
            }
            other => other.map_err(std::io::Error::from).at(&lock_path)?,
        }
        check_usable(job)?;
        for name in files::list(&path)?
            .iter()
            .filter(|name| name.starts_with(TEMPORARY_PREFIX))
        {
            files::remove(&path.join(name))?;
        }
        Ok(Self {
            path,
            created,
            _lock: lock,
        })
    }

    /// Writes the manifest of a new run, or checks that of an old one.
    pub(super) fn record(&self, model: &str, data: &Path, identity: &Identity) -> Result<()> {
        let path = self.path.join(MANIFEST);
        if !path.exists() {
            let data = PathBuf::from(&*data.to_string_lossy());
            return files::write_json(
                &path,
                &Manifest {
                    version: VERSION,
                    model: model.to_owned(),
                    data,
                    identity: identity.clone(),
                },
            );
        }
        match &*differences(
            identity,
            &files::read_versioned::<Manifest>(&path, VERSION)?.identity,
            ["now", "then"],
        ) {
            "" => Ok(()),
            lines => Err(Error::file(
                &self.path,
                format!("cannot resume, as this differs from the saved run:{lines}"),
            )),
        }
    }
}

/// A run that failed before it began leaves nothing behind.
impl Drop for RunFolder {
    fn drop(&mut self) {
        if !self.path.join(MANIFEST).exists()
            && fs::remove_file(self.path.join(LOCK)).is_ok()
            && self.created
        {
            let _ = fs::remove_dir(&self.path);
        }
    }
}
