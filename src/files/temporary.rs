//! The hidden files and folders that a write goes through.
//!
//! A writer locks its own for as long as it lives. So one that is not locked was left by a writer
//! that was killed, and the next writer in that folder removes it.

use std::fs::{self, File};
use std::io;
use std::path::Path;

use tempfile::{Builder, NamedTempFile, TempDir, TempPath};

use super::lock::{Lock, try_lock};
use super::{list, remove};

/// Every temporary name starts with this, so that it can be told from a user's file.
pub(crate) const TEMPORARY_PREFIX: &str = ".rotary-tmp-";

/// A new file in `folder`, which is locked until it is closed.
pub(super) fn file_in(folder: &Path) -> io::Result<NamedTempFile> {
    remove_abandoned(folder);
    let mut builder = Builder::new();
    builder.prefix(TEMPORARY_PREFIX);
    // Temporary files are private by default. The result should follow the umask like any other
    // file.
    #[cfg(unix)]
    builder.permissions(std::os::unix::fs::PermissionsExt::from_mode(0o666));
    loop {
        let file = builder.tempfile_in(folder)?;
        if claim(file.as_file(), file.path()) {
            return Ok(file);
        }
    }
}

/// A new folder in `folder`, and the handle that holds its lock on the systems that can open one.
pub(super) fn folder_in(folder: &Path) -> io::Result<(TempDir, Option<File>)> {
    remove_abandoned(folder);
    loop {
        let staging = Builder::new().prefix(TEMPORARY_PREFIX).tempdir_in(folder)?;
        match File::open(staging.path()) {
            Ok(handle) if claim(&handle, staging.path()) => return Ok((staging, Some(handle))),
            Err(_) if staging.path().exists() => return Ok((staging, None)),
            _ => {}
        }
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
            && (path.is_file() || path.is_dir())
            && let Ok(handle) = File::open(&path)
            && try_lock(&handle) == Lock::Held
        {
            // It may be another user's.
            let _ = remove(&path);
        }
    }
}

/// Renames `from`, unless `to` exists.
pub(super) fn rename_new(from: &Path, to: &Path) -> io::Result<()> {
    let mut temporary = TempPath::try_from_path(from)?;
    temporary.disable_cleanup(true);
    if temporary.persist_noclobber(to).is_ok() {
        return Ok(());
    }
    // Some network drives cannot check and rename in one step.
    match to.symlink_metadata() {
        Ok(_) => Err(io::ErrorKind::AlreadyExists.into()),
        Err(_) => fs::rename(from, to),
    }
}
