//! The hidden files and folders that a write goes through.
//!
//! A writer locks its own for as long as it lives. So one that is not locked was left by a writer
//! that was killed, and the next writer in that folder removes it.

use std::fs::{self, File};
use std::io;
use std::path::{Path, PathBuf};

use tempfile::{Builder, NamedTempFile, TempDir};

use super::lock::{Lock, try_lock};
use super::{list, remove};

/// Every temporary name starts with this, so that it can be told from a user's file.
pub(crate) const TEMPORARY_PREFIX: &str = ".rotary-tmp-";
const LOCK: &str = "lock";

/// A new file in `folder`, which is locked until it is closed.
pub(super) fn file_in(folder: &Path) -> io::Result<NamedTempFile> {
    remove_abandoned(folder);
    let mut builder = Builder::new();
    builder.prefix(TEMPORARY_PREFIX);
    // It is opened like any other file. `tempfile`'s own are private on Unix, and on Windows are
    // marked as not worth writing to the disk.
    let create = |path: &Path| File::create_new(path);
    loop {
        let file = builder.make_in(folder, create)?;
        if claim(file.as_file(), file.path()) {
            return Ok(file);
        }
    }
}

/// A hidden folder that holds a locked file, and the folder that is being written. Windows can
/// neither lock a folder, nor rename one in which a file is open.
pub(super) struct StagingFolder {
    _lock: File,
    outer: TempDir,
}

impl StagingFolder {
    pub(super) fn new_in(folder: &Path) -> io::Result<Self> {
        remove_abandoned(folder);
        loop {
            let outer = Builder::new().prefix(TEMPORARY_PREFIX).tempdir_in(folder)?;
            match open_lock(outer.path()) {
                Ok(lock) if claim(&lock, &outer.path().join(LOCK)) => {
                    let staging = Self { _lock: lock, outer };
                    fs::create_dir(staging.path())?;
                    return Ok(staging);
                }
                Err(error) if outer.path().exists() => return Err(error),
                _ => {}
            }
        }
    }

    pub(super) fn path(&self) -> PathBuf {
        self.outer.path().join("content")
    }
}

/// The file whose lock keeps a temporary file or folder from being removed.
fn open_lock(path: &Path) -> io::Result<File> {
    let kind = path.symlink_metadata()?.file_type();
    if kind.is_dir() {
        let mut options = File::options();
        let options = options.create(true).truncate(false).write(true);
        options.open(path.join(LOCK))
    } else if kind.is_file() {
        File::open(path)
    } else {
        Err(io::ErrorKind::InvalidInput.into())
    }
}

/// Locks what was just created. Returns false if another writer took it for abandoned first.
fn claim(handle: &File, path: &Path) -> bool {
    try_lock(handle) != Lock::Busy && path.exists()
}

fn remove_abandoned(folder: &Path) {
    for name in list(folder).unwrap_or_default() {
        let path = folder.join(&name);
        if name.starts_with(TEMPORARY_PREFIX)
            && let Ok(handle) = open_lock(&path)
            && try_lock(&handle) == Lock::Held
        {
            // It may be another user's.
            let _ = remove(&path);
            // On some of Windows' drives, a removed file keeps its folder until it is closed.
            drop(handle);
            let _ = fs::remove_dir(&path);
        }
    }
}
