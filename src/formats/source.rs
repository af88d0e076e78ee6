//! From what a user types to a folder on disk.

use std::path::{Path, PathBuf};

use percent_encoding::percent_decode_str;

use crate::error::{At, Error, Result, invalid};
use crate::hub::{self, Repository, parse_hub_name};
use crate::watcher::Watcher;

/// Where a model or an adapter is.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Source {
    /// A folder, a file in that folder, a hub name such as `HuggingFaceTB/SmolLM2-135M`, or its
    /// huggingface.co address.
    pub name: PathBuf,
    /// A branch, tag or commit on the hub, if not `main`.
    pub revision: Option<String>,
    /// Uses the hub's cache alone, as `HF_HUB_OFFLINE=1` does.
    pub offline: bool,
    /// Asks the hub for a newer commit. Without this, a cached model is used as it is.
    pub refresh: bool,
}

/// The files of a tokenizer. Only the first is always there.
pub(crate) const TOKENIZER_FILES: [&str; 5] = [
    "tokenizer.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "added_tokens.json",
    "chat_template.jinja",
];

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

    /// The folder. For a hub name, `download` asks for the files that it must hold.
    pub(crate) fn find(
        &self,
        download: fn(&mut dyn Repository) -> Result<()>,
        watcher: &dyn Watcher,
    ) -> Result<Found> {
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
        let revision = self
            .revision
            .as_deref()
            .or(in_address.as_deref())
            .unwrap_or("main");
        // A revision that was pasted from an address is percent-encoded.
        let revision = &*percent_decode_str(revision).decode_utf8_lossy();
        if !crate::files::stays_inside(revision) {
            return Err(invalid!("{revision:?} is not a branch, tag or commit"));
        }
        let request = hub::Request {
            repo: &repo,
            revision,
            offline: self.offline,
            refresh: self.refresh,
        };
        let snapshot = hub::fetch(&request, download, watcher)?;
        Ok(Found {
            folder: snapshot.folder,
            name: repo,
            commit: Some(snapshot.commit),
        })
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
