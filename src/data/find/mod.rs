//! Which files a data path stands for.

pub(super) mod file_kind;
mod hub_layout;
mod hub_set;
mod hub_splits;
mod legacy;
pub(super) mod splits;

use std::collections::HashSet;
use std::fs::{File, Metadata};
use std::io::{self, Read};
use std::iter::zip;
use std::path::{Path, PathBuf};

use itertools::iproduct;
use sha2::{Digest, Sha256};

use self::file_kind::{
    EXTENSIONS, describes_data, extension, has_data_ending, is_compressed, is_plain_text,
    unpacked_name,
};
use self::splits::Split;
pub(crate) use self::splits::{DataFiles, Purpose};
use super::options::{DataOptions, Rules};
use crate::error::{At, Error, Result};
use crate::files;
use crate::watcher::Watcher;

/// How deep folders may nest. It also ends a loop of links.
const DEPTH: usize = 16;

impl DataFiles {
    /// The files of a path or of a data set on the hub, for training. A note says which are held out.
    pub(crate) fn find(path: &Path, options: &DataOptions, watcher: &dyn Watcher) -> Result<Self> {
        let found = if hub_set::is_on_hub(path) {
            hub_set::fetch(path, Purpose::Training, options, watcher)?
        } else {
            Self::on_disk(path, options.rules, watcher)?
        };
        if !found.valid.is_empty() {
            let names = name_some(&found.valid);
            watcher.note(&format!("validation data is not trained on: {names}"));
        }
        if !found.test.is_empty() {
            let names = name_some(&found.test);
            watcher.note(&format!("test data is not used: {names}"));
        }
        Ok(found)
    }

    /// The files of the one split that suits `purpose` best.
    pub(crate) fn find_split(
        path: &Path,
        purpose: Purpose,
        options: &DataOptions,
        watcher: &dyn Watcher,
    ) -> Result<Vec<PathBuf>> {
        if hub_set::is_on_hub(path) {
            return Ok(hub_set::fetch(path, purpose, options, watcher)?.train);
        }
        // Version 1 had rules of its own only for the training data's folder.
        let rules = match options.rules {
            Rules::Version1 => Rules::Version2,
            other => other,
        };
        let found = Self::on_disk(path, rules, watcher)?;
        let mut splits = purpose.order().into_iter().map(|split| match split {
            Split::Train => &found.train,
            Split::Valid => &found.valid,
            Split::Test => &found.test,
        });
        let files = splits.find(|files| !files.is_empty());
        let files = files.expect("a folder without data is refused");
        if *files != found.train {
            watcher.note(&format!("scoring {}", name_some(files)));
        } else if purpose == Purpose::Test && path.is_dir() {
            watcher.note("this folder has no test or validation split, so its other data is read");
        }
        Ok(files.clone())
    }

    /// One file, or every data file under a folder in name order. Where some are named as training
    /// data, those with no such name are left out.
    fn on_disk(path: &Path, rules: Rules, watcher: &dyn Watcher) -> Result<Self> {
        let mut found = Self::default();
        if !std::fs::metadata(path).at(path)?.is_dir() {
            found.train.push(path.to_owned());
            return Ok(found);
        }
        let mut all = Vec::new();
        walk(path, 0, &mut all)?;
        let relative = Vec::from_iter(all.iter().flat_map(|file| file.strip_prefix(path)));
        let uses = match rules {
            Rules::Current => uses_of(&relative),
            Rules::Version2 => legacy::uses_in_version2(&relative),
            Rules::Version1 => legacy::uses_in_version1(&relative),
        };
        let mut unnamed = Vec::new();
        let mut skipped = Vec::new();
        for (file, (is_data, split)) in all.into_iter().zip(uses) {
            match split {
                _ if !is_data => skipped.push(file),
                Some(Split::Train) => found.train.push(file),
                Some(Split::Valid) => found.valid.push(file),
                Some(Split::Test) => found.test.push(file),
                None => unnamed.push(file),
            }
        }
        if found.train.is_empty() {
            found.train = unnamed;
        } else {
            skipped.extend(unnamed);
        }
        if !skipped.is_empty() {
            let names = name_some(&skipped);
            watcher.note(&format!(
                "these files in the data folder are not used: {names}"
            ));
        }
        if found.train.is_empty() && found.valid.is_empty() && found.test.is_empty() {
            let endings = EXTENSIONS.join(", ");
            let message = format!("no data in this folder; expected files ending in {endings}");
            return Err(Error::file(path, message));
        }
        Ok(found)
    }
}

/// Tells a file from others wherever it lies, by its length and its first MiB. A pipe has none.
pub(crate) fn fingerprint(file: &Path) -> Option<String> {
    let length = file.metadata().ok().filter(Metadata::is_file)?.len();
    let mut hasher = Sha256::new_with_prefix(length.to_le_bytes());
    io::copy(&mut File::open(file).ok()?.take(1 << 20), &mut hasher).ok()?;
    Some(format!("{:x}", hasher.finalize())[..16].to_owned())
}

/// Whether each file of a folder is data, and the split that its name gives it.
fn uses_of(files: &[&Path]) -> Vec<(bool, Option<Split>)> {
    let all = HashSet::from_iter(files.iter().copied());
    let is_candidate =
        |file: &Path| has_data_ending(file) && !describes_data(file) && extension(file) != "xlsx";
    let has_records = files
        .iter()
        .any(|file| is_candidate(file) && !is_plain_text(file));
    let has_others = files.iter().any(|file| is_candidate(file));
    let splits = splits::splits_of(files);
    let others = zip(files, &splits).filter(|(file, _)| is_candidate(file));
    let taken = Vec::from_iter(others.map(|(_, split)| *split));
    let is_data = |file: &Path, split: Option<Split>| {
        if extension(file) == "xlsx" {
            // Beside other data, a workbook is likely to be its source. Excel's lock files start with `~$`.
            let is_lock = file
                .file_name()
                .unwrap_or_default()
                .as_encoded_bytes()
                .starts_with(b"~$");
            let is_needed = !has_others
                || (split.is_some() && !taken.contains(&split) && !taken.contains(&None));
            return has_data_ending(file) && is_needed && !is_lock;
        }
        let is_at_top = file.iter().count() == 1;
        // Among plain texts, a README in a folder of its own may well be part of the corpus.
        let describes = if has_records {
            describes_data(file) || (is_at_top && extension(file) == "md")
        } else {
            describes_data(file) && is_at_top && has_others
        };
        has_data_ending(file) && !describes && !has_copy(file, &all)
    };
    Vec::from_iter(zip(files, splits).map(|(file, split)| (is_data(file, split), split)))
}

/// Whether `all` has the same data unpacked, or a Parquet file's records in another format.
fn has_copy(file: &Path, all: &HashSet<&Path>) -> bool {
    if is_compressed(file) {
        return all.contains(&*unpacked_name(file));
    }
    let mut endings = iproduct!(
        ["json", "jsonl", "ndjson", "csv", "tsv"],
        ["", ".gz", ".zst"]
    );
    let has = |(format, codec)| all.contains(&*file.with_extension(format!("{format}{codec}")));
    extension(file) == "parquet" && endings.any(has)
}

fn name_some(files: &[PathBuf]) -> String {
    let mut names = Vec::from_iter(files.iter().take(3).map(|file| file.display().to_string()));
    if files.len() > names.len() {
        names.push(format!("and {} more", files.len() - names.len()));
    }
    names.join(", ")
}

fn walk(folder: &Path, depth: usize, found: &mut Vec<PathBuf>) -> Result<()> {
    if depth > DEPTH {
        return Err(Error::file(
            folder,
            format!("folders nest more than {DEPTH} deep; is there a loop of links?"),
        ));
    }
    for name in files::list(folder)? {
        if name.starts_with('.') {
            continue;
        }
        let path = folder.join(name);
        // A run's own output is not data, even when it is kept beside the data.
        if !path.is_dir() {
            found.push(path);
        } else if !path.join("run.lock").exists() {
            walk(&path, depth + 1, found)?;
        }
    }
    Ok(())
}
