//! Multimodal checkpoints, which wrap a text model together with towers for images and audio. Only the
//! text model runs. The rest is kept as it is, so that a saved model is whole.

use std::path::Path;

use serde_json::Value;

use super::model_files::ModelFiles;
use super::names::HEAD;
use super::tensors::{Listing, TensorFiles};
use crate::error::{Result, invalid};
use crate::files;
use crate::json::Fields;

pub(super) const TEXT_CONFIG: &str = "text_config";
const TIED: &str = "tie_word_embeddings";

/// The settings with which transformers prepares images and audio for the towers.
pub(super) const PROCESSOR_FILES: [&str; 3] = [
    "preprocessor_config.json",
    "processor_config.json",
    "video_preprocessor_config.json",
];

/// Each wrapper's `model_type`, that of the text model if its config does not say, and whether the
/// head is tied if neither config says.
pub(super) const WRAPPERS: [(&str, &str, bool); 4] = [
    ("gemma3", "gemma3_text", true),
    ("mistral3", "mistral", true),
    ("qwen3_5", "qwen3_5_text", false),
    ("gemma4", "gemma4_text", true),
];

/// What stands in a wrapper for the `model.` and the `lm_head.` of a text model's names.
#[derive(Clone, Copy, Debug)]
pub(super) struct Prefixes([&'static str; 2]);

impl Prefixes {
    const TEXT: Self = Self(["model.", "lm_head."]);
    /// As transformers names the modules, and so as PEFT does.
    pub(super) const MODULES: Self = Self(["model.language_model.", "lm_head."]);
    /// As Gemma 3 and Ministral 3 are published.
    const OLDER: Self = Self(["language_model.model.", "language_model.lm_head."]);

    /// The prefixes of a file with these names.
    pub(super) fn of<'a>(mut names: impl Iterator<Item = &'a str>) -> Self {
        let wrapped = |name: &str| {
            let mut known = [Self::MODULES, Self::OLDER].into_iter();
            known.find(|own| name.starts_with(own.0[0]))
        };
        names.find_map(wrapped).unwrap_or(Self::TEXT)
    }

    /// A name in the wrapper as the text model has it, if it is one of that model's.
    pub(super) fn unwrap(self, name: &str) -> Option<String> {
        self.replace_by(Self::TEXT, name)
    }

    /// The reverse of [`Prefixes::unwrap`].
    pub(super) fn wrap(self, name: &str) -> String {
        Self::TEXT
            .replace_by(self, name)
            .expect("it is the text model's")
    }

    fn replace_by(self, other: Self, name: &str) -> Option<String> {
        let mut pairs = self.0.into_iter().zip(other.0);
        pairs.find_map(|(old, new)| Some(format!("{new}{}", name.strip_prefix(old)?)))
    }
}

/// Everything of a multimodal checkpoint that is not its text model.
#[derive(Clone, derive_more::Debug)]
#[debug("Wrapper")]
pub(super) struct Wrapper {
    /// The whole `config.json`.
    pub(super) fields: Fields,
    pub(super) prefixes: Prefixes,
    /// The tensors that the text model does not use, under their names in the file.
    pub(super) tensors: TensorFiles,
    processor_files: Vec<(&'static str, Vec<u8>)>,
}

impl Wrapper {
    /// The text model's config, and the wrapper if `fields` is a wrapper's.
    pub(super) fn split(fields: Fields) -> Result<(Fields, Option<Self>)> {
        let model_type = fields.text("model_type")?;
        let Some(&(_, text_type, tied)) = WRAPPERS.iter().find(|own| Some(own.0) == model_type)
        else {
            return Ok((fields, None));
        };
        let inner = fields.get(TEXT_CONFIG).cloned();
        let inner = inner.ok_or_else(|| invalid!("{TEXT_CONFIG:?} is missing"))?;
        let mut text =
            Fields::from_json(inner).map_err(|error| invalid!("in {TEXT_CONFIG:?}: {error}"))?;
        text.0.entry("model_type").or_insert(text_type.into());
        // transformers reads one flag or the other, by the class. A head of its own in the file wins anyway.
        let flags = [fields.flag(TIED)?, text.flag(TIED)?].into_iter().flatten();
        text.set(TIED, flags.max().unwrap_or(tied));
        let wrapper = Self {
            fields,
            prefixes: Prefixes::MODULES,
            tensors: TensorFiles::default(),
            processor_files: Vec::new(),
        };
        Ok((text, Some(wrapper)))
    }

    /// Keeps what a folder holds beside the text model, whose tensors are the `needed` ones.
    pub(super) fn keep_rest(
        &mut self,
        files: &ModelFiles,
        all: &TensorFiles,
        needed: &Listing,
    ) -> Result<()> {
        let prefixes = Prefixes::of(all.0.keys().map(String::as_str));
        self.prefixes = prefixes;
        self.tensors = all.clone();
        for name in needed.iter().map(|(name, _)| name.as_str()).chain([HEAD]) {
            self.tensors.0.remove(&prefixes.wrap(name));
        }
        for name in PROCESSOR_FILES.into_iter().filter(|name| files.has(name)) {
            self.processor_files.push((name, files.text(name)?.into()));
        }
        Ok(())
    }

    /// The whole config around that of the text model.
    #[cfg_attr(not(feature = "text"), expect(dead_code, reason = "for saving"))]
    pub(super) fn around(&self, text: Fields) -> Fields {
        let mut fields = self.fields.clone();
        for key in ["dtype", "torch_dtype", TIED] {
            fields.set(key, text.get(key).cloned());
        }
        fields.set(TEXT_CONFIG, Value::Object(text.0));
        fields
    }

    #[cfg_attr(not(feature = "text"), expect(dead_code, reason = "for saving"))]
    pub(super) fn write_processor_files(&self, folder: &Path) -> Result<()> {
        let mut all = self.processor_files.iter();
        all.try_for_each(|(name, content)| files::write(&folder.join(name), content))
    }
}
