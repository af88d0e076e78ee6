//! Files and folders: reading text in any encoding, and writing all or nothing.

mod read;
mod write;

use std::fs::{self, File};
use std::io;
use std::path::Path;

pub(crate) use read::{TextReader, read_json, read_text, read_versioned, refuse_lfs_pointer};
pub(crate) use write::{TEMPORARY_PREFIX, write, write_folder, write_json, write_with};

use crate::error::{At, Result};

/// The names in a folder, sorted.
pub(crate) fn list(folder: &Path) -> Result<Vec<String>> {
    let entries = fs::read_dir(folder)
        .at(folder)?
        .map(|entry| Ok(entry?.file_name().to_string_lossy().into_owned()));
    let mut names = entries.collect::<io::Result<Vec<String>>>().at(folder)?;
    names.sort();
    Ok(names)
}

/// Removes a file or a folder, if it is there.
pub(crate) fn remove(path: &Path) -> Result<()> {
    match fs::symlink_metadata(path) {
        Ok(found) if found.is_dir() => fs::remove_dir_all(path).at(path),
        Ok(_) => fs::remove_file(path).at(path),
        Err(_) => Ok(()),
    }
}

/// Opens the file that a lock is held on. The system drops the lock when the process ends, however
/// it ends.
pub(crate) fn lock_file(path: &Path) -> Result<File> {
    File::options()
        .create(true)
        .truncate(false)
        .write(true)
        .open(path)
        .at(path)
}

/// Whether `name` is a relative path that stays inside the folder it is joined to.
pub(crate) fn stays_inside(name: &str) -> bool {
    let plain = |part| matches!(part, std::path::Component::Normal(_));
    !name.is_empty() && !name.contains('\\') && Path::new(name).components().all(plain)
}
