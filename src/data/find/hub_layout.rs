//! Which files of a data set on the hub make up a subset, and which split each is of.
//!
//! The data set's card says so under `configs`. Without that, the files' names do.

use std::path::Path;

use glob::{MatchOptions, Pattern};
use itertools::Itertools;
use serde_json::Value;

use super::file_kind::has_data_ending;
use super::hub_splits::{Splits, add, by_names, in_one_format};
use super::legacy;
use crate::data::options::Rules;
use crate::error::{Result, excerpt, invalid};
use crate::hub::Listing;

/// The splits of `subset` among a repository's own files, and the subset's name. There are none if
/// the files are in formats that are not read here.
pub(super) fn own_splits(
    listing: &Listing,
    subset: Option<&str>,
    rules: Rules,
) -> Result<(Option<String>, Splits)> {
    if let Some(file) = subset
        && listing.files.iter().any(|other| other == file)
        && has_data_ending(Path::new(file))
    {
        return Ok((None, vec![("train".to_owned(), vec![file.to_owned()])]));
    }
    let named_in = |folder: &str| match rules {
        Rules::Current => by_names(&inside(&listing.files, folder)),
        _ => legacy::hub_splits(&inside(&listing.files, folder)),
    };
    let configs = listing.card["configs"].as_array();
    let Some(configs) = configs.filter(|list| list.iter().any(Value::is_object)) else {
        let folder = subset.filter(|&name| name != "default");
        let splits = named_in(folder.unwrap_or_default());
        return Ok((subset.map(str::to_owned), splits));
    };
    let names = configs.iter().map(|config| config["config_name"].as_str());
    let names = Vec::from_iter(names.map(|name| name.unwrap_or("default")));
    let marked = configs.iter().position(|config| config["default"] == true);
    let chosen = choose(&names, subset.or(marked.map(|index| names[index])))?;

    let config = &configs[chosen];
    let folder = config["data_dir"].as_str().unwrap_or_default();
    let splits = match (&config["data_files"], rules) {
        (Value::Null, _) => named_in(folder),
        (patterns, Rules::Current) => in_one_format(by_patterns(&listing.files, folder, patterns)?),
        (patterns, _) => legacy::readable(by_patterns(&listing.files, folder, patterns)?),
    };
    Ok((Some(names[chosen].to_owned()), splits))
}

/// The splits of `subset` in the hub's own conversion, whose files are `SUBSET/SPLIT/0000.parquet`.
pub(super) fn converted_splits(listing: &Listing, subset: Option<&str>) -> Result<Splits> {
    let mut files = Vec::new();
    for file in &listing.files {
        if let Some((own_subset, split, _)) = file.split('/').collect_tuple()
            && file.ends_with(".parquet")
        {
            files.push((own_subset, split, file));
        }
    }
    let names = Vec::from_iter(files.iter().map(|&(name, ..)| name).unique());
    let mut splits = Splits::new();
    if !names.is_empty() {
        let chosen = &names[choose(&names, subset)?];
        for (_, split, file) in files.into_iter().filter(|(own, ..)| own == chosen) {
            // A split of over 10,000 files goes on in `train-part1`.
            let name = split.split("-part").next().unwrap_or(split);
            add(&mut splits, name, file);
        }
    }
    Ok(splits)
}

/// The place of the subset that is asked for, or else of the only or the default one.
fn choose(names: &[&str], asked: Option<&str>) -> Result<usize> {
    let wanted = match (asked, names) {
        (Some(name), _) | (None, &[name]) => name,
        _ => "default",
    };
    let found = names.iter().position(|&name| name == wanted);
    found.ok_or_else(|| {
        let problem = match asked {
            Some(name) => format!("there is no subset {:?}", excerpt(name)),
            None => "name a subset, as in hf:OWNER/NAME/SUBSET".to_owned(),
        };
        invalid!("{problem}; it has {}", names.iter().take(30).join(", "))
    })
}

/// Each file under `folder`, and its path from there.
fn inside<'a>(files: &'a [String], folder: &str) -> Vec<(&'a str, &'a Path)> {
    let folder = folder.trim_start_matches("./");
    let relative = |file: &'a String| Some((&**file, Path::new(file).strip_prefix(folder).ok()?));
    files.iter().filter_map(relative).collect()
}

/// `data_files` is one pattern or a list of them, which are all for training, or a list of objects
/// with a `split` and a `path`.
fn by_patterns(files: &[String], folder: &str, data_files: &Value) -> Result<Splits> {
    let options = MatchOptions {
        require_literal_separator: true,
        ..MatchOptions::new()
    };
    let files = inside(files, folder);
    let mut splits = Splits::new();
    for entry in one_or_more(data_files) {
        let split = entry["split"].as_str().unwrap_or("train");
        for text in one_or_more(entry.get("path").unwrap_or(entry)) {
            let pattern = text.as_str().map(|text| text.trim_start_matches("./"));
            // The hub's `**.csv` is `**/*.csv` here.
            let pattern = pattern.map(|text| text.replace("**.", "**/*."));
            let pattern = pattern.and_then(|text| Pattern::new(&text).ok());
            let pattern = pattern.ok_or_else(|| {
                let text = excerpt(text);
                invalid!("its card has the data files {text}, which is no pattern")
            })?;
            for (file, path) in &files {
                if pattern.matches_path_with(path, options) {
                    add(&mut splits, split, file);
                }
            }
        }
    }
    Ok(splits)
}

fn one_or_more(value: &Value) -> &[Value] {
    let list = value.as_array().map(Vec::as_slice);
    list.unwrap_or(std::slice::from_ref(value))
}
