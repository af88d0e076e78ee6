//! From what a user types to a folder on disk.

use std::path::{Path, PathBuf};

use crate::error::{At, Error, Result, invalid};
use crate::watcher::Watcher;

/// Where a model or an adapter is.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Source {
    /// A folder, a file in that folder, a hub name such as `HuggingFaceTB/SmolLM2-135M`, or its huggingface.co address.
    pub name: PathBuf,
    /// A branch, tag or commit on the hub, if not `main`.
    pub revision: Option<String>,
    /// Uses the hub's cache alone, as `HF_HUB_OFFLINE=1` does.
    pub offline: bool,
    /// Asks the hub for a newer commit. Without this, a cached model is used as it is.
    pub refresh: bool,
}

#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Wanted {
    Model,
    Adapter,
    Tokenizer,
}

pub(crate) struct Found {
    pub(crate) folder: PathBuf,
    /// The hub name, or the folder's absolute path.
    pub(crate) name: String,
    pub(crate) commit: Option<String>,
}

impl Source {
    /// A folder if one of that name exists, and a hub name otherwise.
    pub fn new(name: impl Into<PathBuf>) -> Self {
        Self {
            name: name.into(),
            revision: None,
            offline: false,
            refresh: false,
        }
    }

    pub(crate) fn find(&self, wanted: Wanted, watcher: &dyn Watcher) -> Result<Found> {
        if self.name.exists() {
            if let Some(revision) = &self.revision {
                return Err(Error::file(
                    &self.name,
                    format!("a local folder has no revision {revision:?}"),
                ));
            }
            let folder = self.local_folder()?;
            let name = std::fs::canonicalize(&folder)
                .at(&folder)?
                .to_string_lossy()
                .into_owned();
            return Ok(Found {
                folder,
                name,
                commit: None,
            });
        }
        let Some((repo, in_address)) = self.name.to_str().and_then(parse_hub_name) else {
            return Err(Error::file(
                &self.name,
                "no such folder, and not a hub name like HuggingFaceTB/SmolLM2-135M",
            ));
        };
        let revision = self.revision.as_deref().or(in_address).unwrap_or("main");
        if !crate::files::stays_inside(revision) {
            return Err(invalid!("{revision:?} is not a branch, tag or commit"));
        }
        #[cfg(feature = "hub")]
        return super::hub::fetch(self, &repo, revision, wanted, watcher);
        #[cfg(not(feature = "hub"))]
        {
            let _ = (wanted, watcher);
            Err(Error::Hub(format!(
                "there is no folder {repo}, and downloading needs the `hub` feature"
            )))
        }
    }

    fn local_folder(&self) -> Result<PathBuf> {
        if self.name.is_dir() {
            return Ok(self.name.clone());
        }
        let file = self.name.file_name().unwrap_or_default().to_string_lossy();
        let weights = file.ends_with(".safetensors")
            && (["model.safetensors", "adapter_model.safetensors"].contains(&&*file)
                || file.contains("-of-"));
        if !weights && !file.ends_with(".json") {
            let hint = "pass a folder with config.json and model.safetensors (GGUF and .bin weights are not supported)";
            return Err(Error::file(&self.name, hint));
        }
        Ok(self
            .name
            .parent()
            .filter(|parent| *parent != Path::new(""))
            .unwrap_or(Path::new("."))
            .to_owned())
    }
}

/// `owner/name`, and the revision if an address holds one.
pub(super) fn parse_hub_name(text: &str) -> Option<(String, Option<&str>)> {
    let bare = text
        .trim()
        .trim_start_matches("https://")
        .trim_start_matches("http://")
        .trim_start_matches("www.");
    let address = ["huggingface.co/", "hf.co/"]
        .iter()
        .find_map(|host| bare.strip_prefix(host));
    let parts: Vec<&str> = address
        .map_or(Some(text), |path| path.split(['?', '#']).next())?
        .split('/')
        .collect();
    let valid = |part: &str| {
        part.starts_with(|c: char| c.is_ascii_alphanumeric() || c == '_')
            && part
                .chars()
                .all(|c| c.is_ascii_alphanumeric() || "._-".contains(c))
    };
    let (owner, name, revision) = match parts[..] {
        [owner, name] => (owner, name, None),
        [owner, name, "tree" | "blob" | "resolve", revision, ..] if address.is_some() => {
            (owner, name, Some(revision))
        }
        [owner, name, ..] if address.is_some() => (owner, name, None),
        _ => return None,
    };
    (valid(owner) && valid(name)).then(|| (format!("{owner}/{name}"), revision))
}

#[cfg(test)]
mod tests {
    use super::parse_hub_name;

    #[test]
    fn names_and_pasted_addresses() {
        for text in [
            "a/b",
            "https://huggingface.co/a/b",
            "huggingface.co/a/b/",
            "https://hf.co/a/b?library=x",
        ] {
            assert_eq!(
                parse_hub_name(text),
                Some(("a/b".to_owned(), None)),
                "{text}"
            );
        }
        let blob = "https://huggingface.co/a/b/blob/v2/config.json";
        assert_eq!(parse_hub_name(blob), Some(("a/b".to_owned(), Some("v2"))));
        for text in [
            "a",
            "./a",
            "../a",
            "/a/b",
            "a/b/c",
            "a b/c",
            "https://example.org/a/b",
        ] {
            assert_eq!(parse_hub_name(text), None, "{text}");
        }
    }
}
