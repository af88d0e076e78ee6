//! Finding the files of a model or an adapter: on disk, on the hub or in memory.

use std::fs::File;
use std::io::Read;
use std::path::{Path, PathBuf};

use bytes::Bytes;
use percent_encoding::percent_decode_str;

use super::gguf;
use super::model_files::{InMemory, Kind, ModelFiles};
use super::tensors::Content;
use crate::error::{At, Error, Result, ensure};
use crate::files::{MappedFile, folder_of, stays_inside};
use crate::hub::{self, Repository, parse_gguf_name, parse_hub_name};
use crate::model::Base;
use crate::watcher::Watcher;

/// Where a model or an adapter is: on disk, on the hub, or [in memory](Source::from_files).
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Source {
    /// A folder, a file in that folder, a hub name such as `HuggingFaceTB/SmolLM2-135M`, or its
    /// huggingface.co address. A model may also be a GGUF file: on disk, or on the hub as
    /// `OWNER/NAME/FILE.gguf` or by its address.
    pub name: PathBuf,
    /// A branch, tag or commit on the hub, if not `main`.
    pub revision: Option<String>,
    /// Uses the hub's cache alone, as `HF_HUB_OFFLINE=1` does.
    pub offline: bool,
    /// Asks the hub for a newer commit. Without this, a cached model is used as it is.
    pub refresh: bool,
    pub(crate) in_memory: Option<InMemory>,
}

impl<P: AsRef<Path>> From<P> for Source {
    fn from(name: P) -> Self {
        Self::new(name.as_ref())
    }
}

/// The files of a tokenizer. Only the first is always there.
pub(crate) const TOKENIZER_FILES: [&str; 6] = [
    "tokenizer.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "added_tokens.json",
    "chat_template.jinja",
    TOOL_TEMPLATE_FILE,
];

/// The chat template for conversations with tools, in a model that has one of its own for them.
pub(crate) const TOOL_TEMPLATE_FILE: &str = "additional_chat_templates/tool_use.jinja";

/// The formats and the system turn that a model or an adapter was trained with.
pub(crate) const RECORD_FORMAT_FILE: &str = "rotary_data.json";

/// The end tokens and the defaults for sampling.
pub(super) const GENERATION_FILE: &str = "generation_config.json";

/// The record of the run that made a model or an adapter.
#[cfg(feature = "text")]
pub(crate) const RUN_FILE: &str = "run.json";

impl Source {
    /// A folder if one of that name exists, and a hub name otherwise.
    pub fn new(name: impl Into<PathBuf>) -> Self {
        Self {
            name: name.into(),
            revision: None,
            offline: false,
            refresh: false,
            in_memory: None,
        }
    }

    /// A model or an adapter whose files are in memory. Each file comes with the name that it has
    /// inside its folder, such as `config.json`. Of two files with one name, the later one counts.
    ///
    /// `name` stands for the model in messages, and an adapter that is trained on it records that
    /// name as its base. Nothing is looked up under it.
    ///
    /// On a CPU, float weights are read in place, so the model keeps their bytes alive. A tensor is
    /// copied only if its address is not a multiple of the size of its values, which can happen with
    /// a bare `include_bytes!`. `docs/models.md` shows how to align that.
    ///
    /// ```
    /// use rotary_lm::{Backend, Checkpoint, Source, WeightType};
    ///
    /// # let folder = std::path::Path::new("tests/fixtures/models/llama");
    /// # let download = |name| std::fs::read(folder.join(name)).unwrap();
    /// let files = ["config.json", "model.safetensors"].map(|name| (name, download(name)));
    /// let checkpoint = Checkpoint::open(&Source::from_files("tiny-llama", files), &())?;
    /// let decoder = checkpoint.load(WeightType::Auto, &Backend::Auto.open()?.device)?;
    /// assert_eq!(decoder.log_probs(&[5, 17, 42])?.len(), 2);
    /// # Ok::<(), rotary_lm::Error>(())
    /// ```
    pub fn from_files(
        name: impl Into<PathBuf>,
        files: impl IntoIterator<Item = (impl Into<PathBuf>, impl AsRef<[u8]> + Send + 'static)>,
    ) -> Self {
        let files = files.into_iter().map(|(name, content)| {
            // Archives often list their files as `./config.json`.
            let name: PathBuf = name.into();
            let name = name.strip_prefix(".").unwrap_or(&name).to_owned();
            (name, Bytes::from_owner(content))
        });
        Self {
            in_memory: Some(InMemory(files.collect())),
            ..Self::new(name)
        }
    }

    /// A model whose GGUF file is in memory. See [`Source::from_files`] for what `name` is for.
    pub fn from_gguf(name: impl Into<PathBuf>, content: impl AsRef<[u8]> + Send + 'static) -> Self {
        Self::from_files(name, [("model.gguf", content)])
    }

    /// Whether this names a GGUF file. One on disk may have any name, as those of Ollama do.
    pub(crate) fn is_gguf(&self) -> bool {
        if let Some(InMemory(files)) = &self.in_memory {
            return files.len() == 1 && files.keys().all(|name| has_gguf_extension(name));
        }
        if !self.name.exists() {
            return self.gguf_on_hub().is_some();
        }
        if !self.name.is_file() {
            return false;
        }
        let mut start = [0; 4];
        let read = File::open(&self.name).and_then(|mut file| file.read_exact(&mut start));
        has_gguf_extension(&self.name) || (read.is_ok() && start == *gguf::MAGIC)
    }

    /// The repository and the file. A path into a folder that exists is a typing mistake instead.
    fn gguf_on_hub(&self) -> Option<(String, String)> {
        let on_hub = parse_gguf_name(self.name.to_str()?);
        on_hub.filter(|_| !folder_of(&self.name).is_dir())
    }

    /// The files, and the name and commit by which an adapter knows them as its base. For a hub name,
    /// `download` asks for the files that are needed.
    pub(crate) fn open(
        &self,
        download: fn(&mut dyn Repository) -> Result<()>,
        watcher: &dyn Watcher,
    ) -> Result<(ModelFiles, Base)> {
        if self.in_memory.is_some() || self.name.exists() {
            return self.open_local();
        }
        let text = self.name.to_str().unwrap_or_default();
        if let Some((in_repo, file)) = self.gguf_on_hub() {
            let download = |repository: &mut dyn Repository| repository.required(&file).map(drop);
            let (folder, mut base) = self.fetch(&in_repo, &download, watcher)?;
            base.name = format!("{}/{file}", base.name);
            return Ok((open_gguf(&folder.join(file))?, base));
        }
        if text.to_lowercase().ends_with(".gguf") {
            let message = "no such file, and not a file on the hub like OWNER/NAME/FILE.gguf";
            return Err(Error::file(&self.name, message));
        }
        let (folder, base) = self.fetch(text, &download, watcher)?;
        Ok((ModelFiles::new(&folder, Kind::Folder), base))
    }

    fn open_local(&self) -> Result<(ModelFiles, Base)> {
        if let Some(revision) = &self.revision {
            return Err(Error::file(
                &self.name,
                format!("a local folder or file has no revision {revision:?}"),
            ));
        }
        let files = match &self.in_memory {
            Some(InMemory(files)) if self.is_gguf() => {
                let bytes = files.values().next().expect("it is the one file");
                ModelFiles::in_gguf(&self.name, Content::Memory(bytes.clone()))?
            }
            Some(files) => ModelFiles::new(&self.name, Kind::Memory(files.clone())),
            None if self.is_gguf() => open_gguf(&self.name)?,
            None => ModelFiles::new(self.local_folder()?, Kind::Folder),
        };
        let name = match self.in_memory {
            Some(_) => self.name.clone(),
            // Other programs read this name too, so on Windows it has no `\\?\` in front.
            None => dunce::canonicalize(&files.path).at(&files.path)?,
        };
        let name = name.to_string_lossy().into_owned();
        ensure!(!name.is_empty(), "files in memory need a name");
        let base = Base {
            name,
            ..Base::default()
        };
        Ok((files, base))
    }

    /// The folder of a repository in the hub's cache.
    fn fetch(
        &self,
        name: &str,
        download: &dyn Fn(&mut dyn Repository) -> Result<()>,
        watcher: &dyn Watcher,
    ) -> Result<(PathBuf, Base)> {
        let Some((repo, in_address)) = parse_hub_name(name) else {
            return Err(Error::file(
                &self.name,
                "no such folder, and not a hub name like HuggingFaceTB/SmolLM2-135M or OWNER/NAME/FILE.gguf",
            ));
        };
        let revision = self.revision.as_deref().or(in_address.as_deref());
        // A revision that was pasted from an address is percent-encoded.
        let revision = &*percent_decode_str(revision.unwrap_or("main")).decode_utf8_lossy();
        ensure!(
            stays_inside(revision),
            "{revision:?} is not a branch, tag or commit"
        );
        let request = hub::Request {
            kind: hub::Kind::Model,
            repo: &repo,
            revision,
            offline: self.offline,
            refresh: self.refresh,
        };
        let snapshot = hub::fetch(&request, download, watcher)?;
        let base = Base {
            name: repo,
            revision: Some(snapshot.commit),
            ..Base::default()
        };
        Ok((snapshot.folder, base))
    }

    fn local_folder(&self) -> Result<&Path> {
        if self.name.is_dir() {
            return Ok(&self.name);
        }
        let file = self.name.file_name().unwrap_or_default().to_string_lossy();
        let weights = file.ends_with(".safetensors")
            && (["model.safetensors", "adapter_model.safetensors"].contains(&&*file)
                || file.contains("-of-"));
        if !weights && !file.ends_with(".json") {
            let hint = "pass a folder with config.json and model.safetensors, or a GGUF file (.bin weights are not supported)";
            return Err(Error::file(&self.name, hint));
        }
        Ok(folder_of(&self.name))
    }
}

pub(crate) fn has_gguf_extension(path: &Path) -> bool {
    let extension = path.extension().unwrap_or_default();
    extension.eq_ignore_ascii_case("gguf")
}

fn open_gguf(path: &Path) -> Result<ModelFiles> {
    ModelFiles::in_gguf(path, Content::Mapped(MappedFile::open(path)?))
}
