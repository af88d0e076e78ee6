//! Files and folders: reading text in any encoding, and writing all or nothing.

mod lock;
mod mapped;
mod read;
mod rename;
mod temporary;
mod write;

use std::fs;
use std::io;
use std::path::Path;

#[cfg(any(feature = "text", feature = "hub"))]
pub(crate) use lock::{Lock, lock_file, try_lock};
pub(crate) use mapped::{MappedFile, MappedFiles};
pub use read::Encoding;
pub(crate) use read::{
    TextReader, parse_json, parse_versioned, read_text, read_text_from, refuse_lfs_pointer,
};
#[cfg(feature = "text")]
pub(crate) use read::{read_json, read_versioned};
#[cfg(feature = "hub")]
pub(crate) use rename::rename;
#[cfg(feature = "text")]
pub(crate) use rename::with_hint_if_in_use;
#[cfg(feature = "text")]
pub(crate) use temporary::TEMPORARY_PREFIX;
#[cfg(feature = "text")]
pub(crate) use write::{Staged, check_free, check_writable};
pub(crate) use write::{folder_of, write, write_folder, write_json, write_with};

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
        Ok(found) if found.is_dir() => rename::once_free(|| fs::remove_dir_all(path)).at(path),
        Ok(_) => rename::once_free(|| fs::remove_file(path)).at(path),
        Err(_) => Ok(()),
    }
}

/// Removes what killed writers left in a folder that no other process is using.
#[cfg(feature = "text")]
pub(crate) fn remove_temporary(folder: &Path) -> Result<()> {
    for name in list(folder)? {
        if name.starts_with(TEMPORARY_PREFIX) {
            remove(&folder.join(name))?;
        }
    }
    Ok(())
}

/// Whether `name` is a relative path that stays inside the folder it is joined to.
pub(crate) fn stays_inside(name: &str) -> bool {
    let plain = |part| matches!(part, std::path::Component::Normal(_));
    !name.is_empty() && !name.contains('\\') && Path::new(name).components().all(plain)
}
