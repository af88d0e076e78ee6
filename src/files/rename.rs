//! Renames and removals that outlast a virus scanner.
//!
//! Windows refuses to rename or remove a file, or the folder above it, while another process has it open.
//! Scanners and indexers open every new file for a moment.

use std::fs;
use std::io;
use std::path::Path;
use std::time::{Duration, Instant};

use tempfile::TempPath;

const PATIENCE: Duration = Duration::from_secs(10);

/// Renames `from`, and replaces any file `to`.
pub(crate) fn rename(from: &Path, to: &Path) -> io::Result<()> {
    once_free(|| fs::rename(from, to))
}

/// Renames `from`, unless `to` exists.
pub(super) fn rename_new(from: &Path, to: &Path) -> io::Result<()> {
    let mut temporary = TempPath::try_from_path(from)?;
    temporary.disable_cleanup(true);
    if temporary.persist_noclobber(to).is_ok() {
        return Ok(());
    }
    // Some network drives cannot check and rename in one step.
    once_free(|| match to.symlink_metadata() {
        Ok(_) => Err(io::ErrorKind::AlreadyExists.into()),
        Err(_) => fs::rename(from, to),
    })
}

/// Repeats `attempt` for a while if another process has its file open.
pub(super) fn once_free(attempt: impl FnMut() -> io::Result<()>) -> io::Result<()> {
    retry(PATIENCE, is_in_use, attempt).map_err(with_hint_if_in_use)
}

pub(crate) fn with_hint_if_in_use(error: io::Error) -> io::Error {
    if !is_in_use(&error) {
        return error;
    }
    let message = format!("{error}; if another program has it open, close that first");
    io::Error::new(error.kind(), message)
}

fn is_in_use(error: &io::Error) -> bool {
    const ACCESS_DENIED: i32 = 5;
    const SHARING_VIOLATION: i32 = 32;
    cfg!(windows)
        && matches!(
            error.raw_os_error(),
            Some(ACCESS_DENIED | SHARING_VIOLATION)
        )
}

fn retry(
    patience: Duration,
    may_pass: fn(&io::Error) -> bool,
    mut attempt: impl FnMut() -> io::Result<()>,
) -> io::Result<()> {
    let began = Instant::now();
    loop {
        match attempt() {
            Err(error) if may_pass(&error) && began.elapsed() < patience => {
                std::thread::sleep(Duration::from_millis(20));
            }
            result => return result,
        }
    }
}

#[cfg(test)]
mod tests {
    use std::io::ErrorKind::{NotFound, ResourceBusy};

    use super::*;

    #[test]
    fn only_an_error_that_may_pass_is_retried_and_not_for_ever() {
        let after = |patience, errors: &[io::ErrorKind]| {
            let mut errors = errors.iter();
            let attempt = || errors.next().map_or(Ok(()), |&kind| Err(kind.into()));
            retry(patience, |error| error.kind() == ResourceBusy, attempt).map_err(|e| e.kind())
        };
        assert_eq!(after(PATIENCE, &[ResourceBusy; 3]), Ok(()));
        assert_eq!(after(PATIENCE, &[ResourceBusy, NotFound]), Err(NotFound));
        assert_eq!(after(Duration::ZERO, &[ResourceBusy]), Err(ResourceBusy));
    }

    #[cfg(windows)]
    #[test]
    fn a_file_that_a_scanner_holds_is_renamed_once_it_lets_go() {
        use std::os::windows::fs::OpenOptionsExt;

        let folder = tempfile::tempdir().unwrap();
        let (from, to) = (folder.path().join("from"), folder.path().join("to"));
        for renamer in [rename_new, rename] {
            fs::write(&from, "new").unwrap();
            let held = fs::File::options().read(true).share_mode(1).open(&from);
            assert!(fs::rename(&from, &to).is_err());
            std::thread::spawn(move || {
                std::thread::sleep(Duration::from_millis(200));
                drop(held);
            });
            renamer(&from, &to).unwrap();
            assert!(to.exists() && !from.exists());
        }
    }
}
