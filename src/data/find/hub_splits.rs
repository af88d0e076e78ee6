//! The splits and the format that the `datasets` library finds in a repository's file names.

use std::collections::HashSet;
use std::path::Path;

use itertools::Itertools;

use super::file_kind::{describes_data, extension, has_data_ending, is_compressed, unpacked_name};
use super::splits::{Split, shard_of, splits_of};

/// A split's name, and its files.
pub(super) type NamedSplit = (String, Vec<String>);
pub(super) type Splits = Vec<NamedSplit>;

/// Each extension and its format. Where two have as many files, the later one is taken.
const FORMATS: [(&str, &str); 9] = [
    ("text", "text"),
    ("ndjson", "json"),
    ("tsv", "csv"),
    ("txt", "text"),
    ("csv", "csv"),
    ("json", "json"),
    ("jsonl", "json"),
    ("arrow", "arrow"),
    ("parquet", "parquet"),
];

pub(super) fn add(splits: &mut Splits, split: &str, file: &str) {
    match splits.iter_mut().find(|(name, _)| name == split) {
        Some((_, files)) if files.iter().any(|other| other == file) => {}
        Some((_, files)) => files.push(file.to_owned()),
        None => splits.push((split.to_owned(), vec![file.to_owned()])),
    }
}

/// The splits of `files`, each of which comes with its path inside the subset's folder. The first
/// of these rules that finds any split decides.
pub(super) fn by_names(files: &[(&str, &Path)]) -> Splits {
    let mut files = files.to_vec();
    files.retain(|(_, path)| may_be_data(path) && !is_hidden(path));
    if files.iter().any(|(_, path)| format_place(path).is_some()) {
        files.retain(|(_, path)| format_place(path).is_some());
    }
    let rules = [by_shards, by_folder_names, by_file_names, as_on_disk];
    let mut found = rules.iter().map(|rule| rule(&files));
    in_one_format(found.find(|splits| !splits.is_empty()).unwrap_or_default())
}

fn may_be_data(file: &Path) -> bool {
    (format_place(file).is_some() || has_data_ending(file)) && !describes_data(file)
}

fn is_hidden(file: &Path) -> bool {
    let text = file.to_string_lossy();
    let mut folders = text.rsplit('/').skip(1);
    text.split('/').any(|part| part.starts_with('.')) || folders.any(|part| part.starts_with("__"))
}

/// `data/SPLIT-00000-of-00001.parquet`, where a split may have any name.
fn by_shards(files: &[(&str, &Path)]) -> Splits {
    let mut splits = Splits::new();
    for (file, path) in files {
        if let Some(split) = shard_of(path).filter(|_| path.parent() == Some(Path::new("data"))) {
            add(&mut splits, split, file);
        }
    }
    // The usual names come first, so that `validation` is taken before `eval`.
    let usual = Split::ALL.map(Split::name);
    let place = |name: &str| usual.iter().take_while(|&&own| own != name).count();
    splits.sort_by_key(|(name, _)| place(name));
    splits
}

fn by_folder_names(files: &[(&str, &Path)]) -> Splits {
    by_keywords(files, Path::parent)
}

fn by_file_names(files: &[(&str, &Path)]) -> Splits {
    by_keywords(files, |path| path.file_name().map(Path::new))
}

/// Looks for the words of splits in one `part` of each path. A file that is named for training and for
/// another split is only in the other, so that it is not both trained on and scored.
fn by_keywords(files: &[(&str, &Path)], part: fn(&Path) -> Option<&Path>) -> Splits {
    // `datasets` reads the words as we do, except that it takes `eval` for test data.
    let split_of = |word: &str| match word {
        "eval" | "evaluation" => Some(Split::Test),
        _ => Split::named(word),
    };
    let mentions = |path: &Path, split: Split| {
        let name = part(path).map(Path::to_string_lossy).unwrap_or_default();
        let mut words = name.split(|c: char| "/-._ ".contains(c) || c.is_ascii_digit());
        words.any(|word| split_of(word) == Some(split))
    };
    let is_held_out = |path: &Path| mentions(path, Split::Valid) || mentions(path, Split::Test);
    let mut splits = Splits::new();
    for split in Split::ALL {
        let mut own = files.to_vec();
        own.retain(|(_, path)| mentions(path, split));
        if split == Split::Train && !own.iter().all(|(_, path)| is_held_out(path)) {
            own.retain(|(_, path)| !is_held_out(path));
        }
        for (file, _) in own {
            add(&mut splits, split.name(), file);
        }
    }
    splits
}

/// Here `datasets` takes every file as training data, even one called `Test.csv`.
fn as_on_disk(files: &[(&str, &Path)]) -> Splits {
    let paths = Vec::from_iter(files.iter().map(|&(_, path)| path));
    grouped(files, splits_of(&paths))
}

/// Where some files are named as training data, those with no split are left out.
pub(super) fn grouped(files: &[(&str, &Path)], found: Vec<Option<Split>>) -> Splits {
    let has_train = found.contains(&Some(Split::Train));
    let mut splits = Splits::new();
    for ((file, _), split) in files.iter().zip(found) {
        if split.is_some() || !has_train {
            add(&mut splits, split.unwrap_or(Split::Train).name(), file);
        }
    }
    splits
}

/// The place in [`FORMATS`] of a file's extension, under any compression.
fn format_place(file: &Path) -> Option<usize> {
    let mut own = extension(file);
    if ["bz2", "xz", "lz4", "zip"].contains(&own.as_str()) {
        own = extension(&file.with_extension(""));
    }
    FORMATS.iter().position(|(known, _)| *known == own)
}

/// Keeps each split's files of its commonest format. There are no splits if one of those files
/// cannot be read here.
pub(super) fn in_one_format(mut splits: Splits) -> Splits {
    for (_, files) in &mut splits {
        let all = HashSet::<String>::from_iter(files.iter().cloned());
        let is_copy = |file: &Path| {
            is_compressed(file) && all.contains(&*unpacked_name(file).to_string_lossy())
        };
        files.retain(|file| may_be_data(Path::new(file)) && !is_copy(Path::new(file)));
        let counts = files
            .iter()
            .map(Path::new)
            .filter_map(format_place)
            .counts();
        let format = |place: Option<usize>| place.map(|place| FORMATS[place].1);
        let commonest = counts.into_iter().max_by_key(|&(place, n)| (n, place));
        let chosen = format(commonest.map(|(place, _)| place));
        files.retain(|file| format(format_place(Path::new(file))) == chosen);
    }
    if_readable(splits, has_data_ending)
}

/// The splits that have files, or none if one of those files cannot be read.
pub(super) fn if_readable(mut splits: Splits, is_readable: fn(&Path) -> bool) -> Splits {
    splits.retain(|(_, files)| !files.is_empty());
    let mut files = splits.iter().flat_map(|(_, files)| files);
    if !files.all(|file| is_readable(Path::new(file))) {
        splits.clear();
    }
    splits
}
