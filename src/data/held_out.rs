//! `held_out.json`: which records a run held out. It has their places and hashes, and none of their text.

use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};

use super::options::DataOptions;
use super::tokens::{Corpus, Span};
use crate::error::{At, Error, Result, Setting, diagnostic};
use crate::files::{self, Encoding};
use crate::formats::RUN_FILE;
use crate::model::RecordSet;

const VERSION: u32 = 1;

#[derive(Serialize, Deserialize)]
pub(crate) struct HeldOut {
    version: u32,
    files: Vec<HeldOutRows>,
    encoding: Encoding,
    sheet: Option<String>,
    trust_quotes: bool,
    /// The records are found by these, so the files may be sorted or added to.
    pub(crate) records: RecordSet,
}

#[derive(Serialize, Deserialize)]
struct HeldOutRows {
    path: PathBuf,
    /// For a person: the lines of a text file, or the rows of a workbook or of Parquet, from 1.
    rows: Vec<u64>,
}

impl HeldOut {
    pub(crate) const FILE: &str = "held_out.json";

    /// The records of `spans`, which are examples of the `corpus` that was read from `files`. There are none
    /// if they have no answers, or cannot be read again.
    pub(crate) fn new(
        files: &[PathBuf],
        options: &DataOptions,
        corpus: &Corpus,
        spans: &[Span],
    ) -> Result<Option<Self>> {
        let places = corpus.places_of(spans.iter());
        let mut listed = Vec::new();
        for (index, file) in files.iter().enumerate() {
            let own = places.iter().filter(|(file, _)| *file == index);
            let rows = Vec::from_iter(own.map(|&(_, row)| row));
            let path = std::path::absolute(file).at(file)?;
            if !rows.is_empty() && path.is_file() && path.to_str().is_some() {
                listed.push(HeldOutRows { path, rows });
            }
        }
        Ok((!listed.is_empty()).then(|| Self {
            version: VERSION,
            files: listed,
            encoding: options.encoding,
            sheet: options.sheet.clone(),
            trust_quotes: options.trust_quotes,
            records: corpus.records_of(spans.iter()),
        }))
    }

    pub(crate) fn write(&self, run: &Path) -> Result<()> {
        files::write_json(&run.join(Self::FILE), self)
    }

    /// Those of the run in `folder`, or `None` if that is not a run's folder.
    pub(crate) fn read(folder: &Path) -> Result<Option<Self>> {
        let path = folder.join(Self::FILE);
        if !folder.join(RUN_FILE).is_file() || !folder.join("metrics.jsonl").is_file() {
            return Ok(None);
        }
        if !path.exists() {
            let message = diagnostic!("this run has noted no held-out records with answers; name some with {}"; Setting::Data);
            return Err(Error::file(folder, message));
        }
        let held_out: Self = files::read_versioned(&path, VERSION)?;
        if held_out.files.is_empty() {
            return Err(Error::file(&path, "it names no data"));
        }
        if let Some(gone) = held_out.files.iter().find(|file| !file.path.exists()) {
            let message = diagnostic!("the run's data is no longer here; name its new place with {}"; Setting::Data);
            return Err(Error::file(&gone.path, message));
        }
        Ok(Some(held_out))
    }

    pub(crate) fn paths(&self) -> Vec<PathBuf> {
        self.files.iter().map(|file| file.path.clone()).collect()
    }

    /// How many rows they were.
    pub(crate) fn count(&self) -> usize {
        self.files.iter().map(|file| file.rows.len()).sum()
    }

    /// `options`, with the files read as the run read them.
    pub(crate) fn options(&self, options: &DataOptions) -> DataOptions {
        DataOptions {
            encoding: self.encoding,
            sheet: options.sheet.clone().or(self.sheet.clone()),
            trust_quotes: self.trust_quotes,
            ..options.clone()
        }
    }
}
