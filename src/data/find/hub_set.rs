//! Data sets on the hub, named `hf:OWNER/NAME[/SUBSET][:SPLIT][@REVISION]`.

use std::path::Path;

use super::hub_layout::{converted_splits, own_splits};
use super::hub_splits::{NamedSplit, Splits};
use super::splits::{DataFiles, Purpose, Split};
use crate::data::options::{DataOptions, Rules};
use crate::error::{Error, Result, ensure, excerpt, invalid};
use crate::files;
use crate::hub::{self, Kind, Repository, Request, parse_hub_name};
use crate::watcher::Watcher;

const PREFIX: &str = "hf:";
/// The branch on which the hub keeps every public data set as Parquet.
const CONVERTED: &str = "refs/convert/parquet";
/// Starts the name of a split of which the hub has converted only the first 5 GB.
const PARTIAL: &str = "partial-";

struct Name<'a> {
    repo: String,
    subset: Option<&'a str>,
    split: Option<&'a str>,
    revision: Option<&'a str>,
}

/// Whether `path` names a data set on the hub, and no file.
pub(super) fn is_on_hub(path: &Path) -> bool {
    path.to_str().is_some_and(|text| text.starts_with(PREFIX)) && !path.exists()
}

fn split_off(text: &str, mark: char) -> (&str, Option<&str>) {
    match text.split_once(mark) {
        Some((before, after)) => (before, Some(after)),
        None => (text, None),
    }
}

impl<'a> Name<'a> {
    fn parse(text: &'a str) -> Result<Self> {
        // Other tools write `hf://datasets/OWNER/NAME`.
        let text = text[PREFIX.len()..].trim_start_matches("//datasets/");
        let (text, revision) = split_off(text, '@');
        let (text, split) = split_off(text, ':');
        let mut parts = text.trim_end_matches('/').splitn(3, '/');
        let repo = Vec::from_iter(parts.by_ref().take(2)).join("/");
        ensure!(
            parse_hub_name(&repo).is_some() && revision.is_none_or(files::stays_inside),
            "expected hf:OWNER/NAME, or in full hf:OWNER/NAME/SUBSET:SPLIT@REVISION"
        );
        Ok(Self {
            repo,
            subset: parts.next(),
            split,
            revision,
        })
    }
}

/// Fetches the splits that `purpose` needs, and no others.
pub(super) fn fetch(
    path: &Path,
    purpose: Purpose,
    options: &DataOptions,
    watcher: &dyn Watcher,
) -> Result<DataFiles> {
    let text = path.to_string_lossy();
    let fetched = Name::parse(&text).and_then(|name| fetch_named(&name, purpose, options, watcher));
    fetched.map_err(|error| error.in_file(path))
}

fn fetch_named(
    name: &Name,
    purpose: Purpose,
    options: &DataOptions,
    watcher: &dyn Watcher,
) -> Result<DataFiles> {
    let mut request = Request {
        kind: Kind::Dataset,
        repo: &name.repo,
        revision: name.revision.unwrap_or("main"),
        offline: options.offline,
        refresh: options.refresh,
    };
    let mut listing = hub::list(&request, watcher)?;
    let mut commits = vec![(request.revision, listing.commit.clone())];
    let (subset, mut splits) = own_splits(&listing, name.subset, options.rules)?;
    let problem = "it has no CSV, JSON, Parquet or text files for this subset";
    if splits.is_empty() && name.revision.is_none() {
        request.revision = CONVERTED;
        listing = hub::list(&request, watcher).map_err(|error| match error {
            Error::Hub(cause) => invalid!("{problem}, and no conversion to Parquet: {cause}"),
            other => other,
        })?;
        commits.push((CONVERTED, listing.commit.clone()));
        splits = converted_splits(&listing, subset.as_deref())?;
    }
    ensure!(!splits.is_empty(), "{problem}");

    // The files of a commit never change.
    request.revision = &listing.commit;
    request.refresh = false;
    let mut found = DataFiles::default();
    let needed = needed(&splits, name.split, purpose)?;
    for (split, _) in &needed {
        ensure!(
            !split.starts_with(PARTIAL)
                || name.split == Some(split)
                || options.rules != Rules::Current,
            "its files are in a format that is not read here, and the hub has converted only their start to \
             Parquet; add :{split} to the name to use that part, or download and convert the files"
        );
    }
    for ((split, files), paths) in needed.into_iter().zip([&mut found.train, &mut found.valid]) {
        watcher.note(&format!("using the split {split} of {}", name.repo));
        let download = |repository: &mut dyn Repository| {
            let mut fetches = files.iter().map(|file| repository.required(file));
            fetches.try_for_each(|fetched| fetched.map(drop))
        };
        let folder = hub::fetch(&request, &download, watcher)?.folder;
        *paths = files.iter().map(|file| folder.join(file)).collect();
    }
    // The references move last, so that a broken refresh leaves the old commit in use.
    for (revision, commit) in commits {
        hub::keep_revision(&request, revision, &commit)?;
    }
    Ok(found)
}

/// The splits to fetch: the one that is to be read, and then any to validate on.
fn needed<'a>(
    splits: &'a Splits,
    asked: Option<&str>,
    purpose: Purpose,
) -> Result<Vec<&'a NamedSplit>> {
    let whole_name = |split: &'a NamedSplit| split.0.trim_start_matches(PARTIAL);
    let of_kind = |kind: Split| {
        let mut all = splits.iter();
        all.find(|split| Split::named(whole_name(split)) == Some(kind))
    };
    let main = match asked {
        Some(name) => splits
            .iter()
            .find(|split| whole_name(split) == name || split.0 == name),
        None if purpose == Purpose::Training => of_kind(Split::Train),
        None => purpose.order().into_iter().find_map(of_kind),
    };
    let Some(main) = main else {
        let problem = match asked {
            Some(name) => format!("there is no split {:?}", excerpt(name)),
            None => {
                "name a split or a file, as in hf:OWNER/NAME:SPLIT or hf:OWNER/NAME/FILE".to_owned()
            }
        };
        let names = Vec::from_iter(splits.iter().map(whole_name).take(30));
        return Err(invalid!("{problem}; it has {}", names.join(", ")));
    };
    let mut needed = vec![main];
    if purpose == Purpose::Training && asked.is_none() {
        needed.extend(of_kind(Split::Valid));
    }
    Ok(needed)
}
