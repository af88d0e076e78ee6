//! Which files a data path stands for.

use std::path::{Path, PathBuf};

use crate::error::{At, Error, Result};
use crate::files;
use crate::watcher::Watcher;

/// How deep folders may nest. It also ends a loop of links.
const DEPTH: usize = 16;

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Format {
    Text,
    Json,
    Csv,
}

#[derive(Debug, Default)]
pub(crate) struct DataFiles {
    pub(crate) train: Vec<PathBuf>,
    pub(crate) valid: Vec<PathBuf>,
}

fn lowercase(part: Option<&std::ffi::OsStr>) -> String {
    part.unwrap_or_default().to_string_lossy().to_lowercase()
}

pub(super) fn format_of(path: &Path) -> Result<Format> {
    match lowercase(path.extension()).as_str() {
        "json" | "jsonl" | "ndjson" => Ok(Format::Json),
        "csv" | "tsv" => Ok(Format::Csv),
        "gz" | "zst" | "zip" | "bz2" | "xz" => Err(Error::file(
            path,
            "this file is compressed; unpack it first",
        )),
        kind @ ("parquet" | "arrow" | "xlsx" | "xls" | "pdf" | "docx" | "epub") => {
            Err(Error::file(
                path,
                format!(
                    "{kind} files are not supported; export it as JSON Lines, CSV or plain text"
                ),
            ))
        }
        _ => Ok(Format::Text),
    }
}

impl DataFiles {
    /// One file; or the `train.*` and `valid.*` of a folder; or else every data file under the
    /// folder, in name order.
    pub(crate) fn find(path: &Path, watcher: &dyn Watcher) -> Result<Self> {
        if !std::fs::metadata(path).at(path)?.is_dir() {
            return Ok(Self {
                train: vec![path.to_owned()],
                valid: Vec::new(),
            });
        }
        let mut all = Vec::new();
        walk(path, DEPTH, &mut all)?;
        let named = |file: &Path, stems: &[&str]| {
            file.parent() == Some(path) && stems.contains(&&*lowercase(file.file_stem()))
        };
        let known = ["txt", "text", "md", "json", "jsonl", "ndjson", "csv", "tsv"];
        let (data, mut skipped): (Vec<_>, Vec<_>) = all
            .into_iter()
            .partition(|file| known.contains(&&*lowercase(file.extension())));
        let (valid, mut train): (Vec<_>, Vec<_>) = data
            .into_iter()
            .partition(|file| named(file, &["valid", "validation", "val"]));
        if train.iter().any(|file| named(file, &["train"])) {
            skipped.extend(train.extract_if(.., |file| !named(file, &["train"])));
        }
        if let Some(first) = skipped.first() {
            watcher.note(&format!(
                "{} files in the data folder are not used, such as {}",
                skipped.len(),
                first.display()
            ));
        }
        if train.is_empty() && valid.is_empty() {
            return Err(Error::file(
                path,
                format!(
                    "no data in this folder; expected files ending in {}",
                    known.join(", ")
                ),
            ));
        }
        Ok(Self { train, valid })
    }
}

fn walk(folder: &Path, depth: usize, found: &mut Vec<PathBuf>) -> Result<()> {
    if depth == 0 {
        return Err(Error::file(
            folder,
            format!("folders nest more than {DEPTH} deep; is there a loop of links?"),
        ));
    }
    for path in files::list(folder)?
        .iter()
        .filter(|name| !name.starts_with('.'))
        .map(|name| folder.join(name))
    {
        // A run's own output is not data, even when it is kept beside the data.
        if !path.is_dir() {
            found.push(path);
        } else if !path.join("run.lock").exists() {
            walk(&path, depth - 1, found)?;
        }
    }
    Ok(())
}
