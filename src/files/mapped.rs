//! Files that are read in place through a memory map.
//!
//! Whatever is written into such a file shows in the map at once, so its readers check that nothing
//! has been. Renaming or removing the file is harmless, since the map keeps the old content. Windows
//! lets nobody truncate or replace a mapped file.

use std::fs::File;
use std::ops::Deref;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Weak};
use std::time::SystemTime;

use memmap2::Mmap;

use super::refuse_lfs_pointer;
use crate::error::{At, Error, Result};

/// At how many places a file's content is compared. `cp -p` can leave its size and time as they
/// were.
const SAMPLES: usize = 64;

pub(crate) struct MappedFile {
    map: Mmap,
    file: File,
    path: PathBuf,
    modified: Option<SystemTime>,
    sample: [u8; SAMPLES],
}

impl MappedFile {
    pub(crate) fn open(path: &Path) -> Result<Arc<Self>> {
        let file = File::open(path).at(path)?;
        let modified = file.metadata().at(path)?.modified().ok();
        // SAFETY: a mapped file must not change. We only ever replace files by renaming, as the
        // hub's clients do. `Checkpoint::load` states the rule for everyone else, and `check` finds
        // out when it has been broken.
        let map = unsafe { Mmap::map(&file) }.at(path)?;
        refuse_lfs_pointer(path, &map)?;
        Ok(Arc::new(Self {
            sample: sample(&map),
            map,
            file,
            path: path.to_owned(),
            modified,
        }))
    }

    /// Fails if the file has been written to since it was opened. The system notes a write before
    /// it shows, so all that was read before a passed check is the original content.
    pub(crate) fn check(&self) -> Result<()> {
        let now = self.file.metadata().at(&self.path)?;
        // The length comes first, since reading a map past its file's end kills the process.
        if now.len() == self.map.len() as u64
            && now.modified().ok() == self.modified
            && sample(&self.map) == self.sample
        {
            return Ok(());
        }
        let message = "this file changed while the model was in use; load it again. To replace a model that is running, \
                       rename the new file over it, as `mv` does";
        Err(Error::file(&self.path, message))
    }
}

impl Deref for MappedFile {
    type Target = Mmap;

    fn deref(&self) -> &Mmap {
        &self.map
    }
}

fn sample(bytes: &[u8]) -> [u8; SAMPLES] {
    // An odd step meets every byte of a float in turn.
    let step = (bytes.len() / SAMPLES) | 1;
    std::array::from_fn(|index| bytes.get(index * step).copied().unwrap_or(0))
}

/// The files that a model was loaded from. One whose tensors have all been copied is no longer
/// mapped, and may change.
#[derive(Clone, Debug, Default)]
pub(crate) struct MappedFiles(Vec<Weak<MappedFile>>);

impl MappedFiles {
    pub(crate) fn add(&mut self, file: &Arc<MappedFile>) {
        let file = Arc::downgrade(file);
        if !self.0.iter().any(|own| own.ptr_eq(&file)) {
            self.0.push(file);
        }
    }

    pub(crate) fn check(&self) -> Result<()> {
        let mut mapped = self.0.iter().filter_map(Weak::upgrade);
        mapped.try_for_each(|file| file.check())
    }
}
