//! The files of a model or an adapter, on disk or in memory. Everything that loads one reads it
//! through [`ModelFiles`].

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::{fmt, io};

use bytes::Bytes;
use serde::de::DeserializeOwned;

use super::gguf::GgufFile;
use super::tensors::Content;
use crate::error::{At, Error, Result};
use crate::files::{self, Encoding, MappedFile, TextReader};
use crate::json::Fields;

/// The contents of files, by their names inside a model's folder.
#[derive(Clone, PartialEq, Eq)]
pub(crate) struct InMemory(pub(super) BTreeMap<PathBuf, Bytes>);

impl fmt::Debug for InMemory {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.debug_set().entries(self.0.keys()).finish()
    }
}

#[derive(Clone)]
pub(crate) struct ModelFiles {
    /// The folder, the GGUF file, or the name that was given to files in memory.
    pub(crate) path: PathBuf,
    kind: Kind,
}

#[derive(Clone)]
pub(super) enum Kind {
    Folder,
    Memory(InMemory),
    /// A GGUF file holds everything itself, so the files beside it are never read.
    Gguf(Arc<GgufFile>),
}

impl ModelFiles {
    pub(super) fn in_gguf(path: &Path, content: Content) -> Result<Self> {
        let gguf = GgufFile::parse(content).map_err(|error| error.in_file(path))?;
        Ok(Self::new(path, Kind::Gguf(gguf.into())))
    }

    pub(super) fn new(path: &Path, kind: Kind) -> Self {
        let path = path.to_owned();
        Self { path, kind }
    }

    pub(crate) fn gguf(&self) -> Option<&GgufFile> {
        match &self.kind {
            Kind::Gguf(gguf) => Some(gguf),
            _ => None,
        }
    }

    /// The folder that holds the files.
    #[cfg(feature = "text")]
    pub(crate) fn folder(&self) -> &Path {
        match self.kind {
            Kind::Gguf(_) => files::folder_of(&self.path),
            _ => &self.path,
        }
    }

    /// The path that errors give for the file `name`.
    pub(crate) fn path_of(&self, name: impl AsRef<Path>) -> PathBuf {
        match self.kind {
            Kind::Gguf(_) => self.path.clone(),
            _ => self.path.join(name),
        }
    }

    pub(crate) fn has(&self, name: impl AsRef<Path>) -> bool {
        match &self.kind {
            Kind::Folder => self.path.join(name).exists(),
            Kind::Memory(files) => files.0.contains_key(name.as_ref()),
            Kind::Gguf(_) => false,
        }
    }

    pub(super) fn names(&self) -> Result<Vec<String>> {
        let Kind::Memory(files) = &self.kind else {
            return files::list(&self.path);
        };
        let names = files.0.keys().map(|name| name.display().to_string());
        Ok(names.collect())
    }

    /// A copy that keeps no file in memory alive but those of `names`.
    #[cfg(feature = "text")]
    pub(crate) fn keeping(&self, names: &[&str]) -> Self {
        let mut kept = self.clone();
        if let Kind::Memory(InMemory(files)) = &mut kept.kind {
            files.retain(|name, _| names.iter().any(|own| name == Path::new(own)));
        }
        kept
    }

    /// A file's bytes, without a copy.
    pub(crate) fn content(&self, name: impl AsRef<Path>) -> Result<Content> {
        let path = self.path_of(&name);
        let bytes = match &self.kind {
            Kind::Folder => return MappedFile::open(&path).map(Content::Mapped),
            Kind::Memory(files) => files.0.get(name.as_ref()),
            Kind::Gguf(_) => None,
        };
        let bytes = bytes.ok_or_else(|| Error::file(&path, "this file was not given"))?;
        files::refuse_lfs_pointer(&path, bytes)?;
        Ok(Content::Memory(bytes.clone()))
    }

    pub(crate) fn text(&self, name: impl AsRef<Path>) -> Result<String> {
        let path = self.path_of(&name);
        match self.kind {
            Kind::Folder => files::read_text(&path),
            _ => files::read_text_from(&self.content(name)?[..], &path),
        }
    }

    pub(crate) fn json<T: DeserializeOwned>(&self, name: &str) -> Result<T> {
        files::parse_json(&self.text(name)?, &self.path_of(name))
    }

    /// Reads a file of settings with `parse`, whose errors then name that file.
    pub(crate) fn parse<T>(&self, name: &str, parse: fn(Fields) -> Result<T>) -> Result<T> {
        let parsed = Fields::from_json(self.json(name)?).and_then(parse);
        parsed.map_err(|error| error.in_file(&self.path_of(name)))
    }

    /// The settings in a file, which are empty if it is absent.
    #[cfg(feature = "text")]
    pub(crate) fn fields(&self, name: &str) -> Result<Fields> {
        if !self.has(name) {
            return Ok(Fields::default());
        }
        self.parse(name, Ok)
    }

    /// Reads one of this crate's own JSON files, whose `version` may be at most `known`. A GGUF file
    /// holds the same text under `gguf_key`. An absent file gives the default value.
    pub(crate) fn versioned<T: DeserializeOwned + Default>(
        &self,
        name: &str,
        gguf_key: &str,
        known: u32,
    ) -> Result<T> {
        let path = self.path_of(name);
        if let Some(gguf) = self.gguf() {
            let text = gguf.metadata.text(gguf_key);
            if let Some(text) = text.map_err(|error| error.in_file(&path))? {
                return files::parse_versioned(text, known, &path);
            }
        } else if self.has(name) {
            // A history grows with the data, so the limit on a file of settings does not apply.
            let content = self.content(name)?;
            let reader = TextReader::new(&content[..], Encoding::default());
            return files::parse_versioned(&io::read_to_string(reader).at(&path)?, known, &path);
        }
        Ok(T::default())
    }
}
