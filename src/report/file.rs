//! Reports that a later run may replace, but only while they are as they were written.
//!
//! A spreadsheet has no place for a checksum. So the checksum is the fraction of a second in the
//! file's time of modification, which any edit also sets anew. Where the file system keeps only
//! whole seconds, every earlier report counts as edited.

use std::fs::File;
use std::io::{self, Read};
use std::path::Path;
use std::time::{Duration, SystemTime, UNIX_EPOCH};

use crate::error::{At, Error, Result};
use crate::files;

/// In steps of 100 ns, which is what Windows keeps.
fn nanoseconds(checksum: u32) -> u32 {
    100 * (1 + checksum % 9_999_999)
}

fn since_epoch(time: SystemTime) -> Duration {
    time.duration_since(UNIX_EPOCH).unwrap_or_default()
}

/// Writes a report, and the folders above it.
pub(crate) fn write(path: &Path, content: impl AsRef<[u8]>) -> Result<()> {
    let content = content.as_ref();
    if let Some(folder) = path.parent() {
        std::fs::create_dir_all(folder).at(folder)?;
    }
    files::write(path, content)?;
    let last_second = since_epoch(SystemTime::now()).as_secs().saturating_sub(1);
    let fraction = nanoseconds(crc32fast::hash(content));
    let time = UNIX_EPOCH + Duration::new(last_second, fraction);
    // If this fails, the report is merely never replaced.
    let file = File::options().write(true).open(path);
    let _ = file.and_then(|file| file.set_modified(time));
    Ok(())
}

/// Refuses a path that cannot be written, or at which [`write`] would destroy someone's work.
pub(crate) fn check_replaceable(path: &Path) -> Result<()> {
    if !path.exists() {
        return files::check_writable(path);
    }
    if path.is_file() && is_empty_or_unedited(path).at(path)? {
        // Windows refuses this while Excel has the file open.
        let opened = File::options().write(true).open(path);
        opened.map_err(files::with_hint_if_in_use).at(path)?;
        return files::check_writable(files::folder_of(path));
    }
    let message = "this exists, and is not an earlier report that is known to be unedited; remove it, \
                   or choose another name";
    Err(Error::file(path, message))
}

fn is_empty_or_unedited(path: &Path) -> io::Result<bool> {
    let mut file = File::open(path)?;
    let metadata = file.metadata()?;
    let mut hasher = crc32fast::Hasher::new();
    let mut block = vec![0; 1 << 16];
    while let count @ 1.. = file.read(&mut block)? {
        hasher.update(&block[..count]);
    }
    let fraction = since_epoch(metadata.modified()?).subsec_nanos();
    Ok(metadata.len() == 0 || fraction == nanoseconds(hasher.finalize()))
}
