//! Telling a data set's splits by the names of its files and folders.

use std::path::Path;

/// In the order in which they win, where one name has several.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Split {
    Test,
    Valid,
    Train,
}

/// The split that the outermost part of a path names.
///
/// In the name of a folder or of a file of records any word may say it, as in
/// `train-00000-of-00002` or `sql_test`. A plain text may be a book called `the-last-train`, so
/// there it must stand alone between dots, apart from numbers: `train-01` or `wiki.train`.
pub(super) fn split_of(relative: &Path, is_plain_text: bool) -> Option<Split> {
    let folders = relative.parent()?.iter();
    for folder in folders.map(|name| name.to_string_lossy()) {
        if let Some(split) = words(&folder).filter_map(named).min() {
            return Some(split);
        }
    }
    let stem = relative.file_stem()?.to_string_lossy();
    if !is_plain_text {
        return words(&stem).filter_map(named).min();
    }
    let lone = stem.split('.').filter(|part| words(part).count() == 1);
    lone.flat_map(words).filter_map(named).min()
}

fn words(name: &str) -> impl Iterator<Item = &str> {
    name.split(|c: char| !c.is_alphabetic())
        .filter(|word| !word.is_empty() && *word != "of")
}

fn named(word: &str) -> Option<Split> {
    match word.to_lowercase().as_str() {
        "train" | "training" => Some(Split::Train),
        "valid" | "validation" | "val" | "dev" | "eval" | "evaluation" => Some(Split::Valid),
        "test" | "testing" => Some(Split::Test),
        _ => None,
    }
}
