//! How runs of format versions 1 and 2 found their files. Nothing here may change.

use std::collections::HashSet;
use std::path::Path;

use super::hub_splits::{Splits, grouped, if_readable};
use super::splits::{Split, by_words};

const TEXTS: [&str; 3] = ["txt", "text", "md"];
const TABLES: [&str; 5] = ["json", "jsonl", "ndjson", "csv", "tsv"];
const REFUSED: [&str; 11] = [
    "gz", "zst", "zip", "bz2", "xz", "arrow", "xlsx", "xls", "pdf", "docx", "epub",
];
const DESCRIPTIONS: [&str; 5] = [
    "readme",
    "license",
    "licence",
    "dataset_info",
    "dataset_infos",
];
const LOOSE: [&str; 5] = ["training", "testing", "dev", "eval", "evaluation"];

fn ends_in(file: &Path, endings: &[&str]) -> bool {
    let own = file.extension().unwrap_or_default();
    endings
        .iter()
        .any(|ending| own.eq_ignore_ascii_case(ending))
}

fn has_records(file: &Path) -> bool {
    ends_in(file, &TABLES) || ends_in(file, &["parquet"])
}

fn has_data_ending(file: &Path) -> bool {
    has_records(file) || ends_in(file, &TEXTS)
}

fn describes_data(file: &Path) -> bool {
    let own = file.file_stem().unwrap_or_default();
    DESCRIPTIONS
        .iter()
        .any(|name| own.eq_ignore_ascii_case(name))
}

fn has_copy(file: &Path, all: &HashSet<&Path>) -> bool {
    ends_in(file, &["parquet"])
        && TABLES
            .iter()
            .any(|ending| all.contains(&*file.with_extension(ending)))
}

/// Whether each file of a folder was data, and its split. Only the files at the top of the folder
/// had a split, by their exact names.
pub(super) fn uses_in_version1(files: &[&Path]) -> Vec<(bool, Option<Split>)> {
    let use_of = |file: &&Path| {
        let name = file.with_extension("");
        let split = match name.to_string_lossy().to_lowercase().as_str() {
            "train" => Some(Split::Train),
            "valid" | "validation" | "val" => Some(Split::Valid),
            _ => None,
        };
        (has_data_ending(file) && !ends_in(file, &["parquet"]), split)
    };
    files.iter().map(use_of).collect()
}

/// Whether each file of a folder was data, and its split.
pub(super) fn uses_in_version2(files: &[&Path]) -> Vec<(bool, Option<Split>)> {
    let all = HashSet::from_iter(files.iter().copied());
    let any_records = files.iter().any(|file| has_records(file));
    let is_data = |file: &Path| {
        has_data_ending(file) && !has_copy(file, &all) && !(any_records && describes_data(file))
    };
    let described = files
        .iter()
        .map(|&file| (file, !has_records(file) && !ends_in(file, &REFUSED)));
    let splits = by_words(&Vec::from_iter(described), &LOOSE);
    files.iter().map(|file| is_data(file)).zip(splits).collect()
}

/// The splits of a repository whose card names no files.
pub(super) fn hub_splits(files: &[(&str, &Path)]) -> Splits {
    let mut files = files.to_vec();
    files.retain(|(_, path)| has_data_ending(path) && !describes_data(path));
    let all = HashSet::from_iter(files.iter().map(|&(_, path)| path));
    files.retain(|(_, path)| !has_copy(path, &all));
    let paths = Vec::from_iter(files.iter().map(|&(_, path)| (path, false)));
    grouped(&files, by_words(&paths, &LOOSE))
}

/// The splits that a card names, or none if the hub's conversion was read in their place.
pub(super) fn readable(mut splits: Splits) -> Splits {
    for (_, files) in &mut splits {
        files.retain(|file| !describes_data(Path::new(file)));
    }
    if_readable(splits, has_data_ending)
}
