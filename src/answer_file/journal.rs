//! `OUT.partial`: the answers so far. Its first line of JSON names the job, and each other is an answer.

use std::fs::{self, File};
use std::io::{self, BufRead, BufReader, Read, Seek, SeekFrom, Write};
use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};

use crate::error::{At, Error, Result};
use crate::files::{self, Lock};
use crate::generate::{Completion, FinishReason};

const VERSION: u32 = 1;
/// A longer first line is not one of ours.
const LONGEST_HEADING: u64 = 1024;

#[derive(Serialize, Deserialize)]
struct Heading {
    version: u32,
    job: String,
    seed: u64,
}

#[derive(Serialize, Deserialize)]
pub(super) struct Entry {
    pub(super) answer: String,
    pub(super) reasoning: String,
    pub(super) confidence: Option<f64>,
    /// Whether it reached `max_tokens`.
    pub(super) cut_short: bool,
}

/// This process alone may write to it.
pub(super) struct Journal {
    pub(super) path: PathBuf,
    file: File,
    pub(super) answers: usize,
    /// That of the call which began it.
    pub(super) seed: u64,
}

impl Journal {
    /// Opens that of `job`, or begins one with `seed`. Any other file of its name is refused.
    pub(super) fn open(out: &Path, job: String, seed: u64) -> Result<Self> {
        let path = out.with_added_extension("partial");
        let file = File::options()
            .create(true)
            .truncate(false)
            .read(true)
            .write(true)
            .open(&path)
            .at(&path)?;
        if files::try_lock(&file) == Lock::Busy {
            return Err(Error::file(out, "another process is writing this file"));
        }
        let mut reader = BufReader::new(&file);
        let mut line = Vec::new();
        let mut whole = reader
            .by_ref()
            .take(LONGEST_HEADING)
            .read_until(b'\n', &mut line)
            .at(&path)?;
        if whole == 0 {
            add_line(
                &file,
                &Heading {
                    version: VERSION,
                    job,
                    seed,
                },
            )
            .at(&path)?;
            return Ok(Self {
                path,
                file,
                answers: 0,
                seed,
            });
        }
        let heading = serde_json::from_slice(&line).ok();
        let Some(Heading { seed, .. }) =
            heading.filter(|own: &Heading| own.version == VERSION && own.job == job)
        else {
            let message = "this does not hold the answers of this model to these prompts with these settings; go on \
                           as you began, or remove it to start again, or choose another name";
            return Err(Error::file(&path, message));
        };
        // A kill may have left a part of a line.
        let mut answers = 0;
        loop {
            line.clear();
            reader.read_until(b'\n', &mut line).at(&path)?;
            if !line.ends_with(b"\n") || serde_json::from_slice::<Entry>(&line).is_err() {
                break;
            }
            answers += 1;
            whole += line.len();
        }
        file.set_len(whole as u64).at(&path)?;
        Ok(Self {
            path,
            file,
            answers,
            seed,
        })
    }

    pub(super) fn add(&mut self, answer: &Completion) -> Result<()> {
        let entry = Entry {
            answer: answer.content().to_owned(),
            reasoning: answer.reasoning().to_owned(),
            confidence: answer.confidence,
            cut_short: answer.finish_reason == FinishReason::Length,
        };
        add_line(&self.file, &entry).at(&self.path)?;
        self.answers += 1;
        Ok(())
    }

    /// Only one such iterator can be in use at a time.
    pub(super) fn entries(&self) -> io::Result<impl Iterator<Item = io::Result<Entry>>> {
        (&self.file).rewind()?;
        let lines = BufReader::new(&self.file).lines().skip(1);
        Ok(lines.map(|line| Ok(serde_json::from_str(&line?)?)))
    }

    pub(super) fn remove(self) -> Result<()> {
        fs::remove_file(&self.path).at(&self.path)
    }
}

/// A call that failed before its first answer leaves nothing behind.
impl Drop for Journal {
    fn drop(&mut self) {
        if self.answers == 0 {
            let _ = fs::remove_file(&self.path);
        }
    }
}

fn add_line(mut file: &File, value: &impl Serialize) -> io::Result<()> {
    file.seek(SeekFrom::End(0))?;
    file.write_all((serde_json::to_string(value)? + "\n").as_bytes())
}
