//! Folders that appear whole or not at all.

use std::fs::{self, File};
use std::path::Path;

use super::lock::{Lock, try_lock};
use super::write::{TEMPORARY_PREFIX, sync_folder};
use super::{list, remove};
use crate::error::{At, Error, Result};

/// Has `fill` write a folder's files, and moves them to `path`, which must be absent or empty.
///
/// A new folder is renamed into place. One that exists may be a mount point or have its owner's
/// permissions, so it stays, and the files move into it with the configs last.
pub(crate) fn write_folder(path: &Path, fill: impl FnOnce(&Path) -> Result<()>) -> Result<()> {
    let exists = path.exists();
    let is_users = |name: &String| !name.starts_with(TEMPORARY_PREFIX) && name != "lost+found";
    if exists && list(path)?.iter().any(is_users) {
        return Err(Error::file(
            path,
            "this folder already holds files; choose a new or empty one",
        ));
    }
    let path = &std::path::absolute(path).at(path)?;
    let home = path.parent().filter(|_| !exists).unwrap_or(path);
    fs::create_dir_all(home).at(home)?;
    remove_abandoned(home);

    let staging = tempfile::Builder::new()
        .prefix(TEMPORARY_PREFIX)
        .tempdir_in(home)
        .at(path)?;
    // While this lock is held, no other writer takes the folder for an abandoned one.
    let handle = File::open(staging.path());
    let _ = handle.as_ref().map(try_lock);
    fill(staging.path())?;
    if exists {
        let mut names = list(staging.path())?;
        names.sort_by_key(|name| name == "config.json" || name == "adapter_config.json");
        for name in names {
            fs::rename(staging.path().join(&name), path.join(&name)).at(path)?;
        }
    } else {
        fs::rename(staging.path(), path).at(path)?;
    }
    sync_folder(home);
    Ok(())
}

/// Removes the staging folders of writers that were killed. A living writer locks its folder before
/// it puts anything there.
fn remove_abandoned(home: &Path) {
    for name in list(home).unwrap_or_default() {
        let path = home.join(&name);
        let abandoned = name.starts_with(TEMPORARY_PREFIX)
            && list(&path).is_ok_and(|names| !names.is_empty())
            && File::open(&path).is_ok_and(|folder| try_lock(&folder) == Lock::Held);
        if abandoned {
            // It may be another user's.
            let _ = remove(&path);
        }
    }
}

/// Refuses a folder that could not be made or written to, and leaves nothing behind.
pub(crate) fn check_writable(path: &Path) -> Result<()> {
    let absolute = std::path::absolute(path).at(path)?;
    let nearest = absolute.ancestors().find(|folder| folder.exists());
    tempfile::tempfile_in(nearest.unwrap_or(path)).at(path)?;
    Ok(())
}
