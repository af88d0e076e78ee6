//! Telling a data set's splits by the names of its files and folders.

use std::collections::{HashMap, HashSet};
use std::path::{Path, PathBuf};

use super::file_kind::{is_plain_text, unpacked_name};

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(super) enum Split {
    Train,
    Valid,
    Test,
}

impl Split {
    pub(super) const ALL: [Self; 3] = [Self::Train, Self::Valid, Self::Test];

    /// The split that a word in a name stands for.
    pub(super) fn named(word: &str) -> Option<Self> {
        match word {
            "train" | "training" => Some(Self::Train),
            "valid" | "validation" | "val" | "dev" | "eval" | "evaluation" => Some(Self::Valid),
            "test" | "testing" => Some(Self::Test),
            _ => None,
        }
    }

    /// Its usual name on the hub.
    pub(super) fn name(self) -> &'static str {
        match self {
            Self::Train => "train",
            Self::Valid => "validation",
            Self::Test => "test",
        }
    }
}

/// What data is wanted for, which decides the split that is read.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Purpose {
    Training,
    Validation,
    Test,
}

impl Purpose {
    /// The splits that will do, the best first.
    pub(super) fn order(self) -> [Split; 3] {
        match self {
            Self::Training => [Split::Train, Split::Valid, Split::Test],
            Self::Validation => [Split::Valid, Split::Test, Split::Train],
            Self::Test => [Split::Test, Split::Valid, Split::Train],
        }
    }
}

#[derive(Debug, Default)]
pub(crate) struct DataFiles {
    pub(crate) train: Vec<PathBuf>,
    pub(crate) valid: Vec<PathBuf>,
    pub(crate) test: Vec<PathBuf>,
}

/// Words that say nothing of their own, as in `train-00000-of-00002` or `test_data`.
const FILLERS: [&str; 6] = ["of", "set", "data", "dataset", "split", "part"];
/// This is as likely to be a subject, as in `dog-training`.
const LOOSE: [&str; 1] = ["training"];

/// The name of a folder, or that of a file without its extension.
struct Name {
    /// The split that it mentions and the word for it, if it mentions just one.
    split: Option<(Split, String)>,
    /// Its other words.
    rest: Vec<String>,
}

impl Name {
    fn new(text: &str) -> Self {
        let mut splits = Vec::new();
        let mut rest = Vec::new();
        for word in words(text) {
            match Split::named(word.trim_end_matches("set")) {
                Some(split) => splits.push((split, word)),
                None if FILLERS.contains(&word.as_str()) => {}
                None => rest.push(word),
            }
        }
        let split = splits.pop().filter(|_| splits.is_empty());
        Self { split, rest }
    }
}

/// The split of each file, given as its path inside the data folder.
pub(super) fn splits_of(files: &[&Path]) -> Vec<Option<Split>> {
    let shards = Vec::from_iter(files.iter().map(|file| shard_of(file)));
    // What follows a shard's numbers is a hash, whose letters are no words.
    let plain_name = |(file, shard): (&&Path, &Option<&str>)| match shard {
        Some(split) => file.with_file_name(format!("{split}.shard")),
        None => unpacked_name(file),
    };
    let names: Vec<PathBuf> = files.iter().zip(&shards).map(plain_name).collect();
    let described = names
        .iter()
        .zip(files)
        .map(|(name, file)| (&**name, is_plain_text(file)));
    let mut splits = by_words(&Vec::from_iter(described), &LOOSE);
    // Beside the shards of `train`, those of `train_gen` are another split.
    let is_train = |name: &str| Split::named(name) == Some(Split::Train);
    if shards.iter().flatten().any(|name| is_train(name)) {
        for (split, shard) in splits.iter_mut().zip(shards) {
            if *split == Some(Split::Train) && shard.is_some_and(|name| !is_train(name)) {
                *split = None;
            }
        }
    }
    splits
}

/// The split in the name of a shard, such as `train-00000-of-00002-HASH.parquet`.
pub(super) fn shard_of(file: &Path) -> Option<&str> {
    let (before, after) = file.file_name()?.to_str()?.rsplit_once("-of-")?;
    let (split, index) = before.rsplit_once('-')?;
    let is_number = |text: &str| text.len() == 5 && text.bytes().all(|byte| byte.is_ascii_digit());
    (is_number(index) && after.get(..5).is_some_and(is_number)).then_some(split)
}

/// The split of each file, given as its path and whether it is plain text.
///
/// A name that is only a split's, such as `test` or `train-01`, decides first. A longer one counts
/// if it has a counterpart (`sql_dev` beside `sql_train` or `sql`), or if it is a file of records or a
/// folder, and its word is not `loose`. So the book `the-last-train.txt` has no split.
pub(super) fn by_words(files: &[(&Path, bool)], loose: &[&str]) -> Vec<Option<Split>> {
    let mut paths = Vec::new();
    let mut by_rest: HashMap<Vec<String>, HashSet<Option<Split>>> = HashMap::new();
    for (path, _) in files {
        // The innermost comes first.
        let mut names = Vec::new();
        for part in path.with_extension("").iter().rev() {
            let name = Name::new(&part.to_string_lossy());
            let split = name.split.as_ref().map(|(split, _)| *split);
            by_rest.entry(name.rest.clone()).or_default().insert(split);
            names.push(name);
        }
        paths.push(names);
    }

    let mut splits = Vec::new();
    for (names, &(_, is_plain_text)) in paths.iter().zip(files) {
        let mut sure = None;
        let mut likely = None;
        for (depth, name) in names.iter().enumerate() {
            let Some((split, word)) = &name.split else {
                continue;
            };
            let is_title = loose.contains(&word.as_str()) || (is_plain_text && depth == 0);
            if name.rest.is_empty() {
                sure.get_or_insert(*split);
            } else if by_rest[&name.rest].len() > 1 || !is_title {
                likely.get_or_insert(*split);
            }
        }
        splits.push(sure.or(likely));
    }
    splits
}

/// The words in lower case. They are separated by anything but a letter, and by a capital after a
/// small letter.
pub(crate) fn words(name: &str) -> Vec<String> {
    let mut spaced = String::new();
    for c in name.chars() {
        if c.is_uppercase() && spaced.ends_with(char::is_lowercase) {
            spaced.push(' ');
        }
        spaced.push(if c.is_alphabetic() { c } else { ' ' });
    }
    spaced.split_whitespace().map(str::to_lowercase).collect()
}
