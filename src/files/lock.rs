//! Locks between processes. The system drops one when its process ends, however that ends.

use std::fs::{File, TryLockError};
#[cfg(any(feature = "text", feature = "hub"))]
use std::path::Path;

#[cfg(any(feature = "text", feature = "hub"))]
use crate::error::{At, Result};

#[derive(PartialEq)]
pub(crate) enum Lock {
    Held,
    /// Another process has it.
    Busy,
    /// The file system has no locks, as Lustre and NFS are often mounted.
    Unsupported,
}

/// Opens the file that a lock is held on.
#[cfg(any(feature = "text", feature = "hub"))]
pub(crate) fn lock_file(path: &Path) -> Result<File> {
    File::options()
        .create(true)
        .truncate(false)
        .write(true)
        .open(path)
        .at(path)
}

pub(crate) fn try_lock(file: &File) -> Lock {
    match file.try_lock() {
        Ok(()) => Lock::Held,
        Err(TryLockError::WouldBlock) => Lock::Busy,
        // File systems differ in which error they give for this.
        Err(TryLockError::Error(_)) => Lock::Unsupported,
    }
}
