//! Files and folders that appear whole or not at all.

use std::fs::{self, File};
use std::io::{self, BufWriter, Write};
#[cfg(feature = "text")]
use std::io::{Read, Seek};
use std::path::Path;

use serde::Serialize;
use tempfile::NamedTempFile;

#[cfg(feature = "text")]
use super::lock::{Lock, try_lock};
use super::rename::{rename, rename_new};
use super::temporary::{self, StagingFolder, TEMPORARY_PREFIX};
use super::{list, remove};
use crate::error::{At, Error, Result};

#[cfg(feature = "text")]
const EXISTS: &str = "this file exists already; remove it, or choose another name";

/// A whole file that waits under a hidden name beside its `path`. Dropping it removes it.
pub(crate) struct Staged<'a> {
    file: NamedTempFile,
    path: &'a Path,
}

impl<'a> Staged<'a> {
    pub(crate) fn write(
        path: &'a Path,
        fill: impl FnOnce(&mut BufWriter<&File>) -> io::Result<()>,
    ) -> Result<Self> {
        let file = temporary::file_in(folder_of(path)).at(path)?;
        let mut writer = BufWriter::with_capacity(1 << 18, file.as_file());
        fill(&mut writer).and_then(|()| writer.flush()).at(path)?;
        drop(writer);
        file.as_file().sync_all().at(path)?;
        Ok(Self { file, path })
    }

    /// Takes its name if that is free. The file stays locked until `self` is dropped.
    #[cfg(feature = "text")]
    pub(crate) fn create(&self) -> Result<()> {
        match rename_new(self.file.path(), self.path) {
            Err(error) if error.kind() == io::ErrorKind::AlreadyExists => {
                Err(Error::file(self.path, EXISTS))
            }
            result => result.at(self.path),
        }
    }

    /// Gives this file and a small `companion` their names, or neither. Its own name must be free.
    /// The companion may exist already with the same content, as after a kill between the two.
    #[cfg(feature = "text")]
    pub(crate) fn create_with(self, companion: Self) -> Result<()> {
        let is_new = !companion.is_in_place()?;
        if is_new {
            companion.create()?;
        }
        let created = self.create();
        if created.is_err() && is_new {
            let _ = fs::remove_file(companion.path);
        }
        sync_folder(folder_of(self.path));
        created
    }

    /// Whether a file of its name has the same content. One with other content is an error.
    #[cfg(feature = "text")]
    pub(crate) fn is_in_place(&self) -> Result<bool> {
        let Ok(other) = File::open(self.path) else {
            return Ok(false);
        };
        if try_lock(&other) == Lock::Busy {
            let message = "another process is writing this file; choose another name";
            return Err(Error::file(self.path, message));
        }
        if content(&other).at(self.path)? != content(self.file.as_file()).at(self.path)? {
            let message = "this file exists already, and differs from the new one; remove it, or choose another name";
            return Err(Error::file(self.path, message));
        }
        Ok(true)
    }
}

#[cfg(feature = "text")]
fn content(mut file: &File) -> io::Result<Vec<u8>> {
    let mut bytes = Vec::new();
    file.rewind()?;
    file.read_to_end(&mut bytes)?;
    Ok(bytes)
}

/// Refuses a name that is taken, before any work is done for it.
#[cfg(feature = "text")]
pub(crate) fn check_free(path: &Path) -> Result<()> {
    match path.symlink_metadata() {
        Ok(_) => Err(Error::file(path, EXISTS)),
        Err(_) => Ok(()),
    }
}

/// The folder that holds `file`, which is `.` for a bare name.
pub(crate) fn folder_of(file: &Path) -> &Path {
    let parent = file.parent().filter(|parent| *parent != Path::new(""));
    parent.unwrap_or(Path::new("."))
}

/// Writes beside `path` and renames into place, so that a reader sees the old file or the whole new
/// one.
pub(crate) fn write_with(
    path: &Path,
    fill: impl FnOnce(&mut BufWriter<&File>) -> io::Result<()>,
) -> Result<()> {
    let staged = Staged::write(path, fill)?;
    rename(staged.file.path(), staged.path).at(path)?;
    sync_folder(folder_of(path));
    Ok(())
}

pub(crate) fn write(path: &Path, content: impl AsRef<[u8]>) -> Result<()> {
    write_with(path, |file| file.write_all(content.as_ref()))
}

pub(crate) fn write_json(path: &Path, value: &impl Serialize) -> Result<()> {
    write_with(path, |file| {
        serde_json::to_writer_pretty(&mut *file, value)?;
        file.write_all(b"\n")
    })
}

/// Has `fill` write a folder's files, and moves them to `path`, which must be absent or empty, both
/// before and after. Of two writers, one fails.
///
/// A new folder is renamed into place. One that exists may be a mount point or have its owner's
/// permissions, so it stays, and the files move into it with the configs last.
pub(crate) fn write_folder(path: &Path, fill: impl FnOnce(&Path) -> Result<()>) -> Result<()> {
    check_empty(path)?;
    let exists = path.exists();
    let path = &std::path::absolute(path).at(path)?;
    let home = path.parent().filter(|_| !exists).unwrap_or(path);
    fs::create_dir_all(home).at(home)?;

    let staging = StagingFolder::new_in(home).at(path)?;
    fill(&staging.path())?;
    check_empty(path)?;
    if exists {
        move_files(&staging.path(), path)?;
    } else {
        rename(&staging.path(), path).at(path)?;
    }
    sync_folder(home);
    Ok(())
}

fn check_empty(path: &Path) -> Result<()> {
    let is_users = |name: &String| !name.starts_with(TEMPORARY_PREFIX) && name != "lost+found";
    if path.exists() && list(path)?.iter().any(is_users) {
        let message = "this folder already holds files; choose a new or empty one";
        return Err(Error::file(path, message));
    }
    Ok(())
}

/// Moves all of them or none, and replaces nothing.
fn move_files(from: &Path, to: &Path) -> Result<()> {
    let mut names = list(from)?;
    names.sort_by_key(|name| name == "config.json" || name == "adapter_config.json");
    for (index, name) in names.iter().enumerate() {
        if let Err(error) = rename_new(&from.join(name), &to.join(name)) {
            for moved in &names[..index] {
                remove(&to.join(moved))?;
            }
            return Err(error).at(&to.join(name));
        }
    }
    Ok(())
}

/// Refuses a folder that could not be made or written to, and leaves nothing behind.
#[cfg(feature = "text")]
pub(crate) fn check_writable(path: &Path) -> Result<()> {
    let absolute = std::path::absolute(path).at(path)?;
    let nearest = absolute.ancestors().find(|folder| folder.exists());
    tempfile::tempfile_in(nearest.unwrap_or(path)).at(path)?;
    Ok(())
}

/// Makes a rename survive a power cut, on the systems that can sync a folder.
fn sync_folder(folder: &Path) {
    let _ = File::open(folder).and_then(|folder| folder.sync_all());
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::files::read_text;

    #[test]
    fn a_failed_write_leaves_the_old_file_and_nothing_else() {
        let folder = tempfile::tempdir().unwrap();
        let path = folder.path().join("file");
        write(&path, "old").unwrap();
        let failed = write_with(&path, |file| {
            file.write_all(b"ne")
                .and(Err(io::ErrorKind::StorageFull.into()))
        });
        assert!(failed.is_err());
        assert_eq!(read_text(&path).unwrap(), "old");
        assert_eq!(list(folder.path()).unwrap(), ["file"]);
    }
}
