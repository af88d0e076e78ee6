//! Reading a tokenizer from a model's files, and writing it to a folder.

use std::path::Path;
use std::sync::Arc;

use serde_json::Value;

use super::settings::{self, SETTINGS};
use super::template::ChatTemplate;
use super::tokenizer::{Tokenizer, failed};
use crate::error::{Error, Result};
use crate::files;
use crate::formats::{ModelFiles, Source, TOKENIZER_FILES, TOOL_TEMPLATE_FILE};
use crate::hub::Repository;
use crate::json::Fields;
use crate::watcher::Watcher;

const VOCABULARY: &str = "tokenizer.json";
/// Files that other tools may need, and so are copied with a saved model.
const COMPANIONS: [&str; 4] = [
    "tokenizer.model",
    "vocab.json",
    "merges.txt",
    "added_tokens.json",
];

impl Tokenizer {
    /// Reads the tokenizer of a model, without its weights.
    pub fn open(source: &Source, watcher: &dyn Watcher) -> Result<Self> {
        let (files, _) = source.open(download, watcher)?;
        // A tokenizer may be kept under any name, outside a model's folder.
        let is_file = source.in_memory.is_none() && source.name.is_file();
        match source.name.file_name() {
            Some(name) if is_file && files.gguf().is_none() && !files.has(VOCABULARY) => {
                Self::read(&files, name.as_ref())
            }
            _ => Self::of(&files),
        }
    }

    pub(crate) fn of(files: &ModelFiles) -> Result<Self> {
        match files.gguf() {
            Some(gguf) => {
                Self::from_gguf(&gguf.metadata).map_err(|error| error.in_file(&files.path))
            }
            None => Self::read(files, VOCABULARY.as_ref()),
        }
    }

    fn read(files: &ModelFiles, name: &Path) -> Result<Self> {
        if !files.has(name) {
            let hint = "transformers writes one with AutoTokenizer.from_pretrained(...).save_pretrained(...)";
            return Err(Error::file(
                &files.path,
                format!("no {VOCABULARY} here; {hint}"),
            ));
        }
        let in_settings = |error: Error| error.in_file(&files.path_of(SETTINGS));
        let settings = settings::read(files)?;
        let mut tokenizer = Self::from_json(&files.text(name)?, settings)
            .map_err(|error| error.in_file(&files.path_of(name)))?;
        let inner = Arc::make_mut(&mut tokenizer.inner);
        tokenizer.adjusted =
            settings::apply(inner, &tokenizer.settings, files).map_err(in_settings)?;
        tokenizer.template = ChatTemplate::read(files, &tokenizer.settings).map_err(in_settings)?;
        tokenizer.files = Some(files.keeping(&[&COMPANIONS[..], &[TOOL_TEMPLATE_FILE]].concat()));
        Ok(tokenizer)
    }

    /// The tokenizer for a model under the adapter in `files`. Trainers leave a template there, or
    /// a whole tokenizer with new tokens.
    pub(crate) fn for_adapter(&self, files: &ModelFiles) -> Result<Self> {
        let mut tokenizer = if files.has(VOCABULARY) {
            Self::of(files)?
        } else {
            let own = settings::read(files)?;
            let template = ChatTemplate::read(files, &own);
            let mut settings = Fields::clone(&self.settings);
            for (name, token) in settings::named_tokens(&own) {
                if settings::token_text(token)
                    .is_some_and(|text| self.inner.token_to_id(text).is_some())
                {
                    settings.set(name, token.clone());
                }
            }
            Self {
                template: template.map_err(|error| error.in_file(&files.path_of(SETTINGS)))?,
                settings: settings.into(),
                ..self.clone()
            }
        };
        tokenizer.template = tokenizer.template.or(self.template.clone());
        Ok(tokenizer)
    }

    pub(crate) fn write(&self, folder: &Path) -> Result<()> {
        if self.adjusted {
            let json = self.inner.to_string(false).map_err(failed)?;
            files::write(&folder.join(VOCABULARY), json)?;
        } else {
            files::write(&folder.join(VOCABULARY), &*self.json)?;
        }
        let mut settings = Fields::clone(&self.settings);
        if settings.get("tokenizer_class").is_none() {
            settings.set("tokenizer_class", "PreTrainedTokenizerFast");
        }
        if let Some(template) = &self.template {
            template.write(folder)?;
            // Older tools read the template only from here. A list of named templates stays as it
            // is.
            if !matches!(settings.get("chat_template"), Some(Value::Array(_))) {
                settings.set("chat_template", template.source());
            }
        }
        files::write_json(&folder.join(SETTINGS), &settings.0)?;
        for name in COMPANIONS {
            if let Some(original) = self.files.as_ref().filter(|files| files.has(name)) {
                files::write(&folder.join(name), &*original.content(name)?)?;
            }
        }
        Ok(())
    }
}

/// Fetches the files of a tokenizer.
fn download(repository: &mut dyn Repository) -> Result<()> {
    repository.required(VOCABULARY)?;
    repository.optional(&TOKENIZER_FILES)
}
