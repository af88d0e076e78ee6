//! A file of JSON Lines to which each step adds, and which a resume cuts back to its step.

use std::fs::File;
use std::io::{BufRead, BufReader, Seek, SeekFrom, Write};
use std::path::PathBuf;

use serde::{Deserialize, Serialize};

use crate::error::{At, Result};

pub(super) struct StepLog {
    pub(super) path: PathBuf,
    file: File,
}

impl StepLog {
    /// Hands `visit` the lines up to a resumed step, and drops those that a killed run wrote after its last
    /// save.
    pub(super) fn open(
        path: PathBuf,
        resumed: usize,
        mut visit: impl FnMut(&[u8]),
    ) -> Result<Self> {
        #[derive(Deserialize)]
        struct Line {
            step: usize,
        }
        let mut options = File::options();
        let mut file = options
            .read(true)
            .write(true)
            .create(true)
            .truncate(false)
            .open(&path)
            .at(&path)?;
        let mut reader = BufReader::new(&file);
        let (mut read, mut kept) = (0, 0);
        let mut text = Vec::new();
        while resumed > 0 && reader.read_until(b'\n', &mut text).at(&path)? > 0 {
            read += text.len() as u64;
            let line = serde_json::from_slice::<Line>(&text);
            if text.ends_with(b"\n") && line.is_ok_and(|line| line.step <= resumed) {
                visit(&text);
                kept = read;
            }
            text.clear();
        }
        file.set_len(kept).at(&path)?;
        file.seek(SeekFrom::End(0)).at(&path)?;
        Ok(Self { path, file })
    }

    pub(super) fn add(&mut self, line: &impl Serialize) -> Result<()> {
        let text = format!("{}\n", serde_json::json!(line));
        self.file.write_all(text.as_bytes()).at(&self.path)
    }

    /// Puts the lines safely on disk.
    pub(super) fn flush(&self) -> Result<()> {
        self.file.sync_all().at(&self.path)
    }
}
