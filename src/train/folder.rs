//! The run's folder: who may use it, and its manifest.
//!
//! ```text
//! run.lock   run.json   metrics.jsonl   loss.svg   state/latest.json   state/step-N/   the exported result
//! ```

use std::fs::{self, File};
use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};

use super::identity::{Identity, differences};
use super::{Start, TrainJob};
use crate::data::Rules;
use crate::error::{At, Error, Result};
use crate::files::{self, Lock, TEMPORARY_PREFIX};
use crate::watcher::Watcher;

/// A run keeps the version that it began with, which says how it reads data and plans its steps.
const VERSION: u32 = 2;
const LOCK: &str = "run.lock";
const MANIFEST: &str = "run.json";

#[derive(Serialize, Deserialize)]
pub(super) struct Manifest {
    version: u32,
    /// For a person who finds the folder later. A resume does not compare these two.
    model: String,
    data: PathBuf,
    pub(super) identity: Identity,
}

impl Manifest {
    /// That of the run in `folder`, if one has begun there.
    pub(super) fn read(folder: &Path) -> Result<Option<Self>> {
        let path = folder.join(MANIFEST);
        path.exists()
            .then(|| files::read_versioned(&path, VERSION))
            .transpose()
    }

    pub(super) fn rules(&self) -> Rules {
        if self.version == 1 {
            Rules::Version1
        } else {
            Rules::Current
        }
    }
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
        .find(|name| *name != LOCK && *name != "lost+found" && !name.starts_with(TEMPORARY_PREFIX))
    {
        None => return Ok(()),
        Some(other) if !out.join(MANIFEST).exists() => {
            format!("holds {other} and is not a training run; choose a new or empty folder")
        }
        Some(_) if !job.resume => {
            "already holds a run; add --resume to go on with it, or choose another folder"
                .to_owned()
        }
        Some(_) => return Manifest::read(&out).map(drop),
    };
    Err(Error::file(&job.out, refusal))
}

impl RunFolder {
    pub(super) fn claim(job: &TrainJob, watcher: &dyn Watcher) -> Result<Self> {
        let path = job.out.clone();
        let created = !job.out.exists();
        let lock_path = path.join(LOCK);
        // A stranger's folder is not given a lock file, and a run in progress is reported as such.
        if !lock_path.exists() {
            check_usable(job)?;
        }
        fs::create_dir_all(&path).at(&path)?;
        let lock = files::lock_file(&lock_path)?;
        match files::try_lock(&lock) {
    Lock::Held => {}
    Lock::Busy => return Err(Error::file(&path, "another run is using this folder")),
    Lock::Unsupported => watcher.note(&format!("warning: the file system of {} has no locks; make sure that no other run uses this folder", path.display())),
}
        check_usable(job)?;
        files::remove_temporary(&path)?;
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
